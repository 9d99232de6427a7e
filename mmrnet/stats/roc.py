"""The area under the ROC curve, and the Youden cut-off."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from mmrnet.stats.proportions import Z_95
from mmrnet.stats.samples import checked


@dataclass(frozen=True, kw_only=True)
class Auc:
    """An AUC with DeLong's variance and 95% interval, which need two patients of each class."""

    value: float
    variance: float | None = None
    low: float | None = None
    high: float | None = None


def auc(labels: ArrayLike, scores: ArrayLike) -> Auc:
    """Return the AUC, in which ties count half. As in pROC, the interval is clipped to [0, 1].

    Raises
    ------
    ValueError
        If a class is absent or a score is not finite.

    Examples
    --------
    >>> auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]).value
    0.75
    """
    truth, values = checked(labels, scores)
    positives = _placements(values[truth], values[~truth])
    negatives = _placements(values[~truth], values[truth])
    value = float(positives.mean())
    if min(len(positives), len(negatives)) < 2:
        return Auc(value=value)
    variance = float(sum(one.var(ddof=1) / len(one) for one in (positives, negatives)))
    reach = Z_95 * math.sqrt(variance)
    return Auc(
        value=value, variance=variance, low=max(0.0, value - reach), high=min(1.0, value + reach)
    )


def _placements(scores: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each score, the share of `others` below it, with ties counting half."""
    ordered = np.sort(others)
    below, not_above = ordered.searchsorted(scores, "left"), ordered.searchsorted(scores, "right")
    return (below + not_above) / (2 * len(others))


def youden_threshold(labels: ArrayLike, scores: ArrayLike) -> float:
    """Return the cut-off with the highest sum of sensitivity and specificity.

    It lies midway between two neighbouring scores. Of equally good ones it is the lowest, which
    misses the fewest positives. Where every midpoint does worse than chance, or the scores are
    constant, it is the lowest score, so that everyone is called positive.

    Examples
    --------
    >>> youden_threshold([0, 0, 1, 1], [0.1, 0.25, 0.75, 0.8])
    0.5
    """
    truth, values = checked(labels, scores)
    levels, level_of = np.unique(values, return_inverse=True)
    fn, tn = (np.bincount(level_of[one], minlength=len(levels)).cumsum() for one in (truth, ~truth))
    # Youden's index times the two class sizes: whole numbers, so that ties are exact.
    index = (tn * fn[-1] - fn * tn[-1])[:-1]
    if not (index >= 0).any():
        return float(levels[0])
    below, above = levels[index.argmax() :][:2]
    # Between adjacent floats the midpoint can round down to the score that must stay negative.
    return float(max(below / 2 + above / 2, np.nextafter(below, above)))
