"""Proportions with Wilson intervals, and the 2×2 table."""

import math
from dataclasses import asdict, astuple, dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike

from mmrnet.stats.samples import checked

Z_95 = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A figure and its 95% interval. What is undefined is None."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


def wilson(count: int, total: int) -> Estimate:
    """Return `count / total` with its Wilson interval, which is undefined for a total of 0.

    Examples
    --------
    >>> round(wilson(49, 67).low, 4)
    0.6148
    """
    if not 0 <= count <= total:
        raise ValueError(f"need 0 <= count <= total, got {count} and {total}")
    if total == 0:
        return Estimate()
    # Written out, because importing statsmodels for it would add seconds to every command.
    centre = count + Z_95**2 / 2
    reach = Z_95 * math.sqrt(count * (total - count) / total + Z_95**2 / 4)
    return Estimate(
        value=count / total,
        low=(centre - reach) / (total + Z_95**2) if count > 0 else 0.0,
        high=(centre + reach) / (total + Z_95**2) if count < total else 1.0,
    )


@dataclass(frozen=True, kw_only=True)
class Confusion:
    """The counts of true and false positives and negatives, and the figures made from them."""

    tp: int
    fp: int
    tn: int
    fn: int

    def figures(self) -> dict[str, Estimate]:
        """F1 is 2J / (1 + J) for the proportion J = tp / (tp + fp + fn), and so are its limits."""
        tp, fp, tn, fn = astuple(self)
        jaccard = asdict(wilson(tp, tp + fp + fn))
        return {
            "sensitivity": wilson(tp, tp + fn),
            "specificity": wilson(tn, tn + fp),
            "ppv": wilson(tp, tp + fp),
            "npv": wilson(tn, tn + fn),
            "accuracy": wilson(tp + tn, tp + fp + tn + fn),
            "f1": Estimate(**{end: j and 2 * j / (1 + j) for end, j in jaccard.items()}),
        }


def predictive_values(counts: Confusion, prevalence: float) -> tuple[Estimate, Estimate]:
    """Return PPV and NPV at another prevalence, with Mercaldo's logit intervals.

    For the intervals, half a patient is added to each cell of a table that has an empty one.
    """
    tp, fp, tn, fn = cells = astuple(counts)
    extra = 0 if all(cells) else 0.5

    def value(right: int, missed: int, wrong: int, spared: int, prior: float) -> Estimate:
        """`right` and `missed` have the class that is called; `wrong` and `spared` the other."""
        if right + wrong == 0:
            return Estimate()

        def share(added: float, log_shift: float = 0) -> float:
            hits = prior * (right + added) / (right + missed + 2 * added) * math.exp(log_shift)
            return hits / (hits + (1 - prior) * (wrong + added) / (wrong + spared + 2 * added))

        pairs = ((right, missed), (wrong, spared))
        reach = Z_95 * math.sqrt(sum(1 / (a + extra) - 1 / (a + b + 2 * extra) for a, b in pairs))
        point = share(0)
        low, high = min(point, share(extra, -reach)), max(point, share(extra, reach))
        return Estimate(value=point, low=low, high=high)

    return value(tp, fn, fp, tn, prevalence), value(tn, fp, fn, tp, 1 - prevalence)


def confusion(labels: ArrayLike, scores: ArrayLike, threshold: ArrayLike) -> Confusion:
    """Call scores at or above the threshold positive. It is one number, or one for each patient."""
    truth, values = checked(labels, scores, both_classes=False)
    cut = np.broadcast_to(np.asarray(threshold, dtype=float), values.shape)
    if np.isnan(cut).any():
        raise ValueError("a threshold is NaN")
    tn, fp, fn, tp = np.bincount(2 * truth + (values >= cut), minlength=4).tolist()
    return Confusion(tp=tp, fp=fp, tn=tn, fn=fn)
