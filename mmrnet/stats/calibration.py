"""Platt scaling that keeps the order of the scores."""

import math
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field

from mmrnet.stats.samples import checked

MIN_SLOPE = 1e-3
"""In log-odds for each standard deviation of the scores: flat to the eye, but still ordered."""
SIGNAL_LEVEL = 0.04
"""The share of models of pure noise that may pass for informative: a little under the usual 5%."""
SMALLEST_PART_LEVEL = 0.05
"""The same for six patients. Three of each class, the least that a split holds out, are perfectly
separated by chance once in twenty, and could never pass at a lower level."""


class Calibration(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """The probability `1 / (1 + exp(-(slope * score + intercept)))`.

    `informative` is False where the scores did not pass `shows_signal`. Every probability then
    lies close to the prevalence.
    """

    slope: float = Field(gt=0)
    intercept: float
    informative: bool = True

    def __call__(self, scores: ArrayLike) -> np.ndarray:
        """Return float64 probabilities in the shape of `scores`."""
        return _sigmoid(self.slope * np.asarray(scores, dtype=float) + self.intercept)


def _sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def shows_signal(scores: ArrayLike, labels: ArrayLike, *, out_of_fold: bool = False) -> bool:
    """Tell whether positives score higher than chance allows, by a one-sided Mann-Whitney test.

    Scores are `out_of_fold` if each came from a model trained on the other folds. Two patients
    then shape each other's scores, so that a chance likeness between them counts twice. That
    doubles the variance of the statistic, and the test allows for it.

    Examples
    --------
    >>> shows_signal([1, 2, 3, 4], [0, 0, 1, 1]), shows_signal(range(8), [0] * 4 + [1] * 4)
    (False, True)
    """
    from scipy.stats import mannwhitneyu

    truth, values = checked(labels, scores)
    normal, level = NormalDist(), SIGNAL_LEVEL if len(truth) > 6 else SMALLEST_PART_LEVEL
    if out_of_fold:
        level = normal.cdf(normal.inv_cdf(level) * math.sqrt(2))
    p = mannwhitneyu(values[truth], values[~truth], alternative="greater").pvalue
    return bool(p <= level + 1e-12)


def fit_calibration(
    scores: ArrayLike, labels: ArrayLike, *, out_of_fold: bool = False
) -> Calibration:
    """Fit on scores of any scale, from patients that the scoring model was not trained on.

    The targets are smoothed as in Platt's "Probabilistic Outputs for Support Vector Machines",
    so that perfectly separated classes give a finite slope. Both classes must be present.
    `out_of_fold` is that of `shows_signal`.
    """
    from scipy.optimize import minimize

    truth, values = checked(labels, scores)
    positives, negatives = truth.sum(), (~truth).sum()
    targets = np.where(truth, (positives + 1) / (positives + 2), 1 / (negatives + 2))
    prior = np.log(positives / negatives)
    centre, spread = values.mean(), values.std()
    if spread <= 1e-12 * abs(centre):  # Constant but for rounding.
        slope, offset, spread = 0.0, prior, max(abs(centre), 1.0)
    else:
        design = np.column_stack([(values - centre) / spread, np.ones(len(values))])

        def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
            logits = design @ weights
            gradient = (_sigmoid(logits) - targets) @ design / len(design)
            return np.mean(np.logaddexp(0, logits) - targets * logits), gradient

        slope, offset = minimize(loss, [0.0, prior], jac=True, method="BFGS", tol=1e-10).x
    informative = bool(slope > MIN_SLOPE) and shows_signal(values, truth, out_of_fold=out_of_fold)
    if not informative:
        slope, offset = MIN_SLOPE, prior
    return Calibration(
        slope=float(slope / spread),
        intercept=float(offset - slope * centre / spread),
        informative=informative,
    )
