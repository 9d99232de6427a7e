"""Group the headers of one study into series, and check that each is a stack of CT slices."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mmrnet.codes import Caution, Message, Reason
from mmrnet.dicom.reading import geometry, limits
from mmrnet.dicom.reading.acquisitions import grouped, split_acquisitions
from mmrnet.dicom.reading.files import Source
from mmrnet.dicom.reading.header import Frame, Header, SeriesTags
from mmrnet.dicom.reading.image_kind import ImageKind
from mmrnet.dicom.reading.phase_tags import Phase, ap_is_arterial, phase_from_tags

_SCOUT = re.compile(r"LOCALI[SZ]ER|SCOUT|SURVIEW|TOPOGRAM")
_NOT_SLICES = re.compile(rf"{_SCOUT.pattern}|SCREEN ?SAVE")
_PROJECTIONS = re.compile(r"(^|[ _])(MIP|MINIP|M(AX|IN)(_IP|IMUM)|VRT?|PJN|PROJECTION IMAGE)$")
_MIN_STACK = 3  # Beside a real stack, a set of fewer frames than this is dropped.
_THICKEST_SLICE_MM = 10
_OVERLAPPING_SLAB_MM = 8


@dataclass(frozen=True, kw_only=True)
class Series:
    """One stack of slices, or a set of files that is not one.

    Attributes
    ----------
    id
        What to pass as `series`: the series number, as "4"; "4.3" for one pass of series 4; or
        "4+5" for one scan that came as two series.
    plane
        "axial", "coronal", "sagittal" or "oblique"; empty if there is no stack.
    original
        False for a reformat or other image derived from the scanner's slices.
    kind, kev
        Whether the images are conventional, a spectral result or projections, and the energy of
        a monoenergetic image.
    field_mm
        The width of the field of view.
    coverage_mm
        The length scanned, along the normal of the slices.
    time_s
        The start of the acquisition, in seconds after midnight.
    problem
        Why the series cannot be read, or None.
    damaged
        True if it is a real scan that has a problem. No other series silently takes its place.
    images, images_listed
        How many images share its series UID, and how many a DICOMDIR lists, or 0.
    scout_z_range_mm
        For a scout, the lowest and the highest position that it shows.
    notes
        Warnings about images that were dropped from it, and about resampling.
    parts
        The series that were joined to make it, each with the frames that it gave.
    sources
        Its files, if it is not a stack.
    """

    id: str
    modality: str = "CT"
    uid: str = ""
    frame_of_reference: str = ""
    number: int | None = None
    acquisition: int | None = None
    description: str = ""
    scanner: str = ""
    kernel: str = ""
    plane: str = ""
    original: bool = True
    kind: ImageKind = "conventional"
    kev: float | None = None
    field_mm: float = 0.0
    slices: int = 0
    thickness_mm: float | None = None
    step_mm: float | None = None
    coverage_mm: float = 0.0
    time_s: float | None = None
    phase: Phase = "unknown"
    phase_evidence: str = "the tags do not say"
    phase_is_named: bool = False
    phantom: bool = False
    problem: Message | None = None
    damaged: bool = False
    images: int = 0
    images_listed: int = 0
    scout_z_range_mm: tuple[float, ...] = ()
    notes: tuple[Message, ...] = ()
    frames: tuple[Frame, ...] = field(default=(), repr=False)
    parts: tuple["Series", ...] = field(default=(), repr=False)
    sources: tuple[Source, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        name = f"series {self.id}" + (f" {self.description!r}" if self.description else "")
        if not self.plane:
            return f"{name} ({self.modality or 'no modality'})"
        step = f" × {self.step_mm:.3g} mm" if self.step_mm else " slices"
        phase = "" if self.phase == "unknown" else f", {self.phase}"
        return f"{name} ({self.plane}, {self.slices}{step}{phase})"

    @property
    def incomplete(self) -> bool:
        """Whether its problem is that images are missing."""
        return self.problem is not None and self.problem.code == Reason.INCOMPLETE

    @property
    def z_positions(self) -> np.ndarray:
        """Each slice's z position, which rises from foot to head, in mm."""
        return np.array([frame.position for frame in self.frames])[:, 2]

    @property
    def instance_numbers(self) -> np.ndarray | None:
        """The slices' numbers, or None unless they rise or fall along the stack."""
        if not self.frames or any(frame.instance is None for frame in self.frames):
            return None
        numbers = np.array([frame.instance for frame in self.frames])
        jumps = np.diff(numbers)
        return numbers if (jumps > 0).all() or (jumps < 0).all() else None

    def lacks(self, frame: Frame) -> bool:
        """Tell whether a frame lies one step from a slice, at a place where the stack has none."""
        first = self.frames[0]
        if not geometry.has_geometry(frame) or not geometry.are_parallel(frame, first):
            return False
        depths = geometry.slice_locations([frame, *self.frames], geometry.axes_of([first])[2])
        return bool(0.8 < np.abs(depths[1:] - depths[0]).min() / (self.step_mm or 1) < 1.2)

    def with_damage(self, problem: Message) -> "Series":
        return self if self.problem else replace(self, problem=problem, damaged=True)


def build_series(headers: Sequence[Header]) -> tuple[Series, ...]:
    """Return the series of one study in order of their numbers, each with an id of its own."""
    groups = grouped(headers, _series_key)
    groups.sort(key=lambda group: (group[0].series.number is None, group[0].series.number or 0))
    found: list[Series] = []
    uses: Counter[str] = Counter()
    for group in groups:
        number = group[0].series.number
        name = "s" if number is None else str(number)
        uses[name] += 1
        if number is None or uses[name] > 1:
            name += f"{'' if number is None else '-'}{uses[name]}"
        found += _series_of(group, name)
    descriptions = {one.description for one in found}
    return tuple(
        replace(one, phase="arterial", phase_evidence=f"described as {one.description!r}")
        if one.phase in ("enhanced", "unknown") and ap_is_arterial(one.description, descriptions)
        else one
        for one in found
    )


def _series_key(header: Header) -> tuple:
    tags = header.series
    if tags.uid:  # Some anonymisers give every series the same UID.
        return tags.uid, tags.number, tags.modality
    return tags.number, tags.modality, tags.description, header.source.folder


def _series_of(headers: list[Header], name: str) -> Iterator[Series]:
    tags = {header.source: header.series for header in headers}
    frames = [frame for header in headers for frame in header.frames]
    slices = [f for f in frames if geometry.has_geometry(f) and not _is_scout_or_screenshot(f)]
    stacks, copies = [], 0
    for parallel in _parallel_sets(slices):
        passes, dropped = split_acquisitions(parallel)
        stacks += passes
        copies += dropped
    kept = [stack for stack in stacks if len(stack) >= _MIN_STACK]
    if not kept and len(stacks) == 1:
        kept = stacks
    if not kept:
        blank = _series_from_tags(name, headers[0].series)
        problem = _why_no_stack(blank.modality, frames, slices)
        blank = replace(blank, scout_z_range_mm=_scout_z_range(frames), sources=tuple(tags))
        yield replace(blank, slices=len(frames) or len(headers), problem=problem)
        return

    strays = [f for stack in stacks if all(stack is not other for other in kept) for f in stack]
    others = len(frames) - len(slices) + len(strays) + sum(not h.frames for h in headers)
    notes = []
    if others:
        text = f"Dropped {others} image(s) of series {name} that do not fit it, such as localisers."
        notes.append(Message(Caution.IMAGES_SKIPPED, text))
    if copies:
        text = f"Dropped {copies} repeated copies of slices of series {name}."
        notes.append(Message(Caution.IMAGES_SKIPPED, text))
    if len(kept) > 1:
        text = f"Series {name} holds {len(kept)} separate stacks; one is read."
        notes.append(Message(Caution.SERIES_CHOICE, text))
    suffixes = [stack[0].acquisition for stack in kept]
    if None in suffixes or len(set(suffixes)) < len(kept):
        suffixes = list(range(1, len(kept) + 1))
    descriptions = Counter(tags[stack[0].source].description for stack in kept)
    for stack, suffix in zip(kept, suffixes, strict=True):
        own = tags[stack[len(stack) // 2].source]
        series = _series_from_tags(f"{name}.{suffix}" if len(kept) > 1 else name, own)
        series = with_stack(replace(series, notes=tuple(notes), images=len(frames) - copies), stack)
        known = series.time_s is not None and own.bolus_time is not None
        phase, evidence, is_named = phase_from_tags(
            description=own.description,
            contrast=own.contrast,
            delay_s=(series.time_s or 0) - (own.bolus_time or 0) if known else None,
            shares_description=descriptions[own.description] > 1,
        )
        series = replace(series, phase=phase, phase_evidence=evidence, phase_is_named=is_named)
        for frame in strays:
            if frame.damage:
                series = series.with_damage(frame.damage_reason)
            elif series.lacks(frame) and not geometry.can_stack(frame, stack[0]):
                text = f"{frame.source} differs in size or pixel spacing"
                series = series.with_damage(Message(Reason.GEOMETRY, text))
        yield series


def _is_scout_or_screenshot(frame: Frame) -> bool:
    return any(_NOT_SLICES.search(part) for part in frame.image_type)


def _scout_z_range(frames: list[Frame]) -> tuple[float, ...]:
    corners = [
        frame.position[2]
        + column * frame.spacing[1] * frame.orientation[2]
        + row * frame.spacing[0] * frame.orientation[5]
        for frame in frames
        if frame.position and frame.spacing and frame.orientation and geometry.has_geometry(frame)
        if _SCOUT.search(" ".join(frame.image_type))
        for row, column in ((0, 0), (frame.layout.rows - 1, frame.layout.columns - 1))
    ]
    return (min(corners), max(corners)) if corners else ()


def _parallel_sets(frames: list[Frame]) -> list[list[Frame]]:
    sets: list[list[Frame]] = []
    exact = grouped(frames, lambda frame: (frame.layout[:2], frame.spacing, frame.orientation))
    for group in sorted(exact, key=len, reverse=True):
        # Rotating projections have an orientation each, so the search is bounded.
        home = next((s for s in sets[:32] if geometry.can_stack(s[0], group[0])), None)
        if home is None:
            sets.append(group)
        else:
            home.extend(group)
    return sets


def _why_no_stack(modality: str, frames: list[Frame], slices: list[Frame]) -> Message:
    if modality != "CT":
        return Message(Reason.NOT_CT, f"it is {modality or 'of no stated modality'}, not CT")
    if not frames:
        return Message(Reason.NO_USABLE_SERIES, "it is a report or a screenshot")
    if slices:
        same = len({frame.position for frame in slices}) == 1
        fault = "lie at one position" if same else "form no stack"
        return Message(Reason.GEOMETRY, f"its {len(slices)} images {fault}")
    if any(map(_is_scout_or_screenshot, frames)):
        return Message(Reason.NO_USABLE_SERIES, "it is a scout (localiser) or a screenshot")
    return Message(
        Reason.GEOMETRY, "its images lack a usable position, orientation or pixel spacing"
    )


def _series_from_tags(name: str, tags: SeriesTags) -> Series:
    return Series(
        id=name,
        modality=tags.modality,
        uid=tags.uid,
        frame_of_reference=tags.frame_of_reference,
        number=tags.number,
        description=tags.description,
        scanner=tags.scanner,
        phantom=tags.phantom,
    )


def with_stack(series: Series, frames: list[Frame]) -> Series:
    """Return the series with these frames, which are sorted along their normal."""
    middle = frames[len(frames) // 2]
    normal = geometry.axes_of(frames)[2]
    depths = geometry.slice_locations(frames, normal)
    steps = np.diff(depths)
    step = float(np.median(steps)) if len(steps) else middle.thickness
    terms, thickness = middle.image_type, middle.thickness or 0
    is_slab = thickness > _THICKEST_SLICE_MM or thickness >= max(
        _OVERLAPPING_SLAB_MM, 2 * (step or 0)
    )
    series = replace(
        series,
        frames=tuple(frames),
        slices=len(frames),
        acquisition=middle.acquisition,
        kernel=middle.kernel,
        plane=geometry.plane_of(normal),
        # Dual-energy scanners mark their routine slices DERIVED\PRIMARY\AXIAL.
        original=terms[0] != "DERIVED" or terms[1:3] == ("PRIMARY", "AXIAL"),
        kind="projection" if is_slab and terms[0] == "DERIVED" else middle.kind,
        kev=middle.kev,
        field_mm=float(np.multiply(middle.layout[:2], middle.spacing or 0).max()),
        thickness_mm=middle.thickness,
        step_mm=step,
        coverage_mm=float(np.ptp(depths)) + (step or 0),
        time_s=min((frame.time for frame in frames if frame.time is not None), default=None),
    )
    if problem := _why_no_volume(frames, depths, step):
        return replace(series, problem=problem)
    if damage := _damage(frames, depths):
        return series.with_damage(damage)
    grid = geometry.plan_grid(frames)
    notes = [*series.notes, *(Message(Caution.RESAMPLED, note) for note in grid.notes)]
    if any(frame.layout.lossy for frame in frames):
        text = "The images are marked as stored with lossy compression."
        notes.append(Message(Caution.LOSSY, text))
    if len(frames) == 1:
        notes.append(Message(Caution.MAY_BE_INCOMPLETE, "The series is a single slice."))
    series = replace(series, notes=tuple(notes))
    too_large = limits.size_problem(grid.shape_zyx)
    return series.with_damage(Message(Reason.TOO_LARGE, too_large)) if too_large else series


def _why_no_volume(frames: list[Frame], depths: np.ndarray, step: float | None) -> Message | None:
    """Say why a stack is something other than a CT volume."""
    middle = frames[len(frames) // 2]
    if all(frame.not_hu for frame in frames):
        return Message(Reason.NOT_CT, f"its values are not HU but of {middle.not_hu}")
    if any(_PROJECTIONS.search(part) for part in middle.image_type):
        return Message(Reason.NO_USABLE_SERIES, "it holds projections or renderings, not slices")
    if len(frames) > 1 and np.ptp(depths) <= geometry.SAME_POSITION_MM:
        return Message(Reason.GEOMETRY, f"its {len(frames)} images lie at one position")
    if len(frames) == 1 and not (step and step <= limits.MAX_SPACING_MM):
        return Message(Reason.GEOMETRY, "it is one image of unknown thickness")
    return None


def _damage(frames: list[Frame], depths: np.ndarray) -> Message | None:
    """Say what is wrong with a stack that is meant to be a CT volume."""
    for frame in frames:
        if frame.damage:
            return frame.damage_reason
        if frame.not_hu:
            return Message(Reason.NOT_CT, f"{frame.source} is not in HU")
    steps = np.diff(depths)
    if len(steps) and steps.min() <= geometry.SAME_POSITION_MM:
        at = int(steps.argmin())
        return Message(
            Reason.GEOMETRY,
            f"{frames[at].source} and {frames[at + 1].source.name} are different images at "
            f"position {depths[at]:.1f} mm, and nothing tells which pass each belongs to",
        )
    if gap := geometry.find_gap(frames, depths):
        return Message(Reason.INCOMPLETE, gap)
    misplaced = geometry.find_misplaced(frames)
    return Message(Reason.GEOMETRY, misplaced) if misplaced else None
