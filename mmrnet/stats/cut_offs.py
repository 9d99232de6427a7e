"""Youden's cut-off, and the double threshold with an uncertain band."""

import math
from collections.abc import Sequence
from enum import StrEnum
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, Field, model_validator

from mmrnet.stats.roc import roc_counts
from mmrnet.stats.samples import checked
from mmrnet.tables import level_key

MIN_LEVEL_CLASS = 5
"""Patients of each class that a level needs for an AUC or a band of its own."""


class CutOffSource(StrEnum):
    """Where a cut-off came from. `metrics.json` stores these values."""

    GIVEN = "given"
    TABLE = "table"
    DEVELOPMENT = "development"
    SAME_PATIENTS = "same patients"


class Targets(BaseModel, frozen=True, extra="forbid"):
    """What a double threshold is fitted for.

    At most `1 - sensitivity` of all positives fall below the band, and at most `1 - specificity`
    of all negatives above it. With `by`, each level of that column gets a band of its own.
    """

    sensitivity: float = Field(default=0.95, gt=0, le=1)
    specificity: float = Field(default=0.9, gt=0, le=1)
    by: str | None = None


class Band(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Below `low` is negative, from `high` up is positive, and between them is uncertain."""

    low: float
    high: float

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"need low <= high, got {self.low} and {self.high}")
        return self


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
    cuts, tp, fp = _operating_points(labels, scores)
    # Youden's index times the two class sizes: whole numbers, so that ties are exact.
    index = (tp * fp[-1] - fp * tp[-1])[1:-1]
    if not (index >= 0).any():
        return float(cuts[-1])
    return float(cuts[1:-1][index == index.max()][-1])


def double_threshold(labels: ArrayLike, scores: ArrayLike, targets: Targets) -> Band:
    """Return the narrowest band that meets both targets on these patients.

    Where the two cut-offs cross, any between them meets both, and they collapse into the one of
    those that is nearest to Youden's.

    Examples
    --------
    >>> double_threshold([0, 1, 0, 1], [1, 2, 3, 4], Targets(sensitivity=1, specificity=1))
    Band(low=1.5, high=3.5)
    """
    cuts, tp, fp = _operating_points(labels, scores)
    low = cuts[tp >= math.ceil(targets.sensitivity * tp[-1] - 1e-9)][0]
    high = cuts[fp <= math.floor((1 - targets.specificity) * fp[-1] + 1e-9)][-1]
    if low > high:
        low = high = np.clip(youden_threshold(labels, scores), high, low)
    return Band(low=low, high=high)


def bands_by_level(
    labels: ArrayLike, scores: ArrayLike, levels: Sequence[str], targets: Targets
) -> dict[str, Band]:
    """Return a band under the `level_key` of each level that has enough of both classes."""
    truth, values = checked(labels, scores)
    keys = np.array([level_key(level) for level in levels])
    members = {str(key): keys == key for key in np.unique(keys) if key}
    return {
        key: double_threshold(truth[own], values[own], targets)
        for key, own in members.items()
        if np.bincount(truth[own], minlength=2).min() >= MIN_LEVEL_CLASS
    }


def _operating_points(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, ...]:
    """Return falling cut-offs, from one that calls nobody to one that calls all, and tp and fp."""
    levels, tp, fp = roc_counts(labels, scores)
    above, below = levels[:-1], levels[1:]
    # Between adjacent floats the midpoint can round down to the score that must stay negative.
    between = np.maximum(above / 2 + below / 2, np.nextafter(below, above))
    beyond = levels[0] + 1e-9 * max(1, abs(levels[0]))
    return np.concatenate([[beyond], between, levels[-1:]]), np.append(0, tp), np.append(0, fp)
