"""Telling one encoder's features from another's by the few directions along which they lie.

Another encoder's features may be no farther from the usual ones than an unusual patient's are.
"""

import numpy as np
from pydantic import BaseModel

MAX_DIRECTIONS = 16
MARGIN = 0.4  # The limit, as a share of what 95% of new patients reach.


class EncoderSpan(BaseModel, frozen=True, extra="forbid"):
    """Orthogonal directions, which must explain `least_share` of a case's mean features."""

    directions: tuple[tuple[float, ...], ...]
    least_share: float

    def contains(self, mean: np.ndarray) -> bool:
        return bool(_explained(_unit(mean), np.array(self.directions)) >= self.least_share)


def fit_span(means: np.ndarray) -> EncoderSpan | None:
    """Fit on (patients, features), unless they have too little in common to tell anything by."""
    rows, (patients, width) = _unit(means), means.shape
    if not (count := min(MAX_DIRECTIONS, patients // 4, width // 8)):
        return None

    def directions(some: np.ndarray) -> np.ndarray:
        return np.linalg.svd(some, full_matrices=False).Vh[:count]

    least = MARGIN * np.quantile(_explained(rows[1::2], directions(rows[::2])), 0.05)
    if least < 2 * count / width:  # Any features at all reach half of this.
        return None
    return EncoderSpan(directions=directions(rows).round(5).tolist(), least_share=least)


def _unit(means: np.ndarray) -> np.ndarray:
    # Without its own level, one vector of positive numbers is not like every other.
    level_free = means.astype(float) - means.mean(axis=-1, keepdims=True)
    return level_free / (np.linalg.norm(level_free, axis=-1, keepdims=True) + 1e-12)


def _explained(rows: np.ndarray, directions: np.ndarray) -> np.ndarray:
    return np.square(rows @ directions.T).sum(axis=-1)
