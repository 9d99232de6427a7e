"""From what is on disk to cases, and from a case of whole slides to its sampled tiles."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from mmrnet.errors import ImageError
from mmrnet.model.modality import Case, Preprocessed
from wsi_bridge.barcodes import NORMAL, barcode_in
from wsi_bridge.finding import Source, find_sources
from wsi_bridge.origins import pixel_hash
from wsi_bridge.ready_cut import slide_facts
from wsi_bridge.recipe import SlideConfig
from wsi_bridge.sampling import decision_weights
from wsi_bridge.slide import open_slide, slide_name
from wsi_bridge.tiling import Cut, Grid, cut_tiles, lay_grid

if TYPE_CHECKING:
    from wsi_bridge.tumour import Finder

__all__ = ["Specimen", "Trace", "find_cases", "given_mpp", "read_slides", "traces"]

PHANTOM_MARK = "mmrnet phantom"


@dataclass(frozen=True, kw_only=True)
class Specimen:
    """A case's handle: its slides with the outlines of each, or else its ready-cut tiles.

    A file with several scenes is in `slides` once for each, and `scenes` has their numbers.
    `notes` are said of the case, and are why it is refused if it has neither.
    """

    slides: tuple[Path, ...] = ()
    scenes: tuple[int | None, ...] = ()
    outlines: tuple[Path | None, ...] = ()
    tiles: tuple[Path, ...] = ()
    notes: tuple[str, ...] = ()

    def name(self, index: int) -> str:
        return slide_name(self.slides[index], self.scenes[index])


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


def find_cases(path: Path, options: Mapping[str, str]) -> list[Case]:
    """Return a case for each TCGA patient under a path, and for each other slide or tile folder."""
    groups = defaultdict(list)
    for source in find_sources(path):
        groups[source.barcode.patient_id or source.path, source.is_tiles].append(source)
    if options.get("outlines") and sum(map(len, groups.values())) > 1:
        raise ImageError(
            f"{path} holds several slides, and outlines belong to one. "
            "Put each slide's beside it, under its own name with the ending .geojson."
        )
    return [_case(sources, options, is_named=path.is_file()) for sources in groups.values()]


def given_mpp(case: Case) -> float | None:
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


def read_slides(case: Case, config: SlideConfig, finder: "Finder | None") -> Preprocessed:
    """Sample a case's slides. One that fails is a warning, as long as another gives tiles."""
    specimen: Specimen = case.handle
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
    layouts, names = [], []
    for piece in pieces:
        cut, count = piece.cut, len(piece.cut.tiles)
        weights = np.ones(count) if cut.scores is None else decision_weights(cut.scores)
        columns = ([piece.index] * count, cut.stages["sampled"], [cut.side] * count, weights)
        layouts.append(np.column_stack(columns))
        within = " within outlines" if specimen.outlines[piece.index] else ""
        names.append(f"{specimen.name(piece.index)} ({count} tiles{within})")
    return Preprocessed(
        pixels=np.concatenate([piece.cut.tiles for piece in pieces]),
        layout=np.concatenate(layouts),
        source=" + ".join(names),
        warnings=(*faults, *(warning for piece in pieces for warning in piece.cut.warnings)),
        facts={
            **slide_facts(config),
            "mpp": round(pieces[0].mpp, 4),
            "tiles": sum(map(len, layouts)),
        },
        origins=tuple(piece.origin for piece in pieces),
        measures=max(pieces, key=lambda piece: len(piece.cut.tiles)).cut.measures,
        phantom=any(piece.phantom for piece in pieces) or bool(finder and finder.card.phantom),
    )


def traces(case: Case, config: SlideConfig, max_px: int = 1600) -> Iterator[Trace]:
    """Take a case through the filters again, and yield each slide that gave tiles."""
    from wsi_bridge.tumour import load_finder

    finder = load_finder(config.tumour.finder) if config.tumour.finder else None
    for piece in _pieces(case, config, finder, []):
        path, scene = case.handle.slides[piece.index], case.handle.scenes[piece.index]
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
    case: Case, config: SlideConfig, finder: "Finder | None", faults: list[str]
) -> Iterator[_Piece]:
    """Share `max_tiles` among the slides by their usable area, with one file open at a time."""
    specimen: Specimen = case.handle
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


def _case(sources: Sequence[Source], options: Mapping[str, str], *, is_named: bool) -> Case:
    used = [one for one in sources if is_named or one.is_tiles or not one.barcode.unsuitable]
    verdict = "" if is_named else ", and is left out unless the file itself is named"
    notes = tuple(
        f"{one.path.name} is {one.barcode.unsuitable} by its barcode{verdict}."
        for one in sources
        if one.barcode.unsuitable and not one.is_tiles
    )
    files = tuple(file for one in used for file in one.files)
    if sources[0].is_tiles:
        # Tiles of frozen sections are published as cohorts of their own, so those are only named.
        kinds = {file: barcode_in(file.name).unsuitable for file in files}
        files = tuple(file for file in files if kinds[file] != NORMAL)
        notes = tuple(
            f"{count} tile(s) are {kind} by their barcode{', and are left out' * (kind == NORMAL)}."
            for kind, count in Counter(filter(None, kinds.values())).items()
        )
        specimen = Specimen(tiles=files, notes=notes)
    else:
        given = Path(options["outlines"]) if options.get("outlines") else None
        specimen = _slides(used, given, notes)
    patient_id = sources[0].barcode.patient_id
    return Case(
        path=Path(os.path.commonpath([one.path for one in used or sources])),
        files=(*files, *filter(None, specimen.outlines)),
        options=dict(options),
        handle=specimen,
        identifiers={"patient_id": patient_id} if patient_id else {},
    )


def _slides(sources: Sequence[Source], outlines: Path | None, notes: tuple[str, ...]) -> Specimen:
    """List every scene of the slides, or of a slide with outlines, the scenes that have them."""
    rows: list[tuple[Path, int | None, Path | None]] = []
    for source in sources:
        try:
            scenes = source.scenes(outlines)
        except ImageError as error:
            notes += (str(error),)
            continue
        for scene, own in scenes.items():
            if own or not any(scenes.values()):
                rows.append((source.path, scene, own))
            else:
                notes += (f"{slide_name(source.path, scene)} has no outlines, and is left out.",)
    paths, numbers, files = zip(*rows, strict=True) if rows else ((), (), ())
    return Specimen(slides=paths, scenes=numbers, outlines=files, notes=notes)
