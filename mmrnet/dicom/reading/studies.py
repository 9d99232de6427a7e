"""One examination of one patient, built from the headers of its files."""

import datetime
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from mmrnet.codes import Message
from mmrnet.dicom.reading.header import Header
from mmrnet.dicom.reading.series import Series, build_series


@dataclass(frozen=True, kw_only=True)
class Study:
    """The images of one examination of one patient. Text that the files lack is empty.

    Attributes
    ----------
    key
        A short stable text that tells it from the other studies under the same path.
    path
        The deepest folder, zip or file that holds all of it.
    member
        Its name within the zip, if it is a NIfTI file in one.
    files
        Its files on disk. A zip counts as one.
    study_uids
        Every study UID in its files. There are several if each series was given its own.
    skipped_files
        How many files in or beside it are no CT images: reports, screenshots, stray files.
    warnings
        Damaged files beside it that could not be traced to a series.
    """

    key: str
    path: Path
    files: tuple[Path, ...] = field(repr=False)
    series: tuple[Series, ...]
    member: str = ""
    patient_id: str = ""
    accession: str = ""
    study_uid: str = ""
    study_uids: tuple[str, ...] = ()
    date: datetime.date | None = None
    sex: str = ""
    age_years: float | None = None
    description: str = ""
    skipped_files: int = 0
    warnings: tuple[Message, ...] = ()

    def __str__(self) -> str:
        return f"study {self.key} in {self.path}"


def build_study(headers: list[Header], *, key: str, path: Path) -> Study:
    files = sorted({header.source.path for header in headers})
    tags = next((header for header in headers if header.frames), headers[0]).study
    return Study(
        key=key,
        path=path,
        files=tuple(map(Path, files)),
        series=build_series(headers),
        patient_id=tags.patient_id,
        accession=tags.accession,
        study_uid=tags.uid,
        study_uids=tuple(sorted({header.study.uid for header in headers} - {""})),
        date=parse_date(tags.date),
        sex=tags.sex,
        age_years=_years(tags.age),
        description=tags.description,
        skipped_files=sum(not any(frame.position for frame in h.frames) for h in headers),
    )


def parse_date(text: str) -> datetime.date | None:
    with suppress(ValueError):
        return datetime.date.fromisoformat(text.replace(".", ""))
    return None


def _years(age: str) -> float | None:
    match = re.fullmatch(r"(\d+) ?([DWMY]?)", age.upper())
    if not match or not int(match[1]):
        return None
    return int(match[1]) / {"D": 365.25, "W": 52.18, "M": 12}.get(match[2], 1)
