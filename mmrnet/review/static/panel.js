// The panel beside the images: the patient, their doubts, their score, the tumour and the series.

import { aside, chips, doubtLine, outcomeChip } from "./card.js";
import { commandButton, make } from "./dom.js";

export const ACTIONS = {
  series: "Series chosen",
  point: "Tumour clicked",
  proposal: "Proposal accepted",
  exclude: "Excluded",
  checked: "Checked",
};

const section = (title, ...content) => make("section", {}, title && make("h2", {}, title), content);
const legend = (kind, text) => make("p", {}, make(`span.swatch.${kind}`), text);
const small = (text) => make("p.dim.small", {}, text);

export function panelContent({ card, study, heatmap, isPreview, proposal, positive }) {
  const doubts = study && (isPreview || !card.isReady) ? study.doubts : card.doubts;
  return [
    patient(card, study?.source ? study : card),
    isPreview && section("", make("p.preview", {}, `You are looking at series ${study.shownId}, which is not the one in use.`)),
    doubts.length > 0 && section("", doubts.map(doubtLine)),
    card.score && score(card, heatmap, positive, study),
    study?.scan && !isPreview && tumour(card, study.scan, proposal),
    study?.series.length > 0 && series(card, study, isPreview),
  ];
}

function patient(card, { source, facts }) {
  const { last } = card;
  return section("",
    make("div.row", {}, make("h1", {}, make("bdi", {}, card.id)), make("span.dim", {}, aside(card)), chips(card)),
    [source, facts.map((one) => one.replaceAll(" ", "\u00a0")).join(" · ")].filter(Boolean).map(small),
    card.exclusion && make("p", {}, `Reason: ${card.exclusion}`),
    last && small(`${ACTIONS[last.action]} by ${last.who}, ${new Date(last.time).toLocaleString()}`));
}

function score({ score, levels }, heatmap, positive, study) {
  const views = Object.entries(score.views).map(([view, value]) =>
    [make("span", {}, view), make("progress", { value }), make("span", {}, value.toFixed(2))]);
  const cutOff = score.threshold === null ? "" : ` (cut-off ${score.threshold.toFixed(2)})`;
  const scale = study?.scan ? "from blue (little) to red (the most in this patient)" : "from violet (0) to yellow (1)";
  const isDrawn = heatmap?.layers || heatmap?.pictures?.length > 0;
  return section("The run's result",
    make("div.row", {}, outcomeChip(score), make("span", {}, "Label ", make("b", {}, score.label))),
    score.probability !== null && make("p", {}, `Probability of ${positive}: `, make("b", {}, score.probability.toFixed(2)), cutOff),
    score.reason_code && small(`Reason for no call: ${score.reason_code.replaceAll("-", " ")}`),
    views.length > 0 && make("div.views", {}, views),
    small(Object.entries(levels).filter(([name]) => name !== "label").map((one) => one.join(": ")).join(" · ")),
    heatmap ? heatmap.notes.map(small) : small("The heatmap is being made…"),
    isDrawn && small(`Colour shows the evidence for ${positive}, ${scale}. H hides it.`),
    heatmap?.hasOutline && legend("read", "The region that the model read"));
}

function tumour(card, scan, proposal) {
  const origin = { clicked: "Clicked", accepted: "The accepted proposal" }[card.tumour] ?? "The table's point";
  const { proposals } = scan;
  const which = proposals.length > 1 ? `Proposal ${proposal + 1} of ${proposals.length}` : "The model's proposal";
  return section("Tumour",
    scan.mask && [
      legend("mask", "The table's mask"),
      commandButton("button", "mark", "Use the crosshair instead", "M"),
    ],
    scan.point && legend("point", origin),
    !scan.mask && !scan.point && make("p", {}, `Not marked. Click in the tumour${card.score ? ", and press M" : ""}.`),
    proposals.length > 0 && [
      legend("proposal", `${which}, ${Math.round(proposals[proposal].diameter)} mm across`),
      make("div.row", {},
        !scan.mask && commandButton(scan.point ? "button" : "button.attention", "accept", "Accept it", "A"),
        commandButton("button", "proposal", proposals.length > 1 ? "Show the next" : "Show it", "C")),
    ]);
}

function series(card, study, isPreview) {
  const stacks = study.series.filter((one) => one.is_stack);
  const others = study.series.filter((one) => !one.is_stack);
  const [tone, use] = study.isUseRefused ? ["bad", "Refused"] : ["good", card.isSeriesChosen ? "Chosen" : "In use"];
  const inUse = make(`span.chip.${tone}`, {}, use);
  const buttons = stacks.map((one) => {
    const isShown = one.id === study.shownId;
    const offer = study.isCutShort ? "Use it, though it is cut short" : "Use this series";
    const button = make("button.series", { title: one.passed_over },
      make("span", {}, one.title, one.id === study.usedId && inUse),
      make("span.dim.small", {}, one.details),
      isShown && one.passed_over && make("span.dim.small", {}, `Passed over: ${one.passed_over}`));
    Object.assign(button.dataset, { command: "series", series: one.id });
    button.setAttribute("aria-pressed", isShown);
    const canUse = isShown && study.isUsable && (isPreview || study.isCutShort);
    return [button, canUse && commandButton("button.attention", "use", offer, "U")];
  });
  return section(["Series ", stacks.length > 1 && make("kbd", {}, "S")], buttons,
    others.length > 0 && make("details.dim.small", {},
      make("summary", {}, `${others.length} series without CT slices`),
      others.map((one) => make("p", {}, `${one.title}. ${one.passed_over}`))));
}
