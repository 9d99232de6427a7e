// The dialog that asks why a study is excluded.

import { byId, fill, make } from "./dom.js";

export function askForReason(viewer, reasons) {
  const [dialog, other] = [byId("exclusion"), byId("other-reason")];
  const exclude = (reason) => {
    dialog.close();
    viewer.exclude(reason);
  };
  byId("exclusion-title").textContent = `Why is ${viewer.card.id} excluded?`;
  fill(byId("reasons"), reasons.map((reason, n) =>
    make("button", { onclick: () => exclude(reason) }, make("kbd", {}, `${n + 1}`), " ", reason)));
  other.value = "";
  dialog.onkeydown = (event) => {
    if (event.target === other) {
      if (event.key !== "Enter" || !other.value.trim()) return;
      exclude(other.value);
    } else if (event.key === "0") other.focus();
    else if (reasons[event.key - 1]) exclude(reasons[event.key - 1]);
    else return;
    event.preventDefault();
    event.stopPropagation();
  };
  dialog.showModal();
  // Enter means "next" everywhere else, and must not choose the first reason here.
  dialog.querySelector(".close").focus();
}
