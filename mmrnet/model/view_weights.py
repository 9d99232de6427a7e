"""The linear part of the fusion: a weight for each view that is never negative, and a bias."""

import numpy as np

# The pull of least squares towards equal weights, as the number of patients that it is worth.
EQUAL_WEIGHTS_PRIOR = 10
# The prior probabilities that the plain mean is best, that one view alone is, and that a mixture
# of some views is. benchmarks/fusion.py shows what they give.
PRIOR_OF_MEAN, PRIOR_OF_ONE_VIEW, PRIOR_OF_MIXTURE = 0.5, 0.15, 0.35
MIXTURES = 4096
# Where the views tell nothing, this keeps the patients in order.
MIN_SLOPE = 1e-3


def least_squares_weights(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return least-squares weights that lean towards equal, and a bias."""
    from scipy.optimize import nnls

    views = scores.shape[1]
    centred = scores - scores.mean(axis=0)
    unequal = np.sqrt(EQUAL_WEIGHTS_PRIOR * centred.var()) * (np.eye(views) - 1 / views)
    targets = np.concatenate([labels - labels.mean(), np.zeros(views)])
    weights = nnls(np.vstack([centred, unequal]), targets)[0]
    return weights, float(labels.mean() - scores.mean(axis=0) @ weights)


def averaged_weights(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return weights found by Bayesian model averaging, and a bias.

    Among many views, least squares follows the noise when they are equally good, and a pull
    towards equal weights dilutes a view that is better than the rest. Here each candidate
    weighting counts by its prior, times the likelihood of regressing the labels on it.
    """
    from scipy.special import softmax

    patients, views = scores.shape
    rng = np.random.default_rng(0)  # The mixtures are part of the prior, and the same in every fit.
    members = rng.permuted(np.arange(views) < rng.integers(2, views + 1, (MIXTURES, 1)), axis=1)
    candidates = np.vstack(
        [np.ones(views), np.eye(views), members * rng.gamma(2, 1, members.shape)]
    )
    candidates /= candidates.sum(axis=1, keepdims=True)
    counts = np.array([1, views, MIXTURES])
    prior = np.repeat([PRIOR_OF_MEAN, PRIOR_OF_ONE_VIEW, PRIOR_OF_MIXTURE] / counts, counts)

    covariance = np.cov(scores.T, labels, bias=True)
    among_views, with_label = covariance[:-1, :-1], covariance[-1, :-1]

    def slope(weights: np.ndarray) -> np.ndarray:
        variance = (weights @ among_views * weights).sum(axis=-1)
        return np.maximum(weights @ with_label / np.maximum(variance, 1e-18), MIN_SLOPE)

    explained = slope(candidates) * np.maximum(candidates @ with_label, 0)
    unexplained = np.maximum(labels.var() - explained, 1e-12)
    weights = softmax(np.log(prior) - patients / 2 * np.log(unexplained)) @ candidates
    weights *= slope(weights)
    return weights, float(labels.mean() - scores.mean(axis=0) @ weights)
