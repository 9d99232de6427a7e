"""Figures of the study: the flow of patients, subgroups, the matrix of cohorts, and training."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from mmrnet.report.canvas import COLOURS, GREY, GUIDE, WIDTH_IN, legend_below, panels, shortened
from mmrnet.report.cells import UNDEFINED, Number, estimate, p_value, quoted_auc
from mmrnet.report.facts import RunFacts
from mmrnet.report.tables import Metrics, class_names, cohort_name, why_no_auc
from mmrnet.tables import TRAIN

ROW_IN = 0.19
FOREST_ROWS = 42  # What fits on a printed page.
FLOW_COLUMNS = 4


def _sheet(height_in: float) -> tuple[Figure, Axes]:
    """Return a blank figure whose coordinates are inches from its top left corner."""
    figure = Figure(figsize=(WIDTH_IN, height_in))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, WIDTH_IN), ylim=(height_in, 0))
    axes.set_axis_off()
    return figure, axes


def flow(metrics: Metrics) -> Figure:
    cohorts, excluded = metrics["characteristics"], metrics["exclusions"]
    reasons = [f"{count:,} {shortened(reason, 44)}" for reason, count in excluded.items()]
    fork_in = 0.75 + (0.25 + 0.15 * (len(reasons) + 1) if reasons else 0)
    rows = -(-len(cohorts) // FLOW_COLUMNS)
    figure, axes = _sheet(fork_in + 1.2 * rows)
    middle = WIDTH_IN / 2

    def box(x: float, y: float, lines: list[str], align: str = "center") -> None:
        frame = {"boxstyle": "round,pad=0.5", "facecolor": "#F2F6FA", "edgecolor": GREY}
        axes.text(x, y, "\n".join(lines), ha=align, va="top", bbox=frame)

    def line(x: list[float], y: list[float]) -> None:
        axes.plot(x, y, "-", color=GREY, linewidth=0.9)

    total = sum(excluded.values()) + sum(sum(one["n"]) for one in cohorts.values())
    box(middle, 0.15, [f"{total:,} patients"])
    line([middle, middle], [0.2, fork_in + 1.2 * (rows - 1)])
    if reasons:
        line([middle, middle + 0.5], [0.7, 0.7])
        box(middle + 0.5, 0.62, [f"{sum(excluded.values()):,} excluded:", *reasons], "left")
    across = min(len(cohorts), FLOW_COLUMNS)
    for index, (name, one) in enumerate(cohorts.items()):
        row, column = divmod(index, across)
        x, y = (column + 0.5) * WIDTH_IN / across, fork_in + 1.2 * row
        sides = zip(one["n"], class_names(metrics), strict=True)
        lines = [f"{shortened(name, 16)}: {sum(one['n']):,}"]
        lines += [f"{count:,} {shortened(side, 14)}" for count, side in sides]
        if failed := metrics["cohorts"].get(name, {}).get("refused"):
            lines.append(f"({failed:,} with no score)")
        elif name == TRAIN and (unread := metrics.get("development_without_reading")):
            lines.append(f"({unread:,} not located)")
        line([middle, x, x], [y, y, y + 0.3])
        box(x, y + 0.3, lines)
    return figure


class _ForestRow(NamedTuple):
    name: str
    figures: Metrics | None = None
    remark: str = ""
    is_level: bool = False
    pooled: Number | None = None
    is_prediction: bool = False


def forests(metrics: Metrics) -> Iterator[Figure]:
    """Yield forest plots of the subgroups' AUCs, each no longer than a page."""
    rows = []
    for name, cohort in metrics["cohorts"].items():
        if cohort["subgroups"] and not cohort["note"]:
            rows.append(_ForestRow(f"Cohort: {shortened(cohort_name(name, metrics), 22)}", cohort))
            for column, levels in cohort["subgroups"].items():
                p = cohort["heterogeneity"][column]["p_holm"]
                remark = "" if p is None else f"Holm's p: {p_value(p)}"
                rows.append(_ForestRow(shortened(column), remark=remark))
                for level, one in levels.items():
                    rows.append(_ForestRow(f"\u2003{shortened(level, 24)}", one, is_level=True))
    return _pages(rows)


def forests_of_runs(metrics: Metrics) -> Iterator[Figure]:
    """Yield forest plots of several runs' AUCs, which end with any pooled estimate."""
    rows = [
        _ForestRow(shortened(name), one, is_level=True) for name, one in metrics["runs"].items()
    ]
    if pooled := metrics["pooled"]:
        rows.append(_ForestRow("Pooled, random effects", pooled=estimate(pooled["auc"])))
        if pooled["prediction"]:
            further = estimate(pooled["prediction"])
            rows.append(_ForestRow("Prediction interval", pooled=further, is_prediction=True))
        rows.append(_ForestRow("", remark=f"I² {pooled['i2']:.0%}, τ² {pooled['tau2']:.3f}"))
    return _pages(rows)


def _pages(rows: list[_ForestRow]) -> Iterator[Figure]:
    for start in range(0, len(rows), FOREST_ROWS):
        yield _forest(rows[start : start + FOREST_ROWS])


def _forest(rows: list[_ForestRow]) -> Figure:
    height_in = ROW_IN * len(rows) + 0.8
    figure, sheet = _sheet(height_in)
    axes = figure.add_axes((0.41, 0.45 / height_in, 0.33, ROW_IN * len(rows) / height_in))
    axes.set(xlim=(0, 1.02), ylim=(len(rows) - 0.5, -0.5), yticks=[], xlabel="AUC")
    axes.spines["left"].set_visible(False)
    axes.axvline(0.5, **GUIDE)
    sheet.text(2.7, 0.2, "Positive / all", ha="right", va="center", weight="bold")
    sheet.text(5.35, 0.2, "AUC (95% interval)", va="center", weight="bold")
    for index, (name, one, remark, is_level, pooled, is_prediction) in enumerate(rows):
        y = 0.35 + ROW_IN * (index + 0.5)
        sheet.text(0.05, y, name, va="center", weight="normal" if is_level else "bold")
        if one:
            sheet.text(2.7, y, f"{one['positives']:,} / {one['n']:,}", ha="right", va="center")
            auc = quoted_auc(one)
            remark = why_no_auc(one)
            if not one["note"]:
                remark, colour = str(auc), COLOURS[0] if is_level else "black"
                ends = np.array([auc.low, auc.value, auc.high])
                axes.plot(ends, [index] * 3, "s-", markevery=[1], markersize=4, lw=1, color=colour)
        elif pooled and is_prediction:
            remark = pooled.interval
            axes.plot(np.array([pooled.low, pooled.high]), [index] * 2, "-", lw=2, color=GREY)
        elif pooled:
            remark, corners = str(pooled), [pooled.low, pooled.value, pooled.high, pooled.value]
            axes.fill(corners, index + np.array([0, -0.3, 0, 0.3]), color="black")
        is_figure = pooled or (one and not one["note"])
        sheet.text(5.35, y, remark, va="center", color="black" if is_figure else GREY)
    return figure


def matrix(metrics: Metrics) -> Figure | None:
    """Draw the AUC of each score in each cohort: models in rows, test sets in columns."""
    columns = {name: one["comparison"]["scores"] for name, one in metrics["cohorts"].items()}
    scores = list(next(iter(columns.values())))
    if min(len(columns), len(scores)) < 2:
        return None
    areas = np.array([[one[s]["auc"]["value"] for one in columns.values()] for s in scores], float)
    size_in = (min(WIDTH_IN, 2.6 + 0.9 * len(columns)), 1.3 + 0.45 * len(scores))
    figure = Figure(figsize=size_in, layout="constrained")
    axes = figure.subplots()
    axes.imshow(areas, cmap="Blues", vmin=0.5, vmax=1, aspect="auto", interpolation="nearest")
    for (row, column), area in np.ndenumerate(areas):
        text = UNDEFINED if np.isnan(area) else f"{area:.2f}"
        colour = "white" if area > 0.8 else "black"
        axes.text(column, row, text, ha="center", va="center", color=colour)
    names = [shortened(cohort_name(name, metrics), 18) for name in columns]
    axes.set_xticks(range(len(columns)), names, rotation=30, ha="right")
    axes.set_yticks(range(len(scores)), [shortened(score) for score in scores])
    axes.set(xlabel="Test cohort", ylabel="Model")
    return figure


def training(facts: RunFacts) -> Figure | None:
    if not facts.losses:
        return None
    figure, both = panels(2, legend_rows=len(facts.losses))
    both[1].sharey(both[0])
    for axes, part in zip(both, ("training", "held_out"), strict=True):
        for colour, (view, folds) in zip(COLOURS, facts.losses.items(), strict=False):
            for number, epochs in enumerate(folds):
                losses, label = [epoch[part] for epoch in epochs], None if number else view
                marks = "o-" if len(losses) < 4 else "-"
                numbers = range(1, len(losses) + 1)
                axes.plot(numbers, losses, marks, color=colour, linewidth=1, label=label)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        title = "Training patients" if part == "training" else "Held-out patients"
        axes.set(title=title, xlabel="Epoch", ylabel="Class-balanced cross-entropy")
    legend_below(both[0])
    return figure
