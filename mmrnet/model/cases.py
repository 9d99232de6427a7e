"""The values that pass between a modality and the code that all modalities share."""

import datetime
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, Literal, NamedTuple, TypeVar

import numpy as np

from mmrnet.codes import Message
from mmrnet.model.duplicates import StudySignature

Content = TypeVar("Content")
Geometry = TypeVar("Geometry", bound=tuple[np.ndarray, ...])

Facts = Mapping[str, str | float]
"""How a case was acquired, such as its `phase`, `scanner` and `thickness`."""
Acquisition = Mapping[str, Mapping[str, int]]
"""For each fact that is text, how many cases had each value, or none ("")."""
Mark = Literal["mask", "point", "locator"]
"""What showed a model where the tumour is: a person's outline, their click, or its own locator."""
MARKS: tuple[Mark, ...] = ("mask", "point", "locator")
PLACE_COLUMNS = 3


class Tumour(NamedTuple):
    """Where the tumour was taken to be. `point` is its centre, as `x y z` in DICOM millimetres.

    In training, `is_hit` and `dice` compare the locator's outline with the person's annotation.
    """

    mark: Mark
    point: str
    diameter_mm: float
    is_hit: bool | None = None
    dice: float | None = None


@dataclass(frozen=True, kw_only=True)
class Case(Generic[Content]):
    """One study or slide, found on disk and not yet read.

    `files` and `options` (which study, which series) together say what will be read, so they
    serve as a cache key. `content` is what its headers say. `identifiers` has those
    of `patient_id`, `accession`, `study_uid` and `study` that are known. `demographics` has the
    headers' `sex` and `age` in years.
    """

    path: Path
    files: tuple[Path, ...]
    options: Mapping[str, str]
    content: Content
    identifiers: Mapping[str, str] = field(default_factory=dict)
    demographics: Mapping[str, str] = field(default_factory=dict)

    @property
    def names(self) -> tuple[str, ...]:
        """What a table might call it: an identifier, or the name of its folder or file."""
        name = self.path.name
        stem = name.partition(".")[0] if self.path.is_file() else name
        return (*self.identifiers.values(), name, stem)


@dataclass(frozen=True, kw_only=True)
class Listing:
    """One case in an export, as its headers describe it. Text that they lack is empty.

    Attributes
    ----------
    path, options
        What `find` needs to return this case alone.
    name
        Where it lies within the export, down to any start that its files' names share.
    facts
        Cells for the cohort table, such as `scanner`, under the same names for every case.
    masks
        The `mask` (an absolute path) and `segment` of each outline that the export holds for it.
    problem
        Why it cannot be used, or None.
    """

    path: Path
    options: Mapping[str, str] = field(default_factory=dict)
    name: str = ""
    patient_id: str = ""
    accession: str = ""
    study_uid: str = ""
    date: datetime.date | None = None
    facts: Mapping[str, str] = field(default_factory=dict)
    masks: tuple[Mapping[str, str], ...] = ()
    problem: Message | None = None


@dataclass(frozen=True, kw_only=True)
class Preprocessed(Generic[Geometry]):
    """A case reduced to what the networks need.

    Attributes
    ----------
    pixels, geometry
        A uint8 array, and the modality's named tuple of arrays that places it in the source.
    source, identifiers
        The series or slide that was used, in words and as additions to the case's identifiers.
    measures
        What the domain gate checks, by code.
    source_hashes, signature
        Hashes that know the same images under other options, and the same study in other images.
    extras_hash
        A hash of what a model uses beside these pixels, such as a click or a further phase.
    image_names
        Where a reader finds each plane of `pixels` in the archive.
    tumour
        For a model of the tumour, where it was taken to be.
    overview
        The planes of the whole scan through that tumour, for pictures. They are not cached.
    rows
        The views that are a row of numbers and not images, such as radiomic features.
    absent
        The optional views that this case lacks, such as those of another contrast phase.
    """

    pixels: np.ndarray
    geometry: Geometry
    source: str
    warnings: tuple[Message, ...] = ()
    facts: Facts = field(default_factory=dict)
    measures: Mapping[str, float] = field(default_factory=dict)
    identifiers: Mapping[str, str] = field(default_factory=dict)
    source_hashes: tuple[str, ...] = ()
    signature: StudySignature = field(default_factory=StudySignature)
    extras_hash: str = ""
    phantom: bool = False
    image_names: tuple[str, ...] = ()
    tumour: Tumour | None = None
    overview: Mapping[str, np.ndarray] = field(default_factory=dict)
    rows: Mapping[str, Sequence[float]] = field(default_factory=dict)
    absent: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Bag:
    """The images of one view, uint8 (n, height, width, 1 or 3), and a position for each.

    `weights`, if any, are positive, and are what `weighted` pooling weighs the images by. If the
    images were dimmed or `turned` for the network, `plain` has them as a person should see them.
    If the network is `precomputed`, `images` are their features: float32 (n, features).
    If the positions lie on several slides, `slides` numbers the slide of each, from 0.
    """

    images: np.ndarray
    positions: np.ndarray
    weights: np.ndarray | None = None
    plain: np.ndarray | None = None
    turned: bool = False
    slides: np.ndarray | None = None

    @property
    def shown(self) -> np.ndarray:
        return self.images if self.plain is None else self.plain


@dataclass(frozen=True)
class Measure:
    """A figure for the domain gate, with its name in a sentence.

    It may always lie this far from the usual: by `reach`, or by that factor. Below `wary_below`
    that allowance ends, and a case must be much like the development cases. Unless it
    `widens`, development cases that lie beyond its reach do not move its limits.
    """

    name: str
    reach: float
    unit: str = ""
    is_ratio: bool = False
    wary_below: float | None = None
    widens: bool = True
    bounds: tuple[float, float] = (-np.inf, np.inf)
    decimals: int = 0

    def shown(self, value: float) -> str:
        return f"{np.clip(value, *self.bounds):.{self.decimals}f}"


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """What lies behind a result, for pictures of it.

    `scores` holds, for each view, a score from 0 to 1 for each image of its bag. `maps` gives the
    class activation maps of some of a view's images. `notice` must stand on every picture.
    """

    scores: Mapping[str, np.ndarray]
    maps: Callable[[str, np.ndarray], np.ndarray]
    positive: str
    notice: str


def mark_of(cases: Sequence[Preprocessed]) -> Mark | None:
    """Return the least exact mark among a patient's cases."""
    return max((one.tumour.mark for one in cases if one.tumour), key=MARKS.index, default=None)


def rows_of(cases: Sequence[Preprocessed]) -> dict[str, np.ndarray]:
    """Return the mean row of each view that all of a patient's cases have."""
    shared = [view for view in cases[0].rows if all(view in one.rows for one in cases)]
    return {view: np.mean([one.rows[view] for one in cases], axis=0) for view in shared}


def places_of(bags: Sequence[Bag]) -> np.ndarray:
    """Return the x, y and slide of several bags' images together. Slides are numbered from 1."""
    places, first = [], 1
    for bag in bags:
        slides = first + (np.zeros(len(bag.positions)) if bag.slides is None else bag.slides)
        places.append(np.column_stack([bag.positions, slides]))
        first = slides.max() + 1
    return np.concatenate(places)


def weights_of(bags: Sequence[Bag]) -> np.ndarray | None:
    """Return the weights of several bags' images together, or None unless all have them."""
    weights = [bag.weights for bag in bags if bag.weights is not None]
    return np.concatenate(weights) if weights and len(weights) == len(bags) else None
