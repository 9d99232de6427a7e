"""Statistics of a binary classifier: arrays in, frozen values out."""

from mmrnet.stats.calibration import Calibration, fit_calibration
from mmrnet.stats.proportions import Confusion, Estimate, confusion, wilson
from mmrnet.stats.roc import Auc, auc, youden_threshold
from mmrnet.stats.summary import summarise

__all__ = [
    "Auc",
    "Calibration",
    "Confusion",
    "Estimate",
    "auc",
    "confusion",
    "fit_calibration",
    "summarise",
    "wilson",
    "youden_threshold",
]
