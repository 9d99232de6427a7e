"""From a case of whole slides to its sampled tiles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mmrnet.codes import Message, Reason
from mmrnet.errors import ImageError
from mmrnet.model.cases import Case, Preprocessed
from wsi_bridge.case_finder import SlideImage, Specimen
from wsi_bridge.geometry import TileGeometry
from wsi_bridge.hashes import pixel_hash
from wsi_bridge.recipe import SlideConfig
from wsi_bridge.sampling import decision_weights
from wsi_bridge.slide import open_slide
from wsi_bridge.tile_folders import slide_facts
from wsi_bridge.tiling import Grid, SampledTiles, Stage, sample_tiles, tile_grid
from wsi_bridge.tumour import Finder, read_outlines

PHANTOM_MARK = "mmrnet phantom"


@dataclass(frozen=True, kw_only=True)
class SampledSlide:
    """One slide's sampled tiles. `index` is the slide's place in `Specimen.slides`."""

    index: int
    image: SlideImage
    sample: SampledTiles
    mpp: float
    phantom: bool
    pixel_hash: str


def given_mpp(case: Case[Specimen]) -> float | None:
    """Return the case's option `mpp` as a number, if it has one."""
    if not (text := case.options.get("mpp")):
        return None
    try:
        mpp = float(str(text).replace(",", "."))
    except ValueError:
        mpp = math.nan
    if not 0 < mpp < math.inf:
        message = f"{case.path.name}: 'mpp' is {text!r}. Give µm per pixel, such as 0.5."
        raise ImageError(message, Reason.RESOLUTION)
    return mpp


def sample_slides(
    case: Case[Specimen], config: SlideConfig, finder: Finder | None, left_out: list[Message]
) -> Iterator[SampledSlide]:
    """Share `max_tiles` among the slides by their usable area, with one file open at a time.

    For each slide that gives no tiles, the reason is added to `left_out`.
    """
    images = case.content.slides
    for image in images:
        if config.tumour.required and not finder and not image.outlines:
            raise ImageError(
                f"{image.name} has no outlines, and the recipe needs to know where the tumour is. "
                "Make a finder with 'mmrnet train-tumour' and set slide.tumour.finder, put "
                "QuPath's .geojson beside the slide, or set slide.tumour.required=false.",
                Reason.ANNOTATION,
            )
    mpp = given_mpp(case)
    grids: dict[int, Grid] = {}
    for index, image in enumerate(images):
        try:
            outlines = read_outlines(image.outlines) if image.outlines else None
            with open_slide(image.path, mpp, scene=image.scene) as slide:
                grids[index] = tile_grid(slide, config, outlines)
        except ImageError as error:
            left_out.append(error.reason)
    wanted, area = config.max_tiles, sum(len(grid.cells) for grid in grids.values())
    for index, grid in grids.items():
        image, count = images[index], round(wanted * len(grid.cells) / area)
        area -= len(grid.cells)
        if not count:
            continue
        try:
            with open_slide(image.path, mpp, scene=image.scene) as slide:
                sampled = SampledSlide(
                    index=index,
                    image=image,
                    sample=sample_tiles(slide, grid, config, count, finder),
                    mpp=slide.mpp,
                    phantom=PHANTOM_MARK in slide.description,
                    pixel_hash=pixel_hash(slide),
                )
        except ImageError as error:
            left_out.append(error.reason)
            continue
        wanted -= len(sampled.sample.tiles)
        yield sampled


def join_slides(
    slides: Sequence[SampledSlide], config: SlideConfig, finder: Finder | None
) -> Preprocessed:
    """Put the tiles of a case's slides together."""
    places, names = [], []
    for slide in slides:
        sample, count = slide.sample, len(slide.sample.tiles)
        weights = np.ones(count) if sample.scores is None else decision_weights(sample.scores)
        index, side_px = np.full(count, slide.index), np.full(count, sample.side)
        places.append(TileGeometry(index, sample.stages[Stage.SAMPLED], side_px, weights))
        within = " within outlines" if slide.image.outlines else ""
        names.append(f"{slide.image.name} ({count} tiles{within})")
    pixels = np.concatenate([slide.sample.tiles for slide in slides])
    return Preprocessed(
        pixels=pixels,
        geometry=TileGeometry(*map(np.concatenate, zip(*places, strict=True))),
        source=" + ".join(names),
        warnings=tuple(warning for slide in slides for warning in slide.sample.warnings),
        facts={**slide_facts(config), "mpp": round(slides[0].mpp, 4), "tiles": len(pixels)},
        source_hashes=tuple(slide.pixel_hash for slide in slides),
        measures=max(slides, key=lambda slide: len(slide.sample.tiles)).sample.measures,
        phantom=any(slide.phantom for slide in slides) or bool(finder and finder.card.phantom),
    )
