"""Decide which files under a path make up each study. Two patients are never mixed.

Only a summary of each series is kept. The headers of a study are fetched when it is asked for.
"""

import os
from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast

from mmrnet.codes import Caution, Message, Reason
from mmrnet.dicom.reading.acquisitions import grouped
from mmrnet.dicom.reading.dicomdir import listed_images
from mmrnet.dicom.reading.files import Skipped, Source, list_files, stamp_of
from mmrnet.dicom.reading.header import Header
from mmrnet.dicom.reading.index import Index, read_records
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.reading.split_off import LoneFiles
from mmrnet.dicom.reading.studies import Study, build_study
from mmrnet.dicom.reading.unreadable import UnreadableFiles
from mmrnet.errors import ImageError
from mmrnet.progress import Progress
from mmrnet.storage import digest


@dataclass(slots=True)
class _Part:
    """The files of one series in one folder."""

    first: Header  # With its first frame only.
    last_path: str = ""
    frames: int = 0
    rows: array = field(default_factory=lambda: array("I"))


class Entry(NamedTuple):
    """A study whose headers have not been fetched. Entries sort in the order of the studies."""

    path: Path
    patient_id: str
    key: str
    uid: str = ""
    parts: tuple[_Part, ...] = ()
    volume_file: Source | None = None


class Catalogue:
    """The studies under a path, as they were when it was listed."""

    def __init__(self, root: Path, progress: Progress) -> None:
        self._root = root
        self._stamps: dict[str, int | None] = {}  # Of folders, zips and unfinished files.
        self._records = read_records(list_files(root, self._stamps), root, progress)
        parts, skipped, volume_files = self._summarise(progress)
        if not parts and not volume_files:
            raise _nothing_found(root, skipped)

        alike = grouped(parts, lambda part: _identity(part.first))
        studies = _merge_split_studies([study for group in alike for study in _by_folder(group)])
        self.entries = [_entry(study, root) for study in studies]
        self._beside = _skipped_beside(self.entries, skipped)
        self._dicomdirs = {
            Path(file.source.folder): file.source
            for file in skipped
            if file.source.name.upper() == "DICOMDIR"
        }
        for file in volume_files:
            key = digest(os.path.relpath(str(file), root))[:8]
            self.entries.append(Entry(Path(file.path), "", key, volume_file=file))
        self.entries.sort(key=lambda entry: entry[:3])
        if len(self.entries) == 1 and isinstance(self._records, Index):
            self._records.delete_cache()  # A lone study is seldom read twice.
        self._named: dict[str, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            for name in {entry.key, *(part.first.study.uid for part in entry.parts)} - {""}:
                self._named[name].append(entry)

        self._unreadable = UnreadableFiles(skipped, {part.first.series.uid for part in parts})
        series = grouped(parts, lambda part: _series_identity(part.first))
        self._lone_files = LoneFiles(
            part.first for part, *more in series if not more and len(part.rows) == 1 >= part.frames
        )

    def _summarise(self, progress: Progress) -> tuple[list[_Part], list[Skipped], list[Source]]:
        parts: dict[tuple, _Part] = {}
        skipped, volume_files = [], []
        for row in range(len(self._records)):
            record = self._records[row]
            if isinstance(record, Header):
                frames = record.frames
                key = (_identity(record), _series_identity(record), record.source.folder)
                if (part := parts.get(key)) is None:
                    part = parts[key] = _Part(record._replace(frames=frames[:1]))
                part.rows.append(row)
                part.frames += len(frames)
                part.last_path = record.source.path
            elif isinstance(record, Skipped):
                skipped.append(record)
                if record.source.stamp and (record.damage or not record.source.size):
                    self._stamps[record.source.path] = record.source.stamp  # Still being copied?
            else:
                volume_files.append(record)
            if (row + 1) % 1000 == 0 or row + 1 == len(self._records):
                progress("Grouping files", row + 1, len(self._records))
        return list(parts.values()), skipped, volume_files

    def entry(self, key_or_uid: str) -> Entry:
        found = self._named.get(key_or_uid, [])
        if len(found) == 1:
            return found[0]
        keys = ", ".join(entry.key for entry in (found or self.entries)[:5])
        fault = f"{len(found)} studies with the UID" if found else "no study"
        raise ImageError(
            f"{self._root} holds {fault} {key_or_uid!r}. Give a key, such as {keys}.",
            Reason.AMBIGUOUS if found else Reason.NOT_FOUND,
        )

    def study(self, entry: Entry) -> Study:
        """Return a DICOM study, with its series as the files store them."""
        study = build_study(self._headers(entry), key=entry.key, path=entry.path)
        skipped = self._beside[entry.path]
        warnings = (
            Message(Caution.IMAGES_SKIPPED, f"{file.source} {file.damage}; it was skipped.")
            for file in skipped
            if file.damage
        )
        marked = self._unreadable.mark_damaged(study.series)
        checked = (self._lone_files.checked(one, entry.uid) for one in marked)
        return replace(
            study,
            series=tuple(self._with_dicomdir_count(one) for one in checked),
            skipped_files=study.skipped_files + len(skipped),
            warnings=tuple(islice(warnings, 5)),
        )

    def _with_dicomdir_count(self, series: Series) -> Series:
        """Add the count of the nearest DICOMDIR above the series."""
        above = Path(str(series.frames[0].source)).parents if series.frames else ()
        dicomdir = next(filter(None, map(self._dicomdirs.get, above)), None)
        count = listed_images(dicomdir)[series.uid] if dicomdir else 0
        return replace(series, images_listed=count)

    def is_current(self, key_or_uid: str) -> bool:
        """Tell whether every folder, and every file of this study, is as it was when listed."""
        stamps = dict(self._stamps)
        for entry in self._named.get(key_or_uid, ()):
            stamps |= {header.source.path: header.source.stamp for header in self._headers(entry)}
        return all(stamp_of(path) == stamp for path, stamp in stamps.items())

    def _headers(self, entry: Entry) -> list[Header]:
        rows = sorted(row for part in entry.parts for row in part.rows)
        return [cast(Header, self._records[row]) for row in rows]


def _nothing_found(path: Path, skipped: list[Skipped]) -> ImageError:
    damaged = next((file for file in skipped if file.damage), None)
    if damaged:
        text = f"{damaged.source} {damaged.damage}. Export or unpack the study again."
        return ImageError(text, damaged.code)
    endings = Counter(Path(file.source.name).suffix or "without ending" for file in skipped)
    kinds = ", ".join(f"{count} {ending}" for ending, count in endings.most_common(4))
    found = f"holds no images, only other files ({kinds})" if skipped else "is empty"
    remedy = "Give DICOM files, a zip of them, or a NIfTI, NRRD or MHA file."
    return ImageError(f"{path} {found}. {remedy}", Reason.NOT_FOUND)


def _identity(header: Header) -> tuple:
    tags = header.study
    if tags.uid:
        return tags.patient_id, tags.uid
    return tags.patient_id, tags.name_checksum, tags.accession, tags.date, tags.time, tags.study_id


def _series_identity(header: Header) -> tuple:
    study, series = header.study, header.series
    return study.patient_id, study.uid, series.uid, series.number, series.modality


def _by_folder(parts: list[_Part], depth: int = 1) -> Iterator[list[_Part]]:
    """Split files without a study UID by folder, unless the folders are series of one study."""
    folders = grouped(parts, lambda part: part.first.source.folder)
    if parts[0].first.study.uid or len(folders) == 1 or _are_one_study(folders):
        yield parts
        return
    for branch in grouped(parts, lambda part: tuple(part.first.source.folder.split("/")[:depth])):
        yield from _by_folder(branch, depth + 1)


def _are_one_study(folders: list[list[_Part]]) -> bool:
    uids = [{part.first.series.uid for part in folder} for folder in folders]
    if set.intersection(*uids) - {""}:
        return True
    numbers = [n for folder in folders for n in {part.first.series.number for part in folder}]
    if len(set(numbers)) < len(numbers):
        return False
    tags = folders[0][0].first.study
    if tags.patient_id or tags.accession or (tags.date and tags.time):
        return True
    # With no identifier at all, only a folder that holds just a scout or a report shows it.
    siblings = len({Path(folder[0].first.source.folder).parent for folder in folders}) == 1
    return siblings and any(sum(part.frames for part in folder) < 3 for folder in folders)


def _merge_split_studies(studies: list[list[_Part]]) -> Iterator[list[_Part]]:
    """Join series that an anonymiser gave study UIDs of their own.

    Patient, accession number, date and frame of reference must all agree.
    """

    def order(study: list[_Part]) -> tuple:
        tags = study[0].first.study
        is_known = tags.uid and tags.patient_id and tags.accession
        return (tags.patient_id, tags.accession, tags.date) if is_known else (id(study),)

    def references(study: list[_Part]) -> set[str]:
        return {part.first.series.frame_of_reference for part in study} - {""}

    for alike in grouped(studies, order):
        joined: list[list[_Part]] = []
        for study in alike:
            same = [other for other in joined if references(other) & references(study)]
            joined = [other for other in joined if not references(other) & references(study)]
            joined.append([part for one in (*same, study) for part in one])
        # A dose report or a scout has no frame of reference, or one of its own.
        scans = [study for study in joined if sum(part.frames for part in study) > 2]
        if len(scans) == 1 and len(joined) < len(alike):
            joined = [[part for study in joined for part in study]]
        for study in joined:
            yield sorted(study, key=lambda part: part.first.study.uid)


def _entry(parts: list[_Part], root: Path) -> Entry:
    first = parts[0].first
    ends = [path for part in parts for path in (part.first.source.path, part.last_path)]
    folder = min(part.first.source.folder for part in parts) or "."
    place = "" if first.study.uid else os.path.relpath(folder, root)
    return Entry(
        path=Path(os.path.commonpath(ends)),
        patient_id=first.study.patient_id,
        key=digest([_identity(first), place])[:8],
        uid=first.study.uid,
        parts=tuple(parts),
    )


def _skipped_beside(entries: list[Entry], skipped: list[Skipped]) -> dict[Path, list[Skipped]]:
    """Return the skipped files that lie under the path of each study."""
    inside: dict[Path, list[Skipped]] = {entry.path: [] for entry in entries}
    for file in skipped:
        for folder in inside if len(entries) == 1 else Path(str(file.source)).parents:
            if folder in inside:
                inside[folder].append(file)
    return inside
