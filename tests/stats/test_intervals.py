import runpy
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, logit
from scipy.stats import norm, t
from sklearn.metrics import roc_auc_score
from statsmodels.stats.meta_analysis import combine_effects
from statsmodels.stats.proportion import proportion_confint

from mmrnet.stats import (
    CohortAuc,
    auc,
    cross_validated_auc,
    patients_for_auc,
    patients_for_proportion,
    pool_aucs,
)
from mmrnet.stats.checksums import are_alike, images_checksum

SIMULATIONS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/intervals.py"))


@pytest.mark.parametrize(
    "areas", [(0.6, 0.9), (0.65, 0.8, 0.92), (0.7, 0.74, 0.81, 0.9, 0.66), (0.8, 0.801, 0.79)]
)
def test_the_pooled_auc_is_that_of_statsmodels(areas):
    areas, variances = np.array(areas), np.linspace(4e-4, 3e-3, len(areas))
    ours = pool_aucs([CohortAuc(*one, 50, 150) for one in zip(areas, variances, strict=True)])
    theirs = combine_effects(logit(areas), variances / (areas * (1 - areas)) ** 2, atol=1e-10)
    fixed, normal, _, hartung_knapp = (
        theirs.conf_int(use_t=False)[:3] + theirs.conf_int(use_t=True)[3:]
    )
    assert ours.auc.value == pytest.approx(expit(theirs.mean_effect_re))
    assert (ours.tau2, ours.q, ours.i2) == pytest.approx((theirs.tau2, theirs.q, max(0, theirs.i2)))
    assert ours.p == pytest.approx(theirs.test_homogeneity().pvalue)
    assert ours.weights == pytest.approx(theirs.weights_rel_re)
    assert (ours.normal.low, ours.normal.high) == pytest.approx(expit(normal))
    if theirs.tau2:
        assert (ours.auc.low, ours.auc.high) == pytest.approx(expit(hartung_knapp))
    else:  # Cohorts that agree by chance must not get a narrower interval than one AUC for all.
        assert ours.auc.low < expit(fixed[0]) < expit(hartung_knapp[0])
    if len(areas) > 2:
        reach = t.ppf(0.975, len(areas) - 2) * np.hypot(theirs.sd_eff_w_re, theirs.tau2**0.5)
        assert ours.prediction.low == pytest.approx(expit(theirs.mean_effect_re - reach))


def test_a_small_perfect_cohort_hardly_moves_the_pooled_auc():
    others = [CohortAuc(0.75, 1e-3, 60, 200), CohortAuc(0.77, 1e-3, 60, 200)]
    assert pool_aucs([*others, CohortAuc(1, 0, 5, 15)]).auc.value == pytest.approx(0.76, abs=0.01)


def test_the_pooled_interval_holds_with_three_hospitals():
    found = SIMULATIONS["pooling"](3, tau=0.4, studies=150)
    assert found["normal"] < 0.92 <= found["Hartung-Knapp"]


def test_the_interval_of_repeated_cross_validation_holds_where_delongs_does_not():
    found = SIMULATIONS["cross_validation"](100, 30, 30, 0.75, 3, studies=200)
    assert found["DeLong alone"] < 0.92 <= min(found["final model"], found["average model"])


def test_equally_good_cross_validated_models_are_seldom_told_apart():
    found = SIMULATIONS["comparison"](100, 30, 30, 0.5, 1, 0, studies=200)
    assert found["false differences"] < 0.08 < found["with DeLong alone"]


@pytest.mark.parametrize("patients", [2, 30, 1000])
def test_checksums_are_alike_only_with_images_in_common(patients):
    def checksum(start):
        return images_checksum(map(str, range(start, start + patients)))

    assert are_alike(checksum(0), checksum(patients // 3))
    assert not any(are_alike(checksum(0), checksum(n * patients)) for n in range(1, 20))


def test_repeats_bring_no_new_patients():
    rng = np.random.default_rng(0)
    labels = np.arange(200) < 60
    first, second = labels + rng.normal(size=(2, 200))
    assert cross_validated_auc(labels, [first] * 50).low == pytest.approx(
        cross_validated_auc(labels, [first]).low
    )
    second[0] = np.nan
    areas = roc_auc_score(labels, first), roc_auc_score(labels[1:], second[1:])
    assert cross_validated_auc(labels, [first, second]).value == pytest.approx(np.mean(areas))


@pytest.mark.parametrize(("area", "prevalence", "precision"), [(0.8, 0.15, 0.05), (0.7, 0.5, 0.1)])
def test_so_many_patients_give_the_auc_that_precision(area, prevalence, precision):
    patients, rng = patients_for_auc(area, prevalence, precision), np.random.default_rng(0)
    labels = np.arange(patients) < prevalence * patients
    scores = rng.normal(size=(300, patients)) + labels * norm.ppf(area) * np.sqrt(2)
    spread = np.std([auc(labels, one).value for one in scores])
    assert 1.96 * spread == pytest.approx(precision, rel=0.12)


def test_no_fewer_patients_give_a_sensitivity_that_precision():
    patients = patients_for_proportion(0.9, 0.15, 0.05)
    positives = 0.15 * np.array([patients - 1, patients])
    low, high = proportion_confint(0.9 * positives, positives, method="wilson")
    assert (high - low)[1] <= 0.1 < (high - low)[0]
    with pytest.raises(ValueError, match=r"such as 0\.05"):
        patients_for_auc(0.8, 0.15, 5)
