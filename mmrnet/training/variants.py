"""Fitting a decision for each mark and each set of views that enough held-out patients have."""

from collections.abc import Mapping, Sequence

import numpy as np

from mmrnet.errors import TableError
from mmrnet.model.cases import MARKS
from mmrnet.model.clinical import CLINICAL
from mmrnet.model.decision import Decision, fit_decision
from mmrnet.model.fusion import MIN_PATIENTS
from mmrnet.model.recipe import Recipe
from mmrnet.model.variants import Variant, view_sets
from mmrnet.tables.cohorts.splits import MIN_HELD_OUT
from mmrnet.training.readings import Readings


def fit_variants(
    recipe: Recipe,
    readings: Readings,
    held_out: Mapping[int, Mapping[str, float]],
    labels: np.ndarray,
    subtypes: Sequence[str],
) -> list[Variant]:
    """Fit on the view scores of held-out readings. The first has the most views and the least help.

    A mark that few patients had gets no decision of its own: that of a less exact mark serves it.
    """
    preprocessor, clinical = readings.preprocessor, [CLINICAL] * bool(recipe.clinical)
    every = (*preprocessor.views, *preprocessor.row_views, *clinical)
    variants = []
    for views in view_sets(every, [*preprocessor.optional_views.values(), *zip(clinical)]):
        complete = [one for one, scores in held_out.items() if scores.keys() >= {*views}]
        most = 0
        for mark in (None, *reversed(MARKS)):
            own = [one for one in complete if readings.mark(one) == mark]
            is_too_few = np.bincount(labels[own], minlength=2).min() < MIN_HELD_OUT
            if is_too_few or len(own) < min(MIN_PATIENTS, most + 1):
                continue
            most = max(most, len(own))
            scores = np.array([[held_out[one][view] for view in views] for one in own])
            decision = fit_decision(
                scores, labels[own], recipe, subtypes=[subtypes[one] for one in own]
            )
            variants.append(
                Variant(
                    mark=mark,
                    views=views,
                    patients=len(own),
                    decision=decision,
                    quantiles=decision.quantiles(scores),
                )
            )
    if not variants:
        raise TableError("The tumour is known in too few held-out patients. Mark it in more.")
    # Every variant is a chance to pass the test for a signal, so one must vouch for the rest.
    best = [one for one in variants if one.views == variants[0].views][-1]
    if best.decision.calibration.informative:
        return variants
    return [one.model_copy(update={"decision": _like(one, best)}) for one in variants]


def _like(variant: Variant, silent: Variant) -> Decision:
    return variant.decision.model_copy(update={"calibration": silent.decision.calibration})
