"""Several scores of the same patients, side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from mmrnet.stats.cross_validation import cross_validated_difference, has_folds
from mmrnet.stats.proportions import Estimate
from mmrnet.stats.roc import auc, paired_delong
from mmrnet.stats.subgroups import add_holm
from mmrnet.tables import Predictions

MAX_SCORES_IN_ALL_PAIRS = 6
COMBINED = "combined"


def area_of(labels: pd.Series, scores: pd.Series) -> dict[str, Any]:
    """Return how many patients have a score, and their AUC."""
    has = scores.notna()
    area = auc(labels[has], scores[has]) if labels[has].nunique() == 2 else Estimate()
    return {"n": int(has.sum()), "auc": asdict(area)}


def paired(
    labels: pd.Series, *repeats: tuple[pd.Series, pd.Series], is_folded: bool
) -> dict[str, Any] | None:
    """Test two scores in the patients who have both, and give the second's AUC in them.

    The test is DeLong's. If the scores come from a cross-validation it allows for that, and there
    may be a pair of scores for each of its repeats.
    """
    tables = (pd.concat([labels, *scores], axis=1).dropna().to_numpy().T for scores in repeats)
    usable = [one for one in tables if len({*one[0]}) == 2]
    if not usable:
        return None
    difference = cross_validated_difference(usable) if is_folded else paired_delong(*usable[0])
    area = fmean(auc(truth, second).value for truth, _, second in usable)
    return {"n": usable[0].shape[1], "second_auc": area} | asdict(difference)


def grouped_scores(predictions: Predictions, groups: Mapping[str, Sequence[str]]) -> pd.DataFrame:
    """Return each group's mean of the views that a patient has, and last the main score."""
    views = predictions.views
    means = {name: views.reindex(columns=own).mean(axis=1) for name, own in groups.items()}
    return pd.DataFrame(means | {COMBINED: predictions.scores.iloc[:, 0]})


def against_combined(patients: pd.DataFrame, scores: pd.DataFrame) -> dict[str, Any]:
    """Return the AUC of each of `grouped_scores`, and its paired test against the main score."""
    labels, pairs = patients["label"], [(name, COMBINED) for name in scores.columns.drop(COMBINED)]
    tests = _in_pairs(labels, scores, pairs, is_folded=has_folds(patients["fold"]))
    return {"scores": {name: area_of(labels, scores[name]) for name in scores}, "delong": tests}


def compare(labels: pd.Series, scores: pd.DataFrame, folds: pd.Series) -> dict[str, Any]:
    """Return each score's AUC, paired DeLong tests, and Fisher's LSD over `folds` if there are any.

    A pair is compared on the patients who have both scores. Past six scores, each is compared
    only with the first.
    """
    areas = {name: area_of(labels, scores[name]) for name in scores}
    pairs = list(combinations(scores, 2))
    if len(areas) > MAX_SCORES_IN_ALL_PAIRS:
        pairs = pairs[: len(areas) - 1]
    found = {
        "scores": areas,
        "delong": _in_pairs(labels, scores, pairs, is_folded=False),
        "folds": _over_folds(labels, scores, folds, pairs),
    }
    if pairs and has_folds(folds):
        found["cross_validation"] = _in_pairs(labels, scores, pairs, is_folded=True)
    return found


def _in_pairs(
    labels: pd.Series, scores: pd.DataFrame, pairs: list[tuple], *, is_folded: bool
) -> list[dict[str, Any]]:
    tests = [
        {"first": first, "second": second} | test
        for first, second in pairs
        if (test := paired(labels, (scores[first], scores[second]), is_folded=is_folded))
    ]
    add_holm(tests)
    return tests


def least_significant_difference(table: pd.DataFrame, pairs: list[tuple]) -> dict[str, Any] | None:
    """Return a one-way analysis of variance of the columns, and Fisher's LSD test of each pair.

    None if the columns do not vary within themselves.
    """
    from scipy import stats

    within, df = table.var().mean(), table.size - table.shape[1]
    if not within > 1e-24:
        return None
    anova, error = stats.f_oneway(*table.to_numpy().T), np.sqrt(2 * within / len(table))
    reach = float(stats.t.ppf(0.975, df) * error)
    tests = []
    for first, second in pairs:
        value = float(table[first].mean() - table[second].mean())
        difference = asdict(Estimate(value=value, low=value - reach, high=value + reach))
        p = float(2 * stats.t.sf(abs(value) / error, df))
        tests.append({"first": first, "second": second, **difference, "p": p})
    return {"f": float(anova.statistic), "p": float(anova.pvalue), "pairs": tests}


def _over_folds(
    labels: pd.Series, scores: pd.DataFrame, folds: pd.Series, pairs: list[tuple]
) -> dict[str, Any] | None:
    complete = scores[scores.notna().all(axis=1) & (folds != "")]
    areas = {
        str(fold): {name: auc(labels[own.index], own[name]).value for name in own}
        for fold, own in complete.groupby(folds)
        if labels[own.index].nunique() == 2
    }
    if len(areas) < 2:
        return None
    table = pd.DataFrame.from_dict(areas, orient="index")
    return {"auc": areas, "lsd": least_significant_difference(table, pairs) if pairs else None}
