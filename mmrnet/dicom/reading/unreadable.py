"""Trace unreadable files to the series that they may be slices of."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import chain, product

from mmrnet.codes import Caution, Message, Reason
from mmrnet.dicom.reading import geometry
from mmrnet.dicom.reading.files import Skipped
from mmrnet.dicom.reading.header import Header
from mmrnet.dicom.reading.series import Series

_COMPANIONS = ("CT", "SR", "PR", "KO", "OT", "SC", "DOC")  # Modalities that stray into a series.


class Suspects:
    """The skipped files under a path, so that none of them passes for a missing slice."""

    def __init__(
        self,
        skipped: Iterable[Skipped],
        *,
        series_uids: set[str],
        twins: Iterable[Header],
        loners: Iterable[Header],
    ) -> None:
        """`twins` share a SOP UID with a skipped file. `loners` are alone in their series."""
        placed = {(f.sop_uid, f.position) for header in twins for f in header.frames[:1]}
        intact = Counter(sop_uid for sop_uid, _ in placed if sop_uid)
        self._by_series: dict[str, Skipped] = {}
        self._by_name: dict[tuple[str, str], list[Skipped]] = defaultdict(list)
        self._damaged: dict[str, Skipped] = {}  # The first of each folder.
        for file in skipped:
            if intact[file.sop_uid] == 1:  # Some anonymisers give every file the same UID.
                continue
            if file.series_uid and file.series_uid in series_uids:
                self._by_series[file.series_uid] = file
            else:
                self._by_name[file.source.folder, _pattern(file.source.name)].append(file)
                if file.damage:
                    self._damaged.setdefault(file.source.folder, file)
        self._folders = {folder for folder, _ in self._by_name}
        # Files alone in their series, by folder and by each UID that they may share with another.
        self._loners: dict[tuple[str, str], list[Header]] = defaultdict(list)
        for loner in loners:
            for uid in {loner.study.uid, loner.series.uid}:
                self._loners[loner.source.folder, uid].append(loner)

    def checked(self, series: Series, study_uid: str) -> Series:
        """Return the series, marked as damaged if one of its files may be unreadable."""
        if series.problem:
            return series
        folders = sorted({frame.source.folder for frame in series.frames})
        if file := self._by_series.get(series.uid) or self._neighbour(series, folders):
            damage = file.damage or "is empty or no longer DICOM"
            return series.with_damage(Message(file.code, f"{file.source} {damage}"))
        keys = product(folders, {series.uid, study_uid}) if series.slices > 2 else ()
        loners = {h.source: h for key in keys for h in self._loners.get(key, ())}
        notes = list(series.notes)
        for source, header in sorted(loners.items()):
            if _belongs(header, series):
                return series.with_damage(
                    Message(
                        Reason.UNREADABLE, f"{source} fits the series but its identifiers differ"
                    )
                )
            if _is_doubtful(header, series):
                text = f"Dropped {source}, which may be a slice with a damaged header."
                notes.append(Message(Caution.IMAGES_SKIPPED, text))
        return replace(series, notes=tuple(notes))

    def _neighbour(self, series: Series, folders: list[str]) -> Skipped | None:
        if self._folders.isdisjoint(folders):
            return None
        names = {frame.source.name for frame in series.frames}
        keys = product(folders, sorted(set(map(_pattern, names))))
        alike = [file for key in keys for file in self._by_name.get(key, ())]
        numbers = sorted(map(_numbers, names))
        found = (file for file in alike if _is_next_to(_numbers(file.source.name), numbers))
        if geometry.plan_grid(series.frames).has_hole:
            return next(chain(found, alike, filter(None, map(self._damaged.get, folders))), None)
        return next(found, None)


def identifiers(header: Header) -> tuple:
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


def _is_next_to(own: list[int], numbers: list[list[int]]) -> bool:
    """Tell whether a name's numbers continue the sorted numbers of the others, or lie within."""
    if numbers[0] <= own <= numbers[-1]:
        return True
    end, inner = (numbers[0], numbers[1:2]) if own < numbers[0] else (numbers[-1], numbers[-2:-1])
    return any(own == [2 * a - b for a, b in zip(end, other, strict=False)] for other in inner)


def _numbers(name: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d+", name)]
