"""Tell from a study's own files that only a part of a series is there.

Counts and numbers survive cropping and anonymising, and protocols give each phase its own range,
so each kind of evidence is used only where a whole scan would not show it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from mmrnet.dicom.reading import geometry
from mmrnet.dicom.reading.series import Series, with_stack
from mmrnet.dicom.selection.extent import (
    ABDOMEN_AND_PELVIS_MM,
    TOLERATED_IMAGES,
    missing_end,
    scout_length_mm,
)
from mmrnet.dicom.selection.joining import match_at_seam

_TOLERATED_FRACTION = 0.02
_LONGEST_SCAN_MM = 2000
_SHARE_OF_STATED_LENGTH = 0.75  # The stated length may include the run-up of a helical scan.


def missing_part(series: Series, study: Sequence[Series], region: str) -> str | None:
    """Say what shows that a part of a readable series is missing, or return None.

    Parameters
    ----------
    study
        Every series of its study.
    region
        The part of the body that is wanted, as in the selection rules.
    """
    if series.problem or not series.frames or series.frames[0].layout.frames == series.slices > 1:
        return None
    own = {part.id for part in series.parts} or {series.id}
    parts = [one for one in study if one.id in own]
    others = [one for one in study if one.id not in own and not one.parts]
    for part in parts:
        if found := _holes(part) or _mixed_passes(part) or next(_unmet_counts(part, study), None):
            return found
    if series.plane != "axial" or _matches_recorded_size(series):
        return None
    return _unmet_length(series, others) or missing_end(series, parts, others, region)


def _is_many(missing: int, of: int) -> bool:
    return missing > max(TOLERATED_IMAGES, _TOLERATED_FRACTION * of)


def _holes(series: Series) -> str | None:
    """Describe slices that are missing here and there, each hole too small to be a gap."""
    if series.slices < 2:
        return None
    steps = np.diff(geometry.slice_locations(series.frames, geometry.axes_of(series.frames)[2]))
    numbers = series.instance_numbers
    if numbers is None:
        beside = np.pad(steps, 1, mode="edge")
        holes = int(np.sum(steps > 1.5 * np.minimum(beside[:-2], beside[2:])))
        is_sparse = _is_many(holes, series.slices) and steps.max() > 1.5 * (
            series.thickness_mm or 0
        )
        return f"slices are missing at {holes} places" if is_sparse else None
    jumps = np.abs(np.diff(numbers))
    # A number that is skipped stands for a slice only if the table moved on by as much.
    fits = np.abs(steps / jumps / np.median(steps / jumps) - 1) < 0.25
    missing = int(np.sum(jumps[fits] - 1))
    # Some exports count in twos or tens, and then the slices still touch.
    is_stride = jumps.min() == jumps.max() and steps.max() < 1.5 * (series.thickness_mm or np.inf)
    if is_stride or not _is_many(missing, series.slices):
        return None
    return f"{missing} of its images numbered {numbers.min()} to {numbers.max()} are missing"


def _mixed_passes(series: Series) -> str | None:
    """Describe a stack that is made of the start of one pass and the end of another."""
    numbers, frames = series.instance_numbers, list(series.frames)
    if numbers is None or series.slices < 2:
        return None
    jumps = np.abs(np.diff(numbers))
    at = int(jumps.argmax()) + 1
    absent = int(jumps.max() - np.median(jumps))
    if not _is_many(absent, series.slices) or frames[at - 1].acquisition == frames[at].acquisition:
        return None
    unnamed = replace(series, phase_is_named=False)
    if match_at_seam(with_stack(unnamed, frames[:at]), with_stack(unnamed, frames[at:])):
        return None
    return f"{absent} images are missing, and the images after them are of another phase"


def _common_value(series: Series, name: str) -> float:
    """Return an attribute's value if every slice has the same one, and otherwise 0."""
    first, *rest = {getattr(frame, name) for frame in series.frames} or {None}
    return 0 if rest else first or 0


def _unmet_counts(series: Series, study: Sequence[Series]) -> Iterator[str]:
    if _is_many(series.images_listed - series.images, series.images_listed):
        yield f"the DICOMDIR lists {series.images_listed} images, and {series.images} are here"
    if not series.original:  # A derived image inherits the counts of its source.
        return
    room_mm = scout_length_mm(series, study) or _LONGEST_SCAN_MM
    for name, present in ("images_in_series", series.images), ("images_in_scan", series.slices):
        stated = int(_common_value(series, name))
        # Some scanners count the images of all reconstructions or passes together.
        together = sum(
            one.slices for one in study if not one.parts and _common_value(one, name) == stated
        )
        is_total = stated in (together, series.images, sum(o.slices for o in study if not o.parts))
        fits = (series.slices + stated - present - TOLERATED_IMAGES) * (
            series.step_mm or 0
        ) <= room_mm
        if _is_many(stated - present, stated) and fits and not is_total:
            yield f"its headers count {stated} images, and {present} are here"


def _matches_recorded_size(series: Series) -> bool:
    is_as_long = abs(_common_value(series, "scan_length_mm") - series.coverage_mm) < (
        series.step_mm or 0
    )
    return is_as_long or _common_value(series, "images_in_scan") == series.slices > 1


def _unmet_length(series: Series, others: Sequence[Series]) -> str | None:
    """Compare with the recorded scan length, unless the series may be a planned part of it."""
    stated_mm, numbers = _common_value(series, "scan_length_mm"), series.instance_numbers
    is_shared = any(_common_value(one, "scan_length_mm") == stated_mm for one in others)
    if is_shared or not series.original or numbers is None or numbers.min() > 1:
        return None
    if series.coverage_mm >= min(_SHARE_OF_STATED_LENGTH * stated_mm, ABDOMEN_AND_PELVIS_MM):
        return None
    return f"it covers {series.coverage_mm:.0f} mm of a scan of {stated_mm:.0f} mm"
