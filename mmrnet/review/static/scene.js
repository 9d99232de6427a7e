// Three linked planes of one scan: the crosshair, the window, the zoom, and the mouse.

import { byId } from "./dom.js";
import { Pane } from "./pane.js";
import { Planes } from "./planes.js";

const VIEWS = [
  { name: "Axial", across: 0, down: 1, depth: 2, up: false },
  { name: "Coronal", across: 0, down: 2, depth: 1, up: true },
  { name: "Sagittal", across: 1, down: 2, depth: 0, up: true },
];
const MAX_ZOOM = 8;
const DRAG_PX = 5;
const WHEEL_PX = 40; // A touchpad sends many small steps, which add up to one slice.
const NUDGE_MM = 3;
const FOCUS_MS = 150; // A click this soon after the window came to the front is what brought it there.

const startOf = (scan) => [...(scan.mask ?? scan.point ?? scan.proposals[0]?.voxel ?? scan.shape.map((side) => side >> 1))];

export class Scene {
  scan = null;
  cursor = [0, 0, 0];
  focus = [0, 0, 0];
  zoom = 1;
  preset = null;
  showsMarks = true;
  showsHeat = true;
  proposal = 0;
  #planes = null;
  #ahead = null;
  #step = 1;
  #focusedAt = -Infinity;

  /** `onClick` is given the voxel of a click, and `onError` what kept a plane from loading. */
  constructor(onClick, onError) {
    Object.assign(this, { onClick, onError });
    this.panes = VIEWS.map((view) => new Pane(byId(view.name.toLowerCase()), view));
    for (const pane of this.panes) this.#listen(pane);
    this.enlarge(this.panes[0]);
    addEventListener("focus", (event) => (this.#focusedAt = event.timeStamp));
    new ResizeObserver(() => this.draw()).observe(byId("panes"));
  }

  get window() {
    return this.preset ?? this.scan.window;
  }

  get isLoaded() {
    return this.panes.every((pane) => pane.plane);
  }

  clear() {
    this.scan = this.#planes = null;
    for (const pane of this.panes) pane.plane = null;
    byId("readout").textContent = "";
    this.draw();
  }

  /** Show a scan. If it is the one on show, the reader keeps their place in it. */
  show(key, scan, heatmap = "") {
    if (this.#planes?.key !== key) {
      const isSameGrid = String([scan.shape, scan.affine]) === String([this.scan?.shape, this.scan?.affine]);
      if (!isSameGrid) {
        this.clear();
        this.cursor = startOf(scan);
        Object.assign(this, { focus: this.cursor, zoom: 1 });
      }
      this.proposal = 0;
    }
    const fits = (planes) => planes?.key === key && planes.heatmap === heatmap;
    this.#planes = [this.#planes, this.#ahead].find(fits) ?? new Planes(key, scan.shape, heatmap);
    this.scan = scan;
    this.moveTo(this.cursor);
  }

  /** Fetch the first three planes of the scan that is likely to be shown next. */
  async expect(key, scan) {
    if (this.#ahead?.key === key) return;
    const planes = (this.#ahead = new Planes(key, scan.shape, ""));
    for (const view of VIEWS) await planes.get(view, Math.round(startOf(scan)[view.depth]));
  }

  moveTo(voxel, { refocus = false } = {}) {
    this.cursor = voxel.map((value, axis) => Math.max(0, Math.min(value, this.scan.shape[axis] - 1)));
    if (refocus) this.focus = this.cursor;
    for (const pane of this.panes) this.#load(pane);
    this.draw();
  }

  /** Step through the active plane's slices. A positive step goes to the head, back or left. */
  scroll(step) {
    const [voxel, { depth }] = [[...this.cursor], this.active.view];
    voxel[depth] = Math.round(voxel[depth]) + step;
    this.focus = this.focus.map((value, axis) => (axis === depth ? voxel[depth] : value));
    this.#step = Math.sign(step);
    this.moveTo(voxel);
  }

  /** Move the crosshair within the active plane, to the right and down. */
  nudge(right, down) {
    const [voxel, { view }] = [[...this.cursor], this.active];
    voxel[view.across] += (right * NUDGE_MM) / this.scan.spacing[view.across];
    voxel[view.down] += ((view.up ? -down : down) * NUDGE_MM) / this.scan.spacing[view.down];
    this.moveTo(voxel, { refocus: true });
  }

  zoomBy(factor) {
    this.zoom = Math.max(1, Math.min(this.zoom * factor, MAX_ZOOM));
    this.moveTo(this.cursor, { refocus: true });
  }

  enlargeNext() {
    const large = this.panes.findIndex((one) => one.canvas.parentNode.classList.contains("large"));
    this.enlarge(this.panes[(large + 1) % this.panes.length]);
  }

  enlarge(pane) {
    for (const one of this.panes) one.canvas.parentNode.classList.toggle("large", one === pane);
    this.#activate(pane);
    this.draw();
  }

  draw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      for (const pane of this.panes) pane.draw(this);
    });
  }

  #activate(pane) {
    this.active = pane;
    for (const one of this.panes) one.canvas.parentNode.classList.toggle("active", one === pane);
  }

  /** Bring a pane to the crosshair's plane. A fast scroll skips the planes that it has passed. */
  async #load(pane) {
    const planes = this.#planes;
    if (pane.loading === planes) return;
    pane.loading = planes;
    const wanted = () => Math.round(this.cursor[pane.view.depth]);
    const before = pane.plane;
    try {
      do {
        const plane = await planes.get(pane.view, wanted());
        if (planes !== this.#planes) return;
        pane.plane = plane;
        this.draw();
      } while (pane.plane.index !== wanted());
    } catch (error) {
      if (planes === this.#planes) this.onError(error);
      return;
    } finally {
      if (pane.loading === planes) pane.loading = null;
    }
    const { plane } = pane;
    if (pane === this.active && before && plane !== before) {
      planes.fetchAhead(pane.view, plane.index, this.#step, () => pane.plane === plane);
    }
  }

  #isInside(voxel) {
    return voxel.every((value, axis) => value >= -0.5 && value < this.scan.shape[axis] - 0.5);
  }

  #listen(pane) {
    const { canvas } = pane;
    let press = null;
    let wheelPx = 0;
    canvas.oncontextmenu = (event) => event.preventDefault();
    canvas.onpointerdown = (event) => {
      if (!pane.plane) return;
      this.#activate(pane);
      canvas.setPointerCapture(event.pointerId);
      const marks = event.button === 0 && !event.shiftKey && !event.ctrlKey;
      press = { x: event.clientX, y: event.clientY, marks, key: this.#planes.key };
      if (!marks) this.moveTo(pane.voxelAt(event, this));
    };
    // The second half of a double click may have been meant for the card that opened this patient.
    canvas.onmousedown = (event) => {
      if (press && (event.detail > 1 || event.timeStamp - this.#focusedAt < FOCUS_MS)) press.marks = false;
    };
    canvas.onpointermove = (event) => {
      if (!pane.plane) return;
      const voxel = pane.voxelAt(event, this);
      if (press && Math.hypot(event.clientX - press.x, event.clientY - press.y) > DRAG_PX) press.marks = false;
      if (press && !press.marks) this.moveTo(voxel);
      const mm = this.scan.affine.map((row) => Math.round(voxel.reduce((sum, v, n) => sum + v * row[n], row[3])));
      byId("readout").textContent = this.#isInside(voxel) ? `${pane.huAt(voxel)} HU at ${mm.join(" ")} mm` : "";
    };
    canvas.onpointerup = (event) => {
      const voxel = press?.marks && pane.plane && press.key === this.#planes.key && pane.voxelAt(event, this);
      if (press && !press.marks && pane.plane) this.moveTo(this.cursor, { refocus: true });
      press = null;
      if (voxel && this.#isInside(voxel)) this.onClick(voxel);
    };
    canvas.onpointercancel = () => (press = null);
    canvas.addEventListener("wheel", (event) => {
      event.preventDefault();
      if (!pane.plane) return;
      this.#activate(pane);
      const delta = event.deltaY || event.deltaX; // Shift turns the wheel sideways.
      wheelPx += event.deltaMode ? delta * WHEEL_PX : delta;
      if (Math.abs(wheelPx) < WHEEL_PX) return;
      const step = -Math.sign(wheelPx);
      wheelPx = 0;
      if (event.ctrlKey) this.zoomBy(1.25 ** step);
      else this.scroll(event.shiftKey ? 5 * step : step);
    }, { passive: false });
  }
}
