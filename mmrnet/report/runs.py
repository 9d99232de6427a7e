"""The report on several runs: side by side, in pairs, and pooled."""

from collections.abc import Iterator, Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pandas as pd

from mmrnet.codes import Caution
from mmrnet.report import curves, diagrams, prose
from mmrnet.report.canvas import house_style
from mmrnet.report.cells import Cell, Number, Table, estimate, p_value, percent, quoted_auc
from mmrnet.report.sections import Part, Picture
from mmrnet.report.tables import Metrics
from mmrnet.report.writing import publish

FEW_COHORTS = 5
_GROUNDS = {
    "same-images": "They have the same images.",
    "same-site-and-id": "They have the same ids at the same site.",
    "stated-same": "The user stated it.",
    "other-sites": "They come from different sites.",
    "other-ids": "They have no id in common.",
    "other-labels": "Their ids coincide, but the labels of those ids do not.",
    "stated-different": "The user stated it.",
    "no-sign": "It is assumed, since nothing in their metrics.json suggests otherwise.",
}


@house_style()
def render_runs(
    metrics: dict[str, Any], scores: Mapping[str, pd.DataFrame], folder: Path, *, overwrite: bool
) -> None:
    """Write the report's files. `scores` has the `label` and `probability` of some runs."""
    metrics |= {"summary": [*_summary(metrics)], "exclusions": {}, "notes": []}
    caption = "The AUC of each run, with its 95% interval."
    if metrics["pooled"]:
        caption += " The diamond is the pooled estimate."
    content: dict[str, list[Part]] = {
        "Side by side": [
            *(
                Picture(f"forest-{number}", caption, figure)
                for number, figure in enumerate(diagrams.forests_of_runs(metrics), 1)
            ),
            _side_by_side(metrics),
            Picture("roc", "The ROC curve of each run, in its own patients.", curves.runs(scores)),
        ],
        "Pooled estimate": [_pooled(metrics["pooled"])] if metrics["pooled"] else [],
        "Shared patients": [_paired(metrics), _overlaps(metrics)],
        "Methods": [" ".join(_methods(metrics))],
    }
    title = f"{prose.title(metrics)}, in several runs"
    publish(metrics, content, folder, title=title, kind="runs", overwrite=overwrite)


def _summary(metrics: Metrics) -> Iterator[str]:
    for name, run in metrics["runs"].items():
        auc = quoted_auc(run)
        found = run["note"] or f"The AUC is {auc.main} (95% interval {auc.interval})."
        yield f"{name}: {run['n']:,} scored patients, {run['positives']:,} positive. {found}"
    shared = [pair for pair in metrics["pairs"] if pair["shared"]]
    for pair in shared:
        both = f"{pair['first']} and {pair['second']}"
        if pair["n"] is None:
            yield (
                f"{both} share patients. For a paired test, give both folders that 'train' or "
                "'evaluate' wrote, or put both scores in one table and name each with --score."
            )
        elif test := pair["delong"]:
            yield (
                f"{both} share {test['n']:,} patients. In them, the first AUC minus the second is "
                f"{estimate(test)}." + f" Holm's p: {p_value(test['p_holm'])}." * bool(test["p"])
            )
        else:
            yield f"{both} share {pair['n']:,} patient(s), too few of a class for a paired test."
        if pair["conflicting"]:
            yield f"{both} give different labels to {pair['conflicting']:,}, who are not compared."
    if pooled := metrics["pooled"]:
        yield " ".join(_pooled_sentences(pooled, len(metrics["runs"])))
        if any(pair["grounds"] == "no-sign" for pair in metrics["pairs"]):
            yield "This assumes that no patient is in two cohorts, which metrics.json cannot prove."
    elif shared:
        yield "There is no pooled estimate, because it would count shared patients twice."
    else:
        yield "There is no pooled estimate, because fewer than two cohorts have an AUC."


def _pooled_sentences(pooled: Metrics, given: int) -> Iterator[str]:
    auc, cohorts = estimate(pooled["auc"]), len(pooled["weights"])
    yield f"Pooled over {cohorts} cohorts, the AUC is {auc.main} (95% interval {auc.interval})."
    yield (
        f"I² is {pooled['i2']:.0%} and τ² is {pooled['tau2']:.3f} on the logit scale "
        f"(Cochran's Q: {pooled['q']:.2f}; p: {p_value(pooled['p'])})."
    )
    if pooled["prediction"]:
        yield f"In a further cohort, expect an AUC from {estimate(pooled['prediction']).interval}."
    if cohorts < given:
        yield f"{given - cohorts} cohort(s) without an AUC take no part."
    if cohorts < FEW_COHORTS:
        yield "The interval is wide because a few cohorts say little about how hospitals differ."


def _side_by_side(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = []
    for name, run in metrics["runs"].items():
        calls = Caution.NO_SIGNAL not in run["warning_codes"]
        shares = [percent(run[one] if calls else None) for one in ("sensitivity", "specificity")]
        row = [name, run["cohort"], run["n"], run["positives"], run["refused"], quoted_auc(run)]
        if pooled := metrics["pooled"]:
            row.append(Number(pooled["weights"].get(name), style="percent"))
        rows.append([*row, *shares])
    headers = ["Run", "Cohort", "n", metrics["classes"]["positive"], "No score", "AUC"]
    headers += [*["Weight"] * bool(metrics["pooled"]), "Sensitivity", "Specificity"]
    note = "Each run is judged in its own patients, at its own cut-off."
    if fitted := [name for name, run in metrics["runs"].items() if run["cut_off"]["optimistic"]]:
        note += f" That of {', '.join(fitted)} was fitted on these patients, which is optimistic."
    return Table("Runs", "Accuracy of each run, with 95% intervals", headers, rows, note)


def _pooled(pooled: Metrics) -> Table:
    rows: list[list[Cell]] = [
        ["Cohorts", len(pooled["weights"])],
        ["Pooled AUC, with Hartung and Knapp's interval", estimate(pooled["auc"])],
        ["Pooled AUC, with the normal interval", estimate(pooled["normal"])],
        ["Pooled AUC, with the prediction interval", estimate(pooled["prediction"])],
        ["τ², on the logit scale", Number(pooled["tau2"])],
        ["I²", Number(pooled["i2"], style="percent")],
        ["Cochran's Q", Number(pooled["q"])],
        ["Degrees of freedom", pooled["df"]],
        ["p of Q", p_value(pooled["p"])],
    ]
    note = (
        "Quote the first interval. The normal one is given for comparison with other software, and "
        "is too narrow with few cohorts. The prediction interval is for the true AUC of a further "
        "cohort, and needs three cohorts."
    )
    return Table("Pooled", "Random-effects estimate of the AUC", ["Figure", "Value"], rows, note)


def _paired(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = [
        [
            *(pair["first"], pair["second"], test["n"]),
            *(Number(test["first_auc"]), Number(test["second_auc"]), estimate(test)),
            *(p_value(test["p"]), p_value(test["p_holm"])),
        ]
        for pair in metrics["pairs"]
        if (test := pair["delong"])
    ]
    headers = ["First", "Second", "n", "First AUC", "Second AUC", "Difference", "p", "p, Holm"]
    note = (
        "Each pair is compared in the patients who have a score and the same label in both runs. "
        "There is no test where the two rank the patients alike."
    )
    return Table("Paired", "Paired DeLong tests", headers, rows, note)


def _overlaps(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = [
        [one["first"], one["second"], "yes" if one["shared"] else "no", _GROUNDS[one["grounds"]]]
        for one in metrics["pairs"]
    ]
    headers = ["First", "Second", "Shared patients", "Grounds"]
    return Table("Shared patients", "Which runs have patients in common", headers, rows)


def _methods(metrics: Metrics) -> Iterator[str]:
    yield "Confidence intervals are 95% and tests are two-sided."
    if any(pair["delong"] for pair in metrics["pairs"]):
        yield (
            "Areas under the receiver operating characteristic curve (AUC) were compared in the "
            "patients common to both models by DeLong's paired test, with Holm's correction."
        )
        if any(run["cross_validation"] for run in metrics["runs"].values()):
            yield (
                "Where a model had been cross-validated, the difference was averaged over the "
                "repeats common to both. Its variance was twice DeLong's, because the folds share "
                "training patients, plus the variance of that average."
            )
    if metrics["pooled"]:
        yield (
            "The areas under the receiver operating characteristic curve (AUC) of the cohorts were "
            "pooled on the logit scale in a random-effects meta-analysis, with DeLong's variances "
            "transformed by the delta method. The variance between cohorts (τ²) was estimated by "
            "the method of Paule and Mandel. The interval is that of Hartung and Knapp, with the "
            "variance never below that of the usual random-effects model. Heterogeneity was also "
            "described by Cochran's Q and by I²."
        )
        if any(run["cross_validation"] for run in metrics["runs"].values()):
            yield "DeLong's variance was doubled for a cross-validated cohort."
        if any(run["auc"]["value"] in (0, 1) for run in metrics["runs"].values()):
            yield (
                "An AUC of 0 or 1 was moved by half of one pair of patients and given Newcombe's "
                "variance, so that such a cohort has little weight."
            )
    yield f"The analysis used mmrnet {version('mmrnet')} and SciPy {version('scipy')}."
