"""What a kind of image must provide: finding cases, preprocessing them, and explaining a result."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from mmrnet.codes import Message
from mmrnet.errors import RecipeError
from mmrnet.model.cases import (
    Acquisition,
    Bag,
    Case,
    Evidence,
    Facts,
    Listing,
    Measure,
    Preprocessed,
)
from mmrnet.progress import Progress

if TYPE_CHECKING:
    from mmrnet.model.head import Head
    from mmrnet.model.recipe import Recipe


DEFAULT_MODALITY = "ct"


class CaseFinder(Protocol):
    """Finds cases on disk, without reading their pixels."""

    options: frozenset[str]
    """What `find` can be told about a case. A cohort's columns of these names are passed to it."""

    def find(self, path: Path, options: Mapping[str, str]) -> list[Case]:
        """Return the cases under a path, at least one."""

    def survey(self, folder: Path, progress: Progress) -> Iterator[Listing]:
        """List every case under a folder, or raise `ImageError` if there is none."""

    def relist(self, listing: Listing, options: Mapping[str, str]) -> Listing:
        """Describe a case as it will be read with the options that a user gave it."""


class Preprocessor(Protocol):
    """Turns a case into the images of each view. Training and prediction use the same one."""

    version: int
    """Models record it. It goes up with any change to the pixels that a readable case gives, and
    the earlier steps must then stay, for the models that were trained on them."""
    settings: object
    """Everything that alters the result of `preprocess` or `bags`, as JSON-like data."""
    description: str
    """How a case becomes images, in sentences for a report's methods."""
    views: tuple[str, ...]
    """The views that are images."""
    row_views: tuple[str, ...]
    """The views that are a row of numbers."""
    optional_views: Mapping[str, tuple[str, ...]]
    """The views that a case lacks together, by what it then lacks, such as "the arterial phase"."""
    image_shape: tuple[int, int, int]
    """Height, width and channels of each image in a bag."""
    geometry_type: Any
    """The named tuple that is a preprocessed case's `geometry`."""
    measures: Mapping[str, Measure]
    """What the domain gate checks, by codes that models store."""
    assets: Mapping[str, Path]
    """Safetensors files that a model must carry for `preprocess`, by their name in its folder."""
    seen: frozenset[str]
    """The `source_hashes` of the cases that those files were trained on."""

    def preprocess(self, case: Case) -> Preprocessed:
        """Read a case, or raise `ImageError`."""

    def bags(self, preprocessed: Preprocessed) -> dict[str, Bag]:
        """Return the images on which each view is scored: always the same ones."""

    def draw(
        self, preprocessed: Preprocessed, view: str, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Return exactly `count` random images of a view, for training."""

    def check_cohort(self, facts: Sequence[Facts]) -> None:
        """Raise `RecipeError` if one model cannot be trained on all of these cases."""

    def recipe_for(self, facts: Sequence[Facts]) -> "Recipe":
        """Return the recipe for a model to store, given the facts of its development cases."""

    def rejection_reason(self, facts: Facts, trained_on: Acquisition) -> Message | None:
        """Say why a model of cases acquired in these ways must make no call on this one, if so."""


@dataclass(frozen=True)
class AcquisitionFact:
    """One of a case's `facts`, which the audit tests as a shortcut to the label.

    A fact that `is_summed` is added up over a patient's cases. The model card counts the values of
    one that `is_in_card`. `methods` is a sentence for the report, with `{}` for those counts.
    """

    title: str
    is_summed: bool = False
    is_in_card: bool = False
    methods: str = ""


@dataclass(frozen=True, kw_only=True)
class Modality:
    """Registered under the entry point group `mmrnet.modalities`.

    Its package's `recipes` folder is searched for built-in recipes.

    Attributes
    ----------
    recipe_type
        The subclass of `Recipe` that adds this modality's section.
    acquisition_facts
        What the audit and the model card say of a case's `facts`, by their names.
    acquisition_table
        The facts in a report's table of acquisition, with the heading of each.
    exclusion_kinds
        By reason code, how `mmrnet cohort` counts a case that it leaves out, if not as unreadable.
    remedy
        Given a recipe, says what to try if its model does no better than chance, or nothing.
    card
        Given a model's recipe, returns further rows of its card, which are also in the methods.
    head
        Given a recipe and the width of the features, builds a head of its own if one is asked for.
    pooling
        Given a recipe with such a head, says what a view's score is, for a report's methods.
    recognises
        Tells at a glance whether a file or folder is plainly of this kind.
    special_recipe
        Names a recipe that suits the inputs at these paths better than the default, or nothing.
    adapted
        Returns a recipe as it applies to the inputs at these paths, such as files of features.
    finder, preprocessor
        Built from a recipe. A preprocessor is also given the folder of a model's assets, if any.
    write_heatmaps
        Writes the pictures of a result, under names that start with the given stem.
    pictures
        For the review of images that are no volume: RGB pictures of a case, by their captions.
        It is given the preprocessed case unless that was refused, and any scores of its images.
    write_demo
        Writes generated cases, marked as phantoms, and `cohort.csv` into a folder.
    """

    recipe_type: type["Recipe"]
    default_recipe: str
    demo_recipe: str
    acquisition_facts: Mapping[str, AcquisitionFact]
    acquisition_table: Mapping[str, str] = field(default_factory=dict)
    exclusion_kinds: Mapping[str, str] = field(default_factory=dict)
    remedy: Callable[[Any], str] = lambda recipe: ""
    card: Callable[[Any], Mapping[str, str]] = lambda recipe: {}
    head: Callable[[Any, int], "Head | None"] = lambda recipe, width: None
    pooling: Callable[[Any], str] = lambda recipe: ""
    recognises: Callable[[Path], bool]
    special_recipe: Callable[[Sequence[Path]], str] = lambda paths: ""
    adapted: Callable[[Any, Sequence[Path]], "Recipe"] = lambda recipe, paths: recipe
    finder: Callable[[Any], CaseFinder]
    preprocessor: Callable[[Any, Path | None], Preprocessor]
    write_heatmaps: Callable[[Any, Case, Preprocessed, Evidence, Path], None]
    pictures: Callable[
        [Case, Preprocessed | None, Mapping[str, np.ndarray]], Mapping[str, np.ndarray]
    ] = lambda case, preprocessed, scores: {}
    write_demo: Callable[[Path, Progress], None]


@cache
def _installed() -> EntryPoints:
    return entry_points(group="mmrnet.modalities")


def modality_named(name: str) -> Modality:
    """Return an installed modality."""
    installed = _installed()
    if name not in installed.names:
        raise RecipeError(
            f"The modality {name!r} is not installed; found: {', '.join(sorted(installed.names))}."
        )
    return installed[name].load()


def modality_of(paths: Iterable[Path]) -> Modality:
    """Return the first modality that recognises any of the paths, or else the default one."""
    sample = list(islice(paths, 10))
    names = _installed().names - {DEFAULT_MODALITY}
    for modality in map(modality_named, (DEFAULT_MODALITY, *sorted(names))):
        if any(map(modality.recognises, sample)):
            return modality
    return modality_named(DEFAULT_MODALITY)
