// Starts the page. The address ends in the number of the open patient, so that Back and Reload work.

import { listenForCommands } from "./commands.js";
import { byId } from "./dom.js";
import { Gallery } from "./gallery.js";
import { get, showError } from "./server.js";
import { Viewer } from "./viewer.js";

addEventListener("unhandledrejection", (event) => {
  showError(event.reason.message);
  if ("status" in event.reason) event.preventDefault(); // The server's refusal is no fault of the page.
});

const cohort = await get("cohort");
const gallery = new Gallery(cohort, go);
const viewer = new Viewer(cohort, gallery, go);

/** Open a patient, or with null the gallery. */
function go(number) {
  const address = number === null ? location.pathname : `#${number}`;
  history[gallery.isShown ? "pushState" : "replaceState"](null, "", address);
  follow();
}

function follow() {
  const [number, last] = [/^#\d+$/.test(location.hash) ? Number(location.hash.slice(1)) : null, viewer.number];
  byId("gallery").hidden = number !== null;
  byId("viewer").hidden = number === null;
  byId("exclusion").close();
  if (number !== null) return viewer.open(number);
  viewer.close();
  if (last !== null) gallery.returnTo(last);
}

byId("mode").textContent = cohort.isRun ? "Labels and scores are shown" : "Labels are hidden";
byId("mode").classList.toggle("warning", cohort.isRun);
const flagged = cohort.isRun ? ["The report flags any correction of a test patient that is made here."] : [];
byId("notices").textContent = [...flagged, ...cohort.notices].join(" ");
byId("saved").textContent = `Corrections are saved at once, as ${cohort.reader}`;
byId("saved").className = "dim";
listenForCommands(gallery, viewer);
addEventListener("hashchange", follow);
await gallery.start();
follow();
