"""What must be remembered of a result in the PACS, to replace or withdraw it after its files go."""

import datetime
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel
from pydicom import Dataset, dcmread
from pydicom.errors import InvalidDicomError
from pydicom.uid import KeyObjectSelectionDocumentStorage

FIRST_SERIES, SERIES_STEP = 9901, 10
WITHDRAWN = "WITHDRAWN"

# They place an object in its study. The patient's name and birth date are not among them.
_STUDY_KEYWORDS = (
    "PatientID",
    "IssuerOfPatientID",
    "StudyInstanceUID",
    "StudyDate",
    "StudyTime",
    "StudyID",
    "AccessionNumber",
)
_LEFT_EMPTY = ("PatientName", "PatientBirthDate", "PatientSex", "ReferringPhysicianName")


class Instance(NamedTuple):
    sop_class: str
    series_uid: str
    sop_uid: str


class SentResult(BaseModel, frozen=True):
    """A report, its capture and any SEG. `number` counts the study's results, from 1."""

    kind: Literal["result", "withdrawal"]
    number: int
    time: datetime.datetime
    model: str
    study: dict[str, str]
    instances: tuple[Instance, ...]

    def study_attributes(self) -> Dataset:
        """Return the patient and study attributes for another object of the same study."""
        attributes = Dataset()
        for keyword, value in (dict.fromkeys(_LEFT_EMPTY, "") | self.study).items():
            setattr(attributes, keyword, value)
        return attributes

    def references(self) -> list[Dataset]:
        """Return each object as far as another needs it, in order to refer to it."""
        references = []
        for instance in self.instances:
            references.append(one := self.study_attributes())
            one.SOPClassUID, one.SeriesInstanceUID, one.SOPInstanceUID = instance
        return references


def is_rejection_note(dataset: Dataset) -> bool:
    """Tell the object that rejects an earlier result from those of the result itself."""
    return dataset.get("SOPClassUID") == KeyObjectSelectionDocumentStorage


def read_sent_result(files: Sequence[Path]) -> SentResult | None:
    """Return the record of one delivery's files, or None if none of them can be read."""
    datasets = []
    for file in sorted(files):
        try:
            dataset = dcmread(file, stop_before_pixels=True)
        except (OSError, InvalidDicomError):
            continue
        if "SOPInstanceUID" in dataset and not is_rejection_note(dataset):
            datasets.append(dataset)
    if not datasets:
        return None
    first = datasets[0]
    return SentResult(
        kind="withdrawal" if WITHDRAWN in first.SeriesDescription else "result",
        number=1 + (int(first.SeriesNumber) - FIRST_SERIES) // SERIES_STEP,
        time=datetime.datetime.fromisoformat(f"{first.ContentDate}T{first.ContentTime}"),
        model=first.SoftwareVersions[-1],
        study={name: str(first.get(name)) for name in _STUDY_KEYWORDS if name in first},
        instances=tuple(
            Instance(one.SOPClassUID, one.SeriesInstanceUID, one.SOPInstanceUID) for one in datasets
        ),
    )
