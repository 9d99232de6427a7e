"""The table of patient characteristics: each clinical column, by class, with a test."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from mmrnet.stats.subgroups import MISSING

NORMALITY_P = 0.05
MAX_SHAPIRO_PATIENTS = 5000  # Past this the test is unreliable, and a mean is normal anyway.
MIN_EXPECTED_COUNT = 5


def characteristic(labels: pd.Series, values: pd.Series) -> dict[str, Any]:
    """Describe numbers, or the levels of `levels_of`, in the negatives and in the positives.

    Numbers get Student's t test where Shapiro-Wilk finds both classes normal, and otherwise
    Mann-Whitney's. Levels get Pearson's χ², or Fisher's test where an expected count is below 5.
    Missing values are counted, and take no part in a test.
    """
    with warnings.catch_warnings(action="ignore"):  # SciPy's, about samples that do not vary.
        if isinstance(values.dtype, pd.CategoricalDtype):
            return _levels(labels, values)
        return _numbers(labels, values)


def _numbers(labels: pd.Series, values: pd.Series) -> dict[str, Any]:
    from scipy import stats

    groups = [values[labels == label].dropna().to_numpy() for label in (0, 1)]
    test = p = None
    if min(map(len, groups)) >= 3 and values.nunique() > 1:
        if all(
            np.ptp(one) and (len(one) > MAX_SHAPIRO_PATIENTS or stats.shapiro(one)[1] > NORMALITY_P)
            for one in groups
        ):
            test, p = "t", float(stats.ttest_ind(*groups).pvalue)
        else:
            test, p = "Mann-Whitney", float(stats.mannwhitneyu(*groups).pvalue)

    def describe(own: np.ndarray) -> dict[str, float] | None:
        if len(own) < 2:
            return None
        figures = [own.mean(), own.std(ddof=1), *np.quantile(own, [0.25, 0.5, 0.75])]
        return dict(zip(("mean", "sd", "q1", "median", "q3"), map(float, figures), strict=True))

    missing = [int(values[labels == label].isna().sum()) for label in (0, 1)]
    return {"numbers": [*map(describe, groups)], "missing": missing, "test": test, "p": p}


def _levels(labels: pd.Series, levels: pd.Series) -> dict[str, Any]:
    from scipy import stats

    counts = pd.DataFrame({c: levels[labels == c].value_counts(sort=False) for c in (0, 1)})
    counts = counts[counts.any(axis=1)]
    table = counts.drop(MISSING, errors="ignore").to_numpy()
    test = p = None
    if len(table) > 1 and table.any(axis=0).all():
        pearson = stats.chi2_contingency(table, correction=False)
        if pearson.expected_freq.min() >= MIN_EXPECTED_COUNT:
            test, p = "χ²", float(pearson.pvalue)
        elif len(table) == 2:
            test, p = "Fisher", float(stats.fisher_exact(table).pvalue)
        else:
            sampling = stats.MonteCarloMethod(rng=np.random.default_rng(0))
            fisher = stats.fisher_exact(table, method=sampling)
            test, p = "Fisher, Monte Carlo", np.asarray(fisher.pvalue).item()
    rows = {str(level): row.tolist() for level, row in counts.iterrows()}
    return {"levels": rows, "test": test, "p": p}
