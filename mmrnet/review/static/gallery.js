// The list of patients. Only the cards near the screen exist, so its length does not matter.
// Once the reader has touched the page, the order changes only when they ask for it.

import { cardContent } from "./card.js";
import { byId, fill, make } from "./dom.js";
import { get, showError } from "./server.js";

const POLL_MS = 1500;
const IDLE_POLLS = 4;
const [MIN_WIDTH_REM, TEXT_REM, SCORE_REM, GAP_REM] = [27, 7.4, 1.4, 0.7];
const CLOSE_UP_WIDTH_REM = 23; // These cards are taller, and two rows of them should fit.

const count = (number) => number.toLocaleString("en");

export class Gallery {
  numbers = [];
  selected = 0;
  #elements = new Map();
  #isTouched = false;
  #progress = null;
  #changes = new Map(); // For each patient corrected since the last count: were and are they checked?
  #listings = 0;
  #loading = null;
  #columns = 1;
  #rowPx = 1;
  #aspect;

  constructor(cohort, open) {
    this.cohort = cohort;
    this.open = open;
    this.#aspect = cohort.hasCloseUps ? 3 / 2 : 3;
    byId("cards").style.setProperty("--aspect", this.#aspect);
    const option = (text, value = text) => make("option", { value }, text);
    fill(byId("show"), cohort.filters.map((one) => option(one)));
    fill(byId("order"), cohort.orders.map((one) => option(one)));
    const groups = cohort.subgroups.map(([name, levels]) =>
      make("optgroup", { label: name }, levels.map((one) => option(`${name}: ${one}`, JSON.stringify([name, one])))));
    fill(byId("subgroup"), option("Everyone", "[]"), groups);
    byId("subgroup-label").hidden = !groups.length;
    for (const id of ["search", "show", "order", "subgroup"]) byId(id).oninput = () => this.sortAgain();
    byId("sort-again").onclick = () => this.sortAgain();
    byId("start").onclick = () => this.openSelected();
    byId("scroller").onscroll = () => this.#draw();
    new ResizeObserver(() => this.#draw()).observe(byId("scroller"));
    for (const type of ["pointermove", "pointerdown", "wheel", "keydown"]) {
      addEventListener(type, (event) => {
        this.#isTouched ||= type !== "pointermove" || Boolean(event.movementX || event.movementY);
      }, { passive: true });
    }
  }

  get isShown() {
    return !byId("gallery").hidden;
  }

  async start() {
    await this.refresh(true);
    this.#poll();
  }

  async sortAgain() {
    await this.refresh(true);
    this.select(0);
  }

  /** Come back from the viewer, to the patient who was open. */
  returnTo(number) {
    this.#draw();
    this.select(this.numbers.indexOf(number));
    this.refresh();
  }

  openSelected() {
    if (this.numbers.length) this.open(this.numbers[this.selected]);
  }

  move(columns, rows) {
    this.select(this.selected + columns + rows * this.#columns);
  }

  select(position) {
    this.selected = Math.max(0, Math.min(position, this.numbers.length - 1));
    const scroller = byId("scroller");
    const top = Math.floor(this.selected / this.#columns) * this.#rowPx;
    scroller.scrollTop = Math.min(top, Math.max(scroller.scrollTop, top + this.#rowPx - scroller.clientHeight));
    this.#draw();
  }

  /** Bring the counts and the cards up to date, and if asked the order too. */
  async refresh(sort = false) {
    const listing = sort ? ++this.#listings : this.#listings;
    const query = Object.fromEntries(["search", "show", "order"].map((id) => [id, byId(id).value]));
    const { numbers, counts, ready } = await get("list", { ...query, level: JSON.parse(byId("subgroup").value) });
    if (listing !== this.#listings) return;
    if (sort || (!this.#isTouched && this.isShown && !byId("scroller").scrollTop)) this.numbers = numbers;
    for (const one of byId("show").options) one.textContent = `${one.value} (${count(counts[one.value])})`;
    this.#progress = { ready, checked: counts.Checked, all: counts.All };
    this.#changes.clear();
    this.#showProgress();
    byId("count").textContent = `${count(this.numbers.length)} shown`;
    byId("nobody").hidden = this.numbers.length > 0;
    byId("sort-again").hidden = String(numbers) === String(this.numbers);
    byId("sort-again").firstChild.textContent = `Sort again${counts.Doubtful ? `: ${count(counts.Doubtful)} doubtful` : ""}`;
    this.#draw(true);
  }

  /** Count a saved correction without asking the server for the whole list. */
  noteChecked(card, before) {
    this.#changes.set(card.number, [this.#changes.get(card.number)?.[0] ?? before.isChecked, card.isChecked]);
    this.#showProgress();
  }

  #showProgress() {
    const { ready, all } = this.#progress;
    const checked = [...this.#changes.values()].reduce((sum, [was, is]) => sum + is - was, this.#progress.checked);
    const preparing = ready < all ? `Prepared ${count(ready)} of ${count(all)} · ` : "";
    byId("progress").textContent = `${preparing}${count(checked)} of ${count(all)} checked`;
  }

  async #poll() {
    for (let turn = 1; ; turn++) {
      // A long list takes the server longer, and its time is better spent on the images.
      await new Promise((wake) => setTimeout(wake, POLL_MS + this.numbers.length / 5));
      const isDue = (this.isShown && this.#progress.ready < this.#progress.all) || turn % IDLE_POLLS === 0;
      if (isDue && !document.hidden) await this.refresh().catch((error) => showError(error.message));
    }
  }

  #draw(reload = false) {
    if (!this.isShown) return;
    const scroller = byId("scroller");
    const rem = parseFloat(getComputedStyle(document.documentElement).fontSize);
    const gap = GAP_REM * rem;
    this.#columns = Math.max(1, Math.floor(scroller.clientWidth / ((this.cohort.hasCloseUps ? CLOSE_UP_WIDTH_REM : MIN_WIDTH_REM) * rem)));
    const width = (scroller.clientWidth - gap) / this.#columns - gap;
    this.#rowPx = Math.round(width / this.#aspect + (TEXT_REM + SCORE_REM * this.cohort.isRun) * rem + gap);
    byId("cards").style.height = `${Math.ceil(this.numbers.length / this.#columns) * this.#rowPx}px`;
    const first = Math.max(0, Math.floor(scroller.scrollTop / this.#rowPx) - 1) * this.#columns;
    const last = (Math.ceil((scroller.scrollTop + scroller.clientHeight) / this.#rowPx) + 1) * this.#columns;
    const shown = this.numbers.slice(first, last);
    const old = this.#elements;
    this.#elements = new Map(shown.map((number) => [number, old.get(number) ?? make("a.card", { href: `#${number}`, tabIndex: -1 })]));
    const elements = [...this.#elements.values()];
    elements.forEach((element, offset) => {
      const [row, column] = [Math.floor((first + offset) / this.#columns), (first + offset) % this.#columns];
      const box = { top: row * this.#rowPx + 2, left: gap + column * (width + gap), width, height: this.#rowPx - gap };
      for (const [side, px] of Object.entries(box)) element.style[side] = `${px}px`;
      element.classList.toggle("selected", first + offset === this.selected);
    });
    const isSame = String(shown) === String([...old.keys()]);
    if (!isSame) fill(byId("cards"), elements);
    if (reload || !isSame) this.#load();
  }

  /** Fetch the cards that are on the screen. A fast scroll makes one request at a time. */
  async #load() {
    if (this.#loading) {
      this.#loading.isStale = true;
      return;
    }
    const loading = (this.#loading = { isStale: false });
    const cards = await get("cards", { number: [...this.#elements.keys()] }).finally(() => (this.#loading = null));
    for (const card of cards) {
      const [element, content] = [this.#elements.get(card.number), JSON.stringify(card)];
      if (element && element.content !== content) {
        element.content = content;
        element.classList.toggle("excluded", Boolean(card.exclusion));
        fill(element, cardContent(card));
      }
    }
    if (loading.isStale) await this.#load();
  }
}
