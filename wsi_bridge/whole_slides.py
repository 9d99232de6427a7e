"""From a case of whole slides to its sampled tiles."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mmrnet.codes import Caution, Message
from mmrnet.errors import ImageError
from mmrnet.model.cases import Case, Preprocessed
from wsi_bridge.case_finder import Specimen
from wsi_bridge.geometry import TileGeometry
from wsi_bridge.origins import pixel_hash
from wsi_bridge.ready_cut import slide_facts
from wsi_bridge.recipe import SlideConfig
from wsi_bridge.sampling import decision_weights
from wsi_bridge.slide import open_slide
from wsi_bridge.tiling import Cut, Grid, cut_tiles, lay_grid

if TYPE_CHECKING:
    from wsi_bridge.tumour import Finder

__all__ = ["Trace", "given_mpp", "read_slides", "traces"]

PHANTOM_MARK = "mmrnet phantom"


@dataclass(frozen=True, kw_only=True)
class Trace:
    """What became of one slide, for pictures.

    `index` is its place in `Specimen.slides`, and `thumbnail` spans all of `size_xy`. `stages`
    has the level-0 (x, y) of the tiles of `side` pixels that each filter left: see `Cut`.
    """

    index: int
    path: Path
    name: str
    thumbnail: np.ndarray
    size_xy: tuple[int, int]
    side: float
    stages: dict[str, np.ndarray]


def given_mpp(case: Case[Specimen]) -> float | None:
    """Return the case's option `mpp` as a number, if it has one."""
    if not (text := case.options.get("mpp")):
        return None
    try:
        mpp = float(str(text).replace(",", "."))
    except ValueError:
        mpp = math.nan
    if not 0 < mpp < math.inf:
        raise ImageError(f"{case.path.name}: 'mpp' is {text!r}. Give µm per pixel, such as 0.5.")
    return mpp


def read_slides(case: Case[Specimen], config: SlideConfig, finder: "Finder | None") -> Preprocessed:
    """Sample a case's slides. One that fails is a warning, as long as another gives tiles."""
    specimen = case.content
    if config.tumour.required and not finder and not all(specimen.outlines):
        raise ImageError(
            f"{specimen.name(specimen.outlines.index(None))} has no outlines, and the "
            "recipe needs to know where the tumour is. Make a finder with 'mmrnet train-tumour' "
            "and set slide.tumour.finder, put QuPath's .geojson beside the slide, or set "
            "slide.tumour.required=false."
        )
    faults: list[str] = []
    pieces = list(_pieces(case, config, finder, faults))
    if not pieces:
        raise ImageError(" ".join(faults))
    places, names = [], []
    for piece in pieces:
        cut, count = piece.cut, len(piece.cut.tiles)
        weights = np.ones(count) if cut.scores is None else decision_weights(cut.scores)
        index, side_px = np.full(count, piece.index), np.full(count, cut.side)
        places.append(TileGeometry(index, cut.stages["sampled"], side_px, weights))
        within = " within outlines" if specimen.outlines[piece.index] else ""
        names.append(f"{specimen.name(piece.index)} ({count} tiles{within})")
    return Preprocessed(
        pixels=np.concatenate([piece.cut.tiles for piece in pieces]),
        geometry=TileGeometry(*map(np.concatenate, zip(*places, strict=True))),
        source=" + ".join(names),
        warnings=(
            *(Message(Caution.IMAGES_SKIPPED, fault) for fault in faults),
            *(Message(Caution.FEW_TILES, text) for piece in pieces for text in piece.cut.warnings),
        ),
        facts={
            **slide_facts(config),
            "mpp": round(pieces[0].mpp, 4),
            "tiles": sum(len(piece.cut.tiles) for piece in pieces),
        },
        origins=tuple(piece.origin for piece in pieces),
        measures=max(pieces, key=lambda piece: len(piece.cut.tiles)).cut.measures,
        phantom=any(piece.phantom for piece in pieces) or bool(finder and finder.card.phantom),
    )


def traces(case: Case[Specimen], config: SlideConfig, max_px: int = 1600) -> Iterator[Trace]:
    """Take a case through the filters again, and yield each slide that gave tiles."""
    from wsi_bridge.tumour import load_finder

    finder = load_finder(config.tumour.finder) if config.tumour.finder else None
    for piece in _pieces(case, config, finder, []):
        path, scene = case.content.slides[piece.index], case.content.scenes[piece.index]
        with open_slide(path, piece.mpp, scene=scene) as slide:
            thumbnail = slide.thumbnail(max_px)
        yield Trace(
            index=piece.index,
            path=slide.path,
            name=slide.name,
            thumbnail=thumbnail,
            size_xy=slide.size_xy,
            side=piece.cut.side,
            stages=piece.cut.stages,
        )


@dataclass(frozen=True, kw_only=True)
class _Piece:
    index: int
    cut: Cut
    mpp: float
    phantom: bool
    origin: str


def _pieces(
    case: Case[Specimen], config: SlideConfig, finder: "Finder | None", faults: list[str]
) -> Iterator[_Piece]:
    """Share `max_tiles` among the slides by their usable area, with one file open at a time."""
    specimen = case.content
    mpp = given_mpp(case)
    grids: dict[int, Grid] = {}
    for index, path in enumerate(specimen.slides):
        try:
            outlines = None
            if file := specimen.outlines[index]:
                from wsi_bridge.tumour import read_outlines

                outlines = read_outlines(file)
            with open_slide(path, mpp, scene=specimen.scenes[index]) as slide:
                grids[index] = lay_grid(slide, config, outlines)
        except ImageError as error:
            faults.append(str(error))
    wanted, area = config.max_tiles, sum(len(grid.cells) for grid in grids.values())
    for index, grid in grids.items():
        count = round(wanted * len(grid.cells) / area)
        area -= len(grid.cells)
        if not count:
            continue
        try:
            with open_slide(specimen.slides[index], mpp, scene=specimen.scenes[index]) as slide:
                cut = cut_tiles(slide, grid, config, count, finder)
                origin = pixel_hash(slide)
        except ImageError as error:
            faults.append(str(error))
            continue
        wanted -= len(cut.tiles)
        yield _Piece(
            origin=origin,
            index=index,
            cut=cut,
            mpp=slide.mpp,
            phantom=PHANTOM_MARK in slide.description,
        )
