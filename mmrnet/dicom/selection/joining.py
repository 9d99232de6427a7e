"""Join the stacks of one scan that was stored as several series or acquisitions."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mmrnet.codes import Caution, Message
from mmrnet.dicom.reading import geometry
from mmrnet.dicom.reading.header import Frame
from mmrnet.dicom.reading.phase_tags import TIMED_PHASES, phase_in_words
from mmrnet.dicom.reading.series import Series, with_stack
from mmrnet.dicom.selection.enhancement import SAMPLED_SLICES
from mmrnet.dicom.selection.phase_choice import (
    measure_series,
    pause_between,
    phases_differ,
    sampled_slices,
)
from mmrnet.dicom.selection.region import regions_of

_FIELD_CHANGE = 0.25  # Each bed position may have its own field of view.
_PAUSE_S = 25  # The next phase comes later than this.
_LONG_PAUSE_S = 90  # For a second breath-hold, where the names say that it is one scan.
_SEAM_HU = 9  # Neighbouring slices of one scan differ by about half of this at most.


def with_joined(series: Sequence[Series]) -> tuple[Series, ...]:
    """Return the series, followed by a joined series for each scan that came in parts."""
    stacks = [one for one in series if one.plane == "axial" and one.slices > 2]
    runs: list[list[Series]] = []
    for one in sorted(stacks, key=lambda one: _depths(one, one)[0]):
        if one.damaged or not one.problem:
            run = next((run for run in runs if _continues(run[-1], one)), None)
            if run is None:
                runs.append([one])
            else:
                run.append(one)
    return (*series, *(_joined(run, stacks) for run in runs if len(run) > 1))


def _depths(series: Series, reference: Series) -> np.ndarray:
    return geometry.slice_locations(series.frames, geometry.axes_of(reference.frames[:1])[2])


def _reconstruction(series: Series) -> tuple:
    made = series.kernel, series.thickness_mm, series.original, series.kind, series.kev
    return series.frame_of_reference, series.scanner, *made


def _continues(first: Series, second: Series) -> bool:
    """Tell whether the second stack goes on where the first ends. Pixels are read last."""
    if _reconstruction(first) != _reconstruction(second):
        return False
    if not geometry.can_stack(first.frames[0], second.frames[0], tolerance=_FIELD_CHANGE):
        return False
    overlap = _depths(first, first)[-1] - _depths(second, first)[0]
    most = min(first.coverage_mm, second.coverage_mm) / 2
    if not -2.1 * (first.step_mm or 0) <= overlap < most or not _may_be_one_phase(first, second):
        return False
    if (
        not _are_named_alike(first, second)
        and len({"abdomen" in (regions_of(one) or {"abdomen"}) for one in (first, second)}) > 1
    ):
        return False
    return match_at_seam(first, second)


def _are_named_alike(first: Series, second: Series) -> bool:
    return bool(first.description) and first.description == second.description


def _may_be_one_phase(first: Series, second: Series) -> bool:
    if phases_differ(first, second):
        return False
    pause_s = pause_between(first, second) or 0
    is_named = first.phase == second.phase and first.phase in (*TIMED_PHASES, "unenhanced")
    return pause_s <= (_LONG_PAUSE_S if is_named or _are_named_alike(first, second) else _PAUSE_S)


def match_at_seam(first: Series, second: Series) -> bool:
    """Tell whether soft tissue and the aorta are as bright on both sides of the seam."""
    import cv2

    below, above = _depths(first, first), _depths(second, first)
    seam = (below[-1] + above[0]) / 2
    ranks = [np.abs(depths - seam).argsort().argsort() for depths in (below, above)]
    sides = list(zip((first, second), ranks, strict=True))
    nearest = [hu for one, rank in sides for hu in sampled_slices(one, rank == 0)]
    if len(nearest) == 2:
        nearest[1] = _resampled_onto(nearest[1], second.frames[0], first.frames[-1])
        pair = np.array([cv2.blur(hu.astype(np.float32), (3, 3)) for hu in nearest])
        soft = ((pair > 20) & (pair < 200)).all(axis=0)
        if soft.any() and abs(np.diff(pair[:, soft], axis=0).mean()) > _SEAM_HU:
            return False
    if first.phase_is_named and second.phase_is_named:
        return True
    levels = [measure_series(one, rank < SAMPLED_SLICES) for one, rank in sides]
    dim, bright = sorted(levels, key=lambda level: level.aorta_hu or 0)
    return not (bright.arterial and 0 < (dim.aorta_hu or 0) < 0.6 * (bright.aorta_hu or 0))


def _resampled_onto(hu: np.ndarray, own: Frame, other: Frame) -> np.ndarray:
    """Resample a slice onto the pixel grid of another frame."""
    import cv2

    pixel_xy, other_xy = np.array([own.spacing, other.spacing])[:, ::-1]
    start, other_start = np.array([own.position, other.position]) @ geometry.axes_of([other])[:2].T
    matrix = np.c_[np.diag(pixel_xy / other_xy), (start - other_start) / other_xy]
    return cv2.warpAffine(hu.astype(np.float32), matrix, hu.shape[::-1])


def _joined(run: list[Series], stacks: Sequence[Series]) -> Series:
    frames, end, parts = [], -np.inf, []
    for one in run:
        depths = _depths(one, run[0])
        own = [f for f, depth in zip(one.frames, depths, strict=True) if depth > end]
        frames += own
        end = depths[-1] + (one.step_mm or 0) / 2
        parts.append(replace(one, frames=tuple(own)))
    parts.sort(key=lambda one: (one.number or 0, one.id))
    names = [one.id for one in parts]
    lead = max(parts, key=lambda one: (one.phase != "unknown") + (one.phase in TIMED_PHASES))
    note = f"Series {' and '.join(names)} are parts of one scan, and were joined."
    joined = replace(
        lead,
        id="+".join(names),
        parts=tuple(parts),
        problem=None,
        damaged=False,
        notes=(Message(Caution.SERIES_CHOICE, note),),
    )
    # A description that several passes shared can name the phase, now that they are one scan.
    passes = {one.id for one in stacks if (one.uid, one.number) == (lead.uid, lead.number)}
    named = phase_in_words(lead.description)
    if passes <= set(names) and named not in ("enhanced", "unknown"):
        evidence = f"described as {lead.description!r}"
        joined = replace(joined, phase=named, phase_evidence=evidence, phase_is_named=True)
    joined = with_stack(joined, frames)
    damage = next((one.problem for one in run if one.problem), None)
    return joined.with_damage(damage) if damage else joined
