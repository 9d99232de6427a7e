// What is said about a patient, in the gallery and at the top of the viewer's panel.

import { make } from "./dom.js";

const TUMOURS = {
  mask: "Mask",
  point: "Point",
  clicked: "Clicked",
  accepted: "Proposal accepted",
  proposal: "Proposal",
};

const chip = (tone, text) => make(`span.chip.${tone}`, {}, text);

export const doubtLine = ([kind, text]) => make(`p.doubt.${kind}`, {}, make("b", {}, kind), " ", text);

export const aside = (card) => [card.site, card.part && `study ${card.part}`].filter(Boolean).join(", ");

export function chips(card) {
  if (card.exclusion) return [chip("bad", "Excluded")];
  return [TUMOURS[card.tumour] && chip("", TUMOURS[card.tumour]), card.isChecked && chip("good", "✓ Checked")];
}

export function outcomeChip({ outcome }) {
  return chip({ False: "bad", True: "good", No: "warning" }[outcome.split(" ")[0]] ?? "", outcome);
}

export function cardContent(card) {
  const { score, doubts } = card;
  const absent = card.isReady ? "No picture" : "Being prepared…";
  const refusal = !card.picture && doubts[0]?.[0] === "Refused" && doubts[0][1];
  const lines = card.exclusion ? [["Excluded", card.exclusion]] : doubts;
  const more = lines.length > 1 && make("span.dim", {}, `(1 of ${lines.length}) `);
  const first = lines.length > 0 && doubtLine(refusal && !card.exclusion ? ["Refused", ""] : lines[0]);
  if (more) first.firstChild.after(" ", more);
  const name = make("span.name", {}, make("b", {}, make("bdi", {}, card.id)), " ", make("span.dim", {}, aside(card)));
  return [
    card.picture ? make("img.picture", { src: card.picture, alt: "" }) : make("div.picture", {}, refusal || absent),
    make("p.title", {}, name, chips(card)),
    score &&
      make("p", {}, outcomeChip(score), ` Label ${score.label}`,
        score.probability !== null && ` · probability ${score.probability.toFixed(2)}`),
    make("p.dim", { title: card.source }, card.source),
    make("p.dim", {}, card.facts.join(" · ")),
    first && Object.assign(first, { title: lines.map((one) => one.join(": ")).join("\n") }),
  ];
}
