"""Read and write tables; labels, cohorts and splits."""

from mmrnet.tables.cohorts.cohort import TRAIN, Cohort, CohortRow, Exclusion, Patient, read_cohort
from mmrnet.tables.cohorts.labels import Classes, MappedLabels, map_labels
from mmrnet.tables.cohorts.predictions import (
    Predictions,
    as_predictions,
    default_facts,
    id_column,
    refuse_identifiers,
)
from mmrnet.tables.cohorts.splits import Fit, Fold, SplitConfig, SplitPlan, plan_splits
from mmrnet.tables.cohorts.subtypes import read_subtypes
from mmrnet.tables.cohorts.targets import same_target
from mmrnet.tables.columns import default_subgroups, find_column, level_key, optional_column
from mmrnet.tables.reading import read_table
from mmrnet.tables.values import parse_dates, parse_ids, parse_numbers
from mmrnet.tables.writing import write_table

__all__ = [
    "TRAIN",
    "Classes",
    "Cohort",
    "CohortRow",
    "Exclusion",
    "Fit",
    "Fold",
    "MappedLabels",
    "Patient",
    "Predictions",
    "SplitConfig",
    "SplitPlan",
    "as_predictions",
    "default_facts",
    "default_subgroups",
    "find_column",
    "id_column",
    "level_key",
    "map_labels",
    "optional_column",
    "parse_dates",
    "parse_ids",
    "parse_numbers",
    "plan_splits",
    "read_cohort",
    "read_subtypes",
    "read_table",
    "refuse_identifiers",
    "same_target",
    "write_table",
]
