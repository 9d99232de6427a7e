// Every command with its keys. The buttons and the help are made from the same lists.

import { byId, fill, make } from "./dom.js";
import { askForReason } from "./exclusion.js";
import { WINDOWS } from "./viewer.js";

const KEY_NAMES = { ArrowUp: "↑", ArrowDown: "↓", ArrowLeft: "←", ArrowRight: "→", Escape: "Esc" };
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** Each command is its name, its keys, what the help says, and a function of the key or button. */
function commandsOf(gallery, viewer) {
  const { scene } = viewer;
  const onScan = (run) => (given) => scene.isLoaded && run(given);
  const arrows = Object.keys(ARROWS);
  return {
    "Decide": [
      ["done", ["Enter"], "Save as checked, and go to the next", () => viewer.done()],
      ["accept", ["A"], "Accept the model's proposal", () => viewer.accept()],
      ["mark", ["M"], "Mark the tumour at the crosshair, even in place of a mask", () => viewer.mark(scene.cursor, { isDeliberate: true })],
      ["use", ["U"], "Use the series on show", () => viewer.useSeries()],
      ["exclude", ["X"], "Exclude the study, with a reason", () => viewer.card && askForReason(viewer, viewer.cohort.reasons)],
      ["undo", ["Z", "Ctrl+Z"], "Undo this patient's last correction", () => viewer.undo()],
    ],
    "Go to": [
      ["next", ["ArrowRight", "N"], "The next patient, saving nothing", () => viewer.step(1)],
      ["previous", ["ArrowLeft", "P"], "The previous patient", () => viewer.step(-1)],
      ["series", ["S", "Shift+S"], "The next or the previous series", ({ key, series }) =>
        series ? viewer.showSeries(series) : viewer.nextSeries(key === "S" ? 1 : -1)],
      ["proposal", ["C"], "The model's proposal, and then its others", onScan(() => viewer.showProposal())],
      ["gallery", ["Escape"], "The gallery", () => viewer.go(null)],
    ],
    "Look": [
      ["scroll", ["ArrowUp", "ArrowDown"], "Scroll one slice", onScan(({ key }) => scene.scroll(-ARROWS[key][1]))],
      ["page", ["PageUp", "PageDown"], "Scroll ten slices", onScan(({ key }) => scene.scroll(key === "PageUp" ? 10 : -10))],
      ["nudge", arrows.map((one) => `Shift+${one}`), "Move the crosshair", onScan(({ key }) => scene.nudge(...ARROWS[key.slice(6)]))],
      ["plane", ["V"], "Enlarge and scroll the next plane", () => scene.enlargeNext()],
      ["zoom", ["+", "=", "-"], "Zoom at the crosshair", onScan(({ key }) => scene.zoomBy(key === "-" ? 1 / 1.5 : 1.5))],
      ...WINDOWS.map(([name], n) => [`window${n + 1}`, [`${n + 1}`], `${name} window`, () => viewer.setWindow(n)]),
      ["outlines", ["O"], "Hide or show the marks and the crosshair", () => viewer.toggle("outlines", "showsMarks")],
      ["heat", ["H"], "Hide or show a run's heatmap", () => viewer.toggle("heat", "showsHeat")],
    ],
    "In the gallery": [
      ["move", arrows, "Select a patient", ({ key }) => gallery.move(...ARROWS[key])],
      ["jump", ["PageUp", "PageDown"], "Move three rows", ({ key }) => gallery.move(0, key === "PageUp" ? -3 : 3)],
      ["ends", ["Home", "End"], "The first or the last patient", ({ key }) => gallery.select(key === "Home" ? 0 : Infinity)],
      ["open", ["Enter"], "Open the selected patient", () => gallery.openSelected()],
      ["search", ["/"], "Search", () => byId("search").select()],
      ["sort", ["R"], "Sort again", () => gallery.sortAgain()],
    ],
  };
}

// Holding one of these down, or a double click on its button, would decide about patients whom nobody has seen.
const ONCE = ["done", "accept", "mark", "use", "exclude", "undo", "open"];

function keyOf(event) {
  const isSymbol = event.key.length === 1 && !/[a-z]/i.test(event.key);
  const name = event.key.length === 1 ? event.key.toUpperCase() : event.key;
  return (event.ctrlKey || event.metaKey ? "Ctrl+" : "") + (event.shiftKey && !isSymbol ? "Shift+" : "") + name;
}

export function listenForCommands(gallery, viewer) {
  const groups = commandsOf(gallery, viewer);
  const { "In the gallery": inGallery, ...others } = groups;
  const inViewer = Object.values(others).flat();
  const keyCap = (key) => make("kbd", {}, key.replace(/\w+$/, (name) => KEY_NAMES[name] ?? name));
  fill(byId("key-list"), Object.entries(groups).map(([title, commands]) =>
    make("section", {}, make("h3", {}, title), commands.map(([, keys, help]) =>
      make("p", {}, make("span", {}, keys.map(keyCap)), help)))));
  byId("show-help").onclick = () => byId("help").showModal();

  addEventListener("keydown", (event) => {
    const [key, { target }] = [keyOf(event), event];
    if (document.querySelector("dialog[open]") || event.altKey) return;
    if (target.matches("input, select")) {
      if (key === "Escape" || (target.matches("input") && ["Enter", "ArrowDown"].includes(key))) target.blur();
      return;
    }
    if (key === "?") return byId("help").showModal();
    if (key === "Enter" && target.matches("button") && target.offsetParent) return;
    const command = (gallery.isShown ? inGallery : inViewer).find(([, keys]) => keys.includes(key));
    if (!command) return;
    event.preventDefault();
    if (!(event.repeat && ONCE.includes(command[0]))) command[3]({ key });
  });

  // A button that the mouse pressed takes no focus, so that Enter keeps its meaning.
  addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
  addEventListener("click", ({ target, detail }) => {
    const button = target.closest("button");
    if (detail > 1 && ONCE.includes(button?.dataset.command)) return;
    if (button?.matches(".close")) button.closest("dialog").close();
    inViewer.find(([name]) => name === button?.dataset.command)?.[3](button.dataset);
  });
}
