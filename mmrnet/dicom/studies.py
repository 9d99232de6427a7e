"""Find the studies under a path: one for each patient and study, never mixed."""

import datetime
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmrnet.dicom.files import Skipped, Source, list_files
from mmrnet.dicom.header import Header, read_header
from mmrnet.dicom.passes import grouped
from mmrnet.dicom.series import Series, build_series
from mmrnet.dicom.unreadable import Suspects
from mmrnet.dicom.volume_files import describe_volume_file, is_volume_file
from mmrnet.errors import ImageError
from mmrnet.storage import digest

Record = Header | Skipped | Source


@dataclass(frozen=True, kw_only=True)
class Study:
    """The images of one examination of one patient. Text that the files lack is empty.

    Attributes
    ----------
    key
        A short stable text that tells it from the other studies under the same path.
    path
        The deepest folder, zip or file that holds all of it.
    files
        Its files on disk. A zip counts as one.
    skipped_files
        How many files in or beside it are no CT images: reports, screenshots, stray files.
    warnings
        Damaged files beside it that could not be traced to a series.
    """

    key: str
    path: Path
    files: tuple[Path, ...] = field(repr=False)
    series: tuple[Series, ...]
    patient_id: str = ""
    accession: str = ""
    study_uid: str = ""
    date: datetime.date | None = None
    sex: str = ""
    age_years: float | None = None
    description: str = ""
    skipped_files: int = 0
    warnings: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"study {self.key} in {self.path}"


def find_studies(path: Path | str) -> list[Study]:
    """Return the studies in a folder, zip, DICOMDIR, DICOM file, or NIfTI, NRRD or MHA file.

    Pixels are read only to tell whether two images at one position are copies.

    Raises
    ------
    ImageError
        If there is no study at all. A study without CT is returned like any other.
    """
    return group_studies(map(read_record, list_files(Path(path))), path)


def read_record(file: Source | Skipped) -> Record:
    """Read what `group_studies` needs of one file. The file and the record can be pickled."""
    return file if isinstance(file, Skipped) or is_volume_file(file) else read_header(file)


def group_studies(records: Iterable[Record], path: Path | str) -> list[Study]:
    """Group the records of all the files under `path`."""
    headers, skipped, studies = [], [], []
    for record in records:
        if isinstance(record, Header):
            headers.append(record)
        elif isinstance(record, Skipped):
            skipped.append(record)
        else:
            file = Path(record.path)
            key = digest(os.path.relpath(file, path))[:8]
            series = (describe_volume_file(file),)
            studies.append(Study(key=key, path=file, files=(file,), series=series))
    if not headers and not studies:
        raise ImageError(_nothing_found(path, skipped))

    suspects = Suspects(skipped, headers)
    inside: dict[Path, list[Skipped]] = defaultdict(list)
    for file_skipped in skipped:
        for folder in Path(str(file_skipped.source)).parents:
            inside[folder].append(file_skipped)
    groups = [part for group in grouped(headers, _identity) for part in _by_folder(group)]
    for group in groups:
        study = _study(group, path)
        beside = skipped if len(groups) == 1 else inside.get(study.path, [])
        studies.append(
            replace(
                study,
                series=tuple(suspects.checked(one, study.study_uid) for one in study.series),
                skipped_files=study.skipped_files + len(beside),
                warnings=tuple(
                    f"{file.source} {file.damage}; it was skipped."
                    for file in beside
                    if file.damage
                )[:5],
            )
        )
    return sorted(studies, key=lambda study: (study.path, study.patient_id, study.key))


def _nothing_found(path: Path | str, skipped: list[Skipped]) -> str:
    damaged = next((file for file in skipped if file.damage), None)
    if damaged:
        return f"{damaged.source} {damaged.damage}. Export or unpack the study again."
    endings = Counter(Path(file.source.name).suffix or "without ending" for file in skipped)
    kinds = ", ".join(f"{count} {ending}" for ending, count in endings.most_common(4))
    found = f"holds no images, only other files ({kinds})" if skipped else "is empty"
    return f"{path} {found}. Give DICOM files, a zip of them, or a NIfTI, NRRD or MHA file."


def _identity(header: Header) -> tuple:
    tags = header.study
    if tags.uid:
        return tags.patient_id, tags.uid
    return tags.patient_id, tags.person, tags.accession, tags.date, tags.time, tags.study_id


def _by_folder(headers: list[Header], depth: int = 1) -> Iterator[list[Header]]:
    """Part files without a study UID by folder, unless the folders are plainly its series."""
    folders = grouped(headers, lambda header: header.source.folder)
    if headers[0].study.uid or len(folders) == 1 or _are_one_study(folders):
        yield headers
        return
    for branch in grouped(headers, lambda header: tuple(header.source.folder.split("/")[:depth])):
        yield from _by_folder(branch, depth + 1)


def _are_one_study(folders: list[list[Header]]) -> bool:
    uids = [{header.series.uid for header in folder} for folder in folders]
    if set.intersection(*uids) - {""}:
        return True
    numbers = [n for folder in folders for n in {header.series.number for header in folder}]
    if len(set(numbers)) < len(numbers):
        return False
    tags = folders[0][0].study
    if tags.patient_id or tags.accession or (tags.date and tags.time):
        return True
    # With no identifier at all, only a folder that holds just a scout or a report shows it.
    siblings = len({Path(folder[0].source.folder).parent for folder in folders}) == 1
    return siblings and any(sum(len(h.frames) for h in folder) < 3 for folder in folders)


def _study(headers: list[Header], root: Path | str) -> Study:
    files = sorted({header.source.path for header in headers})
    path = Path(os.path.commonpath(files))
    tags = next((header for header in headers if header.frames), headers[0]).study
    place = "" if tags.uid else os.path.relpath(min(h.source.folder for h in headers) or ".", root)
    return Study(
        key=digest([_identity(headers[0]), place])[:8],
        path=path,
        files=tuple(map(Path, files)),
        series=build_series(headers),
        patient_id=tags.patient_id,
        accession=tags.accession,
        study_uid=tags.uid,
        date=_date(tags.date),
        sex=tags.sex,
        age_years=_years(tags.age),
        description=tags.description,
        skipped_files=sum(not any(frame.position for frame in h.frames) for h in headers),
    )


def _date(text: str) -> datetime.date | None:
    with suppress(ValueError):
        return datetime.date.fromisoformat(text.replace(".", ""))
    return None


def _years(age: str) -> float | None:
    match = re.fullmatch(r"(\d+) ?([DWMY]?)", age.upper())
    if not match or not int(match[1]):
        return None
    return int(match[1]) / {"D": 365.25, "W": 52.18, "M": 12}.get(match[2], 1)
