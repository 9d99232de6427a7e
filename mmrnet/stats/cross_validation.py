"""The AUC of a cross-validation, repeated or not, with an interval that allows for refitting."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mmrnet.stats.roc import auc, score_interval
from mmrnet.tables import parse_numbers

# Each patient is tested, and also trains the models that test the others, so that a chance likeness
# between two patients counts twice. benchmarks/intervals.py measures the coverage.
VARIANCE_FACTOR = 2
_REPEAT = re.compile(r"repeat_\d+_probability")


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
    values = np.array([value for value, _ in areas])
    variance = VARIANCE_FACTOR * np.mean([own or 0 for _, own in areas])
    variance += values.var(ddof=1) / len(values) if len(values) > 1 else 0
    interval = score_interval(float(values.mean()), float(variance), positives, negatives)
    return CrossValidatedAuc(**asdict(interval), variance=float(variance), repeats=values.tolist())


def cross_validation(patients: pd.DataFrame, cells: pd.DataFrame) -> dict[str, Any] | None:
    """Return the figures of a cohort with several folds. `cells` may have a run's later repeats."""
    later = [parse_numbers(cells[name].fillna("")) for name in cells if _REPEAT.fullmatch(name)]
    labels = patients["label"]
    repeats = [one for one in (patients["score"], *later) if labels[one.notna()].nunique() == 2]
    folds = len({*patients["fold"]} - {""})
    if folds < 2 or not repeats:
        return None
    return {"folds": folds, **asdict(cross_validated_auc(labels, repeats))}
