"""What the core asks of a kind of image, and how it finds the code that answers."""

import datetime
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from mmrnet.errors import RecipeError
from mmrnet.model.duplicates import StudySignature
from mmrnet.model.result import Result

__all__ = [
    "Acquisition",
    "Bag",
    "Case",
    "Evidence",
    "Listing",
    "Modality",
    "Preprocessed",
    "Progress",
    "Tolerance",
    "modality_named",
    "modality_of",
    "silent",
    "weights_of",
]

DEFAULT_MODALITY = "ct"

Progress = Callable[[str, int, int], None]
"""Told the name of a stage, how many of its steps are done, and how many it has."""

Acquisition = Mapping[str, Mapping[str, int]]
"""For each fact that is text, such as `phase`, how many cases had each value, or none ("")."""


def silent(stage: str, done: int, total: int) -> None:
    """Show no progress."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """One study or slide, found on disk and not yet read.

    `files` and `options` (which study, which series) together say what will be read, so they
    serve as a cache key. `handle` is the modality's own record of it. `identifiers` has those
    of `patient_id`, `accession`, `study_uid` and `study` that are known.
    """

    path: Path
    files: tuple[Path, ...]
    options: Mapping[str, str]
    handle: Any
    identifiers: Mapping[str, str] = field(default_factory=dict)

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
    problem: str | None = None


@dataclass(frozen=True, kw_only=True)
class Preprocessed:
    """A case reduced to what the networks need.

    `pixels` is uint8 and `layout` is a small array that places them; their shapes are the
    modality's business. `source` names the series or slide used, and `facts` describe how it was
    acquired. `measures` are what the domain gate checks, and `identifiers` add to the case's.
    `origins` are hashes of the images read, where other options would give other pixels, and
    `signature` knows the study again in its other images. `image_names` say where a reader
    finds each plane of `pixels` in the archive; the cache does not keep them.
    """

    pixels: np.ndarray
    layout: np.ndarray
    source: str
    warnings: tuple[str, ...] = ()
    facts: Mapping[str, str | float] = field(default_factory=dict)
    measures: Mapping[str, float] = field(default_factory=dict)
    identifiers: Mapping[str, str] = field(default_factory=dict)
    origins: tuple[str, ...] = ()
    signature: StudySignature = field(default_factory=StudySignature)
    phantom: bool = False
    image_names: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Bag:
    """The images of one view, uint8 (n, height, width, 1 or 3), and a position for each.

    `weights`, if any, are positive, and are what `weighted` pooling weighs the images by.
    """

    images: np.ndarray
    positions: np.ndarray
    weights: np.ndarray | None = None


@dataclass(frozen=True)
class Tolerance:
    """How far from the usual a measure may always lie: by `reach`, or by that factor.

    Below `wary_below` that allowance ends, and a case must be much like the development cases.
    """

    reach: float
    unit: str = ""
    is_ratio: bool = False
    wary_below: float | None = None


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


def weights_of(bags: Sequence[Bag]) -> np.ndarray | None:
    """Return the weights of several bags' images together, or None unless all have them."""
    weights = [bag.weights for bag in bags if bag.weights is not None]
    return np.concatenate(weights) if weights and len(weights) == len(bags) else None


class Modality(Protocol):
    """Registered under the entry point group `mmrnet.modalities`, and built from a recipe.

    Its package's `recipes` folder is searched for built-in recipes.
    """

    recipe_type: Any
    """The subclass of `Recipe` that adds this modality's section."""
    default_recipe: str
    demo_recipe: str
    assets: Mapping[str, Path]
    """Safetensors files that a model must carry for `prepare`, by their name in its folder."""
    seen: frozenset[str]
    """The `origins` of the cases that those files were trained on."""
    preprocessing_version: int
    """Models record it. It goes up with any change to the pixels that a readable case gives, and
    the earlier steps must then stay, for the models that were trained on them."""
    options: frozenset[str]
    """What `find` can be told about a case. A cohort's columns of these names are passed to it."""
    views: tuple[str, ...]
    image_shape: tuple[int, int, int]
    """Height, width and channels of each image in a bag."""
    description: str
    """How a case becomes images, in sentences for a report's methods."""
    tolerances: Mapping[str, Tolerance]
    """One for each of the `measures`. It should cover other patients and other scanners."""
    settings: object
    """Everything that alters the result of `prepare` or `bags`, as JSON-like data."""

    def __init__(self, recipe: Any, model: Path | None = None) -> None:
        """With `model`, the recipe is that folder's, and the assets are read from there."""

    @staticmethod
    def recognises(path: Path) -> bool:
        """Tell at a glance whether a file or folder is plainly of this kind."""

    @staticmethod
    def write_demo(folder: Path, progress: Progress) -> None:
        """Write generated cases, marked as phantoms, and `folder/cohort.csv`."""

    def settled(self, facts: Sequence[Mapping[str, str | float]]) -> Any:
        """Return the recipe for the model to store, given the facts of its development cases."""

    def find(self, path: Path, options: Mapping[str, str]) -> list[Case]:
        """Return the cases under a path, at least one."""

    def survey(self, folder: Path, progress: Progress) -> Iterator[Listing]:
        """List every case under a folder without reading pixels, or raise `ImageError` if none."""

    def prepare(self, case: Case) -> Preprocessed:
        """Read a case, or raise `ImageError`."""

    def objection(self, prepared: Preprocessed, trained_on: Acquisition) -> str | None:
        """Say why a model of cases acquired in these ways must make no call on this one, if so."""

    def bags(self, prepared: Preprocessed) -> dict[str, Bag]:
        """Return the images on which each view is scored: always the same ones."""

    def draw(
        self, prepared: Preprocessed, view: str, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return exactly `count` random images of a view, for training."""

    def explain(
        self, case: Case, prepared: Preprocessed, result: Result, evidence: Evidence, stem: Path
    ) -> None:
        """Write the pictures and other files of a result, under names that start with `stem`."""

    def picture(self, prepared: Preprocessed, evidence: Evidence) -> np.ndarray | None:
        """Return a small RGB picture of the strongest evidence, if there is a quick one."""


def modality_named(name: str) -> type[Modality]:
    """Return an installed modality's class."""
    installed = entry_points(group="mmrnet.modalities")
    if name not in installed.names:
        raise RecipeError(
            f"The modality {name!r} is not installed; found: {', '.join(sorted(installed.names))}."
        )
    return installed[name].load()


def modality_of(paths: Iterable[Path]) -> type[Modality]:
    """Return the first modality that recognises any of the paths, or else the default one."""
    sample = list(islice(paths, 10))
    names = entry_points(group="mmrnet.modalities").names - {DEFAULT_MODALITY}
    for modality in map(modality_named, (DEFAULT_MODALITY, *sorted(names))):
        if any(map(modality.recognises, sample)):
            return modality
    return modality_named(DEFAULT_MODALITY)
