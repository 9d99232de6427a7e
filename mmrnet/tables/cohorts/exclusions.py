"""Why a study, a row or a patient is left out of a cohort."""

from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path


class Kind(StrEnum):
    """The stable values of the column `kind`, which identify no one. A modality may add others."""

    NO_ID = "no id"
    NO_IMAGES = "no images"
    NO_ROW = "no row"
    AMBIGUOUS = "ambiguous match"
    FILTERED = "filtered out"
    NO_LABEL = "no label"
    CONFLICTING = "conflicting labels"
    UNREADABLE = "unreadable"
    NO_DATE = "no date"
    OUTSIDE_WINDOW = "outside the date window"
    OTHER_STUDY = "another study is named"
    DUPLICATE = "duplicate"
    UNUSABLE_IMAGES = "unusable images"
    USED_FOR_MODEL = "used to make the model"
    COPY_OF_PATIENT = "copy of another patient"
    ONE_MODALITY = "one modality only"
    REVIEW = "in review"


@dataclass(frozen=True)
class Rejection:
    """A reason to leave something out. `reason` may hold an identifier, and `kind` never does."""

    kind: str
    reason: str


@dataclass(frozen=True)
class Exclusion:
    """A patient, a row or a study that is left out. `path` is None where there are no images.

    `image_id` is the id of the images that were looked for, if that is not the patient's.
    """

    patient_id: str
    site: str
    path: Path | None
    reason: str
    kind: str
    image_id: str = ""
