// Fetching the planes of one scan, and keeping the last ones within a fixed amount of memory.

import { ask } from "./server.js";

const KEPT_BYTES = 96e6;
const AHEAD = 3;

export class Planes {
  #kept = new Map();

  /** `heatmap` names the server's layers of a model's evidence, or is empty. */
  constructor(key, shape, heatmap) {
    Object.assign(this, { key, shape, heatmap });
    const [, middle, longest] = [...shape].sort((a, b) => a - b);
    this.capacity = Math.max(12, KEPT_BYTES / (3 * middle * longest));
  }

  /** Give a view's plane. A view's `across`, `down` and `depth` are 0, 1 or 2 for x, y or z. */
  get(view, index) {
    const name = `${2 - view.depth}/${index}`;
    const plane = this.#kept.get(name) ?? this.#fetch(view, index, name);
    this.#kept.delete(name);
    this.#kept.set(name, plane);
    if (this.#kept.size > this.capacity) this.#kept.delete(this.#kept.keys().next().value);
    return plane;
  }

  /** Fetch the planes that scrolling on will need, one by one and only while `isWanted()`. */
  async fetchAhead(view, index, step, isWanted) {
    for (let count = 1; count <= AHEAD && isWanted(); count++) {
      const next = index + count * step;
      if (next >= 0 && next < this.shape[view.depth]) await this.get(view, next).catch(() => {});
    }
  }

  async #fetch(view, index, name) {
    try {
      const bytes = await (await ask(`planes/${this.key}/${name}`, { heatmap: this.heatmap })).arrayBuffer();
      const [width, height] = [this.shape[view.across], this.shape[view.down]];
      const count = width * height;
      const heat = new Uint8Array(bytes, 2 * count, this.heatmap ? count : 0);
      const outlines = JSON.parse(new TextDecoder().decode(bytes.slice(2 * count + heat.length)));
      return { index, width, height, hu: new Int16Array(bytes, 0, count), heat, outlines };
    } catch (error) {
      this.#kept.delete(name);
      throw error;
    }
  }
}
