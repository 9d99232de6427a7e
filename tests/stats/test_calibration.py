from itertools import combinations

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from mmrnet.stats import Calibration, fit_calibration

LABELS = np.arange(80) % 4 == 0
SCORES = np.random.default_rng(0).normal(LABELS)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-7, 0.5), (1e6, -3e6)])
def test_matches_logistic_regression_on_platts_targets_at_any_scale(scale, shift):
    targets = np.where(LABELS, 21 / 22, 1 / 62)
    reference = LogisticRegression(C=1e12, tol=1e-10).fit(
        np.tile(SCORES, 2)[:, None], np.repeat([1, 0], 80), sample_weight=[*targets, *(1 - targets)]
    )
    scores = SCORES * scale + shift
    calibration = fit_calibration(scores, LABELS)
    assert calibration.informative
    expected = reference.predict_proba(SCORES[:, None])[:, 1]
    assert calibration(scores) == pytest.approx(expected, abs=1e-6)


def test_perfect_separation_stops_at_the_smoothed_targets():
    calibration = fit_calibration([0, 0, 0, 1, 1, 1], [0, 0, 0, 1, 1, 1])
    assert calibration([0, 1]) == pytest.approx([1 / 5, 4 / 5])
    assert calibration([-1e9, 1e9]).tolist() == [0, 1]


@pytest.mark.parametrize("scores", [-SCORES, np.full(80, 0.1), np.zeros(80)])
def test_no_signal_gives_the_prevalence_and_keeps_the_order(scores):
    calibration = fit_calibration(scores, LABELS)
    assert not calibration.informative
    assert calibration(scores) == pytest.approx(0.25, abs=1e-3)
    assert (np.diff(calibration(np.linspace(-3, 3, 50))) > 0).all()


def test_a_stored_calibration_cannot_invert():
    with pytest.raises(ValueError, match="slope"):
        Calibration.model_validate_json('{"slope": -1, "intercept": 0}')


@pytest.mark.parametrize(("patients", "passing"), [(6, 1), (8, 2)])
def test_of_all_ways_to_label_a_few_patients_at_most_a_twentieth_show_signal(patients, passing):
    ranks = np.arange(patients)
    labellings = [np.isin(ranks, chosen) for chosen in combinations(ranks, patients // 2)]
    assert sum(fit_calibration(ranks, labels).informative for labels in labellings) == passing
    assert passing / len(labellings) <= 0.05
