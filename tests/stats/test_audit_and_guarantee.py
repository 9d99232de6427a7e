import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

from mmrnet.stats import Targets, fit_calibration
from mmrnet.stats.audit import acquisition_audit, clinical_audit
from mmrnet.stats.guarantee import guaranteed_band, rule_out_cut_off


def clean_cohort(seed, n):
    rng = np.random.default_rng(seed)
    facts = {
        "scanner": rng.choice(list("ABC"), n),
        "slice thickness": rng.choice([1.25, 5], n),
        "site": rng.integers(12, size=n),
        "year": rng.integers(2012, 2021, n),
        "scan length": rng.normal(450, 50, n).round(),
    }
    labels = pd.Series(rng.permutation(n) < 0.25 * n).astype(int)
    scores = pd.Series(special.expit(2 * labels + rng.normal(size=n))).where(rng.random(n) < 0.4)
    return labels, pd.DataFrame(facts).astype(str), scores


@pytest.mark.slow
def test_clean_cohorts_seldom_raise_an_alarm():
    audits = [acquisition_audit(*clean_cohort(seed, [60, 200][seed % 2])) for seed in range(20)]
    alarms = np.mean([any(finding["flagged"] for finding in audit) for audit in audits])
    print(f"false alarms: {alarms:.2f}")
    assert alarms <= 0.1


def test_a_label_that_follows_the_scanner_is_flagged_and_the_model_judged_within_it():
    labels, facts, _ = clean_cohort(2, 200)
    rng = np.random.default_rng(1)
    facts["scanner"] = np.where(labels ^ (rng.random(200) < 0.15), "A", "B")
    shortcut = (facts["scanner"] == "A") + 0.01 * rng.random(200)
    found = {one["check"]: one for one in acquisition_audit(labels, facts, shortcut)}
    assert [name for name in found if found[name]["flagged"]] == ["acquisition", "scanner"]
    pairs = facts.assign(score=shortcut)[labels == 1].merge(
        facts.assign(score=shortcut)[labels == 0], on="scanner"
    )
    assert found["scanner"]["model_auc_within"] == pytest.approx(
        (pairs.score_x > pairs.score_y).mean()
    )


def test_many_small_sites_and_a_middle_run_of_years_are_shortcuts_too():
    numbers = pd.Series(range(600))
    for name, values, labels in (
        ("site", numbers // 10, numbers // 10 % 2),
        ("year", 2018 + numbers % 12, (numbers % 12).between(3, 8).astype(int)),
    ):
        facts, untested = values.astype(str).to_frame(name), pd.Series(np.nan, numbers.index)
        assert all(one["flagged"] for one in acquisition_audit(labels, facts, untested))


def test_images_that_only_repeat_a_clinical_column_are_flagged():
    labels, _, informative = clean_cohort(0, 400)
    age = (60 - 8 * labels + np.random.default_rng(1).normal(0, 8, 400)).round()
    facts = pd.DataFrame({"age": age}).astype(str)
    noise = np.random.default_rng(2).normal(0, 0.3, 400)
    assert clinical_audit(labels, facts, special.expit((56 - age) / 8 + noise))["flagged"]
    assert not clinical_audit(labels, facts, informative)["flagged"]


def test_a_guarantee_of_95_percent_takes_59_positives():
    assert rule_out_cut_off(np.arange(58), 0.95) is None
    assert rule_out_cut_off(np.arange(59), 0.95) == 0
    assert rule_out_cut_off(np.arange(93), 0.95) == 1  # 0.95^93 + 93 × 0.05 × 0.95^92 = 0.04998


@pytest.mark.parametrize("positives", [59, 150])
def test_the_guarantee_holds_through_calibration_on_the_same_patients(positives):
    rng, labels, held = np.random.default_rng(0), np.arange(positives + 100) < positives, []
    for _ in range(1000):
        scores = rng.normal(size=len(labels)) + 1.2 * labels
        calibration = fit_calibration(scores, labels)
        band = guaranteed_band(labels, calibration(scores), Targets())
        low, high = (
            special.logit([band.low, band.high]) - calibration.intercept
        ) / calibration.slope
        held.append([stats.norm.cdf(low - 1.2) <= 0.05, stats.norm.sf(high) <= 0.1])
    print(positives, np.mean(held, axis=0))
    # 1,000 repeats measure a share of 0.95 to within 0.014.
    assert ((np.mean(held, axis=0) > 0.936) & (np.mean(held, axis=0) < 0.995)).all()


def test_no_auc_is_given_within_strata_that_pair_only_a_few_patients():
    labels = pd.Series([1] * 12 + [0] * 12)
    sites = pd.DataFrame({"site": ["A"] * 10 + ["B"] * 4 + ["C"] * 10})
    finding = acquisition_audit(labels, sites, labels.astype(float))[1]
    assert (finding["flagged"], finding["model_auc_within"]) == (True, None)


def test_the_auc_within_strata_comes_with_their_size():
    labels = pd.Series([0, 1] * 10 + [1] * 4)
    sites = pd.DataFrame({"site": ["A"] * 12 + ["B"] * 8 + ["C"] * 4})
    finding = acquisition_audit(
        labels, sites, labels.astype(float).drop([0, 1]).reindex(range(24))
    )[1]
    assert finding["within"] == {"n": 18, "positives": 9, "groups": 2}
    assert "1.00 (18 patients, 9 of them positive, in 2 groups)" in finding["message"]


def test_laboratory_limits_serve_the_clinical_baseline():
    labels = pd.Series([0, 1] * 20)
    cea = ["<0.5", ">100"] * 5 + [f"{1 + n / 10 + 50 * (n % 2):.1f}" for n in range(30)]
    finding = clinical_audit(labels, pd.DataFrame({"CEA": cea}), pd.Series(np.linspace(0, 1, 40)))
    assert finding["auc"]["clinical"] == 1
