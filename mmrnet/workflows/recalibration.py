"""Fitting a finished model to a site's own labelled cases, without retraining it."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from mmrnet.errors import RunError, TableError
from mmrnet.execution import Pool
from mmrnet.inference.runtime import exact_runtime
from mmrnet.model.decision import decision_for
from mmrnet.model.domain_gate import fit_gate, gate_sample
from mmrnet.model.folder import write_model
from mmrnet.model.recipe import DecisionConfig
from mmrnet.progress import Progress, silent
from mmrnet.stats.guarantee import CONFIDENCE, guaranteed_band, patients_needed
from mmrnet.training.cache_limit import cache_in_use
from mmrnet.training.precision_checks import Reference, with_precisions
from mmrnet.workflows.evaluation import preprocess_for, read_cohort_for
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


@cache_in_use()
def calibrate(
    cohort: str | os.PathLike[str],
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
    """
    if not all(0 < share < 1 for share in (sensitivity, specificity, confidence)):
        raise ValueError("sensitivity, specificity and confidence must lie between 0 and 1")
    folder = Path(out)
    model = load_model(model.folder if isinstance(model, Model) else model, runtime=exact_runtime())
    if folder.is_file() or any(folder.glob("*")):
        raise RunError(f"{folder} is not empty. Give --out a new folder for the new model.")
    old, recipe = model.manifest, model.recipe
    table = read_cohort_for(model, cohort, label, positive)
    outputs = Outputs(folder, Path(cohort), table, (), recipe.decision.by)
    with Pool() as pool:
        usable = preprocess_for(model, table, pool, progress)
        labels = np.array([patient.label for patient in usable.patients], int)
        negatives, positives = np.bincount(labels, minlength=2)
        if min(negatives, positives) < MIN_OF_EACH_CLASS:
            raise TableError(
                f"{Path(cohort).name} has {positives} {old.classes.positive} and {negatives} "
                f"{old.classes.negative} usable patients that are new to the model. Calibration "
                f"needs {MIN_OF_EACH_CLASS} of each."
            )
        sample, scored, moments = set(gate_sample(len(labels))), [], []
        for index, scores in enumerate(score_each(model, usable.images, pool, progress)):
            scored.append(scores.views)
            moments += [scores.moments] * (index in sample)
    views = np.array([list(own.values()) for own in scored])

    config = recipe.decision.model_copy(
        update={"sensitivity": sensitivity, "specificity": specificity}
    )
    subtypes = list(map(outputs.subtype, usable.patients))
    fusion = old.decision.fusion
    decision = decision_for(fusion, fusion(views), labels, config.targets, subtypes)
    # Calibration keeps the order of the scores, so fitting it on these patients spoils nothing.
    band = guaranteed_band(labels, decision.probability(views), config.targets, confidence)
    if not decision.calibration.informative:
        guarantee = "No guarantee: the model makes no call."
    elif band:
        guarantee = (
            f"Below {band.low:.4g} it misses at most {100 * (1 - sensitivity):.3g}% of "
            f"{old.classes.positive}, and from {band.high:.4g} it calls at most "
            f"{100 * (1 - specificity):.3g}% of {old.classes.negative} positive, each with "
            f"{100 * confidence:g}% confidence, for patients like these {len(labels)}."
        )
        config = DecisionConfig(rule="double", sensitivity=sensitivity, specificity=specificity)
        decision = decision.model_copy(update={"band": band, "bands": {}})
    else:
        needed = [patients_needed(share, confidence) for share in (sensitivity, specificity)]
        guarantee = (
            f"No guarantee: that needs {needed[0]} {old.classes.positive} and {needed[1]} "
            f"{old.classes.negative} patients, and there are {positives} and {negatives}."
        )
    cases = [case for own in usable.images for case in own]
    manifest = old.model_copy(
        update={
            "recipe": {**old.recipe, "decision": config.model_dump(mode="json")},
            "decision": decision,
            "gate": fit_gate(
                [case.details.measures for case in cases],
                moments,
                model.preprocessor.measures,
            ),
            "recalibration": f"Calibration, cut-offs and domain gate were refitted on "
            f"{len(labels)} further patients. {guarantee}",
            "held_out_quantiles": decision.quantiles(views),
            "signatures": (*old.signatures, *(case.details.signature for case in cases)),
            "phantom": old.phantom or any(case.details.phantom for case in cases),
            "fingerprints": tuple(
                sorted([*old.fingerprints, *(mark for c in cases for mark in c.fingerprints)])
            ),
        }
    )
    references = [Reference(own, one) for own, one in zip(usable.images, scored, strict=True)]
    with TemporaryDirectory() as work:
        manifest, files = with_precisions(
            manifest,
            model.files,
            model.preprocessor,
            references,
            cases,
            work=Path(work),
            progress=progress,
        )
        write_model(manifest, files.values(), folder)
    return Recalibrated(
        model=load_model(folder),
        patients=len(labels),
        excluded=len(table.excluded) + len(usable.excluded),
        guarantee=guarantee,
    )
