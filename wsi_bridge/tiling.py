"""Filtering and sampling one slide's tiles by tissue, ink, outlines, sharpness and tumour.

Pixels are read only for the tiles that the sampler asks about, a batch at a time.
"""

from dataclasses import dataclass
from enum import StrEnum

import cv2
import numpy as np

from mmrnet.codes import Caution, Message, Reason
from mmrnet.errors import ImageError
from wsi_bridge.measures import tile_measures
from wsi_bridge.recipe import SlideConfig
from wsi_bridge.sampling import BATCH, sample_iteratively, sample_spread
from wsi_bridge.slide import Slide
from wsi_bridge.stain import Macenko, fit_macenko
from wsi_bridge.tissue import edge_fraction, map_tissue
from wsi_bridge.tumour import Finder, Outlines

MASK_MPP = 16.0
MAX_MASK_PX = 2560
MIN_MASK_PX_PER_TILE = 6
MAX_INK_FRACTION = 0.01
OUTLINE_PX = 64
# A slide may be this much coarser than the images that the network takes.
MAX_ENLARGEMENT = 2.1
# Below this share of sharp tiles, what passes is dust and the edges of the tissue.
MIN_SHARP_SHARE = 0.1
READ_BEFORE_GIVING_UP = 512
FEW_TILES = 10
# A slide with room for WHOLE_SLIDE tiles must give SPECK_TILES. A small crop may give fewer.
SPECK_TILES, WHOLE_SLIDE = 4, 100


class Stage(StrEnum):
    """The filters in their order. Each value describes the tiles that the filter leaves."""

    GRID = "on the grid"
    TISSUE = "with tissue"
    NO_INK = "free of ink"
    OUTLINED = "inside the outlines"
    READ = "read"
    SHARP = "sharp"
    TUMOUR = "tumour"
    SAMPLED = "sampled"


@dataclass(frozen=True, kw_only=True)
class Grid:
    """The tiles that are worth reading, found on a thumbnail.

    `cells` is the (column, row) of each, `side` their size in level-0 pixels, and `scores` the
    share of each inside the outlines, if there are any. `stages` has the cells left by each filter.
    """

    cells: np.ndarray
    side: float
    scores: np.ndarray | None
    outlines: Outlines | None
    glass: np.ndarray
    stages: dict[Stage, np.ndarray]

    def corners(self, cells: np.ndarray) -> np.ndarray:
        """Return the level-0 (x, y) of the top left corner of each cell."""
        return np.rint(cells * self.side).astype(int)


@dataclass(frozen=True, kw_only=True)
class SampledTiles:
    """A slide's sampled tiles, uint8 (n, px, px, 3), with their tumour scores if there are any.

    `stages` has the level-0 (x, y) of the tiles left by each filter, in order. The stages after
    `READ` cover only the tiles that were read, and `SAMPLED` has the positions of `tiles`.
    """

    tiles: np.ndarray
    scores: np.ndarray | None
    side: float
    stages: dict[Stage, np.ndarray]
    warnings: tuple[Message, ...]
    measures: dict[str, float]


def tile_grid(slide: Slide, config: SlideConfig, outlines: Outlines | None = None) -> Grid:
    """Find the whole tiles that hold tissue and no ink, or raise `ImageError` if none does."""
    if slide.mpp > MAX_ENLARGEMENT * max(config.mpp, config.tile_um / config.image_px):
        raise ImageError(
            f"{slide.name} has {slide.mpp:.3g} µm/px, too coarse for tiles at {config.mpp:g}. "
            "Give a scan at a higher magnification, or its true value with 'mpp' or --mpp.",
            Reason.RESOLUTION,
        )
    side = config.tile_um / slide.mpp
    mask_mpp = min(MASK_MPP, config.tile_um / MIN_MASK_PX_PER_TILE)
    mask_px = np.clip(round(max(slide.size_xy) * slide.mpp / mask_mpp), 1, MAX_MASK_PX)
    found = map_tissue(slide.thumbnail(int(mask_px)), config.foreground)
    columns, rows = (int((length + 1) / side) for length in slide.size_xy)
    cells = np.argwhere(np.ones((rows, columns), bool))[:, ::-1]
    stages = {Stage.GRID: cells}

    tissue = _coverage(found.tissue, cells * side, side, slide.size_xy)
    stages[Stage.TISSUE] = cells = cells[(tissue >= config.min_tissue_fraction) & (tissue > 0)]
    ink = _coverage(found.ink, cells * side, side, slide.size_xy)
    stages[Stage.NO_INK] = cells = cells[ink <= MAX_INK_FRACTION]
    if found.dark_field:
        advice = "It is dark, like a fluorescence scan. Give an H&E slide."
        raise _refusal(slide, stages, advice, Reason.NOT_BRIGHTFIELD)
    if not columns * rows:
        advice = f"It is smaller than one tile of {config.tile_um:g} µm."
        raise _refusal(slide, stages, advice, Reason.NO_TISSUE)
    if not len(cells):
        raise _refusal(slide, stages, "Give a slide with H&E tissue free of ink.", Reason.NO_TISSUE)
    scores = None
    if outlines:
        scores = np.array([outlines.mask(xy, side, OUTLINE_PX).mean() for xy in cells * side])
        inside = scores > config.tumour.min_score
        cells, scores = cells[inside], scores[inside]
        stages[Stage.OUTLINED] = cells
        if not len(cells):
            advice = "Check that the outlines were drawn on this slide."
            raise _refusal(slide, stages, advice, Reason.ANNOTATION)
    return Grid(
        cells=cells, side=side, scores=scores, outlines=outlines, glass=found.glass, stages=stages
    )


def sample_tiles(
    slide: Slide, grid: Grid, config: SlideConfig, count: int, finder: Finder | None = None
) -> SampledTiles:
    """Sample up to `count` sharp tiles of tumour, or raise `ImageError` if there are none."""
    scorer = _TileScorer(slide, grid, config, None if grid.outlines else finder, count)
    if config.sampling == "iterative":
        chosen = sample_iteratively(grid.cells, scorer.score, count, config.min_distance)
    else:
        chosen = sample_spread(grid.cells, scorer.score, count)
    scorer.require_sharpness()
    if not len(chosen):
        advice = f"No tumour was found: none scores above {config.tumour.min_score:g}."
        raise _refusal(slide, scorer.stages, advice, Reason.NO_TUMOUR)
    if len(chosen) < min(SPECK_TILES, count) and len(grid.stages[Stage.GRID]) >= WHOLE_SLIDE:
        advice = f"Only {len(chosen)} could be sampled, which is too little tissue for a call."
        raise _refusal(slide, scorer.stages, advice, Reason.NO_TISSUE)
    chosen.sort()
    stages = scorer.stages | {Stage.SAMPLED: grid.cells[chosen]}
    warnings = []
    if len(chosen) < min(FEW_TILES, count):
        text = f"{slide.name} gave only {len(chosen)} tile(s)."
        warnings.append(Message(Caution.FEW_TILES, text))
    if len(stages[Stage.SHARP]) < len(stages[Stage.READ]) / 2:
        warnings.append(Message(Caution.BLURRED, f"{slide.name} is mostly blurred."))
    if min(config.image_px, config.tile_px) > 1.2 * grid.side:
        text = f"{slide.name} has only {slide.mpp:.2g} µm/px, so its tiles were enlarged."
        warnings.append(Message(Caution.RESOLUTION, text))
    tiles, measures = scorer.final_tiles(chosen)
    return SampledTiles(
        tiles=tiles,
        measures=measures,
        scores=scorer.scores[chosen] if grid.outlines or finder else None,
        side=grid.side,
        stages={name: grid.corners(cells) for name, cells in stages.items()},
        warnings=tuple(warnings),
    )


class _TileScorer:
    """Reads and scores tiles, and keeps the pixels of the first `capacity` tiles that pass."""

    def __init__(
        self, slide: Slide, grid: Grid, config: SlideConfig, finder: Finder | None, capacity: int
    ) -> None:
        self._slide, self._grid, self._config = slide, grid, config
        self._finder, self._capacity = finder, capacity
        self._corners = grid.corners(grid.cells)
        self._read = np.zeros(len(grid.cells), bool)
        self._sharp = self._read.copy()
        self._held: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._stain: Macenko | None = None
        self.scores = np.full(len(grid.cells), np.nan)
        if finder and finder.stain == "macenko":
            sample = sample_spread(grid.cells, self._sharpness, BATCH)
            self._stain = fit_macenko(self._tiles(sample), grid.glass)
            self._read[:] = self._sharp[:] = False

    @property
    def stages(self) -> dict[Stage, np.ndarray]:
        passed = {Stage.READ: self._read, Stage.SHARP: self._sharp}
        if self._finder:
            passed[Stage.TUMOUR] = ~np.isnan(self.scores)
        return self._grid.stages | {name: self._grid.cells[own] for name, own in passed.items()}

    def score(self, indices: np.ndarray) -> np.ndarray:
        """Return each tile's tumour score (equation 10), or NaN if it is blurred or too low."""
        tiles = self._sharp_tiles(indices)
        sharp = indices[self._sharp[indices]]
        for index, tile, tumour in zip(sharp, tiles, self._tumour(sharp), strict=True):
            score = tumour.mean() if self._grid.scores is None else self._grid.scores[index]
            if score > self._config.tumour.min_score:
                self.scores[index] = score
                if len(self._held) < self._capacity:
                    self._held[index] = tile.copy(), tumour > 0
        return self.scores[indices]

    def require_sharpness(self) -> None:
        if self._sharp.sum() < MIN_SHARP_SHARE * self._read.sum():
            advice = "It is out of focus. Scan it again."
            raise _refusal(self._slide, self.stages, advice, Reason.BLURRED)

    def final_tiles(self, chosen: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        """Return the chosen tiles, normalised and masked as asked, and their measures."""
        config, px = self._config, self._config.image_px
        self._held = {index: self._held[index] for index in chosen if index in self._held}
        missing = np.array([index for index in chosen if index not in self._held], int)
        for start in range(0, len(missing), BATCH):
            batch = missing[start : start + BATCH]
            found = self._tumour(batch) > 0 if config.tumour.mask else np.ones((len(batch), 1, 1))
            self._held.update(zip(batch, zip(self._tiles(batch), found, strict=True), strict=True))
        masks = [self._held[index][1] for index in chosen]
        tiles = np.stack([self._held.pop(index)[0] for index in chosen])
        # These tiles have passed the blur filter, so their edges need not be found again.
        measures = tile_measures(tiles, 0, self._grid.glass)
        if config.stain == "macenko":
            tiles = (self._stain or fit_macenko(tiles, self._grid.glass))(tiles)
        if config.tumour.mask:  # Equation 9.
            for tile, mask in zip(tiles, masks, strict=True):
                fitted = cv2.resize(mask.view(np.uint8), (px, px), interpolation=cv2.INTER_NEAREST)
                tile[fitted == 0] = 255
        return tiles, measures

    def _tiles(self, indices: np.ndarray, px: int | None = None) -> np.ndarray:
        px = px or self._config.image_px
        return self._slide.read_tiles(self._corners[indices], self._grid.side, px)

    def _sharp_tiles(self, indices: np.ndarray) -> np.ndarray:
        tiles = self._tiles(indices)
        self._read[indices] = True
        self._sharp[indices] = [edge_fraction(t) >= self._config.min_edge_fraction for t in tiles]
        if self._read.sum() >= READ_BEFORE_GIVING_UP:
            self.require_sharpness()
        return tiles[self._sharp[indices]]

    def _sharpness(self, indices: np.ndarray) -> np.ndarray:
        self._sharp_tiles(indices)
        return np.where(self._sharp[indices], 1, np.nan)

    def _tumour(self, indices: np.ndarray) -> np.ndarray:
        """Return each tile's map of tumour (n, height, width), where one pixel may cover it."""
        grid, config, finder = self._grid, self._config, self._finder
        if grid.outlines and config.tumour.mask:
            corners = self._corners[indices]
            return np.array([grid.outlines.mask(xy, grid.side, config.image_px) for xy in corners])
        if not finder:
            return np.ones((len(indices), 1, 1))
        px = max(1, round(config.tile_um / finder.mpp))
        tiles = self._tiles(indices, px)
        return finder(self._stain(tiles) if self._stain else tiles, config.tile_um / px)


def _coverage(
    mask: np.ndarray, corners_xy: np.ndarray, side: float, size_xy: tuple[int, int]
) -> np.ndarray:
    """Return the share of each tile that a mask of the whole slide covers."""
    shape_xy = np.array(mask.shape[::-1])
    low = np.minimum(np.rint(corners_xy * shape_xy / size_xy), shape_xy - 1).astype(int)
    high = np.clip(np.rint((corners_xy + side) * shape_xy / size_xy), low + 1, shape_xy).astype(int)
    (left, top), (right, bottom) = low.T, high.T
    sums = cv2.integral(mask.view(np.uint8))
    covered = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return covered / (high - low).prod(axis=1)


def _refusal(
    slide: Slide, stages: dict[Stage, np.ndarray], advice: str, code: Reason
) -> ImageError:
    left = ", ".join(f"{len(cells)} {name}" for name, cells in stages.items())
    return ImageError(f"{slide.name} cannot be scored (tiles: {left}). {advice}", code)
