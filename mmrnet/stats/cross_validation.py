"""The AUC of a cross-validation, repeated or not, with an interval that allows for refitting."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mmrnet.stats.roc import Difference, auc, auc_difference, normal_test, score_interval
from mmrnet.tables import parse_numbers

# Each patient is tested, and also trains the models that test the others, so that a chance likeness
# between two patients counts twice. benchmarks/intervals.py measures the coverage.
VARIANCE_FACTOR = 2
REPEAT = re.compile(r"repeat_\d+_probability")


@dataclass(frozen=True, kw_only=True)
class CrossValidatedAuc:
    """The mean of the AUCs of the `repeats`, with its variance and its 95% interval."""

    value: float
    variance: float
    low: float | None
    high: float | None
    repeats: list[float]


def cross_validated_auc(labels: ArrayLike, repeats: Sequence[ArrayLike]) -> CrossValidatedAuc:
    """Take each repeat's out-of-fold score of each patient, with NaN where there is none.

    The variance is twice DeLong's, plus that of a mean over so few repeats. More repeats remove
    only the second part, because they bring no new patients.
    """
    truth, scores = np.asarray(labels), np.asarray(repeats, dtype=float)
    scored = ~np.isnan(scores)
    areas = [auc(truth[has], own[has]) for own, has in zip(scores, scored, strict=True)]
    negatives, positives = np.bincount(truth[scored.any(axis=0)].astype(int)).tolist()
    return over_repeats([(one.value, one.variance) for one in areas], positives, negatives)


def over_repeats(
    areas: Sequence[tuple[float, float | None]], positives: int, negatives: int
) -> CrossValidatedAuc:
    """Do the same from each repeat's AUC and DeLong's variance."""
    value, variance = _mean(areas)
    interval = asdict(score_interval(value, variance, positives, negatives))
    return CrossValidatedAuc(**interval, variance=variance, repeats=[one for one, _ in areas])


def cross_validated_difference(repeats: Iterable[Iterable[ArrayLike]]) -> Difference:
    """Compare two models with that variance. Each repeat has the labels and both models' scores."""
    return normal_test(*_mean([auc_difference(*one) for one in repeats]))


def has_folds(folds: pd.Series) -> bool:
    """Tell from each patient's fold whether a cohort was cross-validated."""
    return len({*folds} - {""}) > 1


def _mean(repeats: Sequence[tuple[float, float | None]]) -> tuple[float, float]:
    values = np.array([value for value, _ in repeats])
    variance = VARIANCE_FACTOR * np.mean([own or 0 for _, own in repeats])
    variance += values.var(ddof=1) / len(values) if len(values) > 1 else 0
    return float(values.mean()), float(variance)


def cross_validation(patients: pd.DataFrame, cells: pd.DataFrame) -> dict[str, Any] | None:
    """Return the figures of a cohort with several folds. `cells` may have a run's later repeats."""
    later = [parse_numbers(cells[name].fillna("")) for name in cells if REPEAT.fullmatch(name)]
    labels = patients["label"]
    repeats = [one for one in (patients["score"], *later) if labels[one.notna()].nunique() == 2]
    if not (has_folds(patients["fold"]) and repeats):
        return None
    folds = len({*patients["fold"]} - {""})
    return {"folds": folds, **asdict(cross_validated_auc(labels, repeats))}
