"""How the AUC in held-out development patients grows with the number of patients trained on."""

import logging
from collections.abc import Callable
from dataclasses import asdict
from statistics import fmean
from typing import TYPE_CHECKING, Any

import numpy as np

from mmrnet.errors import TableError
from mmrnet.stats import auc, cross_validated_auc
from mmrnet.tables import Fit, Fold
from mmrnet.tables.cohorts.splits import MIN_FIT

if TYPE_CHECKING:
    from mmrnet.training.folds import Fitted

log = logging.getLogger(__name__)

SHARES = (1 / 8, 1 / 4, 1 / 2, 3 / 4)


def learning_curve(
    final: Fit,
    fitted: "Fitted",
    labels: np.ndarray,
    refit: Callable[[str, Fit], "Fitted"],
    *,
    seed: int,
) -> list[dict[str, Any]]:
    """Return a point for each share of the final fit's patients, and last for that fit itself.

    `refit` carries out a fit under a name. No fit made here has any test patient.
    """
    points = []
    for number, share in enumerate(SHARES, 1):
        smaller = _smaller(final, labels, share, seed)
        if min(np.bincount(labels[f.fit], minlength=2).min() for f in smaller.folds) < MIN_FIT:
            continue
        try:
            points.append(_point(smaller, refit(f"curve-{number}", smaller), labels))
        except TableError as error:
            log.info("The learning curve has no point at %.0f%%. %s", 100 * share, error)
    return [*points, _point(final, fitted, labels)]


def _smaller(fit: Fit, labels: np.ndarray, share: float, seed: int) -> Fit:
    """Keep a share of each class in each fold. A larger share holds the patients of a smaller."""
    rng, folds = np.random.default_rng(seed), []
    for fold in fit.folds:
        classes = [rng.permutation(fold.fit[labels[fold.fit] == label]) for label in (0, 1)]
        kept = np.concatenate([one[: round(share * len(one))] for one in classes])
        folds.append(Fold(fit=kept, held_out=fold.held_out))
    return Fit(folds=tuple(folds), test={})


def _point(fit: Fit, fitted: "Fitted", labels: np.ndarray) -> dict[str, Any]:
    # The fusion is fitted on the held-out patients, so they can judge only the views themselves.
    readings = fitted.readings
    own = {n: readings.of([n]) for fold in fit.folds for n in fold.held_out.tolist()}
    scores = {n: fmean(fitted.scores[one[0]].values()) for n, one in own.items() if one.size}
    truth, values = labels[list(scores)], list(scores.values())
    area = cross_validated_auc(truth, [values]) if fit.folds[1:] else auc(truth, values).safe
    return {
        "patients": round(fmean(len(fold.fit) for fold in fit.folds)),
        "positives": round(fmean(labels[fold.fit].sum() for fold in fit.folds)),
        "auc": {name: asdict(area)[name] for name in ("value", "low", "high")},
    }
