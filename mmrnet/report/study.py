"""The tables about the study itself: its patients, their images, and how many it takes."""

from collections.abc import Iterator

from mmrnet.report.cells import Cell, Number, Table, estimate, p_value
from mmrnet.report.tables import Metrics, class_names, cohorts_with, described
from mmrnet.tables import TRAIN


def patients(metrics: Metrics) -> Table:
    whole = metrics["patients"]
    counts = [one["n"] for one in metrics["characteristics"].values()]
    by_class = dict(zip(class_names(metrics), zip(*counts, strict=True), strict=True))
    label = whole["label"] | {
        "levels": {name: [sum(own), *own] for name, own in reversed(by_class.items())}
    }
    target = metrics["classes"]["target"]
    columns = {f"{target} status" if target else "Reference standard": label, **whole["columns"]}
    note = (
        "Counts are given with their share of the column. The tests compare the cohorts, and "
        "missing values take no part in them."
    )
    return _by_cohort("Patients", "The patients of all cohorts", whole, columns, note, tests=True)


def acquisition(metrics: Metrics) -> Table:
    whole = metrics.get("acquisition") or {"cohorts": [], "n": [], "columns": {}}
    note = "Each scan or set of slides that was used counts once."
    if unknown := whole.get("unknown"):
        note += f" Not recorded for any of them: {'; '.join(unknown)}."
    caption = "How the images were acquired"
    return _by_cohort("Acquisition", caption, whole, whole["columns"], note, tests=False)


def _by_cohort(
    name: str, caption: str, whole: Metrics, columns: Metrics, note: str, *, tests: bool
) -> Table:
    """Lay out figures whose first group is everyone, and whose others are the cohorts."""
    cohorts = ["development" if one == TRAIN else one for one in whole["cohorts"]]
    has_several = len(cohorts) > 1
    shown = slice(None if has_several else 1)
    groups = [f"{who} (n = {n:,})" for who, n in zip(["All", *cohorts], whole["n"], strict=False)]
    rows: list[list[Cell]] = []
    for column, one in columns.items():
        for place, (level, cells) in enumerate(described(one, whole["n"]).items()):
            test: list[Cell] = ["", ""] if place else [one.get("test"), p_value(one.get("p"))]
            rows.append([column, level, *cells[shown], *test * (tests and has_several)])
    headers = ["Characteristic", "Level", *groups[shown], *["Test", "p"] * (tests and has_several)]
    return Table(name, caption, headers, rows, note if has_several or not tests else "")


def repeats(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = []
    for name, one in cohorts_with("cross_validation", metrics).items():
        if len(one["repeats"]) > 1:
            rows += [[name, str(n), Number(area)] for n, area in enumerate(one["repeats"], 1)]
            rows.append([name, "mean", estimate(one)])
    note = (
        "Each repeat tests every patient once, in other folds. The interval is that of the mean. "
        "All other tables and figures show the first repeat."
    )
    caption = "Repeated cross-validation"
    return Table("Repeats", caption, ["Cohort", "Repeat", "AUC"], rows, note)


def learning_curve(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = [
        [one["patients"], one["positives"], estimate(one["auc"])]
        for one in metrics.get("learning_curve", ())
    ]
    headers = ["Patients trained on", f"Of whom {metrics['classes']['positive']}", "AUC"]
    note = (
        "Every row is measured in the same held-out development patients, on the mean of the "
        "views' scores. No test cohort takes part. A curve that still rises at its end suggests "
        "that more patients would help."
    )
    return Table("Learning curve", "Learning curve, with 95% intervals", headers, rows, note)


def sample_size(metrics: Metrics) -> Iterator[Table]:
    figures = ("auc", "sensitivity", "specificity")
    rows: list[list[Cell]] = [
        [name, f"± {one['precision']:g}", *(one[figure] for figure in figures)]
        for name, cohort in metrics["cohorts"].items()
        for one in cohort.get("sample_size", ())
    ]
    if any(any(row[2:]) for row in rows):
        yield Table(
            "Sample size",
            "Test patients needed for a wanted precision",
            ["Planned from", "Precision", "For the AUC", "For sensitivity", "For specificity"],
            rows,
            "The precision is half the width of the 95% interval. The numbers are of all patients "
            "with a score, and assume that the cohort's prevalence and accuracy are the true ones. "
            "None is given for a figure that is undefined, or exactly 0 or 1.",
        )
