"""The table of patient characteristics: each clinical column, by class or cohort, with a test."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mmrnet.stats.subgroups import MISSING

NORMALITY_P = 0.05
MAX_SHAPIRO_PATIENTS = 5000  # Past this the test is unreliable, and a mean is normal anyway.
MIN_EXPECTED_COUNT = 5


def characteristic(labels: pd.Series, values: pd.Series) -> dict[str, Any]:
    """Describe numbers, or the levels of `levels_of`, in the negatives and in the positives."""
    values, classes = values[labels.index], [labels == label for label in (0, 1)]
    return in_groups(values, classes) | group_test(values, classes)


def across_cohorts(patients: pd.DataFrame, columns: dict[str, pd.Series]) -> dict[str, Any]:
    """Describe each column in all patients and then in each cohort, and compare the cohorts."""
    names = patients["split"].unique().tolist()
    cohorts = [patients["split"] == name for name in names]
    groups = [patients["split"].notna(), *cohorts]
    return {
        "cohorts": names,
        "n": [int(own.sum()) for own in groups],
        "label": group_test(patients["label"].astype("category"), cohorts),
        "columns": {
            name: in_groups(values, groups) | group_test(values, cohorts)
            for name, values in columns.items()
        },
    }


def in_groups(values: pd.Series, groups: Sequence[pd.Series]) -> dict[str, Any]:
    """Count each level, or sum up the numbers, in each group. A group is a boolean column."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return {"levels": {str(n): row.tolist() for n, row in _counts(values, groups).iterrows()}}

    def describe(own: np.ndarray) -> dict[str, float] | None:
        if len(own) < 2:
            return None
        figures = [own.mean(), own.std(ddof=1), *np.quantile(own, [0.25, 0.5, 0.75])]
        return dict(zip(("mean", "sd", "q1", "median", "q3"), map(float, figures), strict=True))

    return {
        "numbers": [describe(values[own].dropna().to_numpy()) for own in groups],
        "missing": [int(values[own].isna().sum()) for own in groups],
    }


def group_test(values: pd.Series, groups: Sequence[pd.Series]) -> dict[str, Any]:
    """Return the name and the p of a test between the groups, in which no missing value counts.

    Numbers get Student's t test where Shapiro-Wilk finds every group normal, and otherwise
    Mann-Whitney's. For more than two groups, these are an analysis of variance and Kruskal-Wallis.
    Levels get Pearson's χ², or Fisher's test where an expected count is below 5.
    """
    with warnings.catch_warnings(action="ignore"):  # SciPy's, about samples that do not vary.
        if len(groups) < 2:
            found = None
        elif isinstance(values.dtype, pd.CategoricalDtype):
            found = _test_levels(_counts(values, groups).drop(MISSING, errors="ignore").to_numpy())
        else:
            found = _test_numbers([values[own].dropna().to_numpy() for own in groups])
    test, p = (found[0], np.asarray(found[1].pvalue).item()) if found else (None, None)
    return {"test": test, "p": p}


def _counts(levels: pd.Series, groups: Sequence[pd.Series]) -> pd.DataFrame:
    counts = pd.DataFrame({n: levels[own].value_counts(sort=False) for n, own in enumerate(groups)})
    return counts[counts.any(axis=1)]


def _test_numbers(groups: list[np.ndarray]) -> tuple[str, Any] | None:
    from scipy import stats

    if min(map(len, groups)) < 3 or not np.ptp(np.concatenate(groups)):
        return None
    if all(
        np.ptp(one) and (len(one) > MAX_SHAPIRO_PATIENTS or stats.shapiro(one)[1] > NORMALITY_P)
        for one in groups
    ):
        return ("ANOVA", stats.f_oneway(*groups)) if groups[2:] else ("t", stats.ttest_ind(*groups))
    if groups[2:]:
        return "Kruskal-Wallis", stats.kruskal(*groups)
    return "Mann-Whitney", stats.mannwhitneyu(*groups)


def _test_levels(table: np.ndarray) -> tuple[str, Any] | None:
    from scipy import stats

    if len(table) < 2 or not table.any(axis=0).all():
        return None
    pearson = stats.chi2_contingency(table, correction=False)
    if pearson.expected_freq.min() >= MIN_EXPECTED_COUNT:
        return "χ²", pearson
    if table.shape == (2, 2):
        return "Fisher", stats.fisher_exact(table)
    sampling = stats.MonteCarloMethod(rng=np.random.default_rng(0))
    return "Fisher, Monte Carlo", stats.fisher_exact(table, method=sampling)
