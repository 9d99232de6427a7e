"""Fitting a finished model to a site's own labelled cases, without retraining it."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from mmrnet.errors import RunError, TableError
from mmrnet.execution import Pool
from mmrnet.inference.runtime import exact_runtime
from mmrnet.model.decision import decision_for
from mmrnet.model.domain_gate import fit_gate, gate_sample
from mmrnet.model.folder import write_model
from mmrnet.model.recipe import DecisionConfig
from mmrnet.model.variants import Variant
from mmrnet.progress import Progress, silent
from mmrnet.report import write_card
from mmrnet.stats.guarantee import CONFIDENCE, guaranteed_band, patients_needed
from mmrnet.tables import Classes, TableSource, table_path
from mmrnet.training.cache_limit import cache_in_use
from mmrnet.training.precision_checks import Reference, with_precisions
from mmrnet.workflows.evaluation import (
    cells_for_model,
    preprocess_for,
    read_cohort_for,
    readings_for,
)
from mmrnet.workflows.model_card import describe, situation
from mmrnet.workflows.outputs import Outputs
from mmrnet.workflows.prediction import Model, load_model
from mmrnet.workflows.scoring import score_each

log = logging.getLogger(__name__)

MIN_OF_EACH_CLASS = 10


@dataclass(frozen=True, kw_only=True)
class Recalibrated:
    """The new model, how many patients shaped it or were left out, and what it guarantees."""

    model: Model
    patients: int
    excluded: int
    guarantee: str


class _Refit(NamedTuple):
    variant: Variant
    is_guaranteed: bool
    guarantee: str


@cache_in_use()
def calibrate(
    cohort: TableSource,
    model: Model | str | os.PathLike[str] | None,
    out: str | os.PathLike[str],
    *,
    sensitivity: float = 0.95,
    specificity: float = 0.9,
    confidence: float = CONFIDENCE,
    label: Sequence[str] = (),
    positive: str | None = None,
    progress: Progress = silent,
) -> Recalibrated:
    """Write a new model folder with the same networks and fusion, and the rest refitted.

    The calibration, the cut-offs and the domain gate come from the cohort. If it has enough
    patients, the new model calls by a band that misses at most `1 - sensitivity` of the positives
    and calls at most `1 - specificity` of the negatives positive, each with this confidence.
    Otherwise it keeps its rule and promises nothing. Patients that the model was made with are
    left out. The faster number formats are checked again, on this machine.

    A model of the tumour or with clinical facts has a decision for each mark and set of views. Each
    is refitted on the patients who can be read that way, and is dropped if they are too few.
    """
    if not all(0 < share < 1 for share in (sensitivity, specificity, confidence)):
        raise ValueError("sensitivity, specificity and confidence must lie between 0 and 1")
    folder = Path(out)
    model = load_model(model.folder if isinstance(model, Model) else model, runtime=exact_runtime())
    if folder.is_file() or any(folder.glob("*")):
        raise RunError(f"{folder} is not empty. Give --out a new folder for the new model.")
    old, recipe = model.manifest, model.recipe
    table = read_cohort_for(model, cohort, label, positive)
    outputs = Outputs(folder, cohort, table, (), recipe.decision.by)
    cells = cells_for_model(model, outputs)
    with Pool() as pool:
        usable = preprocess_for(model, table, pool, progress)
        labels = np.array([patient.label for patient in usable.patients], int)
        negatives, positives = np.bincount(labels, minlength=2)
        if min(negatives, positives) < MIN_OF_EACH_CLASS:
            raise TableError(
                f"{table_path(cohort).name} has {positives} {old.classes.positive} and {negatives} "
                f"{old.classes.negative} usable patients that are new to the model. Calibration "
                f"needs {MIN_OF_EACH_CLASS} of each."
            )
        readings = readings_for(model, usable, pool, progress)
        owners = [usable.patients[index] for index in readings.patients]
        sample, scored, moments = set(gate_sample(len(owners))), [], []
        for index, scores in enumerate(score_each(model, readings.images, pool, progress)):
            details = [case.details for case in readings.images[index]]
            scored.append(model.view_scores(details, scores, cells[owners[index].key]))
            moments += [scores.moments] * (index in sample)

    config = recipe.decision.model_copy(
        update={"sensitivity": sensitivity, "specificity": specificity}
    )
    whole = Variant(mark=None, views=model.preprocessor.views, patients=0, decision=old.decision)
    refits, dropped = [], []
    for variant in old.variants or [whole]:
        own = [
            index
            for index, views in enumerate(scored)
            if readings.mark(index) == variant.mark and views.keys() >= {*variant.views}
        ]
        truth = np.array([owners[index].label for index in own], int)
        if np.bincount(truth, minlength=2).min() < MIN_OF_EACH_CLASS:
            dropped.append(variant)
            continue
        views = np.array([[scored[index][view] for view in variant.views] for index in own])
        subtypes = [outputs.subtype(owners[index]) for index in own]
        refits.append(_refit(variant, views, truth, subtypes, config, confidence, old.classes))
    lacking = "; ".join(situation(model, one, own_mark=True) for one in dropped)
    if not refits:
        raise TableError(
            f"Calibration needs {MIN_OF_EACH_CLASS} patients of each class in one of the model's "
            f"situations, and {table_path(cohort).name} has too few in all of them: {lacking}. "
            "Add the marks or clinical facts, or more patients."
        )
    variants = [refit.variant for refit in refits]
    if any(refit.is_guaranteed for refit in refits):
        config = DecisionConfig(rule="double", sensitivity=sensitivity, specificity=specificity)
    lines = [
        f"Decision {situation(model, one.variant, own_mark=True)}. " * bool(old.variants)
        + one.guarantee
        for one in refits
    ]
    if dropped:
        lines.append(
            f"Dropped, with fewer than {MIN_OF_EACH_CLASS} patients of a class: {lacking}. Such a "
            "case is now answered with fewer views or as for a less exact mark, or else refused."
        )
    guarantee = "\n".join(lines)
    cases = [case for own in usable.images for case in own]
    read = [case for own in readings.images for case in own]
    manifest = old.model_copy(
        update={
            "recipe": {**old.recipe, "decision": config.model_dump(mode="json")},
            "decision": variants[0].decision,
            "variants": tuple(variants) if old.variants else (),
            "gate": fit_gate(
                [case.details.measures for case in read],
                moments,
                model.preprocessor.measures,
                precomputed=recipe.network.precomputed,
            ),
            "recalibration": f"Calibration, cut-offs and domain gate were refitted on "
            f"{len(labels)} further patients. {' '.join(lines)}",
            "held_out_quantiles": variants[0].quantiles,
            "signatures": (*old.signatures, *(case.details.signature for case in cases)),
            "phantom": old.phantom or any(case.details.phantom for case in cases),
            "fingerprints": tuple(
                sorted([*old.fingerprints, *(mark for c in cases for mark in c.fingerprints)])
            ),
        }
    )
    references = [Reference(own, one) for own, one in zip(readings.images, scored, strict=True)]
    with TemporaryDirectory() as work:
        manifest, files = with_precisions(
            manifest,
            model.files,
            model.preprocessor,
            references,
            read,
            work=Path(work),
            progress=progress,
        )
        write_model(manifest, files.values(), folder)
    model = load_model(folder)
    untested = "This model has not been tested since it was recalibrated. Use 'mmrnet evaluate'."
    facts = describe(model, usable, notes=()).model_copy(update={"methods": ()})
    write_card(facts, [untested], folder)
    return Recalibrated(
        model=model,
        patients=len(labels),
        excluded=len(table.excluded) + len(usable.excluded),
        guarantee=guarantee,
    )


def _refit(
    variant: Variant,
    views: np.ndarray,
    labels: np.ndarray,
    subtypes: Sequence[str],
    config: DecisionConfig,
    confidence: float,
    classes: Classes,
) -> _Refit:
    """Keep a variant's fusion, and fit the rest on these scores (patients, views)."""
    fusion, shares = variant.decision.fusion, (config.sensitivity, config.specificity)
    decision = decision_for(fusion, fusion(views), labels, config.targets, subtypes)
    # Calibration keeps the order of the scores, so fitting it on these patients spoils nothing.
    band = guaranteed_band(labels, decision.probability(views), config.targets, confidence)
    if not decision.calibration.informative:
        band, guarantee = None, "No guarantee: the model makes no call."
    elif band:
        guarantee = (
            f"Below {band.low:.4g} it misses at most {100 * (1 - shares[0]):.3g}% of "
            f"{classes.positive}, and from {band.high:.4g} it calls at most "
            f"{100 * (1 - shares[1]):.3g}% of {classes.negative} positive, each with "
            f"{100 * confidence:g}% confidence, for patients like these {len(labels)}."
        )
        decision = decision.model_copy(update={"band": band, "bands": {}})
    else:
        negatives, positives = np.bincount(labels)
        needed = [patients_needed(share, confidence) for share in shares]
        guarantee = (
            f"No guarantee: that needs {needed[0]} {classes.positive} and {needed[1]} "
            f"{classes.negative} patients, and there are {positives} and {negatives}."
        )
    new = {"decision": decision, "patients": len(labels), "quantiles": decision.quantiles(views)}
    return _Refit(variant.model_copy(update=new), band is not None, guarantee)
