"""Figures of the scores themselves: ROC, precision-recall, dots, calibration and net benefit."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmrnet.report.canvas import GREY, GUIDE, legend_below, panels, shortened
from mmrnet.report.cells import Number, quoted_auc
from mmrnet.report.tables import Metrics, class_names, cohort_name, cohorts_with
from mmrnet.stats import roc_counts
from mmrnet.tables import Predictions

MAX_CURVE_POINTS = 1500
MAX_DOTS = 400
_UNIT = (-0.02, 1.02)


def _scored(
    predictions: Predictions, metrics: Metrics
) -> Iterator[tuple[str, Metrics, np.ndarray, np.ndarray]]:
    """Yield each cohort's name, figures, labels and main scores."""
    patients, scores = predictions.patients, predictions.scores.iloc[:, 0]
    for name, cohort in metrics["cohorts"].items():
        own = (patients["split"] == name) & scores.notna()
        labels = patients["label"][own].to_numpy()
        yield cohort_name(name, metrics), cohort, labels, scores[own].to_numpy()


def _thinned(values: np.ndarray, most: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(len(values), most)).round().astype(int)]


def _draw_roc(axes: Axes, labels: np.ndarray, scores: np.ndarray, name: str) -> object:
    _, tp, fp = roc_counts(labels, scores)
    x, y = (_thinned(np.append(0, count / count[-1]), MAX_CURVE_POINTS) for count in (fp, tp))
    return axes.plot(x, y, label=name)[0].get_color()


def _frame_roc(axes: Axes) -> None:
    axes.plot([0, 1], [0, 1], **GUIDE)
    axes.set(xlim=_UNIT, ylim=_UNIT, xlabel="1 − specificity", ylabel="Sensitivity")


def discrimination(predictions: Predictions, metrics: Metrics) -> Figure | None:
    cohorts = [one for one in _scored(predictions, metrics) if not one[1]["note"]]
    if not cohorts:
        return None
    figure, (roc, recall) = panels(2, legend_rows=len(cohorts))
    for name, cohort, labels, scores in cohorts:
        name = shortened(name)
        area = f"AUC {quoted_auc(cohort)}"
        if len(cohort.get("cross_validation", {}).get("repeats", ())) > 1:
            area = f"AUC {Number(cohort['auc']['value'])} in the first repeat"
        colour = _draw_roc(roc, labels, scores, f"{name}: {area}")
        if None not in (cohort["specificity"]["value"], cohort["sensitivity"]["value"]):
            point = 1 - cohort["specificity"]["value"], cohort["sensitivity"]["value"]
            roc.plot(*point, "o", color=colour)
        _, tp, fp = roc_counts(labels, scores)
        x, y = (_thinned(one, MAX_CURVE_POINTS) for one in (tp / tp[-1], tp / (tp + fp)))
        average = Number(cohort["average_precision"]["value"])
        label = f"{name}: average precision {average}"
        recall.step(np.append(0, x), np.append(y[0], y), where="pre", color=colour, label=label)
        recall.axhline(labels.mean(), color=colour, linestyle=":", linewidth=0.8)
    _frame_roc(roc)
    recall.set(xlim=_UNIT, ylim=_UNIT, xlabel="Recall (sensitivity)", ylabel="Precision (PPV)")
    legend_below(roc, recall)
    return figure


def compared_curves(
    predictions: Predictions, scores: pd.DataFrame, metrics: Metrics, kind: str
) -> Figure | None:
    """Draw, for each cohort, the ROC curves of the scores that its figures compare as `kind`."""
    cohorts = {
        name: one[kind]
        for name, one in metrics["cohorts"].items()
        if one.get(kind) and not one["note"]
    }
    if scores.shape[1] < 2 or not cohorts:
        return None
    figure, all_axes = panels(len(cohorts), legend_rows=scores.shape[1])
    for axes, (name, compared) in zip(all_axes, cohorts.items(), strict=True):
        own = predictions.patients[predictions.patients["split"] == name]
        for score, figures in compared["scores"].items():
            values = scores[score][own.index].dropna()
            if figures["auc"]["value"] is None:
                axes.plot([], [])  # Each score keeps its colour in every panel.
                continue
            label = f"{shortened(score, 36)}: AUC {Number(figures['auc']['value'])}"
            _draw_roc(axes, own["label"][values.index].to_numpy(), values.to_numpy(), label)
        _frame_roc(axes)
        axes.set_title(shortened(cohort_name(name, metrics)))
    legend_below(*all_axes)
    return figure


def runs(scores: Mapping[str, pd.DataFrame]) -> Figure | None:
    """Draw the ROC curve of each named table of `label` and `probability`."""
    drawn = {name: rows for name, rows in scores.items() if rows["label"].nunique() == 2}
    if len(drawn) < 2:
        return None
    figure, (axes,) = panels(1, legend_rows=len(drawn))
    for name, rows in drawn.items():
        _draw_roc(axes, rows["label"].to_numpy(), rows["probability"].to_numpy(), shortened(name))
    _frame_roc(axes)
    legend_below(axes)
    return figure


def dots(predictions: Predictions, metrics: Metrics) -> Figure | None:
    cohorts = [one for one in _scored(predictions, metrics) if one[1]["n"]]
    if not cohorts:
        return None
    figure, all_axes = panels(len(cohorts))
    classes = [shortened(name) for name in class_names(metrics)]
    rng = np.random.default_rng(0)
    for axes, (name, cohort, labels, scores) in zip(all_axes, cohorts, strict=True):
        for label in (0, 1):
            shown = _thinned(np.sort(scores[labels == label]), MAX_DOTS)
            across = label + rng.uniform(-0.28, 0.28, len(shown))
            axes.plot(across, shown, "o", markersize=3, markeredgewidth=0, alpha=0.75)
        for threshold in _thinned(np.array(cohort["thresholds"]), 10):
            axes.axhline(threshold, color="black", linestyle="--", linewidth=0.8)
        if len(bands := cohort["double_threshold"]["bands"]) == 1:
            axes.axhspan(*bands[0], color=GREY, alpha=0.18, linewidth=0)
        axes.set_xticks([0, 1], classes)
        axes.set(title=shortened(name), ylabel=shortened(metrics["score"]), xlim=(-0.6, 1.6))
    return figure


def reliability(metrics: Metrics) -> Figure | None:
    cohorts = cohorts_with("calibration", metrics)
    if not cohorts:
        return None
    figure, (curve, benefit) = panels(2, legend_rows=len(cohorts) + 1)
    top = 0.02
    for name, one in cohorts.items():
        label = shortened(name)
        predicted = [part["predicted"] for part in one["curve"]]
        observed, low, high = np.array([[*part["observed"].values()] for part in one["curve"]]).T
        colour = curve.plot(predicted, observed, "o-", markersize=4, label=label)[0].get_color()
        curve.vlines(predicted, low, high, color=colour, linewidth=0.8)
        net = one["net_benefit"]
        benefit.plot(net["threshold"], net["model"], color=colour, label=label)
        benefit.plot(net["threshold"], net["all"], color=colour, linestyle="--", linewidth=0.8)
        top = max(top, *net["all"], *net["model"])
    curve.plot([0, 1], [0, 1], **GUIDE, label="perfect calibration")
    curve.set(xlim=_UNIT, ylim=_UNIT, xlabel="Predicted probability", ylabel="Observed share")
    benefit.plot([], [], "--", color=GREY, linewidth=0.8, label="calling everyone positive")
    benefit.axhline(0, color="black", linewidth=0.8)
    benefit.set(xlim=(0, 1), ylim=(-top / 4, top * 1.1))
    benefit.set(xlabel="Threshold probability", ylabel="Net benefit")
    legend_below(curve, benefit)
    return figure


def learning_curve(metrics: Metrics) -> Figure | None:
    points = metrics.get("learning_curve", ())
    if len(points) < 2:
        return None
    figure, (axes,) = panels(1)
    sizes = [one["patients"] for one in points]
    areas, low, high = ([one["auc"][end] for one in points] for end in ("value", "low", "high"))
    axes.fill_between(sizes, low, high, alpha=0.18, linewidth=0)
    axes.plot(sizes, areas, "o-", markersize=4)
    axes.axhline(0.5, **GUIDE)
    axes.set(xlim=(0, None), ylim=(None, 1.01), xlabel="Patients trained on", ylabel="AUC")
    return figure
