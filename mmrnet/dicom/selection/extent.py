"""Compare the stretch of the body that a series covers with its study's scout and other series."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mmrnet.dicom.reading.phase_tags import UNDECIDED_PHASES, Phase
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.selection.phase_choice import (
    measure_series,
    pause_between,
    phases_differ,
    sampled_slices,
    with_image_evidence,
)
from mmrnet.dicom.selection.region import SMALL_FIELD_MM, named_regions, regions_of, shows_lung

TOLERATED_IMAGES = 2  # A localiser or two may take numbers, and a lost slice is interpolated.
ABDOMEN_AND_PELVIS_MM = 350
_UPPER_ABDOMEN_MM = 160  # No routine scan of the abdomen is shorter.
_SAME_END_MM = 10  # Reconstructions of one scan end within a thick slice of each other.
_OTHER_PHASE_MM, _OTHER_PHASE_SHARE = 20, 0.1  # Each phase is planned by hand.
_SCOUT_SHARE = 0.25
_SAME_SCAN_S = 5
_ORGANS_HU = (80, 200)
_THROUGH_LIVER_CM2 = 150  # The last slices of seven whole abdomens showed at most 104 cm².


@dataclass(frozen=True, kw_only=True)
class _End:
    """One end of an axial series. `side` is 1 towards the head, and -1 towards the feet."""

    series: Series
    side: int
    is_start: bool  # The numbering begins here.
    absent: int  # Numbers that are missing before it.
    is_followed: bool  # The next number belongs to another pass.

    def overhang_mm(self, heights: Sequence[float] | np.ndarray) -> float:
        """Return how far the heights go on past this end."""
        own = self.series.z_positions
        return float(np.max(self.side * np.asarray(heights)) - np.max(self.side * own))

    def describe(self, distance_mm: float, other: str) -> str:
        towards = "head" if self.side > 0 else "feet"
        return (
            f"it covers {self.series.coverage_mm:.0f} mm, and {other} goes on for "
            f"{distance_mm:.0f} mm more towards the {towards}"
        )


def missing_end(
    series: Series, parts: Sequence[Series], others: Sequence[Series], region: str
) -> str | None:
    """Say which other series shows that an axial series, made of `parts`, stops short."""
    others = [one for one in others if _shares_positions(series, one)]
    foot, head = (_end(series, parts, others, side) for side in (-1, 1))
    found = _late_start(foot, others) or _late_start(head, others)
    named = named_regions(series)
    if found or region == "chest" or (named and "abdomen" not in named):
        return found
    for end, opposite in (foot, head), (head, foot):
        if end.is_followed or _is_confirmed(end, others):
            continue
        for check in _short_of_stack, _short_of_other_part, _short_of_scout:
            if found := check(end, opposite, others):
                return found
    is_open = region == "abdomen" and not foot.is_followed and not _is_confirmed(foot, others)
    if is_open and _ends_in_liver(series):
        return (
            f"it begins in the lungs and ends {series.coverage_mm:.0f} mm lower, within the liver"
        )
    return None


def scout_length_mm(series: Series, study: Sequence[Series]) -> float:
    """Return the length of the scouts that a series lies on, or 0."""
    ends = [mm for one in study if _shares_positions(series, one) for mm in one.scout_z_range_mm]
    return float(np.ptp([*ends, *series.z_positions])) if ends else 0


def _heights(series: Series) -> np.ndarray:
    return series.z_positions if series.plane == "axial" else np.array(series.scout_z_range_mm)


def _shares_positions(series: Series, other: Series) -> bool:
    """Tell whether the positions of two series can be compared.

    An anonymiser may give each series its own frame of reference, so a common end counts too.
    """
    if series.frame_of_reference == other.frame_of_reference:
        return True
    own, heights = series.z_positions, _heights(other)
    return bool(len(heights)) and any(abs(end(own) - end(heights)) < 1 for end in (min, max))


def _end(series: Series, parts: Sequence[Series], others: Sequence[Series], side: int) -> _End:
    part = max(parts, key=lambda one: np.max(side * one.z_positions))
    rest = [*others, *(one for one in parts if one is not part)]
    numbers = part.instance_numbers
    is_start = numbers is not None and numbers.argmin() == np.argmax(side * part.z_positions)
    passes = (one.instance_numbers for one in rest if one.uid == part.uid)
    firsts = [found.min() for found in passes if found is not None]
    return _End(
        series=series,
        side=side,
        is_start=bool(is_start),
        absent=_absent_before(part, rest) if is_start else 0,
        is_followed=not is_start and numbers is not None and numbers.max() + 1 in firsts,
    )


def _absent_before(series: Series, others: Sequence[Series]) -> int:
    """Count the numbers before the first, back to 1 or to the last of another stack."""
    if (numbers := series.instance_numbers) is None:
        return 0
    lasts = [found.max() for one in others if (found := one.instance_numbers) is not None]
    absent = numbers.min() - 1 - max((last for last in lasts if last < numbers.min()), default=0)
    return int(absent) if absent > TOLERATED_IMAGES else 0


def _ends_together(end: _End, other: Series) -> bool:
    heights = _heights(other)
    return bool(len(heights)) and abs(end.overhang_mm(heights)) <= _SAME_END_MM


def _is_confirmed(end: _End, others: Sequence[Series]) -> bool:
    """Tell whether another reconstruction ends here too, which a broken transfer would not do."""
    return any(
        one.plane == "axial" and _ends_together(end, one) and _are_one_scan(end.series, one)
        for one in others
    )


def _late_start(end: _End, others: Sequence[Series]) -> str | None:
    """Describe missing first images, if another series shows the body where they would lie."""
    if not end.absent:
        return None
    if any(
        one.plane == "axial" and _ends_together(end, one) and not _absent_before(one, ())
        for one in others
    ):
        return None  # The scans were planned to begin here, and a pass was not exported.
    absent_mm = end.absent * (end.series.step_mm or 0)
    for other in others:
        room_mm = end.overhang_mm(_heights(other)) if len(_heights(other)) else 0
        if room_mm > _SAME_END_MM and absent_mm <= room_mm + _SAME_END_MM:
            return (
                f"its first {end.absent} images are missing, and series {other.id} covers the "
                "part of the body that they would show"
            )
    return None


def _short_of_other_part(end: _End, opposite: _End, others: Sequence[Series]) -> str | None:
    """Look for a second bed position of the same scan, which this end fails to meet."""
    series = end.series
    made = series.description, series.kernel, series.thickness_mm, series.plane
    for other in others if series.description and series.phase_is_named else ():
        if (other.description, other.kernel, other.thickness_mm, other.plane) == made:
            gap_mm = end.overhang_mm(other.z_positions) - np.ptp(other.z_positions)
            if max(_SAME_END_MM, 3 * (series.step_mm or 0)) < gap_mm < _UPPER_ABDOMEN_MM:
                return (
                    f"{gap_mm:.0f} mm are missing between it and series {other.id}, "
                    "which is another part of the same scan"
                )
    return None


def _short_of_scout(end: _End, opposite: _End, others: Sequence[Series]) -> str | None:
    """Compare a short series with a scout, if it begins at the edge of that scout."""
    series = end.series
    if series.coverage_mm >= _UPPER_ABDOMEN_MM:
        return None
    for scout in others:
        if scout.scout_z_range_mm and _ends_together(opposite, scout):
            distance_mm = end.overhang_mm(scout.scout_z_range_mm)
            if distance_mm > _SCOUT_SHARE * series.coverage_mm and _may_be_venous(series):
                return end.describe(distance_mm, f"the scout (series {scout.id})")
    return None


def _short_of_stack(end: _End, opposite: _End, others: Sequence[Series]) -> str | None:
    """Look for the same scan, or an arterial phase, going on past this end."""
    for other in others:
        # An export that crops a series may number it afresh, but seldom crops the liver away.
        is_planned = end.is_start and not end.absent
        if is_planned and (end.side > 0 or not _ends_together(opposite, other)):
            continue
        if other.slices < 3 or not other.frames or (other.problem and not other.damaged):
            continue
        distance_mm = _overhang_of_stack(end, other, others)
        if distance_mm and not _goes_on_elsewhere(end, opposite, other):
            return end.describe(distance_mm, f"series {other.id}")
    return None


def _overhang_of_stack(end: _End, other: Series, others: Sequence[Series]) -> float:
    """Return how far another stack goes on past this end without a reason, or 0."""
    series = end.series
    least_mm = max(_SAME_END_MM, 2 * (series.step_mm or 0), other.thickness_mm or 0)
    if other.plane == "axial":
        distance_mm = end.overhang_mm(other.z_positions)
        if distance_mm <= least_mm:
            return 0
        if _are_one_scan(series, other):
            return distance_mm
        is_far = distance_mm > max(_OTHER_PHASE_MM, _OTHER_PHASE_SHARE * series.coverage_mm)
        # Angiograms run on into the legs.
        if not is_far or series.coverage_mm >= ABDOMEN_AND_PELVIS_MM:
            return 0
        return distance_mm if _phase(other) == "arterial" and _may_be_venous(series) else 0
    frame = other.frames[other.slices // 2]
    assert frame.position and frame.orientation and frame.spacing
    rows = np.arange(frame.layout.rows) * frame.spacing[0] * frame.orientation[5]
    heights = frame.position[2] + rows
    if other.plane == "oblique" or end.overhang_mm(heights) <= least_mm:
        return 0
    # A reformat that names no phase may have been made from any longer series.
    has_other_source = any(
        one.plane == "axial" and end.overhang_mm(one.z_positions) > least_mm for one in others
    )
    if not _are_one_scan(series, other) and (
        has_other_source or other.phase not in UNDECIDED_PHASES
    ):
        return 0
    for hu in sampled_slices(other, np.arange(other.slices) == other.slices // 2):
        # Reformats are often padded to a square.
        has_body = (hu.max(axis=1) > -300) & (np.ptp(hu, axis=1) > 0)
        if has_body.any() and (distance_mm := end.overhang_mm(heights[has_body])) > least_mm:
            return distance_mm
    return 0


def _are_one_scan(first: Series, second: Series) -> bool:
    """Tell whether two series are reconstructions of one acquisition, or of one named phase."""
    if phases_differ(first, second):
        return False
    if (pause_s := pause_between(first, second)) is not None and second.plane == "axial":
        return pause_s <= _SAME_SCAN_S and _may_be_reconstructions(first, second)
    if {first.phase, second.phase}.isdisjoint(UNDECIDED_PHASES):
        return True
    is_numbered_alike = first.acquisition is not None and first.acquisition == second.acquisition
    return is_numbered_alike and second.plane != "axial"


def _may_be_reconstructions(first: Series, second: Series) -> bool:
    """Tell reconstructions of one scan from two scans to which an anonymiser gave one time."""
    made = [(one.kernel, one.thickness_mm, one.kind, one.original) for one in (first, second)]
    return made[0] != made[1] or first.phase == second.phase not in UNDECIDED_PHASES


def _goes_on_elsewhere(end: _End, opposite: _End, other: Series) -> bool:
    """Tell whether the other stack is longer only because it also shows another region."""
    series = end.series
    if other.plane == "axial":
        regions = regions_of(other)
        is_apart = opposite.overhang_mm(other.z_positions) < -series.coverage_mm
        if "abdomen" not in regions and (regions or is_apart):
            return True
    if end.side < 0 or end.absent:
        return False
    top = sampled_slices(series, series.z_positions == series.z_positions.max())
    return "chest" in named_regions(other) or any(shows_lung(hu, series) for hu in top)


def _ends_in_liver(series: Series) -> bool:
    """Tell whether a short series begins in the lungs and stops within the liver."""
    import cv2

    if series.coverage_mm >= _UPPER_ABDOMEN_MM or series.field_mm < SMALL_FIELD_MM:
        return False
    heights = series.z_positions
    tops, bottoms = (sampled_slices(series, heights == end(heights)) for end in (max, min))
    if not bottoms or not any(shows_lung(hu, series) for hu in tops):
        return False
    smooth = cv2.blur(bottoms[0].astype(np.float32), (3, 3))
    organs = np.count_nonzero((smooth > _ORGANS_HU[0]) & (smooth < _ORGANS_HU[1]))
    area_cm2 = organs * np.prod(series.frames[0].spacing or 0) / 100
    return bool(area_cm2 >= _THROUGH_LIVER_CM2)


def _may_be_venous(series: Series) -> bool:
    """Tell whether it may be the venous phase. Other phases often cover one organ alone."""
    return _phase(series) in ("portal venous", *UNDECIDED_PHASES)


def _phase(series: Series) -> Phase:
    if series.phase not in UNDECIDED_PHASES:
        return series.phase
    return with_image_evidence(series, measure_series(series, None)).phase
