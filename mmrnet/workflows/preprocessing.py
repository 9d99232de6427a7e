"""Reading a cohort's images into the cache, and setting aside the patients who cannot be used."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path

from mmrnet.codes import Message, Reason
from mmrnet.errors import ImageError
from mmrnet.execution import READING, Lost, Pool
from mmrnet.model.cases import Case
from mmrnet.model.duplicates import same_study
from mmrnet.model.folder import Manifest
from mmrnet.model.modality import CaseFinder, Preprocessor
from mmrnet.progress import Progress
from mmrnet.storage import digest
from mmrnet.tables import CohortRow, Exclusion, Patient
from mmrnet.tables.cohorts.exclusions import Kind
from mmrnet.training.cache import CachedCase, preprocess_once

log = logging.getLogger(__name__)

LOGGED_EXCLUSIONS = 5
SAMPLED_PATHS = 20
READING_LIMIT_S = 600
FINDING_LIMIT_S = 3600  # Where a network looks for the tumour as the images are read.


@dataclass(frozen=True, kw_only=True)
class PreprocessedCohort:
    """`images[i]` belongs to `patients[i]`, and was read from their `rows[i]`.

    `refused` are the patients whose images could not be read. `time_limit_s` is the user's limit
    for a row, which also holds if it is read again.
    """

    patients: list[Patient]
    images: list[list[CachedCase]]
    rows: list[list[CohortRow]]
    refused: list[tuple[Patient, Message]]
    excluded: list[Exclusion]
    time_limit_s: float | None

    @property
    def key(self) -> str:
        """A hash of the patients, images and marks. Moving the files does not change it."""
        people = [[p.id, p.site, p.label, p.split, p.date, dict(p.facts)] for p in self.patients]
        images = [[case.fingerprint for case in cases] for cases in self.images]
        hashes = (case.details.extras_hash for cases in self.images for case in cases)
        excluded = [one.patient_id for one in self.excluded]
        return digest([people, images, excluded, *filter(None, hashes)])


def pool_for(patients: Sequence[Patient], out: Path, scheduler: object) -> Pool:
    """Return a pool whose workers must see the output folder and a sample of the images."""
    sample = patients[:: max(1, len(patients) // SAMPLED_PATHS)]
    return Pool(scheduler, shared=[out, *(patient.rows[0].path for patient in sample)])


def preprocess_cohort(
    patients: Sequence[Patient],
    finder: CaseFinder,
    preprocessor: Preprocessor,
    *,
    model: Manifest | None = None,
    pool: Pool,
    progress: Progress,
    time_limit_s: float | None = None,
) -> PreprocessedCohort:
    """Prepare every row of every patient. A bad one is listed, and stops nothing.

    The same images, or any images of the same study, count once: of the ids that share them, a
    training patient or else the earliest is kept, and none if their labels disagree. Patients that
    `model` was made from are left out.
    """
    rows = [(index, row) for index, patient in enumerate(patients) for row in patient.rows]
    images: list[dict[str, CachedCase]] = [{} for _ in patients]
    sources: list[dict[str, CohortRow]] = [{} for _ in patients]
    faults: list[list[Message]] = [[] for _ in patients]
    excluded: list[Exclusion] = []

    def exclude(patient: Patient, row: CohortRow, reason: str, kind: str) -> None:
        if len(excluded) < LOGGED_EXCLUSIONS:
            what = "a study of " * (kind == Kind.UNUSABLE_IMAGES and len(patient.rows) > 1)
            log.warning("Left out %s%s: %s", what, patient.id, reason)
        excluded.append(
            Exclusion(
                patient_id=patient.id, site=patient.site, path=row.path, reason=reason, kind=kind
            )
        )

    outcomes = read_rows([row for _, row in rows], finder, preprocessor, pool, time_limit_s)
    for done, ((index, row), outcome) in enumerate(zip(rows, outcomes, strict=True), 1):
        if isinstance(outcome, Message):
            faults[index].append(outcome)
            exclude(patients[index], row, outcome, Kind.UNUSABLE_IMAGES)
        else:
            images[index][outcome.fingerprint] = outcome
            sources[index][outcome.fingerprint] = row
        progress("Reading images", done, len(rows))

    kept = []
    sharing, seen = _overlaps([list(own.values()) for own in images], model)
    for index, (patient, own) in enumerate(zip(patients, images, strict=True)):
        others = [patients[other] for other in sorted(sharing[index])]
        if index in seen:
            reason = "The model was made with these images, or others of the same study."
            exclude(patient, patient.rows[0], reason, Kind.USED_FOR_MODEL)
        elif rival := next((other for other in others if other.label != patient.label), None):
            reason = f"The same images as {rival.id}, who has the other label."
            exclude(patient, patient.rows[0], reason, Kind.COPY_OF_PATIENT)
        elif (first := min([patient, *others], key=_precedence)) is not patient:
            reason = f"The same images as {first.id}, or others of the same study."
            exclude(patient, patient.rows[0], reason, Kind.COPY_OF_PATIENT)
        elif own:
            kept.append(index)
    return PreprocessedCohort(
        patients=[patients[index] for index in kept],
        images=[[case for _, case in sorted(images[index].items())] for index in kept],
        rows=[[row for _, row in sorted(sources[index].items())] for index in kept],
        refused=[
            (p, Message(faults[i][0].code, " ".join(faults[i])))
            for i, p in enumerate(patients)
            if not images[i]
        ],
        excluded=excluded,
        time_limit_s=time_limit_s,
    )


def read_rows(
    rows: Sequence[CohortRow],
    finder: CaseFinder,
    preprocessor: Preprocessor,
    pool: Pool,
    time_limit_s: float | None = None,
) -> Iterator[CachedCase | Message]:
    """Yield each row's preprocessed case, or why it has none."""
    limit_s = time_limit_s or (FINDING_LIMIT_S if preprocessor.assets else READING_LIMIT_S)
    # Always in other processes, so that a decoder that crashes or hangs costs only its own row.
    outcomes = pool.isolated(
        partial(_read, finder, preprocessor), rows, READING, limit_s=lambda _: limit_s
    )
    for row, (_, outcome) in zip(rows, outcomes, strict=True):
        yield lost_reason(row, outcome) if isinstance(outcome, Lost) else outcome


def lost_reason(row: CohortRow, lost: Lost) -> Message:
    """Say that a row could not be read because its worker process was lost."""
    text = f"The process that read {row.path} {lost.what}, twice. Export it again."
    return Message(Reason.WORKER_LOST, text)


def exclusion_of(patient: Patient, reason: str, kind: str) -> Exclusion:
    """Return the record of a patient who is left out whole."""
    path = patient.rows[0].path
    return Exclusion(patient_id=patient.id, site=patient.site, path=path, reason=reason, kind=kind)


def _overlaps(
    images: Sequence[Sequence[CachedCase]], model: Manifest | None
) -> tuple[list[set[int]], set[int]]:
    """Return the patients who share a study with each, and those who share one with the model.

    Two series that do not overlap are of one study all the same if each matches a third.
    """
    from scipy.cluster.hierarchy import DisjointSet  # Here, so that the readers start sooner.

    cases = [(patient, case) for patient, own in enumerate(images) for case in own]
    owners = defaultdict(set)
    for patient, case in cases:
        for fingerprint in case.fingerprints:
            owners[fingerprint].add(patient)
    # The model's own studies take the negative numbers.
    known = [(-n, one) for n, one in enumerate(model.signatures if model else (), 1)]
    alike = same_study([*((patient, case.details.signature) for patient, case in cases), *known])
    seen = {patient for patient, others in alike.items() if min(others, default=0) < 0}
    seen.update(*(owners.get(mark, ()) for mark in (model.fingerprints if model else ())))
    sharing = [{other for other in alike.get(n, ()) if other >= 0} for n in range(len(images))]
    for patient, case in cases:
        sharing[patient].update(*(owners[fingerprint] for fingerprint in case.fingerprints))
    groups = DisjointSet(range(len(images)))
    for patient, others in enumerate(sharing):
        for other in others:
            groups.merge(patient, other)
    sharing = [groups.subset(patient) for patient in range(len(images))]
    return sharing, seen.union(*(sharing[patient] for patient in seen))


def case_of(finder: CaseFinder, row: CohortRow) -> Case:
    """Return the one case that a row names, or raise `ImageError`."""
    options = {name: row.cells[name] for name in finder.options if row.cells.get(name)}
    cases = finder.find(row.path, options)
    if len(cases) > 1:
        text = f"{row.path} holds {len(cases)} studies. Give each row the path of one."
        raise ImageError(text, Reason.AMBIGUOUS)
    return cases[0]


def _read(finder: CaseFinder, preprocessor: Preprocessor, row: CohortRow) -> CachedCase | Message:
    try:
        return preprocess_once(preprocessor, case_of(finder, row))
    except ImageError as error:
        return error.reason


def _precedence(patient: Patient) -> tuple[bool, date, str, str]:
    return patient.split != "train", patient.date or date.max, patient.site, patient.id
