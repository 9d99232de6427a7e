"""From view scores to a probability, and from that to a call."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

from mmrnet.core.fusion import Fusion, fit_fusion
from mmrnet.core.recipe import Recipe
from mmrnet.stats import (
    Band,
    Calibration,
    Targets,
    bands_by_level,
    double_threshold,
    fit_calibration,
    youden_threshold,
)

__all__ = ["Decision", "decision_for", "fit_decision"]


class Decision(BaseModel, frozen=True, extra="forbid"):
    """Everything after the networks.

    Both rules are always fitted, so that a report can show both; the recipe says which one calls.
    `threshold` is Youden's, `band` the double threshold, and `bands` that of each subtype.
    """

    fusion: Fusion
    calibration: Calibration
    threshold: float
    band: Band
    bands: dict[str, Band]

    def probability(self, scores: np.ndarray) -> np.ndarray:
        """Return the calibrated probability for each row of scores (patients, views)."""
        return self.calibration(self.fusion(scores))


def fit_decision(
    scores: np.ndarray, labels: np.ndarray, recipe: Recipe, *, subtypes: Sequence[str] = ()
) -> Decision:
    """Fit on scores (patients, views) from networks that were not trained on those patients."""
    fusion, cross_fitted = fit_fusion(scores, labels, recipe.fusion, seed=recipe.seed)
    return decision_for(fusion, cross_fitted, labels, recipe.decision.targets, subtypes)


def decision_for(
    fusion: Fusion, fused: np.ndarray, labels: np.ndarray, targets: Targets, subtypes: Sequence[str]
) -> Decision:
    """Fit the calibration and the cut-offs on fused scores of patients new to the fusion."""
    calibration = fit_calibration(fused, labels)
    probabilities = calibration(fused)
    return Decision(
        fusion=fusion,
        calibration=calibration,
        threshold=youden_threshold(labels, probabilities),
        band=double_threshold(labels, probabilities, targets),
        bands=bands_by_level(labels, probabilities, subtypes, targets) if targets.by else {},
    )
