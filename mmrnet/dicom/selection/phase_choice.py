"""Find the series in the wanted phase: by tags, then by the images, then by order."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from mmrnet.dicom.reading.geometry import LPS_TO_RAS, axes_of
from mmrnet.dicom.reading.phase_tags import TIMED_PHASES, UNDECIDED_PHASES, Phase
from mmrnet.dicom.reading.pixels import read_stack
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.selection.enhancement import Enhancement, measure, sample_indices
from mmrnet.errors import ImageError

# The substitutes for each phase, best first. A series of undecided phase comes before them.
_SUBSTITUTES: dict[Phase, tuple[Phase, ...]] = {
    "portal venous": ("delayed", "arterial", "unenhanced"),
    "arterial": ("portal venous", "delayed", "unenhanced"),
    "delayed": ("portal venous", "arterial", "unenhanced"),
    "unenhanced": ("delayed", "arterial", "portal venous"),
}
_CLEAR_HU = 6.0  # Reconstructions of one acquisition differ by less.
_PROCESSING_HU = 20.0  # Processing can brighten the organs by this much.
_SAME_START_S = 5.0


@dataclass
class PhaseChoice:
    """The candidates with what was learned of their phases, and the ids of those that remain."""

    assessed: list[Series]
    kept: set[str] = field(default_factory=set)
    undecided: bool = False  # Whether those that remain may be of different phases.


def choose_phase(candidates: Sequence[Series], wanted: Phase) -> PhaseChoice:
    """Keep the candidates nearest to the wanted phase. Pixels are read only if tags leave doubt."""
    series = {one.id: _with_phase_of_same_scan(one, candidates) for one in candidates}
    phases = {one.phase for one in series.values()}
    levels: dict[str, Enhancement] = {}
    comparable: set[str] = set()
    if len(series) > 1 and wanted not in phases and phases & set(UNDECIDED_PHASES):
        levels, comparable = _measure_all(candidates)
        series = {key: with_image_evidence(one, levels[key]) for key, one in series.items()}

    def rank(one: Series) -> float:
        if one.phase == wanted:
            return 0
        if one.phase not in UNDECIDED_PHASES:
            return 2 + _SUBSTITUTES[wanted].index(one.phase)
        if wanted == "unenhanced":
            return 1 if one.phase == "unknown" else 1.5
        # With no sign of contrast, it beats a timed phase only if its organs are brighter.
        timed = [organs(other) for other in series.values() if other.phase in TIMED_PHASES]
        return 3.5 if one.phase == "unknown" and timed and organs(one) < min(timed) + 2 else 1

    def organs(one: Series) -> float:
        return (levels[one.id].organs_hu or 0) if one.id in levels else 0

    best = min(map(rank, series.values()))
    kept = [one for one in series.values() if rank(one) == best]
    if kept[0].phase not in UNDECIDED_PHASES:
        return PhaseChoice(list(series.values()), {one.id for one in kept})

    measured = [one for one in kept if one.id in comparable and organs(one)]
    # Processing changes the organs' level, and an anonymiser may have removed the words for it.
    altered = {
        one.id
        for one in measured
        for source in measured
        if levels[source.id].venous and _may_derive_from(one, source)
        if abs(organs(one) - organs(source)) > _CLEAR_HU
    }
    kept = [one for one in kept if one.id not in altered]
    measured = [one for one in measured if one.id not in altered]
    if measured and wanted in ("portal venous", "unenhanced"):
        sign = 1 if wanted == "portal venous" else -1
        routine = [organs(one) for one in measured if _is_routine(one)]
        extreme = max(
            sign * organs(one)
            for one in measured
            if _is_routine(one) or all(_stands_out(one, organs(one) - hu) for hu in routine)
        )
        beaten = {one.id for one in measured if extreme - sign * organs(one) > _CLEAR_HU}
        kept = [one for one in kept if one.id not in beaten]
        after_arterial = any(one.phase == "arterial" for one in series.values())
        for one in measured if wanted == "portal venous" and (beaten or after_arterial) else ():
            if one.id not in beaten and levels[one.id].enhanced:
                evidence = f"its organs are the most enhanced in the study ({levels[one.id]})"
                series[one.id] = replace(one, phase=wanted, phase_evidence=evidence)
    if wanted != "unenhanced":
        kept = [one for one in kept if one.phase == "enhanced"] or kept
    return PhaseChoice(list(series.values()), {one.id for one in kept}, undecided=True)


def _may_derive_from(series: Series, source: Series) -> bool:
    """Tell whether a series is derived, and may have been acquired with a conventional one."""
    terms = series.frames[0].image_type[0], source.frames[0].image_type[0]
    apart_s = abs(series.time_s - source.time_s) if series.time_s and source.time_s else 0
    return terms == ("DERIVED", "ORIGINAL") and _is_routine(source) and apart_s <= _SAME_START_S


def _stands_out(series: Series, difference_hu: float) -> bool:
    """Tell whether only another phase can explain its difference from a routine series."""
    return series.kind != "one_energy" and abs(difference_hu) > _PROCESSING_HU


def _is_routine(series: Series) -> bool:
    return series.original and series.kind == "conventional"


def with_image_evidence(series: Series, level: Enhancement) -> Series:
    """Return the series with the phase that its images show, where its tags leave that open."""
    if series.phase not in UNDECIDED_PHASES:
        return series
    evidence = f"the images show {level}"
    # Only a dim aorta overrules a recorded contrast agent.
    is_weak = level.enhanced is False and level.aorta_hu is None and series.phase == "enhanced"
    if level.enhanced is None or is_weak:
        return replace(series, phase_evidence=f"{series.phase_evidence}; {evidence}")
    phase: Phase = "arterial" if level.arterial else "enhanced" if level.enhanced else "unenhanced"
    return replace(series, phase=phase, phase_evidence=evidence)


def with_phase_as_read(series: Series, level: Enhancement) -> Series:
    """Return the series with its likeliest phase. Images that leave no doubt overrule the tags."""
    found = with_image_evidence(series, level)
    shown = with_image_evidence(replace(series, phase="enhanced"), level)
    if shown.phase != "enhanced" or (found.phase == "unenhanced" and level.enhanced):
        # A bright aorta does not tell a chest's venous phase from its arterial one.
        is_weak = shown.phase == "arterial" and found.phase in TIMED_PHASES
        found = found if is_weak and level.large_organ_hu is None else shown
    is_open = found.phase == "enhanced" or (found.phase == "arterial" and not found.phase_is_named)
    return replace(shown, phase="portal venous") if is_open and level.venous else found


def same_acquisition(first: Series, second: Series) -> bool:
    """Tell whether two series are, as far as their tags show, reconstructions of one scan."""
    if (first.kernel, first.thickness_mm) == (second.kernel, second.thickness_mm):
        return first is second
    if first.time_s and second.time_s:
        return abs(first.time_s - second.time_s) <= _SAME_START_S
    return first.acquisition == second.acquisition


def phases_differ(first: Series, second: Series) -> bool:
    """Tell whether the tags put two series in different phases."""
    phases = {first.phase, second.phase}
    return len(phases - {*UNDECIDED_PHASES}) > 1 or phases == {"enhanced", "unenhanced"}


def pause_between(first: Series, second: Series) -> float | None:
    """Return the seconds from the end of one series to the start of the other, if known."""
    times = [[f.time for f in one.frames if f.time is not None] for one in (first, second)]
    return max(map(min, times)) - min(map(max, times)) if all(times) else None


def by_acquisition_order(tied: Sequence[Series], wanted: Phase) -> list[Series]:
    """Keep the acquisition that usually has the wanted phase, as venous follows arterial."""
    timed = all(one.time_s is not None for one in tied)
    ordered = sorted(
        tied, key=lambda s: ((s.time_s or 0) * timed, s.number or 0, s.acquisition or 0)
    )
    scans: list[Series] = []
    for one in ordered:
        if not any(same_acquisition(one, scan) for scan in scans):
            scans.append(one)
    # A scan without any sign of contrast may open the protocol: plain, arterial, venous.
    venous = 1 if scans[0].phase == "enhanced" else 2
    place = {"portal venous": min(venous, len(scans) - 1), "delayed": -1}.get(wanted, 0)
    return [one for one in tied if same_acquisition(one, scans[place])]


def _with_phase_of_same_scan(series: Series, others: Sequence[Series]) -> Series:
    """Take the phase of another reconstruction that began at the same stated time."""
    if series.phase in UNDECIDED_PHASES and series.time_s and series.original:
        twins = [other for other in others if other.time_s and same_acquisition(series, other)]
        named = {twin.phase: twin for twin in twins if twin.phase not in UNDECIDED_PHASES}
        if len(named) == 1 and not (series.phase == "enhanced" and "unenhanced" in named):
            phase, twin = named.popitem()
            return replace(series, phase=phase, phase_evidence=f"acquired with series {twin.id}")
    return series


def _measure_all(candidates: Sequence[Series]) -> tuple[dict[str, Enhancement], set[str]]:
    """Measure each series, and return the ids of those measured over one stretch of the body."""
    heights = {one.id: one.z_positions for one in candidates}
    low, high = -np.inf, np.inf
    comparable = set()
    for one in sorted(candidates, key=lambda one: -one.coverage_mm):
        own = heights[one.id]
        start, end = max(low, own.min()), min(high, own.max())
        if end - start >= min(np.ptp(own), high - low) / 2:
            low, high = start, end
            comparable.add(one.id)
    levels = {}
    for one in candidates:
        inside = (heights[one.id] >= low - 1) & (heights[one.id] <= high + 1)
        is_shared = one.id in comparable and inside.any()
        levels[one.id] = measure_series(one, inside if is_shared else None)
    return levels, comparable


def measure_series(series: Series, inside: np.ndarray | None) -> Enhancement:
    """Measure the enhancement of a series, or of its slices that are marked `inside`."""
    steps = axes_of(series.frames)[1::-1] * np.array(series.frames[0].spacing)[:, None]
    return measure(sampled_slices(series, inside), steps @ LPS_TO_RAS[:3, :3])


def sampled_slices(series: Series, inside: np.ndarray | None = None) -> list[np.ndarray]:
    """Return a few readable slices in HU, spread over the series or over those marked `inside`."""
    places = np.arange(series.slices) if inside is None else np.flatnonzero(inside)
    frames = [series.frames[place] for place in places[sample_indices(len(places))]]
    slices: list[np.ndarray] = []
    try:
        slices.extend(read_stack(frames))
    except ImageError:  # A damaged series still competes, so that it is refused if it is the best.
        for frame in frames:
            with suppress(ImageError):
                slices.extend(read_stack([frame]))
    return slices
