"""The order of the report's tables, figures and paragraphs. A new one is listed here."""

from collections.abc import Iterator
from dataclasses import dataclass

from matplotlib.figure import Figure

from mmrnet.report import curves, diagrams, parts, prose, study, tables
from mmrnet.report.cells import Table
from mmrnet.report.facts import RunFacts
from mmrnet.report.tables import Metrics
from mmrnet.stats.comparisons import grouped_scores
from mmrnet.tables import Predictions


@dataclass(frozen=True)
class Picture:
    """`name` is the stem of the figure's files."""

    name: str
    caption: str
    figure: Figure | None

    def __bool__(self) -> bool:
        return self.figure is not None


Part = str | Table | Picture


def sections(predictions: Predictions, metrics: Metrics, facts: RunFacts) -> dict[str, list[Part]]:
    """Return the parts under each heading. Empty ones are left out of the report."""
    double = tables.double_threshold(metrics)
    card = [list(row) for row in facts.card.items()]
    grouped = grouped_scores(predictions, facts.view_groups)
    return {
        "Accuracy": [
            roc_picture(predictions, metrics),
            tables.accuracy(metrics),
            study.repeats(metrics),
            prose.cut_off_source(metrics, facts) if double else "",
            tables.in_domain(metrics),
            tables.calls(metrics),
            Picture(
                "scores",
                "Patients' scores by class. Any dashed line is the cut-off, any grey stripe the "
                f"uncertain band. A class of over {curves.MAX_DOTS} is shown by as many quantiles.",
                curves.dots(predictions, metrics),
            ),
            tables.prevalence(metrics),
        ],
        "Parts of the model": [
            parts.models(metrics),
            Picture(
                "models",
                "ROC curves of each part of the model, and of the combined model.",
                curves.compared_curves(predictions, grouped, metrics, "models"),
            ),
            parts.odds_ratios(metrics),
        ],
        "With less to go on": [parts.locator(metrics), *parts.situations(metrics)],
        "Double threshold": [prose.band_source(metrics, facts), double, *prose.guarantees(metrics)]
        if double
        else [],
        "Calibration and clinical use": [
            ""
            if metrics["scores_are_probabilities"]
            else "Some scores lie outside 0 to 1, so they are not probabilities, and calibration "
            "and net benefit do not apply. The other figures depend only on their order.",
            Picture(
                "calibration",
                "Calibration in bins of equal size, with 95% intervals, and the decision curve.",
                curves.reliability(metrics),
            ),
            tables.calibration(metrics),
        ],
        "Subgroups": [
            *(
                Picture(f"forest-{number}", "The AUC in each subgroup.", figure)
                for number, figure in enumerate(diagrams.forests(metrics), 1)
            ),
            tables.subgroups(metrics),
            tables.heterogeneity(metrics),
        ],
        "Comparisons": list(_comparisons(predictions, metrics)),
        "Patients": [
            Picture("flow", "The flow of patients.", diagrams.flow(metrics)),
            tables.corrections(metrics),
            study.patients(metrics),
            study.acquisition(metrics),
            *tables.characteristics(metrics),
        ],
        "Sample size": [
            Picture(
                "learning-curve",
                "The AUC in held-out development patients against the number of patients trained "
                "on, with 95% intervals.",
                curves.learning_curve(metrics),
            ),
            study.learning_curve(metrics),
            *study.sample_size(metrics),
        ],
        "Audit": [tables.audit(metrics)],
        "Errors": [tables.worst_errors(metrics)],
        "Model": [
            Table("Model card", "Model card", ["Item", "Description"], card),
            Picture(
                "training",
                "The loss of each network in each epoch. The last epoch is the one used.",
                diagrams.training(facts),
            ),
        ],
        "Methods": [
            *facts.methods,
            prose.statistical_methods(metrics, facts),
            prose.CHECKLIST,
        ],
    }


def roc_picture(predictions: Predictions, metrics: Metrics) -> Picture:
    caption = "ROC and precision-recall curves. A dot marks any cut-off, a dotted line chance."
    if any(len(one["thresholds"]) > 1 for one in metrics["cohorts"].values()):
        caption += " Where patients have different cut-offs, the dot may lie off the curve."
    return Picture("roc", caption, curves.discrimination(predictions, metrics))


def _comparisons(predictions: Predictions, metrics: Metrics) -> Iterator[Part]:
    subjects = {
        "views": "each view, their plain mean and the model's fusion",
        "comparison": "each score",
    }
    for kind, what in subjects.items():
        scores = predictions.with_views() if kind == "views" else predictions.scores
        figure = curves.compared_curves(predictions, scores, metrics, kind)
        yield Picture(kind, f"ROC curves of {what}.", figure)
        yield from tables.side_by_side(metrics, kind)
    yield Picture("matrix", "The AUC of each model in each test cohort.", diagrams.matrix(metrics))
