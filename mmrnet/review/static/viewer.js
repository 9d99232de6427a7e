// One patient at a time: opening them, and what each command does.

import { byId, commandButton, fill, make } from "./dom.js";
import { ACTIONS, panelContent } from "./panel.js";
import { Scene } from "./scene.js";
import { get, save, showError, whenSaved } from "./server.js";

export const WINDOWS = [
  ["Default", null],
  ["Abdomen", [-135, 215]],
  ["Liver", [-15, 165]],
  ["Lung", [-1350, 150]],
  ["Bone", [-500, 1300]],
];
const READ_AHEAD = 3;
const HINT_MS = 4000;
const RETRY_MS = 500;

const pause = (ms) => new Promise((wake) => setTimeout(wake, ms));
const toolFor = (command) => document.querySelector(`#viewer [data-command=${command}]`);

export class Viewer {
  number = null;
  card = null;
  study = null;
  heatmap = null;
  #preview = ""; // The series on show, if it is not the one in use.
  #inUse = null; // The study as training will read it.
  #turn = 0;

  constructor(cohort, gallery, go) {
    Object.assign(this, { cohort, gallery, go });
    this.scene = new Scene((voxel) => this.mark(voxel), (error) => this.#planeFailed(error));
    fill(byId("windows"), WINDOWS.map(([name], n) => commandButton("button", `window${n + 1}`, name, `${n + 1}`)));
    toolFor("heat").hidden = !cohort.isRun;
    if (cohort.isRun) byId("mark-with").textContent = "M";
    this.setWindow(0);
  }

  open(number) {
    this.close();
    this.number = number;
    const position = this.gallery.numbers.indexOf(number);
    byId("position").textContent = position < 0 ? "" : `${position + 1} of ${this.gallery.numbers.length}`;
    this.#render();
    byId("panel").scrollTop = 0;
    return this.#load();
  }

  close() {
    this.#turn += 1;
    this.number = this.card = this.study = this.heatmap = this.#inUse = null;
    this.#preview = "";
    byId("hint").hidden = true;
    this.scene.clear();
  }

  step(by) {
    const number = this.gallery.numbers[this.gallery.numbers.indexOf(this.number) + by];
    if (number === undefined) this.hint(`This is the ${by > 0 ? "last" : "first"} patient of the list.`);
    else this.go(number);
  }

  /** Nobody counts as checked whose images, or whose reason for having none, were not on show. */
  done() {
    if (!this.study || (this.study.scan && !this.scene.isLoaded)) return;
    if (this.#preview) return this.#hintAtPreview();
    if (!this.card.isChecked) this.#save({ action: "checked" });
    this.step(1);
  }

  mark(voxel, { action = "point", isDeliberate = false } = {}) {
    if (!this.scene.isLoaded) return;
    this.scene.moveTo(voxel, { refocus: action === "proposal" });
    if (this.#preview) return this.#hintAtPreview();
    if (this.card.exclusion) return this.hint("This study is excluded. Undo that first (Z).");
    if (this.study.scan.mask && !isDeliberate) {
      return this.hint("This study keeps its mask. To replace that with a point at the crosshair, press M.");
    }
    // Whoever studies a run's errors clicks to look around, and a correction would be flagged.
    if (this.cohort.isRun && action === "point" && !isDeliberate) return;
    this.#save({ action, scan: this.study.key, voxel });
  }

  accept() {
    const proposal = this.study?.scan?.proposals[this.scene.proposal];
    if (proposal) this.mark(proposal.voxel, { action: "proposal" });
    else if (this.study) this.hint("There is no proposal to accept.");
  }

  showProposal() {
    const { scene } = this;
    const { proposals } = scene.scan;
    if (!proposals.length) return this.hint("There is no proposal.");
    const isThere = proposals[scene.proposal].voxel.every((value, axis) => Math.abs(value - scene.cursor[axis]) < 1);
    if (isThere) scene.proposal = (scene.proposal + 1) % proposals.length;
    scene.moveTo(proposals[scene.proposal].voxel, { refocus: true });
    this.#render();
  }

  showSeries(id) {
    this.#preview = id === this.#inUse.seriesId ? "" : id;
    this.study = this.heatmap = null;
    this.#render();
    this.#load();
  }

  nextSeries(by) {
    const ids = this.#inUse?.series.filter((one) => one.is_stack).map((one) => one.id) ?? [];
    const position = ids.indexOf(this.#preview || this.#inUse?.seriesId);
    if (ids.length > (position < 0 ? 0 : 1)) this.showSeries(ids.at((position + by) % ids.length));
    else if (this.#inUse) this.hint("This study has no other series.");
  }

  useSeries() {
    const { study } = this;
    if (!study) return;
    if (!this.#preview && !study.isCutShort) return this.hint("Show another series first (S).");
    this.#save({ action: "series", scan: study.key, text: study.seriesId });
  }

  exclude(reason) {
    this.#save({ action: "exclude", text: reason });
  }

  async undo() {
    const { number } = this;
    await whenSaved(number);
    if (this.number !== number || !this.card) return;
    if (this.card.last) this.#save({ action: "undo" });
    else this.hint("There is nothing to undo for this patient.");
  }

  setWindow(chosen) {
    [...byId("windows").children].forEach((button, n) => button.setAttribute("aria-pressed", n === chosen));
    this.scene.preset = WINDOWS[chosen][1];
    this.scene.draw();
  }

  toggle(command, property) {
    this.scene[property] = !this.scene[property];
    toolFor(command).setAttribute("aria-pressed", this.scene[property]);
    this.scene.draw();
    this.#render();
  }

  hint(text) {
    Object.assign(byId("hint"), { textContent: text, hidden: false });
    clearTimeout(this.hintTimer);
    this.hintTimer = setTimeout(() => (byId("hint").hidden = true), HINT_MS);
  }

  #hintAtPreview() {
    this.hint(`Series ${this.#preview} is not the one in use. Use it (U), or go back to that one (S).`);
  }

  async #save(change) {
    const before = this.card;
    const { card, error } = await save(before, change);
    if (card) this.gallery.noteChecked(card, before);
    const isOpen = this.number === before.number;
    if (error?.status === 422 && isOpen) this.hint(`Not saved. ${error.message}`);
    else if (error) showError(`A correction of patient ${before.id} was not saved. ${error.message}`);
    if (!isOpen || (error && !error.status)) return;
    if (card) {
      if (change.action === "undo") this.hint(`Undone for ${card.id}: ${ACTIONS[before.last.action].toLowerCase()}.`);
      this.card = card;
      if (change.action === "series" || change.action === "undo") this.#preview = "";
      if (change.voxel && this.study?.scan) this.study.scan.point = change.voxel;
    }
    this.#load({ keepsImages: Boolean(card && change.voxel) });
  }

  /** Ask until the study is read, and then until its card and its heatmap are made. */
  async #load({ keepsImages = false } = {}) {
    const [turn, { number }, { numbers }] = [++this.#turn, this, this.gallery];
    const next = numbers.slice(numbers.indexOf(number) + 1).slice(0, READ_AHEAD);
    const isCurrent = () => turn === this.#turn;
    let expecting = null;
    await whenSaved(number);
    for (let isFirst = true; isCurrent(); isFirst = false) {
      const { card, study } = await get(`patients/${number}`, { series: this.#preview, next });
      if (!isCurrent()) return;
      if (isFirst) this.heatmap = null;
      Object.assign(this, { card, study: study ?? (keepsImages ? this.study : null) });
      if (study && !this.#preview) this.#inUse = study;
      this.#render();
      // A failure shows itself when that patient is opened.
      if (study && next.length) expecting ??= this.#expect(next[0], isCurrent).catch(() => {});
      if (study && card.isReady) break;
      if (study) await pause(RETRY_MS);
    }
    while (this.cohort.isRun && !this.#preview && isCurrent() && !this.heatmap) {
      const heatmap = await get(`patients/${number}/heatmap`, { next });
      if (!heatmap) await pause(RETRY_MS);
      else if (isCurrent()) Object.assign(this, { heatmap }).#render();
    }
  }

  async #expect(number, isCurrent) {
    for (await pause(RETRY_MS); isCurrent(); await pause(RETRY_MS)) {
      const study = await get(`peek/${number}`);
      if (study) return study.scan && isCurrent() && this.scene.expect(study.key, study.scan);
    }
  }

  #planeFailed(error) {
    if (error.status !== 404) return showError(error.message);
    // The cache has dropped the volume, to make room for those of other tabs.
    this.study = null;
    this.#render();
    pause(RETRY_MS).then(() => this.number === null || this.study || this.#load());
  }

  #render() {
    const { card, study, heatmap, scene } = this;
    const pictures = (scene.showsHeat && heatmap?.pictures?.length ? heatmap : study)?.pictures ?? [];
    byId("panes").hidden = !study?.scan;
    byId("tools").style.visibility = study && !study.scan ? "hidden" : "";
    byId("key-line").style.visibility = byId("tools").style.visibility;
    byId("pictures").hidden = !pictures.length;
    if (this.shownPictures !== String(pictures)) {
      this.shownPictures = String(pictures);
      fill(byId("pictures"), pictures.map(([caption, src]) =>
        make("figure", {}, make("figcaption", {}, caption), make("img", { src, alt: caption }))));
    }
    byId("blank").hidden = Boolean(study?.scan || pictures.length);
    byId("blank").textContent = study ? "There are no images to show." : "Reading the study…";
    if (study?.scan) scene.show(study.key, study.scan, heatmap?.layers ?? "");
    else scene.clear();
    toolFor("undo").disabled = !card?.last;
    toolFor("exclude").disabled = !card;
    toolFor("done").disabled = !study;
    const inUse = this.#inUse;
    const listed = inUse && {
      doubts: [],
      ...study,
      series: inUse.series,
      usedId: inUse.seriesId,
      isUseRefused: inUse.isRefused,
      shownId: this.#preview || inUse.seriesId,
    };
    const isPreview = Boolean(this.#preview);
    const details = { card, study: listed, heatmap, isPreview, proposal: scene.proposal, positive: this.cohort.positive };
    const content = JSON.stringify(details);
    // A panel that is made again loses the focus, and any click that has begun on it.
    if (content !== this.shownPanel) fill(byId("panel"), card ? panelContent(details) : []);
    if (content !== this.shownPanel && isPreview) {
      const shown = document.querySelector(".series[aria-pressed=true]");
      (toolFor("use") ?? shown)?.scrollIntoView({ block: "nearest" });
    }
    this.shownPanel = content;
  }
}
