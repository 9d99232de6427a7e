"""H&E slides as the core sees them.

A case's `handle` is a `Specimen`. Its prepared `pixels` are the sampled tiles (n, px, px, 3), and
`layout` has a row for each: index into `Specimen.slides`, level-0 x and y of the top left corner,
level-0 side, and weight. For ready-cut tiles the index is into `Specimen.tiles`, and x and y are 0.

For pictures, `wsi_bridge.cases.traces(case, config)` yields each slide's thumbnail and the
positions of the tiles that each filter left.
"""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mmrnet.errors import ImageError, RecipeError
from mmrnet.model.modality import Acquisition, Bag, Case, Evidence, Listing, Preprocessed, Progress
from mmrnet.model.result import Result
from mmrnet.storage import checksum
from mmrnet.tables.cohorts.matching import Kind
from wsi_bridge.cases import Specimen, find_cases, given_mpp, read_slides
from wsi_bridge.finding import find_sources, looks_like_slides
from wsi_bridge.origins import name_hashes, names_of
from wsi_bridge.ready_cut import Facts, mismatch, read_ready_cut, settled_config, slide_facts
from wsi_bridge.recipe import SlideConfig, SlideRecipe
from wsi_bridge.stain import TOLERANCES

if TYPE_CHECKING:
    from wsi_bridge.tumour import Finder

__all__ = ["SlideModality"]

FINDER_FILE = "tumour-finder.safetensors"
VIEW = "tiles"
UNKNOWN_OVERLAP = (
    "The tumour finder does not record all the slides that it was trained on, so it could not be "
    "checked that none of them came from a test patient."
)

_log = logging.getLogger("mmrnet.slides")


class SlideModality:
    """A case is one patient's slides, or a folder of their ready-cut tiles."""

    recipe_type = SlideRecipe
    options = frozenset({"mpp", "outlines"})
    preprocessing_version = 4
    views: tuple[str, ...] = (VIEW,)
    tolerances = TOLERANCES
    default_recipe = "slide-msi"
    demo_recipe = "slide-demo"

    def __init__(self, recipe: SlideRecipe, model: Path | None = None) -> None:
        finder = recipe.slide.tumour.finder
        finder = finder and (model / FINDER_FILE if model else finder.expanduser())
        if finder and not finder.is_file():
            raise RecipeError(
                f"slide.tumour.finder: there is no file {finder}. "
                "Give the .safetensors file that 'mmrnet train-tumour' writes."
            )
        self.recipe, self._has_warned = recipe, False
        self.config = _with_finder(recipe.slide, finder)
        self.assets = {FINDER_FILE: finder} if finder else {}
        self.image_shape = (self.config.image_px, self.config.image_px, 3)
        values = _with_finder(self.config, None).model_dump(mode="json")
        self.settings = ["slide", self.preprocessing_version, values, finder and checksum(finder)]
        self.description = _description(self.config)
        card = self._finder and self._finder.card
        self.seen = frozenset(card.seen if card else ())
        self._is_overlap_unknown = bool(card and not card.all_slides_known)
        if self._is_overlap_unknown:
            self.description += f" {UNKNOWN_OVERLAP}"

    @staticmethod
    def recognises(path: Path) -> bool:
        return looks_like_slides(path)

    @staticmethod
    def write_demo(folder: Path, progress: Progress) -> None:
        from wsi_bridge.phantom import write_demo

        write_demo(folder, progress)

    def settled(self, facts: Sequence[Facts]) -> SlideRecipe:
        config = _with_finder(self.config, Path(FINDER_FILE) if self.assets else None)
        settled = settled_config(config, facts)
        if not self._has_warned:
            doubts = [mismatch(slide_facts(settled), settled)]
            for doubt in filter(None, [*doubts, UNKNOWN_OVERLAP * self._is_overlap_unknown]):
                self._has_warned = True
                _log.warning("%s", doubt)
        return self.recipe.model_copy(update={"slide": settled})

    def find(self, path: Path, options: Mapping[str, str]) -> list[Case]:
        return find_cases(path, options)

    def survey(self, folder: Path, progress: Progress) -> Iterator[Listing]:
        sources = {(one.path, one.barcode.patient_id): one for one in find_sources(folder)}
        patients_in = Counter(path for path, _ in sources)
        for done, source in enumerate(sources.values(), 1):
            barcode, problem = source.barcode, None
            progress("Finding slides", done, len(sources))
            if patients_in[source.path] > 1:
                problem = "the folder has several patients' tiles; give each patient a folder"
            elif barcode.unsuitable and not source.is_tiles:
                problem = f"{Kind.NOT_DIAGNOSTIC}: its barcode says {barcode.unsuitable}"
            yield Listing(
                path=source.path,
                name=str(source.path.relative_to(folder)),
                patient_id=barcode.patient_id,
                facts={"site": barcode.site},
                problem=problem,
            )

    def prepare(self, case: Case) -> Preprocessed:
        specimen: Specimen = case.handle
        if specimen.tiles:
            prepared = read_ready_cut(case.path, specimen.tiles, self.config, given_mpp(case))
            self._require_like_tiles(prepared.facts, str(case.path))
        elif specimen.slides:
            self._require_like_tiles(slide_facts(self.config), case.path.name)
            prepared = read_slides(case, self.config, self._finder)
        else:
            raise ImageError(" ".join(specimen.notes))
        # Two patients' files may share a name, so a name counts only where the finder knows it.
        names = names_of(specimen.slides, specimen.tiles) if self.seen else ()
        return replace(
            prepared,
            warnings=(*specimen.notes, *prepared.warnings),
            origins=(*prepared.origins, *sorted(self.seen & name_hashes(names))),
        )

    def objection(self, prepared: Preprocessed, trained_on: Acquisition) -> None:
        return None

    def bags(self, prepared: Preprocessed) -> dict[str, Bag]:
        # A run's test patients are prepared before its recipe is settled.
        self._require_like_tiles(prepared.facts, prepared.source)
        positions, weights = prepared.layout[:, :3], prepared.layout[:, 4].astype(np.float32)
        is_weighted = (weights != 1).any()
        bag = Bag(
            images=prepared.pixels, positions=positions, weights=weights if is_weighted else None
        )
        return {VIEW: bag}

    def draw(
        self, prepared: Preprocessed, view: str, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        # No tile comes twice before all have come once.
        return prepared.pixels[np.resize(rng.permutation(len(prepared.pixels)), count)]

    def explain(
        self, case: Case, prepared: Preprocessed, result: Result, evidence: Evidence, stem: Path
    ) -> None:
        from wsi_bridge.explain import explain

        explain(case, prepared, evidence.scores, stem, self.config, evidence.notice)

    def picture(self, prepared: Preprocessed, evidence: Evidence) -> None:
        return None

    @cached_property
    def _finder(self) -> "Finder | None":
        if not self.config.tumour.finder:
            return None
        from wsi_bridge.tumour import load_finder

        return load_finder(self.config.tumour.finder)

    def _require_like_tiles(self, facts: Facts, name: str) -> None:
        if reason := mismatch(facts, self.config):
            raise ImageError(f"{name}: {reason}")


def _with_finder(config: SlideConfig, finder: Path | None) -> SlideConfig:
    return config.model_copy(update={"tumour": config.tumour.model_copy(update={"finder": finder})})


def _description(config: SlideConfig) -> str:
    ready_cut = f"Ready-cut tiles were used as they were, at {config.image_px} px."
    if config.ready_cut.used and not (config.ready_cut.mpp and config.ready_cut.stain):
        return ready_cut
    how = "by a network, or by outlines where given" if config.tumour.finder else "by any outlines"
    spacing = (
        f"best first and at least {config.min_distance:g} tiles apart"
        if config.sampling == "iterative"
        else "spread over the tissue"
    )
    stain = "normalised by Macenko's method" if config.stain == "macenko" else "not normalised"
    return (
        f"Whole slides were cut into tiles of {config.tile_px} px at {config.mpp:g} µm/px. Tiles "
        f"with ink, blur or under {config.min_tissue_fraction:.0%} tissue were dropped, and tumour "
        f"was chosen {how}. Up to {config.max_tiles} tiles were sampled, {spacing}, and resized "
        f"to {config.image_px} px. Their stain was {stain}."
        + ("" if config.ready_cut.used is False else f" {ready_cut}")
    )
