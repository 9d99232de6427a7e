// One plane on a canvas. Places are voxels [x, y, z]: whole numbers are the voxels' centres, and
// the axes run to the patient's left, back and head.

import { paint } from "./painting.js";

const MARGIN_PX = 6;
const POINT_RADIUS_MM = 7;

const style = getComputedStyle(document.documentElement);
const colourOf = (name) => style.getPropertyValue(`--${name}`);

export class Pane {
  plane = null;
  #image = document.createElement("canvas");
  #drawn = { pixels: [] };

  /** `across`, `down` and `depth` are axes. With `up`, the second one runs up the screen. */
  constructor(canvas, view) {
    Object.assign(this, { canvas, view });
  }

  /** Return the voxel at a mouse event, in the plane that is on show. It may lie beyond the scan. */
  voxelAt(event, scene) {
    const [box, { scale, origin }] = [this.canvas.getBoundingClientRect(), this.#placement(scene)];
    const voxel = [];
    voxel[this.view.across] = (event.clientX - box.left - origin[0]) / scale[0];
    voxel[this.view.down] = (event.clientY - box.top - origin[1]) / scale[1];
    voxel[this.view.depth] = this.plane.index;
    return voxel;
  }

  huAt(voxel) {
    const [column, row] = [voxel[this.view.across], voxel[this.view.down]].map(Math.round);
    return this.plane.hu[row * this.plane.width + column];
  }

  draw(scene) {
    const { canvas, plane, view } = this;
    const crosshair = canvas.nextElementSibling;
    const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((px) => Math.round(px * devicePixelRatio));
    const { scale, origin } = plane ? this.#placement(scene) : {};
    const onScreen = (place) => place.map((value, axis) => origin[axis] + scale[axis] * value);
    const inPlane = (voxel) => onScreen([voxel[view.across], voxel[view.down]]);
    crosshair.hidden = !(plane && scene.showsMarks);
    if (plane) crosshair.style.translate = inPlane(scene.cursor).map((px) => `${Math.floor(px)}px`).join(" ");

    const pixels = [plane, plane && scene.window, scene.showsHeat];
    const rest = String([width, height, scale, origin, scene.showsMarks, scene.proposal, scene.scan?.point]);
    const isPainted = pixels.every((one, number) => one === this.#drawn.pixels[number]);
    if (isPainted && rest === this.#drawn.rest) return;
    this.#drawn = { pixels, rest };
    if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
    const context = canvas.getContext("2d", { alpha: false });
    context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    context.clearRect(0, 0, canvas.clientWidth, canvas.clientHeight);
    canvas.dataset.slice = plane ? plane.index + 1 : "";
    if (!plane) return;
    if (!isPainted) paint(this.#image, ...pixels);
    context.save();
    context.transform(scale[0], 0, 0, scale[1], ...origin);
    context.drawImage(this.#image, -0.5, -0.5);
    context.restore();
    if (scene.showsMarks) {
      this.#drawOutlines(context, scene, onScreen);
      const { point, spacing } = scene.scan;
      if (point) this.#drawPoint(context, scene, inPlane(point), scale[0] / spacing[view.across]);
    }
    this.#drawText(context, scene);
  }

  /** Return the pixels for each voxel, and where on the canvas the voxel (0, 0) has its centre. */
  #placement({ scan, zoom, focus }) {
    const axes = [this.view.across, this.view.down];
    const room = [this.canvas.clientWidth, this.canvas.clientHeight];
    const fits = axes.map((axis, n) => (room[n] - 2 * MARGIN_PX) / (scan.shape[axis] * scan.spacing[axis]));
    const scale = axes.map((axis) => zoom * Math.min(...fits) * scan.spacing[axis]);
    const middle = axes.map((axis, n) => {
      const [centre, half] = [(scan.shape[axis] - 1) / 2, scan.shape[axis] / 2];
      const reach = Math.max(0, half - room[n] / 2 / scale[n]);
      return Math.max(centre - reach, Math.min(focus[axis], centre + reach));
    });
    if (this.view.up) scale[1] *= -1;
    return { scale, origin: middle.map((value, n) => room[n] / 2 - scale[n] * value) };
  }

  #drawOutlines(context, scene, onScreen) {
    for (const [name, rings] of Object.entries(this.plane.outlines)) {
      const [kind, number] = name.split("-");
      Object.assign(context, { strokeStyle: colourOf(kind), lineWidth: 1.5 });
      context.setLineDash(number && Number(number) !== scene.proposal ? [3, 4] : []);
      context.beginPath();
      for (const ring of rings) {
        context.moveTo(...onScreen(ring[0]));
        for (const place of ring) context.lineTo(...onScreen(place));
      }
      context.stroke();
    }
    context.setLineDash([]);
  }

  /** The point is drawn as a small ball, so that it shows on the neighbouring planes too. */
  #drawPoint(context, { scan }, [x, y], pxPerMm) {
    const { depth } = this.view;
    const apart = Math.abs(scan.point[depth] - this.plane.index);
    const apartMm = apart <= 0.5 ? 0 : apart * scan.spacing[depth];
    if (apartMm >= POINT_RADIUS_MM) return;
    Object.assign(context, { strokeStyle: colourOf("point"), fillStyle: colourOf("point"), lineWidth: 2 });
    context.beginPath();
    context.arc(x, y, Math.max(5, pxPerMm * Math.sqrt(POINT_RADIUS_MM ** 2 - apartMm ** 2)), 0, 2 * Math.PI);
    context.stroke();
    if (!apartMm) context.fillRect(x - 1.5, y - 1.5, 3, 3);
  }

  #drawText(context, { scan }) {
    const { view, canvas } = this;
    const [width, height, rem] = [canvas.clientWidth, canvas.clientHeight, parseFloat(style.fontSize)];
    const [left, right] = scan.sides[view.across];
    const [top, bottom] = view.up ? [...scan.sides[view.down]].reverse() : scan.sides[view.down];
    canvas.dataset.sides = [left, right, top, bottom].join(" ");
    Object.assign(context, { font: `600 ${rem}px system-ui, sans-serif`, textBaseline: "middle" });
    Object.assign(context, { fillStyle: "#dfe6ee", strokeStyle: "#000", lineWidth: 3, lineJoin: "round" });
    for (const [text, textAlign, x, y] of [
      [left, "left", 8, height / 2],
      [right, "right", width - 8, height / 2],
      [top, "center", width / 2, rem],
      [bottom, "center", width / 2, height - rem],
      [`${view.name} ${this.plane.index + 1} / ${scan.shape[view.depth]}`, "left", 8, rem],
    ]) {
      context.textAlign = textAlign;
      context.strokeText(text, x, y);
      context.fillText(text, x, y);
    }
  }
}
