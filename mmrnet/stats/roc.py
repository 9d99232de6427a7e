"""The ROC and precision-recall curves, their areas, and DeLong's tests."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from mmrnet.stats.proportions import Z_95, Estimate
from mmrnet.stats.samples import checked

# In simulation DeLong's interval holds its level from about this many patients in the smaller
# class, and this many times the distance of the AUC from 0 or 1.
DELONG_MIN_CLASS = 50
DELONG_MIN_MISRANKED = 8


@dataclass(frozen=True, kw_only=True)
class Auc:
    """An AUC with two 95% intervals. `lead` names the one to quote.

    `variance`, `low` and `high` are DeLong's, which need two patients of each class. `safe` keeps
    its level with few patients and near 0 or 1, where DeLong's shrinks to nothing.
    """

    value: float
    variance: float | None = None
    low: float | None = None
    high: float | None = None
    safe: Estimate
    lead: Literal["delong", "safe"]


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The first AUC less the second, with its 95% interval and a two-sided test.

    Only `value` is defined where the difference has no variance.
    """

    value: float
    low: float | None = None
    high: float | None = None
    statistic: float | None = None
    p: float | None = None


def roc_counts(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct scores, falling, and the positives and negatives at or above each."""
    truth, values = checked(labels, scores)
    levels, level_of = np.unique(-values, return_inverse=True)
    tp, fp = (np.bincount(level_of[one], minlength=len(levels)).cumsum() for one in (truth, ~truth))
    return -levels, tp, fp


def auc(labels: ArrayLike, scores: ArrayLike) -> Auc:
    """Return the AUC, in which ties count half. As in pROC, DeLong's interval is clipped to [0, 1].

    Raises
    ------
    ValueError
        If a class is absent or a score is not finite.

    Examples
    --------
    >>> auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8]).value
    0.75
    """
    positives, negatives = _placements(labels, scores)
    value, sizes = float(positives.mean()), (len(positives), len(negatives))
    variance = _variance(positives, negatives)
    safe = score_interval(value, variance or 0, *sizes)
    if variance is None:
        return Auc(value=value, safe=safe, lead="safe")
    reach = Z_95 * math.sqrt(variance)
    misranked = min(sizes) * min(value, 1 - value)
    trusted = variance and min(sizes) >= DELONG_MIN_CLASS and misranked >= DELONG_MIN_MISRANKED
    return Auc(
        value=value,
        variance=variance,
        low=max(0.0, value - reach),
        high=min(1.0, value + reach),
        safe=safe,
        lead="delong" if trusted else "safe",
    )


def paired_delong(labels: ArrayLike, first: ArrayLike, second: ArrayLike) -> Difference:
    """Compare the AUCs of two scores of the same patients."""
    return normal_test(*auc_difference(labels, first, second))


def auc_difference(
    labels: ArrayLike, first: ArrayLike, second: ArrayLike
) -> tuple[float, float | None]:
    """Return the first AUC less the second in the same patients, and DeLong's variance of that."""
    pairs = zip(_placements(labels, first), _placements(labels, second), strict=True)
    positives, negatives = (one - other for one, other in pairs)
    return float(positives.mean()), _variance(positives, negatives)


def normal_test(value: float, variance: float | None) -> Difference:
    """Return the interval and the test of a difference that is normally distributed."""
    if not variance or variance < 1e-24:
        return Difference(value=value)
    error = math.sqrt(variance)
    return Difference(
        value=value,
        low=value - Z_95 * error,
        high=value + Z_95 * error,
        statistic=value / error,
        p=math.erfc(abs(value / error) / math.sqrt(2)),
    )


def average_precision(labels: ArrayLike, scores: ArrayLike) -> Estimate:
    """Return the area under the precision-recall steps, with Boyd's logit interval."""
    _, tp, fp = roc_counts(labels, scores)
    value = float(np.diff(tp, prepend=0) @ (tp / (tp + fp)) / tp[-1])
    if value > 1 - 1e-12:
        return Estimate(value=1.0)
    reach = Z_95 / math.sqrt(tp[-1] * value * (1 - value))
    low, high = (1 / (1 + (1 / value - 1) * math.exp(min(s * reach, 700))) for s in (1, -1))
    return Estimate(value=value, low=low, high=high)


def modelled_variance(area: float, positives: float, negatives: float) -> float:
    """Return Hanley and McNeil's variance of an AUC, in Newcombe's symmetric form."""
    others = (positives + negatives) / 2 - 1
    spread = 1 + others * ((1 - area) / (2 - area) + area / (1 + area))
    return area * (1 - area) * spread / (positives * negatives)


def score_interval(value: float, variance: float, positives: float, negatives: float) -> Estimate:
    """Return the AUCs within 1.96 of their own standard errors of `value`, as Wilson does.

    This is Newcombe's interval, widened where DeLong's variance exceeds the modelled one.
    """
    from scipy.optimize import brentq

    modelled = modelled_variance(value, positives, negatives)
    widening = max(1, variance / modelled) if modelled else 1

    def excess(area: float) -> float:
        error = math.sqrt(widening * modelled_variance(area, positives, negatives))
        return abs(area - value) - Z_95 * error

    low = brentq(excess, 0, min(value, 1 - 1e-14)) if value > 0 else 0.0
    high = brentq(excess, max(value, 1e-14), 1) if value < 1 else 1.0
    return Estimate(value=value, low=low, high=high)


def _placements(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """For each positive, then each negative: the share of the other class below it."""
    truth, values = checked(labels, scores)

    def share_below(own: np.ndarray, others: np.ndarray) -> np.ndarray:
        ordered = np.sort(others)
        return (ordered.searchsorted(own) + ordered.searchsorted(own, "right")) / (2 * len(others))

    return share_below(values[truth], values[~truth]), share_below(values[~truth], values[truth])


def _variance(positives: np.ndarray, negatives: np.ndarray) -> float | None:
    if min(len(positives), len(negatives)) < 2:
        return None
    return float(sum(one.var(ddof=1) / len(one) for one in (positives, negatives)))
