"""Reads and writes tables: CSV and xlsx files, their headers, and the values in their cells.

The subpackage `cohorts` gives them their meaning: patients, labels, inclusion criteria and splits.
"""

from mmrnet.tables.cohorts.cohort import TRAIN, Cohort, Patient, read_cohort
from mmrnet.tables.cohorts.exclusions import Exclusion
from mmrnet.tables.cohorts.labels import Classes, map_labels
from mmrnet.tables.cohorts.predictions import (
    Predictions,
    as_predictions,
    default_facts,
    read_subtypes,
    refuse_identifiers,
)
from mmrnet.tables.cohorts.rows import CohortRow
from mmrnet.tables.cohorts.splits import Fit, Fold, SplitConfig, SplitPlan, plan_splits
from mmrnet.tables.cohorts.targets import same_target
from mmrnet.tables.columns import default_subgroups, find_column, level_key, optional_column
from mmrnet.tables.reading import TableSource, read_table, table_path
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
    "Patient",
    "Predictions",
    "SplitConfig",
    "SplitPlan",
    "TableSource",
    "as_predictions",
    "default_facts",
    "default_subgroups",
    "find_column",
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
    "table_path",
    "write_table",
]
