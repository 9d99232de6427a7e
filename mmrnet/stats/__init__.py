"""Computes the statistics of a binary classifier, and reads or writes no file.

`summary.py` gathers every number of a report into `metrics.json`, which `mmrnet.report` lays out.
"""

from mmrnet.stats.calibration import Calibration, fit_calibration
from mmrnet.stats.cross_validation import cross_validated_auc
from mmrnet.stats.cut_offs import Band, Targets, bands_by_level, double_threshold, youden_threshold
from mmrnet.stats.pooling import CohortAuc, pool_aucs
from mmrnet.stats.proportions import Confusion, Estimate, confusion, predictive_values, wilson
from mmrnet.stats.roc import Auc, Difference, auc, average_precision, paired_delong, roc_counts
from mmrnet.stats.sample_size import patients_for_auc, patients_for_proportion
from mmrnet.stats.subgroups import levels_of, measurements, require_categories
from mmrnet.stats.summary import Analysis, summarise

__all__ = [
    "Analysis",
    "Auc",
    "Band",
    "Calibration",
    "CohortAuc",
    "Confusion",
    "Difference",
    "Estimate",
    "Targets",
    "auc",
    "average_precision",
    "bands_by_level",
    "confusion",
    "cross_validated_auc",
    "double_threshold",
    "fit_calibration",
    "levels_of",
    "measurements",
    "paired_delong",
    "patients_for_auc",
    "patients_for_proportion",
    "pool_aucs",
    "predictive_values",
    "require_categories",
    "roc_counts",
    "summarise",
    "wilson",
    "youden_threshold",
]
