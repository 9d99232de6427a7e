"""From a patient's slides or tile files to the bag of tiles that is scored."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import MappingProxyType

import numpy as np

from mmrnet.codes import Caution, Message, Reason
from mmrnet.errors import ImageError, RecipeError
from mmrnet.model.cases import Acquisition, Bag, Case, Facts, Measure, Preprocessed
from mmrnet.storage import checksum
from wsi_bridge.case_finder import Specimen
from wsi_bridge.geometry import TileGeometry
from wsi_bridge.hashes import name_hashes, names_of
from wsi_bridge.measures import MEASURES
from wsi_bridge.recipe import SlideConfig, SlideRecipe
from wsi_bridge.tile_folders import config_for_cohort, mismatch, read_tile_files, slide_facts
from wsi_bridge.tumour import load_finder
from wsi_bridge.whole_slides import given_mpp, join_slides, sample_slides

FINDER_FILE = "tumour-finder.safetensors"
VIEW = "tiles"
UNKNOWN_OVERLAP = (
    "The tumour finder does not record all the slides that it was trained on, so it could not be "
    "checked that none of them came from a test patient."
)

_log = logging.getLogger("mmrnet.slides")


class SlidePreprocessor:
    """A preprocessed case's pixels are its sampled tiles (n, px, px, 3)."""

    version = 4
    views: tuple[str, ...] = (VIEW,)
    row_views: tuple[str, ...] = ()
    optional_views: Mapping[str, tuple[str, ...]] = MappingProxyType({})
    geometry_type = TileGeometry
    measures: Mapping[str, Measure] = MEASURES

    def __init__(self, recipe: SlideRecipe, model: Path | None = None) -> None:
        finder = recipe.slide.tumour.finder
        finder = finder and (model / FINDER_FILE if model else finder.expanduser())
        if finder and not finder.is_file():
            raise RecipeError(
                f"slide.tumour.finder: there is no file {finder}. "
                "Give the .safetensors file that 'mmrnet train-tumour' writes."
            )
        self.recipe = recipe
        self.config = _with_finder(recipe.slide, finder)
        self.assets: Mapping[str, Path] = {FINDER_FILE: finder} if finder else {}
        self.image_shape = (self.config.image_px, self.config.image_px, 3)
        values = _with_finder(self.config, None).model_dump(mode="json")
        self.settings: object = ["slide", self.version, values, finder and checksum(finder)]
        self.description = _description(self.config)
        self.tumour_finder = load_finder(finder) if finder else None
        card = self.tumour_finder and self.tumour_finder.card
        self.seen = frozenset(card.seen if card else ())
        self._is_overlap_unknown = bool(card and not card.all_slides_known)
        if self._is_overlap_unknown:
            self.description += f" {UNKNOWN_OVERLAP}"

    def preprocess(self, case: Case[Specimen]) -> Preprocessed:
        """Sample the tiles. A slide that fails gives a warning, as long as another gives tiles."""
        specimen, left_out = case.content, list(case.content.left_out)
        if specimen.slides:
            self._require_like_tiles(slide_facts(self.config), case.path.name)
        if specimen.tiles:
            preprocessed = read_tile_files(case.path, specimen.tiles, self.config, given_mpp(case))
            self._require_like_tiles(preprocessed.facts, str(case.path))
        elif slides := list(sample_slides(case, self.config, self.tumour_finder, left_out)):
            preprocessed = join_slides(slides, self.config, self.tumour_finder)
        else:
            raise ImageError(" ".join(left_out), Reason(left_out[-1].code))
        skipped = [Message(Caution.IMAGES_SKIPPED, reason) for reason in left_out]
        # Two patients' files may share a name, so a name counts only where the finder knows it.
        names = names_of([one.path for one in specimen.slides], specimen.tiles) if self.seen else ()
        return replace(
            preprocessed,
            warnings=(*specimen.warnings, *skipped, *preprocessed.warnings),
            source_hashes=(*preprocessed.source_hashes, *sorted(self.seen & name_hashes(names))),
        )

    def bags(self, preprocessed: Preprocessed) -> dict[str, Bag]:
        # A run's test patients are preprocessed before the recipe is fitted to the cohort.
        self._require_like_tiles(preprocessed.facts, preprocessed.source)
        weights = preprocessed.geometry.weights.astype(np.float32)
        bag = Bag(
            images=preprocessed.pixels,
            positions=preprocessed.geometry.corners_xy,
            weights=weights if (weights != 1).any() else None,
            slides=preprocessed.geometry.slides,
        )
        return {VIEW: bag}

    def draw(
        self, preprocessed: Preprocessed, view: str, count: int, rng: np.random.Generator
    ) -> np.ndarray:
        # No tile comes twice before all have come once.
        return preprocessed.pixels[np.resize(rng.permutation(len(preprocessed.pixels)), count)]

    def check_cohort(self, facts: Sequence[Facts]) -> None:
        config = self.recipe_for(facts).slide
        if why_no_slides := mismatch(slide_facts(config), config):
            _log.warning("%s", why_no_slides)
        if self._is_overlap_unknown:
            _log.warning("%s", UNKNOWN_OVERLAP)

    def recipe_for(self, facts: Sequence[Facts]) -> SlideRecipe:
        config = _with_finder(self.config, Path(FINDER_FILE) if self.assets else None)
        return self.recipe.model_copy(update={"slide": config_for_cohort(config, facts)})

    def rejection_reason(self, facts: Facts, trained_on: Acquisition) -> None:
        """Tiles that are unlike the model's are refused as they are read."""

    def _require_like_tiles(self, facts: Facts, name: str) -> None:
        if reason := mismatch(facts, self.config):
            raise ImageError(f"{name}: {reason}", Reason.UNLIKE_TILES)


def _with_finder(config: SlideConfig, finder: Path | None) -> SlideConfig:
    return config.model_copy(update={"tumour": config.tumour.model_copy(update={"finder": finder})})


def _description(config: SlideConfig) -> str:
    tile_files = f"Ready-cut tiles were used as they were, at {config.image_px} px."
    if config.ready_cut.used and not (config.ready_cut.mpp and config.ready_cut.stain):
        return tile_files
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
        + ("" if config.ready_cut.used is False else f" {tile_files}")
    )
