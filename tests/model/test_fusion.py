import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import expit
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from mmrnet.model.decision import fit_decision
from mmrnet.model.fusion import Fusion, fit_fusion
from mmrnet.model.gaussian_process import fit_kernel, posterior
from mmrnet.model.recipe import FusionConfig, Recipe
from mmrnet.tables import Classes


def simulate(rng, patients, strengths, prevalence=0.3):
    """View scores with a shared and an own noise, shifted by each view's strength in positives."""
    labels = (rng.permutation(patients) < prevalence * patients).astype(int)
    noise = 0.6 * rng.normal(size=(patients, 1)) + 0.8 * rng.normal(size=(patients, len(strengths)))
    return expit(noise + np.outer(labels - 0.5, strengths)), labels


@pytest.mark.parametrize("length_scale", [1.0, None])
def test_posterior_of_1200_patients_matches_the_closed_form_and_repeats(length_scale):
    rng = np.random.default_rng(0)
    x, labels = simulate(rng, 1200, [1.5, 0.5, 1])
    y, queries = labels - labels.mean(), rng.random((700, 3))
    kernel = fit_kernel(x[:300], y[:300], length_scale=length_scale)

    def k(a, b):
        return kernel.signal * np.exp(-cdist(a, b, "sqeuclidean") / (2 * kernel.length_scale**2))

    solved = np.linalg.solve(k(x, x) + kernel.noise * np.eye(len(x)), k(x, queries))
    mean, variance = posterior(x, y, kernel, queries)
    assert mean == pytest.approx(solved.T @ y, abs=1e-9)
    assert variance == pytest.approx(kernel.signal - (solved * k(x, queries)).sum(0), abs=1e-9)
    assert np.array_equal((mean, variance), posterior(x, y, kernel, queries))
    assert (kernel.length_scale == pytest.approx(1)) == (length_scale == 1)


@pytest.mark.parametrize(
    ("strengths", "least_gain"), [([1.6, 0, 1.6], 0.02), ([1.2, 1.2, 1.2], -0.02)]
)
@pytest.mark.parametrize("held_out", [80, 220])
def test_fusion_beats_the_mean_with_a_weak_view_and_keeps_up_otherwise(
    strengths, least_gain, held_out
):
    gains = []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        fusion, _ = fit_fusion(*simulate(rng, held_out, strengths), FusionConfig(), seed=0)
        scores, labels = simulate(rng, 4000, strengths)
        assert fusion.method == "gp"
        gains.append(roc_auc_score(labels, fusion(scores)) - roc_auc_score(labels, scores.mean(1)))
    assert np.mean(gains) > least_gain


@pytest.mark.parametrize("seed", range(8))
def test_raising_view_scores_never_lowers_the_probability(seed):
    rng = np.random.default_rng(seed)
    scores, labels = simulate(rng, [30, 100][seed % 2], rng.uniform(-2, 2, 3))
    if seed > 5:  # Positives in the middle of the range, which tempts the process into a hump.
        labels = (abs(scores[:, 0] - 0.5) < 0.15).astype(int)
    decision = fit_decision(scores, labels, Recipe(fusion={"length_scale": "learned"}))
    lower = rng.random((5000, 3))
    higher = lower + rng.random((5000, 3)) ** 3 * (1 - lower) * rng.integers(2, size=(5000, 3))
    assert (decision.probability(higher) >= decision.probability(lower) - 1e-12).all()


def test_a_small_held_out_part_gets_the_mean_and_says_so():
    scores, labels = simulate(np.random.default_rng(0), 40, [1, 1, 1])
    fusion, cross_fitted = fit_fusion(scores, labels, FusionConfig(), seed=0)
    assert cross_fitted == pytest.approx(scores.sum(axis=1) / 3)
    assert "fused by their mean" in fusion.note
    assert "there are 40" in fusion.note


def test_scores_in_a_narrow_band_fuse_like_wide_ones():
    scores, labels = simulate(np.random.default_rng(0), 120, [2, 0, 1])
    wide, narrow = scores, 0.49 + scores / 100
    decisions = [fit_decision(s, labels, Recipe()) for s in (wide, narrow)]
    assert decisions[1].probability(narrow) == pytest.approx(
        decisions[0].probability(wide), abs=1e-3
    )


def test_variance_is_larger_far_from_the_patients():
    scores, labels = simulate(np.random.default_rng(0), 150, [2, 2, 2])
    fusion, _ = fit_fusion(scores, labels, FusionConfig(), seed=0)
    usual, odd = fusion.variance_at(np.array([[0.5, 0.5, 0.5], [0.02, 0.98, 0.02]]))
    assert 0 < usual < odd


def gain_over(simple, strengths, held_out):
    """The mean AUC by which the fusion beats a simple rule on new patients."""
    rng = np.random.default_rng(0)
    scores, labels = simulate(rng, 4000, strengths)
    cohorts = [simulate(rng, held_out, strengths) for _ in range(5)]
    fusions = [fit_fusion(*cohort, FusionConfig(), seed=0)[0] for cohort in cohorts]
    areas = [roc_auc_score(labels, fusion(scores)) for fusion in fusions]
    return np.mean(areas) - roc_auc_score(labels, simple(scores))


def test_one_strong_view_is_not_diluted_by_eleven_that_add_nothing():
    # The views correlate by 0.36, so one of that share of the strength adds nothing.
    assert gain_over(lambda scores: scores[:, 0], [1.8] + [0.36 * 1.8] * 11, 150) > -0.005


def test_four_weak_views_do_as_well_as_their_mean():
    assert gain_over(lambda scores: scores.mean(axis=1), [0.55, 0.58, 0.62, 0.66], 150) > -0.005


def test_the_cross_fitted_output_of_twelve_views_of_noise_is_not_above_chance():
    rng, areas = np.random.default_rng(0), []
    for _ in range(12):
        scores, labels = rng.random((100, 12)), np.arange(100) % 2
        areas.append(roc_auc_score(labels, fit_fusion(scores, labels, FusionConfig(), seed=0)[1]))
    assert np.mean(areas) < 0.52


@pytest.mark.parametrize("case", ["signal", "reversed", "hump", "perfect", "constant"])
def test_twelve_views_give_a_small_monotone_table_with_a_variance(case):
    rng = np.random.default_rng(0)
    scores, labels = simulate(rng, 120, rng.uniform(0, 2, 12))
    labels = {"reversed": 1 - labels, "hump": abs(scores.mean(1) - 0.45) < 0.1}.get(case, labels)
    if case == "perfect":
        scores[:, 0] = labels
    scores[:, 0 if case == "constant" else 11 :] = 0.5
    config = FusionConfig(length_scale="learned")
    fitted, cross_fitted = fit_fusion(scores, labels.astype(int), config, seed=0)
    assert np.isfinite(cross_fitted).all()
    stored = fitted.model_dump_json()
    assert len(stored) < 2000
    fusion = Fusion.model_validate_json(stored)
    lower = rng.random((5000, 12))
    higher = lower + rng.random((5000, 12)) ** 3 * (1 - lower) * rng.integers(2, size=(5000, 12))
    assert (fusion(higher) >= fusion(lower) - 1e-12).all()
    assert (fusion.variance_at(lower) > 0).all()


def share_that_call(cohorts, recipe):
    """Fit on each cohort, and ask for a call on a patient with high scores."""
    views, classes = dict.fromkeys("abc", 0.9), Classes(negative="pMMR", positive="dMMR")
    results = (
        fit_decision(*cohort, recipe).result(views, classes, recipe.decision, path="", model="")
        for cohort in cohorts
    )
    return np.mean([result.call != "indeterminate" for result in results])


# The mean of the views has noise of standard deviation sqrt(0.36 + 0.64 / 3).
FOR_AUC_075 = norm.ppf(0.75) * np.sqrt(2 * (0.36 + 0.64 / 3))


@pytest.mark.parametrize(
    ("patients", "strength", "least", "most", "method", "repeats"),
    [
        (40, 0, 0, 0.08, "gp", 200),
        (400, 0, 0, 0.08, "mean", 200),
        (400, 0, 0, 0.25, "gp", 4),
        (200, FOR_AUC_075, 0.98, 1, "mean", 200),
        (200, FOR_AUC_075, 1, 1, "gp", 4),
    ],
)
def test_noise_makes_no_call_and_signal_does(patients, strength, least, most, method, repeats):
    """`benchmarks/noise.py` repeats the slow Gaussian process 200 times too."""
    rngs = map(np.random.default_rng, range(repeats))
    cohorts = (simulate(rng, patients, [strength] * 3) for rng in rngs)
    assert least <= share_that_call(cohorts, Recipe(fusion={"method": method})) <= most


def test_out_of_fold_scores_of_noise_make_no_call_either():
    def cohort(rng):
        features, labels = rng.normal(size=(3, 60, 50)), np.arange(60) % 2
        folds, scores = np.arange(60) // 12, np.empty((60, 3))
        for fold in range(5):
            weights = (labels[folds != fold] - 0.5) @ features[:, folds != fold]
            scores[folds == fold] = np.einsum("vpf,vf->pv", features[:, folds == fold], weights)
        return expit(scores / 50), labels

    cohorts = [cohort(np.random.default_rng(seed)) for seed in range(400)]
    as_if_independent = share_that_call(cohorts, Recipe())
    allowed_for = share_that_call(cohorts, Recipe(split={"folds": 5}))
    print(as_if_independent, allowed_for)
    assert allowed_for <= 0.06 < as_if_independent
