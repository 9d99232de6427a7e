"""Measuring a finished model on a labelled cohort."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from mmrnet.errors import RunError, TableError
from mmrnet.execution import Pool
from mmrnet.model.folder import MANIFEST
from mmrnet.model.result import Result
from mmrnet.progress import Progress, silent
from mmrnet.storage import digest
from mmrnet.tables import Cohort, Patient, read_cohort
from mmrnet.training.cache_limit import cache_in_use
from mmrnet.workflows.auditing import audit
from mmrnet.workflows.model_card import describe
from mmrnet.workflows.outputs import OUTPUTS, Outputs, Tested, path_of, probabilities
from mmrnet.workflows.prediction import Model
from mmrnet.workflows.preprocessing import PreprocessedCohort, pool_for, preprocess_cohort
from mmrnet.workflows.run_folder import Run, claim, finish, locked
from mmrnet.workflows.scoring import score_each

log = logging.getLogger(__name__)


def evaluate(
    cohort: str | os.PathLike[str],
    model: Model | str | os.PathLike[str] | None,
    out: str | os.PathLike[str],
    *,
    label: Sequence[str] = (),
    positive: str | None = None,
    subgroups: Sequence[str] = (),
    clinical: Sequence[str] = (),
    overwrite: bool = False,
    scheduler: object = None,
    time_limit_s: float | None = None,
    progress: Progress = silent,
) -> Run:
    """Score a cohort with a model and its frozen cut-off, and write predictions and a report.

    Patients whose images the model was made with are left out and listed. Other arguments are as
    for `train`.
    """
    folder = Path(out)
    model = Model.load(model)
    if (folder / "model" / MANIFEST).exists():
        raise RunError(f"{folder} is the folder of a training run. Choose another --out.")
    table = read_cohort_for(model, cohort, label, positive)
    for note in table.notes:
        log.info("%s", note)
    outputs = Outputs(folder, Path(cohort), table, subgroups, model.recipe.decision.by)
    baseline = [outputs.column(name) for name in clinical]
    cells = outputs.clinical_cells(model.manifest.clinical)
    with locked(folder), cache_in_use(), pool_for(table.patients, folder, scheduler) as pool:
        usable = preprocess_for(model, table, pool, progress, time_limit_s)
        excluded = [*table.excluded, *usable.excluded]
        if not usable.patients:
            why = f" The first, {excluded[0].patient_id}: {excluded[0].reason}" if excluded else ""
            raise TableError(f"No patient of {cohort} can be evaluated.{why}")
        key = digest([model.id, model.runtime, table.excluded, usable.key])
        if claim(folder, key, OUTPUTS, overwrite=overwrite):
            log.info("%s already holds this evaluation.", folder)
            outputs.report_again(model.recipe.modality, usable, baseline)
            return Run(folder)
        results, runtimes = results_for(model, usable, pool, progress, outputs.subtype, cells)
        results += [(p, model.refusal(path_of(p), reason)) for p, reason in usable.refused]
        tested = [Tested(patient, patient.split or "all", result) for patient, result in results]
        findings = audit(model.recipe.modality, usable, probabilities(tested), baseline)
        left_out = outputs.exclusions(excluded, (case.patient for case in tested))
        facts = describe(model, usable, notes=table.notes, runtime=" or ".join(sorted(runtimes)))
        facts = facts.model_copy(update={"excluded": left_out, "audit": tuple(findings)})
        with finish(folder, key, {"models": [model.id], "facts": facts.model_dump(mode="json")}):
            outputs.write(tested, excluded, facts)
    return Run(folder)


def read_cohort_for(
    model: Model, cohort: str | os.PathLike[str], label: Sequence[str], positive: str | None
) -> Cohort:
    """Read a cohort table with the model's classes, without the labels that its recipe excludes."""
    classes, exclude = model.manifest.classes, model.recipe.exclude_labels
    return read_cohort(
        Path(cohort), label=label, positive=positive, classes=classes, exclude=exclude
    )


def preprocess_for(
    model: Model, cohort: Cohort, pool: Pool, progress: Progress, time_limit_s: float | None = None
) -> PreprocessedCohort:
    """Preprocess the images of the patients who are new to the model."""
    return preprocess_cohort(
        cohort.patients,
        model.finder,
        model.preprocessor,
        model=model.manifest,
        pool=pool,
        progress=progress,
        time_limit_s=time_limit_s,
    )


def results_for(
    model: Model,
    usable: PreprocessedCohort,
    pool: Pool,
    progress: Progress,
    subtype: Callable[[Patient], str] = lambda patient: "",
    cells: Mapping[tuple[str, str], Mapping[str, str]] | None = None,
) -> tuple[list[tuple[Patient, Result]], set[str]]:
    """Return each patient's result, and the runtimes that scored them."""
    results, runtimes = [], set[str]()
    scored = score_each(model, usable.images, pool, progress)
    for patient, cases, scores in zip(usable.patients, usable.images, scored, strict=True):
        runtimes.add(scores.runtime)
        images = [case.details for case in cases]
        facts = cells[patient.key] if cells else None
        result = model.result(path_of(patient), images, scores, subtype(patient), facts)
        results.append((patient, result))
    return results, runtimes
