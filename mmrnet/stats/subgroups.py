"""Cutting a clinical column into levels, and testing whether the AUC differs between them."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from mmrnet.errors import TableError
from mmrnet.stats.accuracy import accuracy
from mmrnet.stats.cut_offs import MIN_LEVEL_CLASS
from mmrnet.stats.roc import modelled_variance
from mmrnet.tables import level_key, parse_numbers
from mmrnet.tables.values import NUMBER_LIKE, parse_ranges

MISSING = "(missing)"
MAX_LEVELS = 60
MAX_NUMBERED_LEVELS = 5  # Up to this many distinct numbers are codes, such as stages.
_CODED = re.compile(r"(.*[ _])?(site|cent(er|re)|hospital|institution|scanner)([ _]?(id|code))?")


def measurements(column: pd.Series) -> pd.Series | None:
    """Return a column of text as numbers if it holds measurements, and None if categories."""
    distinct = column[column != ""].drop_duplicates()
    if _CODED.fullmatch(level_key(str(column.name))) or len(distinct) <= MAX_NUMBERED_LEVELS:
        return None
    # A stray text among many numbers is a fault to be named, and not a reason for many levels.
    share = distinct.str.fullmatch(NUMBER_LIKE).mean()
    return _numbers(column) if share == 1 or (share > 0.8 and len(distinct) > 20) else None


def require_categories(column: pd.Series) -> None:
    """Raise `TableError` if a column holds measurements, which cannot each have cut-offs."""
    if measurements(column) is not None:
        raise TableError(f"{column.name!r} holds measurements. Group them in a new column.")


def levels_of(column: pd.Series, cuts: Sequence[float] = ()) -> pd.Series:
    """Return each patient's level, as an ordered categorical. Blanks form a level of their own.

    Numbers are cut at `cuts`, or else at their median; a number on a cut goes below it. A value
    such as `>100` counts as missing if it could lie on either side of a cut.
    Spellings of a category that differ in case or spacing are one level.

    Examples
    --------
    >>> levels_of(pd.Series(["61", "", "70"], name="age"), [65]).tolist()
    ['≤ 65', '(missing)', '> 65']
    """
    numbers = _numbers(column) if cuts else measurements(column)
    if numbers is not None:
        cuts = sorted(set(cuts)) or [float(numbers.median())]
        inner = [f"> {low:g} to {high:g}" for low, high in pairwise(cuts)]
        names = [f"≤ {cuts[0]:g}", *inner, f"> {cuts[-1]:g}"]
        lowest, highest = (
            pd.cut(end, [-np.inf, *cuts, np.inf], labels=names, include_lowest=True)
            for end in parse_ranges(column)
        )
        levels = lowest.where(lowest == highest).set_axis(column.index)
    else:
        counts = column[column != ""].value_counts()
        usual: dict[str, str] = {}
        spelling = {text: usual.setdefault(level_key(text), text) for text in counts.index}
        if len(usual) > MAX_LEVELS:
            raise TableError(
                f"The column {column.name!r} has {len(usual)} different values, and a subgroup "
                f"can have {MAX_LEVELS}. Group them in a new column."
            )
        order = pd.CategoricalDtype(sorted(usual.values(), key=_natural), ordered=True)
        levels = column.map(spelling).astype(order)
    if MISSING not in levels.cat.categories:
        levels = levels.cat.add_categories(MISSING)
    return levels.fillna(MISSING)


def by_level(patients: pd.DataFrame, levels: pd.Series) -> dict[str, dict[str, Any]]:
    """Return the figures of `accuracy` for each level that has patients."""
    groups = patients.groupby(levels[patients.index], observed=True)
    return {str(level): accuracy(own, min_class=MIN_LEVEL_CLASS) for level, own in groups}


def heterogeneity(levels: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    """Test whether the levels of `by_level` that have an AUC share one. Blanks take no part.

    Two levels get DeLong's unpaired test, on Welch's degrees of freedom as in pROC; more get
    Cochran's Q. A perfectly separated level has no variance of its own, so it takes the one that
    the levels' mean AUC implies.
    """
    from scipy import stats

    usable = [one for name, one in levels.items() if name != MISSING and not one["note"]]
    areas = np.array([one["auc"]["value"] for one in usable])
    if len(usable) < 2 or areas.mean() in (0, 1):
        why = "fewer than two levels have an AUC" if len(usable) < 2 else "no level has an error"
        return {"test": None, "statistic": None, "df": None, "p": None, "note": f"No test: {why}."}
    variances = np.array(
        [
            one["auc"]["variance"]
            or modelled_variance(areas.mean(), one["positives"], one["negatives"])
            for one in usable
        ]
    )
    if len(usable) == 2:
        test, statistic = "DeLong, unpaired", (areas[0] - areas[1]) / np.sqrt(variances.sum())
        df = variances.sum() ** 2 / (variances**2 / [one["n"] - 1 for one in usable]).sum()
        p = 2 * stats.t.sf(abs(statistic), df)
    else:
        pooled = np.average(areas, weights=1 / variances)
        test, statistic = "Cochran's Q", ((areas - pooled) ** 2 / variances).sum()
        df = len(areas) - 1
        p = stats.chi2.sf(statistic, df)
    figures = {"statistic": float(statistic), "df": float(df), "p": float(p)}
    return {"test": test, **figures, "note": None}


def add_holm(tests: Sequence[dict[str, Any]]) -> None:
    """Give each test a `p_holm`, corrected for all of them that have a `p`."""
    from statsmodels.stats.multitest import multipletests

    made = [test for test in tests if test["p"] is not None]
    for test in tests:
        test["p_holm"] = None
    if made:
        corrected = multipletests([test["p"] for test in made], method="holm")[1]
        for test, p in zip(made, corrected, strict=True):
            test["p_holm"] = float(p)


def _numbers(column: pd.Series) -> pd.Series:
    distinct = column.drop_duplicates()
    return column.map(dict(zip(distinct, parse_numbers(distinct), strict=True))).astype(float)


def _natural(text: str) -> list[tuple[float, str]]:
    parts = re.findall(r"(\d+(?:\.\d+)?)|(\D+)", text.casefold())
    return [(float(number), "") if number else (np.inf, word) for number, word in parts]
