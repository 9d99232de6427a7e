import numpy as np
import pytest
from scipy.optimize import minimize
from sklearn.metrics import roc_auc_score

from mmrnet.model.linear import logistic_regression, ridge_across_sites


def hospitals(prevalences, stains, seed, patients=60):
    """The first value follows the label, the second the hospital, and the rest are noise."""
    rng = np.random.default_rng(seed)
    sites = np.repeat(np.arange(len(stains)), patients)
    labels = (rng.random(len(sites)) < np.take(prevalences, sites)).astype(int)
    rows = rng.normal(size=(len(sites), 5))
    rows[:, 0] += 1.5 * labels
    rows[:, 1] = np.take(stains, sites) + 0.1 * rows[:, 1]
    return rows, labels, np.ones(len(sites)), sites.astype(str)


def test_the_fit_minimises_the_stated_loss():
    rows, labels, weights, sites = hospitals([0.2, 0.4, 0.7], [-1, 0.5, 1], seed=0, patients=15)

    def loss(parameters):
        logits = rows @ parameters[1:] + parameters[0]
        errors = np.logaddexp(0, logits) - labels * logits
        balanced = len(rows) / 2 * sum(errors[labels == label].mean() for label in (0, 1))
        departures = logits - [logits[labels == label].mean() for label in labels]
        offsets = np.array([departures[sites == site].mean() for site in sites])
        return balanced + 2 * parameters[1:] @ parameters[1:] / 2 + 3 * offsets @ offsets / 2

    slopes, bias = ridge_across_sites(rows, labels, weights, sites, penalty=2, site_penalty=3)
    assert [bias, *slopes] == pytest.approx(minimize(loss, np.zeros(6)).x, abs=1e-3)


def test_a_stain_that_follows_the_label_only_in_the_training_hospitals_is_not_learnt():
    training = hospitals([0.15, 0.85], [-1, 1], seed=1, patients=300)
    rows, labels, _, _ = hospitals([0.5, 0.5], [-2, 2], seed=2, patients=500)
    plain, wary = (
        roc_auc_score(labels, rows @ ridge_across_sites(*training, penalty=1, site_penalty=s)[0])
        for s in (0, 10)
    )
    assert plain < 0.75
    assert wary > roc_auc_score(labels, rows[:, 0]) - 0.03


def test_one_hospital_gets_the_plain_ridge():
    rows, labels, weights, sites = hospitals([0.3], [1], seed=3)
    slopes, _ = ridge_across_sites(rows, labels, weights, sites, penalty=1, site_penalty=10)
    assert slopes == pytest.approx(logistic_regression(rows, labels, weights, penalty=1)[0])
