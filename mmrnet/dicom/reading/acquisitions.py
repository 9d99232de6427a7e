"""Split the parallel frames of a series into passes of the scanner, and drop duplicate images."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from mmrnet.dicom.reading.geometry import SAME_POSITION_MM, axes_of, is_even, slice_locations
from mmrnet.dicom.reading.header import Frame
from mmrnet.dicom.reading.pixels import pixel_hashes

_T = TypeVar("_T")
_MIN_RUN = 3
# Orders in which a scanner's passes come one after the other.
_ORDERS: tuple[Callable[[Frame], Any], ...] = (
    lambda frame: (frame.instance or 0, frame.number),
    lambda frame: (frame.time or 0, frame.instance or 0, frame.number),
    lambda frame: (frame.source.folder, frame.instance or 0, frame.number),
    lambda frame: (str(frame.source), frame.number) if frame.layout.frames > 1 else ("", 0),
)


def grouped(items: Iterable[_T], key: Callable[[_T], Hashable]) -> list[list[_T]]:
    """Group items by key, in order of first appearance."""
    groups: dict[Hashable, list[_T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def split_acquisitions(frames: Sequence[Frame]) -> tuple[list[list[Frame]], int]:
    """Return the passes in order of acquisition, each sorted by depth, and the count of copies.

    Frames that overlap and that nothing tells apart stay in one pass, for the caller to refuse.
    """
    line = _SliceLocations(frames)
    kept = _without_copies(line.by_position(frames))
    return [line.sort(found) for found in _passes(line, kept)], len(frames) - len(kept)


class _SliceLocations:
    """The locations of parallel frames along their common normal."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        depths = slice_locations(frames, axes_of(frames)[2]).tolist()
        self._depth = dict(zip(map(id, frames), depths, strict=True))

    def depth(self, frame: Frame) -> float:
        return self._depth[id(frame)]

    def sort(self, frames: Iterable[Frame]) -> list[Frame]:
        return sorted(frames, key=self.depth)

    def depths(self, frames: Iterable[Frame]) -> np.ndarray:
        return np.sort([self.depth(frame) for frame in frames])

    def by_position(self, frames: Iterable[Frame]) -> list[list[Frame]]:
        groups: list[list[Frame]] = []
        for frame in self.sort(frames):
            if groups and self.depth(frame) - self.depth(groups[-1][-1]) <= SAME_POSITION_MM:
                groups[-1].append(frame)
            else:
                groups.append([frame])
        return groups

    def overlap(self, first: list[Frame], second: list[Frame]) -> bool:
        a, b = self.depths(first), self.depths(second)
        return bool(min(a[-1], b[-1]) - max(a[0], b[0]) >= -SAME_POSITION_MM)


def _acquisition(frame: Frame) -> tuple:
    made = frame.kernel, frame.thickness, frame.image_type, frame.kind, frame.kev
    return frame.acquisition, frame.pass_index, *made


def _without_copies(positions: list[list[Frame]]) -> list[Frame]:
    """Keep one of each set of frames at one position with the same tags and the same pixels."""
    alike = [
        group
        for frames in positions
        for group in grouped(frames, lambda frame: (_acquisition(frame), frame.time))
    ]
    doubtful = [frame for group in alike if len(group) > 1 for frame in group]
    encodings = {(frame.layout.syntax, frame.rescale) for frame in doubtful}
    digests = pixel_hashes(doubtful, decoded=len(encodings) > 1)
    kept = []
    for group in alike:
        readable = [frame for frame in group if frame in digests] if len(group) > 1 else []
        # An unreadable frame is dropped only if a readable one bears its number.
        numbers = {frame.instance for frame in readable}
        kept += [copies[0] for copies in grouped(readable, digests.get)]
        kept += [f for f in group if not readable or not (f in digests or f.instance in numbers)]
    return kept


def _passes(line: _SliceLocations, frames: list[Frame]) -> list[list[Frame]]:
    repeats = len(line.by_position(frames)) < len(frames)
    numbers = np.diff([(frame.instance or 0) + frame.number for frame in line.sort(frames)])
    if not repeats and ((numbers > 0).all() or (numbers < 0).all()):
        return [frames]
    acquisitions = grouped(frames, _acquisition)
    acquisitions.sort(key=lambda group: (group[0].acquisition or 0, min(map(_ORDERS[1], group))))
    reconstructions = grouped(acquisitions, lambda group: _acquisition(group[0])[1:])
    acquisitions = [group for groups in reconstructions for group in groups]
    pieces = [run for group in acquisitions for run in _runs(line, group)]
    passes: list[list[Frame]] = []
    for piece in pieces:
        if passes and not line.overlap(passes[-1], piece):
            passes[-1].extend(piece)
        else:
            passes.append(list(piece))
    if not repeats and not _are_interleaved_passes(line, passes):
        return [frames]
    return passes


def _are_interleaved_passes(line: _SliceLocations, passes: list[list[Frame]]) -> bool:
    """Tell whether these are interleaved passes, and not one stack with disordered numbers."""
    if min(map(len, passes)) < _MIN_RUN:
        return False
    if not is_even(line.depths(frame for found in passes for frame in found)):
        return all(np.ptp(np.quantile(np.diff(line.depths(p)), [0.2, 0.8])) < 0.2 for p in passes)
    # Each pass of a scan covers the body without gaps. Every other slice of one stack does not.
    return all(
        np.diff(line.depths(found)).max() <= 1.1 * (found[0].thickness or 0) for found in passes
    )


def _runs(line: _SliceLocations, frames: list[Frame]) -> list[list[Frame]]:
    """Split the frames of one acquisition where the table turns back or jumps."""
    most = max(map(len, line.by_position(frames)))
    for order in _ORDERS:
        ordered = sorted(frames, key=order)
        if any(order(a) == order(b) for a, b in pairwise(ordered)):
            continue
        runs = [ordered[:1]]
        for previous, frame in pairwise(ordered):
            step = line.depth(frame) - line.depth(previous)
            before = line.depth(previous) - line.depth(runs[-1][-2]) if runs[-1][1:] else step
            if abs(step) <= SAME_POSITION_MM or not 0 < step / before < 3.5:
                runs.append([])
            runs[-1].append(frame)
        short = sum(len(run) for run in runs if len(run) < _MIN_RUN)
        if len(runs) <= most + 2 and short <= 1:
            return runs
    return [frames]
