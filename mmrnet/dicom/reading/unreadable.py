"""Trace unreadable files to the series that they may be slices of.

An interrupted copy leaves a file that is empty or ends before its series UID. Only its name then
shows that it is a slice, and that the series has not fully arrived.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, product

from mmrnet.codes import Message
from mmrnet.dicom.reading import geometry
from mmrnet.dicom.reading.files import Skipped
from mmrnet.dicom.reading.series import Series


class UnreadableFiles:
    """The skipped files under a path, by series UID where they state one, and else by name."""

    def __init__(self, skipped: Iterable[Skipped], series_uids: set[str]) -> None:
        self._by_series: dict[str, list[Skipped]] = defaultdict(list)
        self._by_name: dict[tuple[str, str], list[Skipped]] = defaultdict(list)
        self._damaged: dict[str, list[Skipped]] = defaultdict(list)  # By folder.
        for file in skipped:
            if file.series_uid and file.series_uid in series_uids:
                self._by_series[file.series_uid].append(file)
            else:
                self._by_name[file.source.folder, _pattern(file.source.name)].append(file)
                if file.damage:
                    self._damaged[file.source.folder].append(file)
        self._folders = {folder for folder, _ in self._by_name}

    def mark_damaged(self, study: Sequence[Series]) -> Iterator[Series]:
        """Yield each series of a study, marked as damaged if one of its files is unreadable."""
        slices = {(f.sop_uid, f.position) for one in study for f in one.frames if not f.number}
        intact = Counter(sop_uid for sop_uid, _ in slices if sop_uid)
        for series in study:
            # A damaged copy of an intact slice is harmless, if its UID is that slice's alone.
            file = next((f for f in self._files_of(series) if intact[f.sop_uid] != 1), None)
            if file is None:
                yield series
            else:
                damage = file.damage or "is empty or no longer DICOM"
                yield series.with_damage(Message(file.code, f"{file.source} {damage}"))

    def _files_of(self, series: Series) -> Iterator[Skipped]:
        """Yield the files that may be slices of the series, the likeliest first."""
        yield from self._by_series.get(series.uid, ())
        folders = sorted({frame.source.folder for frame in series.frames} & self._folders)
        if series.problem or not folders:
            return
        names = {frame.source.name for frame in series.frames}
        keys = product(folders, sorted(set(map(_pattern, names))))
        alike = [file for key in keys for file in self._by_name.get(key, ())]
        numbers = sorted(map(_numbers, names))
        yield from (file for file in alike if _is_next_to(_numbers(file.source.name), numbers))
        if geometry.plan_grid(series.frames).has_hole:
            yield from chain(alike, *(self._damaged.get(folder, ()) for folder in folders))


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
