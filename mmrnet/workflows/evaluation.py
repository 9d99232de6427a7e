"""Measuring a finished model on a labelled cohort."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path

from mmrnet.codes import Message
from mmrnet.errors import RunError, TableError
from mmrnet.execution import Pool
from mmrnet.inference.scorer import Scores
from mmrnet.model.cases import Mark
from mmrnet.model.clinical import missing_facts
from mmrnet.model.folder import MANIFEST
from mmrnet.progress import Progress, silent
from mmrnet.storage import digest
from mmrnet.tables import Cohort, TableSource, read_cohort, table_path
from mmrnet.training.cache_limit import cache_in_use
from mmrnet.training.readings import Localising, Located, Readings
from mmrnet.workflows.auditing import audit
from mmrnet.workflows.correction_counts import with_corrections
from mmrnet.workflows.locating import read_tumours
from mmrnet.workflows.model_card import describe
from mmrnet.workflows.outputs import OUTPUTS, Outputs, Tested, path_of, probabilities
from mmrnet.workflows.prediction import Model
from mmrnet.workflows.preprocessing import PreprocessedCohort, pool_for, preprocess_cohort
from mmrnet.workflows.run_folder import Run, claim, finish, locked, record_source
from mmrnet.workflows.scoring import score_each
from mmrnet.workflows.withholding import Reading, answers

log = logging.getLogger(__name__)

_Cells = Mapping[tuple[str, str], Mapping[str, str]]


def evaluate(
    cohort: TableSource,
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
    outputs = Outputs(folder, cohort, table, subgroups, model.recipe.decision.by)
    baseline = [outputs.column(name) for name in clinical]
    cells = cells_for_model(model, outputs)
    with locked(folder), cache_in_use(), pool_for(table.patients, folder, scheduler) as pool:
        usable = preprocess_for(model, table, pool, progress, time_limit_s)
        excluded = [*table.excluded, *usable.excluded]
        if not usable.patients:
            why = f" The first, {excluded[0].patient_id}: {excluded[0].reason}" if excluded else ""
            raise TableError(f"No patient of {table_path(cohort)} can be evaluated.{why}")
        readings = readings_for(model, usable, pool, progress)
        # A tumour's crop changes with its point, which the whole scan does not show.
        crops = [c.fingerprint for own in readings.images for c in own if c.details.tumour]
        key = digest([model.id, model.runtime, table.excluded_for_key, usable.key, *crops])
        if claim(folder, key, OUTPUTS, overwrite=overwrite):
            log.info("%s already holds this evaluation.", folder)
            record_source(table, folder)
            outputs.report_again(model.recipe.modality, usable, baseline)
            return Run(folder)
        runtimes: set[str] = set()
        own = [cells[usable.patients[index].key] for index in readings.patients]
        scored = score_each(model, readings.images, pool, progress, own)
        tested = _tested(model, usable, readings, scored, outputs, cells, runtimes)
        findings = audit(model.recipe.modality, usable, probabilities(tested), baseline)
        left_out = outputs.exclusions(excluded, (case.patient for case in tested))
        facts = describe(model, usable, notes=table.notes, runtime=" or ".join(sorted(runtimes)))
        facts = facts.model_copy(update={"excluded": left_out, "audit": tuple(findings)})
        facts, record = with_corrections(facts, table, tested, folder)
        record |= {"models": [model.id], "facts": facts.model_dump(mode="json")}
        with finish(folder, key, record):
            outputs.write(tested, excluded, facts, usable=usable)
    return Run(folder)


def read_cohort_for(
    model: Model, cohort: TableSource, label: Sequence[str], positive: str | None
) -> Cohort:
    """Read a cohort table with the model's classes, without the labels that its recipe excludes."""
    classes, exclude = model.manifest.classes, model.recipe.exclude_labels
    return read_cohort(cohort, label=label, positive=positive, classes=classes, exclude=exclude)


def preprocess_for(
    model: Model, cohort: Cohort, pool: Pool, progress: Progress, time_limit_s: float | None = None
) -> PreprocessedCohort:
    """Preprocess the images of the patients who are new to the model.

    For a model of the tumour these are the whole scans, by which it knows its own patients.
    """
    preprocessor = model.preprocessor
    return preprocess_cohort(
        cohort.patients,
        model.finder,
        preprocessor.survey if isinstance(preprocessor, Localising) else preprocessor,
        model=model.manifest,
        pool=pool,
        progress=progress,
        time_limit_s=time_limit_s,
    )


def readings_for(
    model: Model, usable: PreprocessedCohort, pool: Pool, progress: Progress
) -> Readings:
    """Return what the model scores: each patient's images, in every way to find their tumour."""
    preprocessor, patients = model.preprocessor, range(len(usable.patients))
    if isinstance(preprocessor, Localising):
        located = Located(preprocessor=preprocessor, out_of_fold={})
        return read_tumours(model.finder, located, usable, patients, pool=pool, progress=progress)
    return Readings(preprocessor=preprocessor, images=usable.images, patients=patients, refusals={})


def cells_for_model(model: Model, outputs: Outputs) -> _Cells:
    """Return each patient's clinical facts from the cohort, and say how many cannot be used."""
    cells = outputs.clinical_cells(model.manifest.clinical)
    lacking = {who: missing_facts(model.manifest.clinical, own) for who, own in cells.items()}
    if faults := list(filter(None, lacking.values())):
        log.warning(
            "%d of %d patients lack a clinical fact that the model uses. For the first, %s.",
            len(faults),
            len(cells),
            "; ".join(faults[0]),
        )
    return cells


def _tested(
    model: Model,
    usable: PreprocessedCohort,
    readings: Readings,
    scored: Iterator[Scores],
    outputs: Outputs,
    cells: _Cells,
    runtimes: set[str],
) -> list[Tested]:
    """Answer each patient as the scores of their readings come, and add to `runtimes`."""

    def reading(index: int, mark: Mark | None, scores: Mapping[int, Scores]) -> Reading:
        found = readings.find(index, mark)
        if isinstance(found, Message):
            return found
        return [case.details for case in readings.images[found]], scores[found]

    has_locator = isinstance(model.preprocessor, Localising) and model.preprocessor.assets
    tested = []
    for index, patient in enumerate(usable.patients):
        own = readings.of([index]).tolist()
        scores = dict(zip(own, islice(scored, len(own)), strict=True))
        runtimes.update(one.runtime for one in scores.values())
        case = answers(
            model,
            patient,
            patient.split or "all",
            reading(index, None, scores),
            reading(index, "locator", scores) if has_locator else None,
            subtype=outputs.subtype(patient),
            cells=cells[patient.key],
        )
        tested.append(case)
    for patient, reason in usable.refused:
        refusal = model.refusal(path_of(patient), reason)
        tested.append(Tested(patient, patient.split or "all", refusal))
    return tested
