"""Cut-offs from order statistics, which hold their target with a stated confidence."""

import math

import numpy as np
from numpy.typing import ArrayLike

from mmrnet.stats.cut_offs import Band, Targets
from mmrnet.stats.samples import checked

CONFIDENCE = 0.95


def patients_needed(share: float, confidence: float = CONFIDENCE) -> float:
    """Return how many patients of a class it takes to vouch for that share of it.

    Examples
    --------
    >>> patients_needed(0.95)
    59
    """
    return math.ceil(math.log(1 - confidence) / math.log(share)) if share < 1 else math.inf


def rule_out_cut_off(
    positives: ArrayLike, sensitivity: float, confidence: float = CONFIDENCE
) -> float | None:
    """Return the highest of the positives' scores that keeps `sensitivity` of future positives.

    It does so with this confidence for patients drawn as these were, whatever the distribution of
    the scores. The model must be frozen, and these patients must not have influenced it. With too
    few of them the answer is None.
    """
    from scipy.stats import binom

    scores = np.sort(np.asarray(positives, dtype=float))
    # The k-th lowest misses too many only if fewer than k fell among the lowest share of all.
    risks = binom.cdf(np.arange(len(scores)), len(scores), 1 - sensitivity)
    safe = scores[risks <= 1 - confidence]
    return float(safe[-1]) if len(safe) else None


def guaranteed_band(
    labels: ArrayLike, scores: ArrayLike, targets: Targets, confidence: float = CONFIDENCE
) -> Band | None:
    """Return a band each of whose ends holds its target, or None with too few of either class."""
    truth, values = checked(labels, scores)
    low = rule_out_cut_off(values[truth], targets.sensitivity, confidence)
    mirrored = rule_out_cut_off(-values[~truth], targets.specificity, confidence)
    if low is None or mirrored is None:
        return None
    high = float(np.nextafter(-mirrored, np.inf))
    if low > high:  # Any cut-off between the two holds both targets.
        low = high = (low + high) / 2
    return Band(low=low, high=high)
