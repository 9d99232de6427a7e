"""Fitting the views that are a row of numbers, in the same folds as the networks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mmrnet.errors import TableError
from mmrnet.model.cases import rows_of
from mmrnet.model.clinical import CLINICAL, Fact, clinical_row, learn_fact
from mmrnet.model.linear import LinearModel, fit_linear, linear_score
from mmrnet.tables import Fit, Fold
from mmrnet.tables.cohorts.splits import MIN_FIT
from mmrnet.training.readings import Readings

# Radiomic features are many and alike, so most should drop out. Clinical facts are few and chosen.
MANY_VALUES, FEW_VALUES = (25, 0.3), (3, 0)  # The penalty, and the share of it that is L1.
# A larger penalty would drop every feature of a small cohort, however strong.
MAX_PENALTY_PER_PATIENT = 1 / 6
# Of the development patients. With fewer, a view would cost the others more than it gives.
LEAST_SHARE = 1 / 3


@dataclass(frozen=True, kw_only=True)
class RowViews:
    """Each view's model in each fold, and by view each held-out or test reading's score."""

    clinical: tuple[Fact, ...]
    models: dict[str, tuple[LinearModel, ...]]
    scores: dict[str, dict[int, float]]


def fit_row_views(
    readings: Readings, labels: np.ndarray, cells: Sequence[Mapping[str, str]], fit: Fit
) -> RowViews:
    """Fit on a split of the readings, given each reading's label and clinical cells."""
    patients = {readings.patients[one]: cells[one] for one in fit.development}
    table = pd.DataFrame(list(patients.values()), dtype=str)
    facts = tuple(learn_fact(name, table[name]) for name in table)
    rows = [rows_of([case.details for case in cases]) for cases in readings.images]
    for own, texts in zip(rows, cells, strict=True):
        if row := clinical_row(facts, texts):
            own[CLINICAL] = np.array(row)

    models, scores = {}, {}
    for view in (*readings.preprocessor.row_views, *[CLINICAL] * bool(facts)):
        has_it = np.array([view in own for own in rows])
        most, l1_ratio = FEW_VALUES if view == CLINICAL else MANY_VALUES
        fitted, found = [], dict[int, float]()
        for fold in folds_with(view, has_it, labels, fit):
            values = np.array([rows[one][view] for one in fold.fit])
            weights = readings.weights(fold.fit)
            penalty = min(most, MAX_PENALTY_PER_PATIENT * weights.sum())
            fitted.append(
                fit_linear(values, labels[fold.fit], weights, penalty=penalty, l1_ratio=l1_ratio)
            )
            found |= {n: linear_score(fitted[-1:], rows[n][view]).item() for n in fold.held_out}
        for tested in fit.test.values():
            found |= {n: linear_score(fitted, rows[n][view]).item() for n in tested[has_it[tested]]}
        models[view], scores[view] = tuple(fitted), found
    return RowViews(clinical=facts, models=models, scores=scores)


def folds_with(view: str, has_it: np.ndarray, labels: np.ndarray, fit: Fit) -> list[Fold]:
    """Return a fit's folds with only the readings that have a view, if enough of them do."""
    folds = [
        Fold(fit=fold.fit[has_it[fold.fit]], held_out=fold.held_out[has_it[fold.held_out]])
        for fold in fit.folds
    ]
    share = has_it[fit.development].mean()
    fewest = min(np.bincount(labels[fold.fit], minlength=2).min() for fold in folds)
    if share < LEAST_SHARE:
        raise TableError(
            f"Only about {share:.0%} of the development patients have the view {view!r}, which "
            "is too few to train it. Add what they lack, or take it out of the recipe."
        )
    if fewest < MIN_FIT or not all(fold.held_out.size for fold in folds):
        raise TableError(
            f"Too few development patients of a class have the view {view!r}. Add patients, or "
            "mark more tumours if the locator did not find them."
        )
    return folds
