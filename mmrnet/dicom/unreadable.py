"""Trace unreadable files to the series that they may be slices of."""

import re
from collections import defaultdict
from collections.abc import Sequence

from mmrnet.dicom.files import Skipped
from mmrnet.dicom.geometry import plan_grid
from mmrnet.dicom.header import Header
from mmrnet.dicom.passes import grouped
from mmrnet.dicom.series import Series

_COMPANIONS = ("CT", "SR", "PR", "KO", "OT", "SC", "DOC")  # Modalities that stray into a series.


class Suspects:
    """The skipped files under a path, so that none of them passes for a missing slice."""

    def __init__(self, skipped: Sequence[Skipped], headers: Sequence[Header]) -> None:
        known = {header.series.uid for header in headers} - {""}
        intact = {frame.sop_uid for header in headers for frame in header.frames} - {""}
        self._by_series: dict[str, Skipped] = {}
        self._by_folder: dict[str, list[Skipped]] = defaultdict(list)
        for file in skipped:
            if file.sop_uid in intact:
                continue
            if file.series_uid in known:
                self._by_series[file.series_uid] = file
            else:
                self._by_folder[file.source.folder].append(file)
        self._loners: dict[str, list[Header]] = defaultdict(list)
        for first, *others in grouped(headers, lambda h: (h.study, h.series)):
            if not others and len(first.frames) <= 1:
                self._loners[first.source.folder].append(first)

    def checked(self, series: Series) -> Series:
        """Return the series, marked as damaged if one of its files may be unreadable."""
        if series.problem:
            return series
        folders = sorted({frame.source.folder for frame in series.frames})
        file = (
            self._by_series.get(series.uid)
            or self._neighbour(series, folders)
            or self._estranged(series, folders)
        )
        if file is None:
            return series
        return series.with_damage(f"{file.source} {file.damage or 'is empty or no longer DICOM'}")

    def _estranged(self, series: Series, folders: list[str]) -> Skipped | None:
        """Find a slice that a damaged identifier has put in a series or study of its own."""
        own = series.frames[0]
        for header in (h for folder in folders for h in self._loners.get(folder, ())):
            tags = header.series
            if header.frames:
                frame = header.frames[0]
                alike = (frame.thickness, frame.image_type) == (own.thickness, own.image_type)
                belongs = alike and series.slices > 2 and series.lacks(frame)
            else:
                named = tags.uid and (tags.uid, tags.number) == (series.uid, series.number)
                belongs = bool(named) and tags.modality not in _COMPANIONS
            if belongs:
                return Skipped(
                    header.source, "fits the series but its identifiers or modality differ"
                )
        return None

    def _neighbour(self, series: Series, folders: list[str]) -> Skipped | None:
        beside = [file for folder in folders for file in self._by_folder.get(folder, ())]
        if not beside:
            return None
        names = {frame.source.name for frame in series.frames}
        patterns = set(map(_pattern, names))
        has_hole = plan_grid(series.frames).has_hole
        for file in beside:
            name = file.source.name
            alike = _pattern(name) in patterns
            if (has_hole and (alike or file.damage)) or (alike and _is_next_to(name, names)):
                return file
        return None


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
