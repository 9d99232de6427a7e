"""Reading a cohort's images into the cache, and setting aside the patients who cannot be used."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import date
from functools import partial
from pathlib import Path

from mmrnet.core.cache import CachedCase, prepare_once
from mmrnet.core.modality import Modality, Progress
from mmrnet.errors import ImageError
from mmrnet.execution import READING, Lost, Pool
from mmrnet.storage import cache_folder, digest
from mmrnet.tables import CohortRow, Exclusion, Patient

__all__ = ["Intake", "pool_for", "take_in"]

log = logging.getLogger(__name__)

LOGGED_EXCLUSIONS = 5
SAMPLED_PATHS = 20
UNUSABLE = "unusable images"
SEEN = "used to make the model"
COPY = "copy of another patient"


@dataclass(frozen=True, kw_only=True)
class Intake:
    """`images[i]` belongs to `patients[i]`. `refused` are those whose images could not be read."""

    patients: list[Patient]
    images: list[list[CachedCase]]
    refused: list[tuple[Patient, str]]
    excluded: list[Exclusion]

    @property
    def key(self) -> str:
        """A hash of the patients and their images. Moving the files does not change it."""
        people = [[p.id, p.site, p.label, p.split, p.date, dict(p.facts)] for p in self.patients]
        images = [[case.fingerprint for case in cases] for cases in self.images]
        return digest([people, images, [one.patient_id for one in self.excluded]])


def pool_for(patients: Sequence[Patient], out: Path, scheduler: object) -> Pool:
    """Return a pool whose workers must see the output folder and a sample of the images."""
    sample = patients[:: max(1, len(patients) // SAMPLED_PATHS)]
    return Pool(scheduler, shared=[out, *(patient.rows[0].path for patient in sample)])


def take_in(
    patients: Sequence[Patient],
    modality: Modality,
    *,
    seen: Collection[str] = (),
    pool: Pool,
    progress: Progress,
) -> Intake:
    """Prepare every row of every patient. A bad one is listed, and stops nothing.

    The same images count once: of the ids that share them, a training patient or else the earliest
    is kept, and none if their labels disagree. Patients with a fingerprint in `seen` are left out.
    """

    rows = [(index, row) for index, patient in enumerate(patients) for row in patient.rows]
    images: list[dict[str, CachedCase]] = [{} for _ in patients]
    faults: list[list[str]] = [[] for _ in patients]
    excluded: list[Exclusion] = []

    def exclude(patient: Patient, row: CohortRow, reason: str, kind: str) -> None:
        if len(excluded) < LOGGED_EXCLUSIONS:
            what = "a study of " * (kind == UNUSABLE and len(patient.rows) > 1)
            log.warning("Left out %s%s: %s", what, patient.id, reason)
        excluded.append(
            Exclusion(
                patient_id=patient.id, site=patient.site, path=row.path, reason=reason, kind=kind
            )
        )

    # Left behind if a decoder crashes on these files, which are then read in other processes.
    crashes, warning = [], cache_folder("reading") / digest([row.path for _, row in rows])
    may_stay = not warning.exists()
    warning.touch()

    def lost(row: CohortRow, how: Lost) -> str:
        crashes.append(row)
        return f"The process that read {row.path} {how.what}, twice. Export it again."

    outcomes = pool.map(
        partial(_read, modality), [row for _, row in rows], READING, may_stay=may_stay, if_lost=lost
    )
    for done, ((index, row), outcome) in enumerate(zip(rows, outcomes, strict=True), 1):
        if isinstance(outcome, str):
            faults[index].append(outcome)
            exclude(patients[index], row, outcome, UNUSABLE)
        else:
            images[index][outcome.fingerprint] = outcome
        progress("Reading images", done, len(rows))
    if not crashes:
        warning.unlink(missing_ok=True)

    owners: dict[str, list[Patient]] = {}
    known_by = [[mark for case in own.values() for mark in case.fingerprints] for own in images]
    for patient, marks in zip(patients, known_by, strict=True):
        for fingerprint in marks:
            owners.setdefault(fingerprint, []).append(patient)

    kept = []
    for patient, own, marks in zip(patients, images, known_by, strict=True):
        sharing = [other for fingerprint in marks for other in owners[fingerprint]]
        if any(fingerprint in seen for fingerprint in marks):
            exclude(
                patient,
                patient.rows[0],
                "The model was made with these images.",
                SEEN,
            )
        elif rival := next((other for other in sharing if other.label != patient.label), None):
            reason = f"The same images as {rival.id}, who has the other label."
            exclude(patient, patient.rows[0], reason, COPY)
        elif own and (first := min(sharing, key=_precedence)) is not patient:
            exclude(
                patient,
                patient.rows[0],
                f"The same images as {first.id}.",
                COPY,
            )
        elif own:
            kept.append((patient, [own[fingerprint] for fingerprint in sorted(own)]))
    return Intake(
        patients=[patient for patient, _ in kept],
        images=[own for _, own in kept],
        refused=[(p, " ".join(faults[i])) for i, p in enumerate(patients) if not images[i]],
        excluded=excluded,
    )


def _read(modality: Modality, row: CohortRow) -> CachedCase | str:
    options = {name: row.cells[name] for name in modality.options if row.cells.get(name)}
    try:
        cases = modality.find(row.path, options)
        if len(cases) > 1:
            return f"{row.path} holds {len(cases)} studies. Give each row the path of one."
        return prepare_once(modality, cases[0])
    except ImageError as error:
        return str(error)


def _precedence(patient: Patient) -> tuple[bool, date, str, str]:
    return patient.split != "train", patient.date or date.max, patient.site, patient.id
