"""The tables of a model with several parts: each part alone, the locator, and doing without."""

from collections.abc import Iterator

from mmrnet.report.cells import Cell, Number, Table, estimate, leading_auc, p_value, percent
from mmrnet.report.tables import Metrics, by_column, cohorts_with, doubled

_PROBLEMS = {
    "separation": "Infinite or zero (separation)",
    "collinear": "None (follows from other facts)",
}
_MEDIAN = (
    "Where refusals are counted, a patient without a score has the median probability of the "
    "cohort's other patients in that situation, so that hard cases do not drop out of the AUC."
)


def _against(test: Metrics | None) -> list[Cell]:
    """Return the AUC of the second score of a paired test, the difference, and its p."""
    if not test:
        return [None] * 3
    return [Number(test["second_auc"]), estimate(test), p_value(test["p"])]


def models(metrics: Metrics) -> Table:
    rows: list[list[Cell]] = []
    for name, compared in cohorts_with("models", metrics).items():
        tests = {test["first"]: test for test in compared["delong"]}
        for model, one in compared["scores"].items():
            test = tests.get(model)
            holm = p_value(test["p_holm"]) if test else None
            rows.append([name, model, one["n"], leading_auc(one["auc"]), *_against(test), holm])
    headers = ["Cohort", "Model", "n", "AUC", "Combined, same patients", "Difference"]
    note = (
        "The combined model is the one that answers. Each other row is the mean score of some of "
        "its views, in the patients whose answer used them, and is compared with the combined "
        "model in those same patients by DeLong's paired test. There is no test where the two "
        f"rank the patients alike.{doubled(metrics)}"
    )
    caption = "Each part of the model against the combined model, with 95% intervals"
    return Table("Models", caption, [*headers, "p", "p, Holm"], rows, note)


def odds_ratios(metrics: Metrics) -> Table:
    odds = metrics.get("odds_ratios") or {"n": 0, "positives": 0, "terms": []}

    def ratio(one: Metrics) -> list[Cell]:
        return [_PROBLEMS.get(one["problem"]) or estimate(one, "general"), p_value(one["p"])]

    rows: list[list[Cell]] = [
        [
            one["fact"],
            f"per {one['unit']:g} more"
            if one["unit"]
            else f"{one['level']} against {one['reference']}",
            *ratio(one["alone"]),
            *ratio(one["adjusted"]),
        ]
        for one in odds["terms"]
    ]
    positive = metrics["classes"]["positive"]
    note = (
        f"From unpenalised logistic regression on the {odds['n']:,} development patients who have "
        f"every fact, {odds['positives']:,} of them {positive}. A measurement is in the units of "
        "its column. The model's own clinical view is penalised, so its weights are smaller."
    )
    if any(one["adjusted"]["problem"] == "separation" for one in odds["terms"]):
        note += (
            " Separation means that the facts tell some patients' class without exception, as when "
            "a category has only one class. No finite odds ratio or interval then exists."
        )
    headers = [
        "Fact",
        "Comparison",
        "Odds ratio, alone",
        "p",
        "Odds ratio, adjusted",
        "p, adjusted",
    ]
    return Table(
        "Odds ratios", f"Odds ratios for {positive}, with 95% intervals", headers, rows, note
    )


def locator(metrics: Metrics) -> Table:
    columns: dict[str, dict[str, Cell]] = {
        name: {
            "Patients searched": one["n"],
            "No tumour found": percent(one["none_found"]),
            "Several found": percent(one["several_found"]),
            "Patients with a mask or point": one["hit_rate"]["n"],
            "Hit rate": percent(one["hit_rate"]),
            "Hit rate, where one was found": percent(one["hit_rate_of_single_findings"]),
            "Patients with a mask": one["dice"]["n"],
            "Mean Dice": estimate(one["dice"]),
            "Mean Dice, where one was found": estimate(one["dice_of_single_findings"]),
            "Patients without a score": one["no_score"],
            "Patients without a call": one["no_call"],
            "AUC of those with a score": leading_auc(one["auc"]),
            "AUC, counting refusals": leading_auc(one["auc_with_median"]),
        }
        for name, one in cohorts_with("locator", metrics).items()
    }
    note = (
        "The locator was given no mark here. A hit is a single finding at the marked tumour. "
        f"Finding none or several counts as a miss, with a Dice of 0. {_MEDIAN}"
    )
    return by_column("Locator", "The locator working unaided, with 95% intervals", columns, note)


def situations(metrics: Metrics) -> Iterator[Table]:
    areas: list[list[Cell]] = []
    calls: list[list[Cell]] = []
    for name, found in cohorts_with("situations", metrics).items():
        for code, one in found.items():
            what, n = code.replace("unaided_", "unaided, ").replace("_", " "), one["n"]
            scored = n - one["no_score"]
            areas.append([name, what, scored, leading_auc(one["auc"]), *_against(one["paired"])])
            if 0 < scored < n:
                area, test = leading_auc(one["auc_with_median"]), one["paired_with_median"]
                areas.append([name, f"{what}, counting refusals", n, area, *_against(test)])
            shares = percent(one["sensitivity"]), percent(one["specificity"])
            calls.append([name, what, n, one["no_score"], one["no_call"], *shares])
    yield Table(
        "Situations",
        "The AUC with less to go on, against the same patients' answers as given",
        ["Cohort", "Situation", "n", "AUC", "As given", "Difference", "p"],
        areas,
        "Each row withholds something from the patients who had it, and the model answers as it "
        "would in use. Unaided means without a person's mask or point. The test is DeLong's "
        f"paired test.{doubled(metrics)} {_MEDIAN}",
    )
    yield Table(
        "Situations, calls",
        "Calls with less to go on",
        ["Cohort", "Situation", "n", "No score", "No call", "Sensitivity", "Specificity"],
        calls,
        "Those without a call include those without a score. Sensitivity and specificity are "
        "among the patients who got a call.",
    )
