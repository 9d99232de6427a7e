"""Figures of one model's results, month by month."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from mmrnet.report.canvas import COLOURS, GREY, legend_below, panels, shortened
from mmrnet.report.tables import Metrics

_MONTHS_NAMED = 4
_SCANNERS_NAMED = 5


def volume(model: Metrics) -> Figure:
    """Draw the number of studies, and the shares that got no call."""
    months = model["months"].values()
    figure, (counts, shares) = panels(2, legend_rows=3)
    names = {"out_of_domain": "Out of domain", "refused": "Refused"}
    _stack(
        counts,
        {"Within the domain": [month["scores"]["n"] for month in months]}
        | {title: [month[name]["count"] for month in months] for name, title in names.items()},
    )
    counts.set_ylabel("Studies")
    counts.yaxis.set_major_locator(MaxNLocator(integer=True))
    for (name, title), colour in zip(names.items(), COLOURS[1:], strict=False):
        values = np.array([month[name]["value"] for month in months], float)
        shares.plot(values, "o-", markersize=3, color=colour, label=title, clip_on=False)
    shares.set(ylabel="Share of the studies", ylim=(0, max(0.1, shares.get_ylim()[1])))
    shares.yaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    shares.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _finish(list(model["months"]), counts, shares)
    return figure


def drift(model: Metrics) -> Figure | None:
    """Draw each month's scores and scanners beside those of the development cohort."""
    months, development = model["months"].values(), model["development"]
    scanners = model["all"]["acquisition"]["scanner"]["counts"]
    if not (model["all"]["scores"]["n"] or scanners):
        return None
    figure, all_axes = panels(1 + bool(scanners), legend_rows=max(2, min(len(scanners) + 1, 6)))
    scores = all_axes[0]
    q1, median, q3 = (
        np.array([month["scores"][name] for month in months], float)
        for name in ("q1", "median", "q3")
    )
    if (held_out := development["scores"])["median"] is not None:
        label = "Held-out patients"
        scores.axhspan(held_out["q1"], held_out["q3"], color=GREY, alpha=0.2, lw=0, label=label)
        scores.axhline(held_out["median"], color=GREY, linewidth=0.8)
    scores.vlines(range(len(months)), q1, q3)
    scores.plot(median, "o", markersize=3.5, label="Studies of the month")
    scores.set(ylabel="Probability", ylim=(-0.02, 1.02))
    if scanners:
        known = development["acquisition"]["scanner"]
        mixes = [month["acquisition"]["scanner"]["counts"] for month in months]
        _scanners(all_axes[1], mixes, known)
    _finish(list(model["months"]), *all_axes)
    return figure


def _scanners(axes: Axes, mixes: Sequence[Mapping[str, int]], known: Mapping[str, int]) -> None:
    overall = sum(map(Counter, mixes), Counter[str]())
    named = [name for name, _ in overall.most_common(_SCANNERS_NAMED)]
    counts = np.array([[mix.get(name, 0) for name in named] for mix in mixes])
    totals = np.array([sum(mix.values()) for mix in mixes])
    layers = {
        f"{shortened(name, 32)}{' (new)' * (bool(known) and name not in known)}": column
        for name, column in zip(named, counts.T, strict=True)
    }
    if len(overall) > len(named):
        layers["Others"] = totals - counts.sum(axis=1)
    _stack(axes, {name: column / np.maximum(totals, 1) for name, column in layers.items()})
    axes.set(ylabel="Share of the studies", ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _stack(axes: Axes, layers: Mapping[str, Sequence[float] | np.ndarray]) -> None:
    bottom: float | np.ndarray = 0
    for (name, heights), colour in zip(layers.items(), COLOURS, strict=False):
        axes.bar(range(len(heights)), heights, bottom=bottom, color=colour, label=name)
        bottom = bottom + np.asarray(heights)


def _finish(months: Sequence[str], *all_axes: Axes) -> None:
    places = range(0, len(months), math.ceil(len(months) / _MONTHS_NAMED))
    for axes in all_axes:
        axes.set_xticks(places, [months[place] for place in places])
        axes.set(xlim=(-0.7, len(months) - 0.3), xlabel="Month")
    legend_below(*all_axes)
