"""The report's tables: a function for each, from the metrics to a `Table`.

A table appears once `sections.py` lists it, unless it has no rows.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from mmrnet.report.cells import (
    Cell,
    Number,
    Table,
    cut_off,
    estimate,
    leading_auc,
    p_value,
    percent,
    quoted_auc,
)
from mmrnet.stats.cut_offs import CutOffSource

Metrics = Mapping[str, Any]

_FIGURES = {
    "sensitivity": "Sensitivity",
    "specificity": "Specificity",
    "accuracy": "Accuracy",
    "ppv": "PPV",
    "npv": "NPV",
    "f1": "F1",
}
_SOURCES = {
    CutOffSource.GIVEN: "Given by the user",
    CutOffSource.TABLE: "Frozen beforehand",
    CutOffSource.DEVELOPMENT: "Fitted on the training cohort",
    CutOffSource.SAME_PATIENTS: "Fitted on these patients",
}


def cohort_name(name: str, metrics: Metrics) -> str:
    """Return a cohort's name, marked if its patients were used for training."""
    return f"{name} (apparent)" if metrics["cohorts"].get(name, {}).get("apparent") else name


def _cohorts(metrics: Metrics) -> Iterator[tuple[str, Metrics]]:
    return ((cohort_name(name, metrics), cohort) for name, cohort in metrics["cohorts"].items())


def cohorts_with(key: str, metrics: Metrics) -> dict[str, Metrics]:
    """Return one part of each cohort's figures, for the cohorts that have it."""
    return {name: cohort[key] for name, cohort in _cohorts(metrics) if cohort.get(key)}


def class_names(metrics: Metrics) -> tuple[str, str]:
    """Return the names of the labels 0 and 1."""
    return metrics["classes"]["negative"], metrics["classes"]["positive"]


def _source(rule: Metrics) -> str:
    return _SOURCES[rule["source"]] + ": optimistic" * rule["optimistic"]


def by_column(
    name: str, caption: str, columns: Mapping[str, Mapping[str, Cell]], note: str
) -> Table:
    """Make a table with a column for each cohort, which suits many figures of few cohorts."""
    rows = [
        [row, *(one[row] for one in columns.values())] for row in next(iter(columns.values()), ())
    ]
    return Table(name, caption, ["Figure", *columns], rows, note)


def accuracy(metrics: Metrics) -> Table:
    columns: dict[str, dict[str, Cell]] = {}
    is_refitted = bool(cohorts_with("cross_validation", metrics))
    any_safe = any(one["auc"].get("lead") == "safe" for _, one in _cohorts(metrics))
    for name, cohort in _cohorts(metrics):
        auc = cohort["auc"]
        columns[name] = {
            "Patients scored": cohort["n"],
            f"Of whom {metrics['classes']['positive']}": cohort["positives"],
            "AUC": quoted_auc(cohort),
            **({"AUC, with DeLong's interval": estimate(auc)} if any_safe or is_refitted else {}),
            "Average precision": estimate(cohort["average_precision"]),
            "Cut-off": cut_off(cohort["thresholds"]),
            "Source of the cut-off": _source(cohort["cut_off"]) if cohort["thresholds"] else None,
            **{title: percent(cohort[figure]) for figure, title in _FIGURES.items()},
        }
    safe = (
        "DeLong's interval is too narrow with few patients or an AUC near 1, so there the AUC has "
        "Newcombe's score interval. "
    )
    note = (safe if any_safe else "The AUC has DeLong's interval. " * (not is_refitted)) + (
        "A score at or above the cut-off is positive; every scored patient is counted here."
        if cohorts_with("thresholds", metrics)
        else "There is no cut-off, so there are no figures that depend on one."
    )
    if cohorts_with("without_signal", metrics):
        note = note.replace("every scored patient", "every scored patient who has a cut-off")
    if is_refitted:
        note += (
            " In cross-validation each patient also trains the models that test the others. There "
            "the row 'AUC' is the mean of any repeats, and its interval allows for this. The other "
            "intervals do not, and may be too narrow."
        )
    return by_column("Accuracy", "Accuracy, with 95% intervals", columns, note)


def in_domain(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = [
        [
            *(name, cohort["out_of_domain"], one["n"], leading_auc(one["auc"])),
            *(percent(one[figure]) for figure in ("sensitivity", "specificity")),
        ]
        for name, cohort in _cohorts(metrics)
        if (one := cohort["in_domain"])
    ]
    headers = ["Cohort", "Out of domain", "Others", "AUC", "Sensitivity", "Specificity"]
    return Table("In domain", "Accuracy without the cases that the gate stops", headers, rows)


def audit(metrics: Metrics) -> Table:
    rows = [
        [one["check"], "yes" if one["flagged"] else "no", one["message"]]
        for one in metrics["audit"]
    ]
    note = "Facts are cross-validated over all patients, and numbers are cut into six bins."
    headers = ["Check", "Flagged", "Finding"]
    return Table("Audit", "Checks for shortcuts and leaks", headers, rows, note)


def calls(metrics: Metrics) -> Table:
    classes = metrics["classes"]
    rows = [
        [name, classes[truth], *counts.values()]
        for name, cohort in _cohorts(metrics)
        for truth, counts in cohort["calls"].items()
    ]
    called = [f"Called {classes[side]}" for side in ("positive", "negative")]
    headers = ["Cohort", "Reference", *called, "Indeterminate", "Failed"]
    note = "A failed case has no score, for instance because its images could not be read."
    if cohorts_with("locator", metrics):
        note += " So has one without a mark, in which the locator found no tumour or several."
    return Table("Calls", "Calls against the reference standard", headers, rows, note)


def prevalence(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = [
        [name, Number(one["prevalence"], style="percent"), percent(one["ppv"]), percent(one["npv"])]
        for name, cohort in _cohorts(metrics)
        for one in cohort["at_prevalence"]
    ]
    note = "These assume that sensitivity and specificity carry over to the other population."
    headers = ["Cohort", "Prevalence", "PPV", "NPV"]
    return Table("Prevalence", "Predictive values at other prevalences", headers, rows, note)


def double_threshold(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = []
    sources = []
    for name, cohort in _cohorts(metrics):
        whole = cohort["double_threshold"]
        if not whole["bands"]:
            continue
        sources.append(f"{name}: {_source(whole).lower()}")
        for level, one in {"": whole, **whole["levels"]}.items():
            figures = ("decided", "sensitivity", "specificity", "positives_ruled_out")
            shares = [percent(one[figure]) for figure in figures]
            ends = [cut_off([band[end] for band in one["bands"]]) for end in (0, 1)]
            group = f"{name}, {level}" if level else name
            rows.append([group, one["n"], *ends, one["uncertain"], *shares])
    headers = [
        *("Patients", "n", "Lower cut-off", "Upper cut-off", "Uncertain", "Screening rate"),
        *("Sensitivity, decided", "Specificity, decided", "All positives ruled out"),
    ]
    note = (
        "The screening rate is the share who get a call. Figures among the decided leave out the "
        "hard cases, so they cannot be compared with a single cut-off's. A level with too few "
        f"patients to fit on has no band, and is uncertain. Cut-offs of {'; '.join(sources)}."
    )
    return Table("Double threshold", "Two cut-offs with an uncertain band", headers, rows, note)


def calibration(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = []
    for name, one in cohorts_with("calibration", metrics).items():
        scores = Number(one["brier"]), Number(one["brier_of_prevalence"])
        rows.append([name, estimate(one["slope"]), estimate(one["intercept"]), *scores])
    headers = ["Cohort", "Slope", "Intercept", "Brier score", "Brier score of the prevalence"]
    note = (
        "Ideal values are a slope of 1, an intercept of 0 and a low Brier score. The slope is "
        "undefined where the scores separate the classes perfectly or do not vary."
    )
    return Table("Calibration", "Calibration", headers, rows, note)


def subgroups(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = [
        [
            *(name, column, level, one["n"], one["positives"]),
            leading_auc(one["auc"]) if not one["note"] else why_no_auc(one),
            *(percent(one[figure]) for figure in ("sensitivity", "specificity", "accuracy")),
        ]
        for name, cohort in _cohorts(metrics)
        for column, levels in cohort["subgroups"].items()
        for level, one in levels.items()
    ]
    headers = [
        *("Cohort", "Column", "Level", "n", metrics["classes"]["positive"]),
        *("AUC", "Sensitivity", "Specificity", "Accuracy"),
    ]
    note = "Each level is judged at its cohort's cut-off. An AUC needs five patients of each class."
    return Table("Subgroups", "Accuracy in subgroups", headers, rows, note)


def why_no_auc(level: Metrics) -> str:
    if not level["n"]:
        return "no scores"
    return "too few patients" if level["positives"] and level["negatives"] else "one class"


def heterogeneity(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = [
        [name, column, one["test"] or one["note"], p_value(one["p"]), p_value(one["p_holm"])]
        for name, cohort in _cohorts(metrics)
        for column, one in cohort["heterogeneity"].items()
    ]
    headers = ["Cohort", "Column", "Test", "p", "p, Holm"]
    note = "Missing values take no part. A large p does not show that the levels are alike."
    return Table("Heterogeneity", "Whether the AUC differs between levels", headers, rows, note)


def doubled(metrics: Metrics) -> str:
    """Return a sentence to follow the note on a paired test, if a cohort was cross-validated."""
    text = " In a cross-validation, DeLong's variance is doubled."
    return text if cohorts_with("cross_validation", metrics) else ""


def side_by_side(metrics: Metrics, kind: str) -> Iterator[Table]:
    """Yield the tables that compare the `views` with their fusion, or the table's scores."""
    title = "Views" if kind == "views" else "Scores"
    compared = cohorts_with(kind, metrics)
    if any(len(one["scores"]) > 1 for one in compared.values()):
        columns = {
            name: {score: leading_auc(own["auc"]) for score, own in one["scores"].items()}
            for name, one in compared.items()
        }
        what = "each view and of their fusion" if kind == "views" else "each score in each cohort"
        yield by_column(title, f"AUC of {what}", columns, "")

    def pair(name: str, test: Metrics) -> list[Cell]:
        return [name, f"{test['first']} − {test['second']}", estimate(test), p_value(test["p"])]

    headers = ["Cohort", "Pair", "Difference in AUC", "p"]
    yield Table(
        f"{title}, DeLong",
        "Paired DeLong tests",
        [*headers, "p, Holm", "n"],
        [
            [*pair(name, test), p_value(test["p_holm"]), test["n"]]
            for name, one in compared.items()
            for test in one.get("cross_validation", one["delong"])
        ],
        "Each pair is compared on the patients who have both scores. There is no test where the "
        f"two rank the patients alike.{doubled(metrics)}",
    )
    folded = {name: one["folds"] for name, one in compared.items() if one["folds"]}
    if kind == "views" or not cohorts_with("views", metrics):
        yield Table(
            f"{title}, folds",
            "AUC in each fold",
            ["Cohort", "Fold", *next(iter(compared.values()), {"scores": ()})["scores"]],
            [
                [name, fold, *map(Number, areas.values())]
                for name, folds in folded.items()
                for fold, areas in folds["auc"].items()
            ],
        )
    tested = {name: folds["lsd"] for name, folds in folded.items() if folds["lsd"]}
    overall = "; ".join(f"{name}: {p_value(one['p'])}" for name, one in tested.items())
    yield Table(
        f"{title}, LSD",
        "Fisher's least significant difference over folds",
        headers,
        [pair(name, test) for name, one in tested.items() for test in one["pairs"]],
        f"Read the pairs only if the analysis of variance's p is small ({overall}). Folds share "
        "training patients, so this test is approximate.",
    )


def characteristics(metrics: Metrics) -> Iterator[Table]:
    for number, (name, cohort) in enumerate(metrics["characteristics"].items(), 1):
        rows: list[list[Cell]] = []
        for column, one in cohort["columns"].items():
            for place, (level, cells) in enumerate(described(one, cohort["n"]).items()):
                test: list[Cell] = ["", ""] if place else [one["test"], p_value(one["p"])]
                rows.append([column, level, *cells, *test])
        sides = zip(class_names(metrics), cohort["n"], strict=True)
        headers = ["Column", "Level", *(f"{side} (n = {n})" for side, n in sides), "Test", "p"]
        caption = f"Characteristics of the {name} cohort, by class"
        yield Table(f"Patients {number}", caption, headers, rows)


def described(column: Metrics, sizes: list[int]) -> dict[str, list[Cell]]:
    """Return the rows of one characteristic, with a cell for each of the groups of these sizes."""

    def shares(counts: list[int]) -> list[Cell]:
        return [
            f"{n} ({n / size:.1%})" if size else None for n, size in zip(counts, sizes, strict=True)
        ]

    if "levels" in column:
        return {level: shares(counts) for level, counts in column["levels"].items()}
    normal = column.get("test") in ("t", "ANOVA")
    form = "{mean:.4g} ± {sd:.3g}" if normal else "{median:.4g} ({q1:.4g} to {q3:.4g})"
    cells: list[Cell] = [one and form.format(**one) for one in column["numbers"]]
    missing = {"(missing)": shares(column["missing"])} if any(column["missing"]) else {}
    return {"mean ± SD" if normal else "median (IQR)": cells, **missing}


def worst_errors(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = []
    for name, cohort in _cohorts(metrics):
        for one in cohort["worst_errors"]:
            figures = cut_off([one["score"]]), cut_off([one["threshold"]])
            rows.append([name, one["row"], class_names(metrics)[one["label"]], *figures])
    headers = ["Cohort", "Row", "Reference", "Score", "Cut-off"]
    note = "A row number is that of the table of predictions, as a spreadsheet shows it."
    return Table("Worst errors", "The errors furthest from the cut-off", headers, rows, note)


def corrections(metrics: Metrics) -> Table:
    names = {
        "series": "Studies with another series chosen",
        "point": "Studies with the tumour placed by hand",
        "proposal": "Studies with a model's proposal for the tumour accepted",
        "excluded": "Studies excluded",
        "checked": "Studies checked and left as they were",
        "after_scores": "Patients corrected or excluded after their test scores were known",
        "outdated": "Clicks not applied, because the table has a newer mask or point",
        "unmatched": "Corrections not applied, because they match no row of the table",
    }
    counts = metrics.get("corrections", {})
    rows: list[list[Cell]] = [
        [text, counts[kind]] for kind, text in names.items() if kind in counts
    ]
    return Table("Corrections", "Corrections made in review", ["Correction", "Count"], rows)


def flow(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = [
        *([f"Excluded: {reason}", count] for reason, count in metrics["exclusions"].items()),
        *([f"Cohort {name}", sum(one["n"])] for name, one in metrics["characteristics"].items()),
    ]
    if unread := metrics.get("development_without_reading"):
        rows.append(["Development patients in whom no single tumour was found", unread])
    return Table("Flow", "Flow of patients", ["Group", "Patients"], rows)
