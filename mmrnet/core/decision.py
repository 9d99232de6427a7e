"""From view scores to a probability and a cut-off."""

import numpy as np
from pydantic import BaseModel

from mmrnet.core.fusion import Fusion, fit_fusion
from mmrnet.core.recipe import FusionConfig
from mmrnet.stats import Calibration, fit_calibration, youden_threshold

__all__ = ["Decision", "fit_decision"]


class Decision(BaseModel, frozen=True, extra="forbid"):
    """Everything after the networks. A probability at or above `threshold` is called positive."""

    fusion: Fusion
    calibration: Calibration
    threshold: float

    def probability(self, scores: np.ndarray) -> np.ndarray:
        """Return the calibrated probability for each row of scores (patients, views)."""
        return self.calibration(self.fusion(scores))


def fit_decision(
    scores: np.ndarray, labels: np.ndarray, config: FusionConfig, *, seed: int
) -> Decision:
    """Fit on scores (patients, views) from networks that were not trained on those patients."""
    fusion, cross_fitted = fit_fusion(scores, labels, config, seed=seed)
    calibration = fit_calibration(cross_fitted, labels)
    threshold = youden_threshold(labels, calibration(cross_fitted))
    return Decision(fusion=fusion, calibration=calibration, threshold=threshold)
