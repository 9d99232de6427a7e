"""Trace unreadable files to the series that they may be slices of."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from mmrnet.dicom import geometry
from mmrnet.dicom.files import Skipped
from mmrnet.dicom.header import Header
from mmrnet.dicom.passes import grouped
from mmrnet.dicom.series import Series

_COMPANIONS = ("CT", "SR", "PR", "KO", "OT", "SC", "DOC")  # Modalities that stray into a series.


class Suspects:
    """The skipped files under a path, so that none of them passes for a missing slice."""

    def __init__(self, skipped: Sequence[Skipped], headers: Sequence[Header]) -> None:
        known = {header.series.uid for header in headers} - {""}
        placed = {(f.sop_uid, f.position) for header in headers for f in header.frames[:1]}
        intact = Counter(sop_uid for sop_uid, _ in placed if sop_uid)
        self._by_series: dict[str, Skipped] = {}
        self._by_folder: dict[str, list[Skipped]] = defaultdict(list)
        for file in skipped:
            if intact[file.sop_uid] == 1:  # Some anonymisers give every file the same UID.
                continue
            if file.series_uid in known:
                self._by_series[file.series_uid] = file
            else:
                self._by_folder[file.source.folder].append(file)
        # Files alone in their series, by folder and by each UID that they may share with another.
        self._loners: dict[tuple[str, str], list[Header]] = defaultdict(list)
        for first, *others in grouped(headers, _identifiers):
            if not others and len(first.frames) <= 1:
                for uid in {first.study.uid, first.series.uid}:
                    self._loners[first.source.folder, uid].append(first)

    def checked(self, series: Series, study_uid: str) -> Series:
        """Return the series, marked as damaged if one of its files may be unreadable."""
        if series.problem:
            return series
        folders = sorted({frame.source.folder for frame in series.frames})
        if file := self._by_series.get(series.uid) or self._neighbour(series, folders):
            damage = file.damage or "is empty or no longer DICOM"
            return series.with_damage(f"{file.source} {damage}")
        keys = product(folders, {series.uid, study_uid}) if series.slices > 2 else ()
        loners = {h.source: h for key in keys for h in self._loners.get(key, ())}
        notes = list(series.notes)
        for source, header in sorted(loners.items()):
            if _belongs(header, series):
                return series.with_damage(f"{source} fits the series but its identifiers differ")
            if _is_doubtful(header, series):
                notes.append(f"Dropped {source}, which may be a slice with a damaged header.")
        return replace(series, notes=tuple(notes))

    def _neighbour(self, series: Series, folders: list[str]) -> Skipped | None:
        beside = [file for folder in folders for file in self._by_folder.get(folder, ())]
        if not beside:
            return None
        names = {frame.source.name for frame in series.frames}
        patterns = set(map(_pattern, names))
        has_hole = geometry.plan_grid(series.frames).has_hole
        for file in beside:
            name = file.source.name
            alike = _pattern(name) in patterns
            if (has_hole and (alike or file.damage)) or (alike and _is_next_to(name, names)):
                return file
        return None


def _identifiers(header: Header) -> tuple:
    study, series = header.study, header.series
    return study.patient_id, study.uid, series.uid, series.number, series.modality


def _belongs(loner: Header, series: Series) -> bool:
    """Tell whether a damaged identifier has put a slice in a series or study of its own."""
    tags, own = loner.series, series.frames[0]
    has_its_number = tags.number is not None and tags.number == series.number
    if not loner.frames:
        return has_its_number and tags.uid == series.uid and tags.modality not in _COMPANIONS
    frame = loner.frames[0]
    alike = frame.thickness == own.thickness or frame.image_type == own.image_type
    return (has_its_number or alike) and series.lacks(frame) and geometry.can_stack(frame, own)


def _is_doubtful(loner: Header, series: Series) -> bool:
    """Tell whether a lone file that is outside the series bears the series' UID or its number."""
    tags = loner.series
    same_uid, same_number = tags.uid == series.uid, tags.number == series.number
    if same_uid and same_number and tags.modality == series.modality:
        return False  # The series itself accounts for it.
    return bool((same_uid and tags.uid) or (same_number and tags.number is not None))


def _pattern(name: str) -> str:
    return re.sub(r"[0-9a-fA-F]{8,}|\d+", "#", name)


def _is_next_to(name: str, names: set[str]) -> bool:
    """Tell whether a name continues the numbering of the others, or lies within it."""
    numbers = sorted(map(_numbers, names))
    own = _numbers(name)
    if numbers[0] <= own <= numbers[-1]:
        return True
    end, inner = (numbers[0], numbers[1:2]) if own < numbers[0] else (numbers[-1], numbers[-2:-1])
    return any(own == [2 * a - b for a, b in zip(end, other, strict=False)] for other in inner)


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]
