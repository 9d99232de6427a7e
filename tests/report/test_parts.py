import json

import numpy as np
import openpyxl
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from statsmodels.stats.proportion import proportion_confint

import mmrnet
from mmrnet import load_recipe
from mmrnet.ct.modality import CT
from mmrnet.report import RunFacts, prose
from mmrnet.stats import paired_delong, summarise
from mmrnet.tables import as_predictions, read_table


def summarised(folder, table):
    table.to_csv(folder / "table.csv", index=False)
    cells = read_table(folder / "table.csv")
    return summarise(as_predictions(cells), cells=cells) | {"warning_codes": []}


def test_the_locators_refusals_count_as_misses_and_at_the_median(tmp_path):
    """Patients 0 to 19 have masks, 20 to 29 points, and the last ten no mark."""
    rng, n = np.random.default_rng(0), np.arange(40)
    labels, refused, missed = n % 2, np.isin(n, [0, 1, 2, 21, 35]), np.isin(n, [3, 22])
    given, unaided = rng.random((2, 40)) * 0.7 + 0.3 * labels
    unaided[refused], given[30:] = np.nan, unaided[30:]
    dice = np.where(refused | (n >= 20), np.nan, rng.random(40) * ~missed)
    table = pd.DataFrame({"label": labels, "probability": given}).assign(
        tumour_mark=np.select([n < 20, n < 30, ~refused], ["mask", "point", "locator"], ""),
        unaided_status=np.where(refused, "refused", "ok"),
        unaided_probability=unaided,
        unaided_call=np.select([unaided > 0.6, unaided < 0.5], ["positive", "negative"], "x"),
        unaided_reason_code=np.select([n == 2, refused], ["several-tumours", "no-tumour"], ""),
        unaided_hit=np.where(refused | (n >= 30), np.nan, ~missed),
        unaided_dice=dice,
    )
    metrics = summarised(tmp_path, table)
    cohort = metrics["cohorts"]["all"]
    locator, paired = cohort["locator"], cohort["situations"]["unaided"]
    assert [locator[key]["value"] for key in ("none_found", "several_found")] == [4 / 40, 1 / 40]
    hits = [locator["hit_rate"][key] for key in ("value", "low", "high")]
    assert hits == pytest.approx([24 / 30, *proportion_confint(24, 30, method="wilson")])
    assert locator["dice"]["value"] == pytest.approx(np.nansum(dice) / 20)
    assert locator["dice_of_single_findings"]["value"] == pytest.approx(np.nanmean(dice))
    filled, both = np.where(refused, np.nanmedian(unaided), unaided), ~refused & (n < 30)
    assert locator["auc_with_median"]["value"] == pytest.approx(roc_auc_score(labels, filled))
    undecided = (unaided[:30] >= 0.5) & (unaided[:30] <= 0.6)
    assert (paired["n"], paired["no_score"], paired["no_call"]) == (30, 4, 4 + undecided.sum())
    for key, scores, own in (("paired", unaided, both), ("paired_with_median", filled, n < 30)):
        first, second = (roc_auc_score(labels[own], one[own]) for one in (scores, given))
        assert (paired[key]["value"], paired[key]["second_auc"]) == pytest.approx(
            (first - second, second)
        )
    assert "It hits 24 of the 30 marked tumours." in prose.summary(metrics, RunFacts())[0]


def test_patients_have_their_own_cut_offs_and_none_from_a_variant_without_signal(tmp_path):
    rows = [
        (1, 0.45, 0.4, "positive", ""),
        (1, 0.45, 0.6, "negative", ""),
        (0, 0.5, 0.6, "negative", ""),
        (0, 0.1, 0.4, "negative", ""),
        (0, 0.31, 0.3, "indeterminate", "no-signal"),
        (1, 0.31, 0.3, "indeterminate", "out-of-domain"),
        (1, None, None, "indeterminate", "no-tumour"),
    ]
    table = pd.DataFrame(rows, columns=["label", "probability", "threshold", "call", "reason_code"])
    metrics = summarised(
        tmp_path, table.assign(band_low=table.threshold, band_high=table.threshold)
    )
    cohort = metrics["cohorts"]["all"]
    assert (cohort["n"], cohort["refused"], cohort["without_signal"]) == (6, 1, 2)
    counts = {"tp": 1, "fp": 0, "tn": 2, "fn": 1}
    assert cohort["confusion"] == cohort["double_threshold"]["confusion"] == counts
    assert cohort["double_threshold"]["uncertain"] == 2
    assert "figures leave out 2 patient(s)" in prose.summary(metrics, RunFacts())[0]


@pytest.mark.parametrize(
    ("recipe", "scores", "codes", "is_named"),
    [
        ("ct-quick", np.arange(40) / 40, [], True),
        ("ct-quick", np.arange(40) % 2, ["no-signal"], True),
        ("ct-quick", np.arange(40) % 2, [], False),
        ("ct-tumour", np.arange(40) / 40, ["no-signal"], False),
    ],
)
def test_a_whole_body_run_at_chance_names_the_tumour_recipe(
    tmp_path, recipe, scores, codes, is_named
):
    metrics = summarised(
        tmp_path, pd.DataFrame({"label": np.arange(40) % 2, "probability": scores})
    )
    facts = RunFacts(remedy=CT.remedy(load_recipe(recipe)))
    summary = prose.summary(metrics | {"warning_codes": codes}, facts)
    assert ("--recipe ct-tumour" in summary[-1]) == is_named


def test_a_tumour_run_compares_its_parts_and_its_table_gives_the_same_report(tumour_run, tmp_path):
    metrics = json.loads((tumour_run / "metrics.json").read_bytes())
    again = mmrnet.write_report(tumour_run / "predictions.csv", tmp_path).metrics
    for key in ("summary", "odds_ratios"):
        assert again[key] == metrics[key]
    cohort, table = again["cohorts"]["test"], pd.read_csv(tumour_run / "predictions.csv")
    for key in ("models", "situations", "worst_errors"):
        assert cohort[key] == metrics["cohorts"]["test"][key]
    patterns = {
        "clinical": "clinical",
        "radiomics": ".*radiomics",
        "deep learning": ".*(axial|coronal|sagittal)",
        "deep learning, main phase": "(axial|coronal|sagittal)",
        "deep learning, arterial phase": "arterial-(axial|coronal|sagittal)",
    }
    tests = {test["first"]: test for test in cohort["models"]["delong"]}
    for name, pattern in patterns.items():
        scores = table.filter(regex=f"^view_{pattern}$").mean(axis=1).dropna()
        own = table.loc[scores.index]
        area = cohort["models"]["scores"][name]["auc"]["value"]
        assert area == pytest.approx(roc_auc_score(own["label"], scores))
        assert tests[name]["p"] == paired_delong(own["label"], scores, own["probability"]).p
    sheets = openpyxl.load_workbook(tmp_path / "tables.xlsx").sheetnames
    assert {"Models", "Odds ratios", "Locator", "Situations"} <= {*sheets}


def test_a_withheld_view_is_answered_by_the_variant_that_would_be_served(tumour_run):
    manifest = mmrnet.Model.load(tumour_run).manifest
    table = pd.read_csv(tumour_run / "predictions.csv").dropna(subset="view_clinical")
    assert len(table)
    for row in table.itertuples():
        views = json.loads(row.views)
        del views["clinical"]
        variant = manifest.variant_for(row.tumour_mark, views)
        expected = variant.decision.probability(np.array([[views[n] for n in variant.views]]))
        assert row.without_clinical_facts_probability == pytest.approx(expected[0])
    card = json.loads((tumour_run / "run.json").read_bytes())["facts"]["card"]
    decisions = [text for name, text in card.items() if name.startswith("Decision")]
    for text, variant in zip(decisions, manifest.variants, strict=True):
        assert f"Fitted on {variant.patients} held-out" in text
    assert str(manifest.recipe["ct"]["tumour"]["threshold"]) in card["Locator"]


def test_odds_ratios_are_those_of_the_development_patients(tumour_run):
    odds = json.loads((tumour_run / "metrics.json").read_bytes())["odds_ratios"]
    table = pd.read_csv(tumour_run / "splits.csv").query("split == 'train'")
    age, sex = odds["terms"]
    values = np.column_stack([table["age"] / age["unit"], table["sex"].str.lower() == sex["level"]])
    peer = LogisticRegression(C=np.inf, tol=1e-10).fit(values, table["label"])
    assert odds["n"] == len(table)
    adjusted = [one["adjusted"]["value"] for one in (age, sex)]
    assert adjusted == pytest.approx(np.exp(peer.coef_[0]), rel=1e-3)
