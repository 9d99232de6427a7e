import json
import math

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import special, stats
from sklearn import metrics as reference

from mmrnet.stats import (
    Analysis,
    Confusion,
    Targets,
    auc,
    double_threshold,
    predictive_values,
    summarise,
)
from mmrnet.tables import as_predictions, read_table


def summary(columns, *, facts=(), scores=(), **analysis):
    table = pd.DataFrame(columns).astype(str).fillna("")
    predictions = as_predictions(table, facts=facts, scores=scores)
    return json.loads(json.dumps(summarise(predictions, Analysis(**analysis)), allow_nan=False))


def cohort(seed=0, n=300):
    rng = np.random.default_rng(seed)
    labels = (rng.random(n) < 0.3).astype(int)
    return {"label": labels, "score": special.expit(rng.normal(size=n) + 1.5 * labels - 1).round(2)}


def test_hinatas_predictions_match_proc(real_data):
    expected = json.loads((real_data / "statistics/expected.json").read_bytes())
    table = read_table(real_data / "statistics/hinata2021_tcga.csv")

    def figures(label, *scores):
        predictions = as_predictions(table, label=label, scores=scores, facts=["gender"])
        return summarise(predictions, Analysis(subgroups={"gender": ()}))["cohorts"]["all"]

    def same_auc(ours, theirs):
        found = [ours["auc"][key] for key in ("value", "variance", "low", "high")]
        wanted = [theirs["auc"], theirs["var_delong"], *theirs["ci95_delong"]]
        assert found == pytest.approx(wanted, abs=1e-8)

    for task in (expected["hinata_tcga"], expected["hinata_tcga_msi"]):
        for score, theirs in task["scores"].items():
            ours, by_gender = figures(task["label"], score), task["by_gender"][score]
            same_auc(ours, theirs)
            youden = min(theirs["youden"], key=lambda one: one["threshold"])
            assert ours["threshold"] == pytest.approx(youden["threshold"], abs=1e-8)
            for name in ("sensitivity", "specificity", "ppv", "npv"):
                wanted = [youden[name]["estimate"], *youden[name]["wilson"]]
                assert list(ours[name].values()) == pytest.approx(wanted, abs=1e-8)
            for level in ("female", "male"):
                same_auc(ours["subgroups"]["gender"][level], by_gender[level])
            for name in ("statistic", "df", "p"):
                wanted = by_gender["unpaired_delong"][name]
                assert ours["heterogeneity"]["gender"][name] == pytest.approx(wanted, abs=1e-6)
    for pair, theirs in expected["hinata_tcga"]["paired_delong"].items():
        (ours,) = figures("label", *pair.split(" vs "))["comparison"]["delong"]
        wanted = [theirs["n"], theirs["statistic"], theirs["p"], *theirs["ci95_difference"]]
        found = [ours[key] for key in ("n", "statistic", "p", "low", "high")]
        assert found == pytest.approx(wanted, abs=1e-8)


@pytest.mark.parametrize("patients", [40, 100, 250, 1000])
@pytest.mark.parametrize(("prevalence", "spread"), [(0.25, 1), (0.5, 1), (0.25, 1.5)])
def test_the_leading_interval_covers(patients, prevalence, spread):
    rng = np.random.default_rng(patients)
    labels = np.arange(patients) < prevalence * patients
    for truth in (0.6, 0.8, 0.9, 0.98):
        shift, covered = stats.norm.ppf(truth) * math.hypot(1, spread), []
        for noise in rng.normal(size=(600, patients)):
            area = auc(labels, np.where(labels, shift + spread * noise, noise))
            lead = area.safe if area.lead == "safe" else area
            covered.append(lead.low <= truth <= lead.high)
        assert np.mean(covered) >= 0.92, truth


def test_precision_f1_and_calibration_match_scikit_learn_and_statsmodels():
    data = cohort()
    labels, scores = data.values()
    ours = summary(data, threshold=0.4)["cohorts"]["all"]
    logits, binomial = special.logit(scores), sm.families.Binomial()
    slope = sm.GLM(labels, sm.add_constant(logits), binomial).fit()
    intercept = sm.GLM(labels, np.ones(len(labels)), binomial, offset=logits).fit()
    calibration = ours["calibration"]
    assert ours["f1"]["value"] == pytest.approx(reference.f1_score(labels, scores >= 0.4))
    assert ours["average_precision"]["value"] == pytest.approx(
        reference.average_precision_score(labels, scores)
    )
    assert calibration["brier"] == pytest.approx(reference.brier_score_loss(labels, scores))
    for name, fit in (("slope", slope), ("intercept", intercept)):
        wanted = [fit.params[-1], *fit.conf_int()[-1]]
        assert list(calibration[name].values()) == pytest.approx(wanted, abs=1e-5)
    counts = ours["confusion"]
    benefit = (counts["tp"] - counts["fp"] * 0.4 / 0.6) / 300
    assert calibration["net_benefit"]["model"][39] == pytest.approx(benefit)


def test_predictive_values_follow_bayes_and_mercaldo():
    ppv, npv = predictive_values(Confusion(tp=80, fn=20, fp=10, tn=90), 0.1)
    assert (ppv.value, npv.value) == pytest.approx((0.08 / 0.17, 0.81 / 0.83))
    reach = 1.959964 * math.sqrt(0.2 / 0.8 / 100 + 0.9 / 0.1 / 100)
    assert (ppv.low, ppv.high) == pytest.approx(
        special.expit(math.log(8 / 9) + np.array([-reach, reach]))
    )


@pytest.mark.parametrize("seed", range(30))
def test_the_band_meets_its_targets_and_no_narrower_one_does(seed):
    labels, scores = cohort(seed, 60).values()
    sensitivity, specificity = np.random.default_rng(seed).choice([0.5, 0.8, 0.95, 1], 2)
    band = double_threshold(
        labels, scores, Targets(sensitivity=sensitivity, specificity=specificity)
    )
    positives, negatives = scores[labels == 1], scores[labels == 0]
    assert (positives >= band.low).mean() >= sensitivity
    assert (negatives < band.high).mean() >= specificity
    if len(inside := scores[(band.low <= scores) & (scores < band.high)]):
        assert (positives > inside.min()).mean() < sensitivity
        assert (negatives < inside.max()).mean() < specificity


def test_cut_offs_are_frozen_from_the_training_cohort():
    data = {
        "split": ["Training"] * 6 + ["external"] * 5,
        "label": [0, 0, 1, 0, 1, 1, 1, 0, 1, 0, 1],
        "score": [1, 2, 3, 4, 5, 6, 2, 1, 3, 5, 6],
    }
    cohorts = summary(data, targets=Targets(sensitivity=1, specificity=1))["cohorts"]
    external, band = cohorts["external"], cohorts["external"]["double_threshold"]
    assert (external["threshold"], band["bands"]) == (2.5, [[2.5, 4.5]])
    assert [one["cut_off"]["optimistic"] for one in cohorts.values()] == [True, False]
    assert band["confusion"] == {"tp": 1, "fp": 1, "tn": 1, "fn": 1}
    found = [band[name]["value"] for name in ("decided", "sensitivity", "positives_ruled_out")]
    assert found == pytest.approx([4 / 5, 1 / 2, 1 / 3])


def test_repeated_rows_are_one_patient_and_one_id_at_two_sites_is_two():
    data = {
        "Patient ID": ["7", "7", "007", "7", "8", "8", "9"],
        "site": ["A", "A", "A", "B", "A", "A", "A"],
        "label": [1, 1, 0, 0, 0, 1, None],
        "score": [0.1, 0.7, 0.3, 0.5, 0.9, 0.9, 0.9],
    }
    ours = summary(data)["cohorts"]["all"]
    assert (ours["n"], ours["auc"]["value"]) == (3, 0.5)  # 0.4 against 0.3 and 0.5.


def test_subgroups_their_tests_and_the_characteristics_match_scipy():
    data, rng = cohort(), np.random.default_rng(1)
    data |= {
        "age": rng.normal(60, 10, 300).round(1),
        "cea": rng.lognormal(size=300).round(2),
        "stage": rng.choice(["T2", "T3", "t3 ", "T4", ""], 300),
        "rare": ["yes"] * 4 + ["no"] * 296,
    }
    columns = ["age", "cea", "stage", "rare"]
    ours = summary(
        data, facts=columns, subgroups={"age": (), "cea": (1, 2), "stage": (), "rare": ()}
    )
    figures, labels = ours["cohorts"]["all"], data["label"]
    levels, tests = figures["subgroups"], figures["heterogeneity"]
    young = data["age"] <= np.median(data["age"])
    assert next(iter(levels["age"].values()))["auc"]["value"] == pytest.approx(
        reference.roc_auc_score(labels[young], data["score"][young])
    )
    assert list(levels["cea"]) == ["≤ 1", "> 1 to 2", "> 2"]
    assert [name.strip().upper() for name in levels["stage"]] == ["T2", "T3", "T4", "(MISSING)"]
    assert (levels["rare"]["yes"]["auc"]["value"], tests["rare"]["p"]) == (None, None)
    areas = np.array(
        [[one["auc"]["value"], one["auc"]["variance"]] for one in levels["cea"].values()]
    )
    assert tests["cea"]["statistic"] == pytest.approx(sm.stats.combine_effects(*areas.T).q)
    lowest = min((test for test in tests.values() if test["p"]), key=lambda test: test["p"])
    assert lowest["p_holm"] == pytest.approx(min(1, 3 * lowest["p"]))

    def classes(name):
        return data[name][labels == 0], data[name][labels == 1]

    stage = pd.Series(data["stage"]).str.strip().str.upper().replace("", None)
    wanted = {
        "age": stats.ttest_ind(*classes("age")),
        "cea": stats.mannwhitneyu(*classes("cea")),
        "stage": stats.chi2_contingency(pd.crosstab(stage, labels)),
        "rare": stats.fisher_exact(pd.crosstab(np.array(data["rare"]), labels)),
    }
    for name, test in wanted.items():
        assert ours["characteristics"]["all"]["columns"][name]["p"] == pytest.approx(test.pvalue)


def test_least_significant_differences_match_a_regression_on_the_folds():
    data, rng = cohort(), np.random.default_rng(2)
    data |= {
        name: data["score"] + noise * rng.normal(size=300) for name, noise in (("b", 0.2), ("c", 1))
    }
    data["fold"] = np.arange(300) % 5
    frame, names = pd.DataFrame(data), ["score", "b", "c"]
    lsd = summary(data, scores=names)["cohorts"]["all"]["comparison"]["folds"]["lsd"]
    areas = [
        reference.roc_auc_score(f["label"], f[n]) for n in names for _, f in frame.groupby("fold")
    ]
    fit = sm.OLS(areas, sm.add_constant(np.repeat(np.eye(3)[:, 1:], 5, axis=0))).fit()
    assert lsd["p"] == pytest.approx(fit.f_pvalue)
    assert [pair["p"] for pair in lsd["pairs"][:2]] == pytest.approx(fit.pvalues[1:])
