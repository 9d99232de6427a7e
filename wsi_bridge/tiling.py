"""One slide's way through the filters: grid, tissue, ink, outlines, sharpness, tumour, sampling.

Pixels are read only for the tiles that the sampler asks about, a batch at a time.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import cv2
import numpy as np

from mmrnet.errors import ImageError
from wsi_bridge.recipe import SlideConfig
from wsi_bridge.sampling import BATCH, sample_iteratively, sample_spread
from wsi_bridge.slide import Slide
from wsi_bridge.stain import Macenko, fit_macenko, stain_measures
from wsi_bridge.tissue import edge_fraction, map_tissue

if TYPE_CHECKING:
    from wsi_bridge.tumour import Finder, Outlines

__all__ = ["Cut", "Grid", "cut_tiles", "lay_grid"]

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
# Fewer tiles than the first are a speck, on a grid of at least the second. A small crop may pass.
SPECK_TILES, WHOLE_SLIDE = 4, 100


@dataclass(frozen=True, kw_only=True)
class Grid:
    """The tiles that are worth reading, found on a thumbnail.

    `cells` is the (column, row) of each, `side` their size in level-0 pixels, and `scores` the
    share of each inside the outlines, if there are any. `stages` has the cells left by each filter.
    """

    cells: np.ndarray
    side: float
    scores: np.ndarray | None
    outlines: "Outlines | None"
    glass: np.ndarray
    stages: dict[str, np.ndarray]

    def origins(self, cells: np.ndarray) -> np.ndarray:
        """Return the level-0 (x, y) of the top left corner of each cell."""
        return np.rint(cells * self.side).astype(int)


@dataclass(frozen=True, kw_only=True)
class Cut:
    """A slide's sampled tiles, uint8 (n, px, px, 3), with their tumour scores if there are any.

    `stages` has the level-0 (x, y) of the tiles left by each filter, in order. Those after `read`
    speak only of the tiles that were read, and the last, `sampled`, places `tiles`.
    """

    tiles: np.ndarray
    scores: np.ndarray | None
    side: float
    stages: dict[str, np.ndarray]
    warnings: tuple[str, ...]
    measures: dict[str, float]


def lay_grid(slide: Slide, config: SlideConfig, outlines: "Outlines | None" = None) -> Grid:
    """Find the whole tiles that hold tissue and no ink, or raise `ImageError` if none does."""
    if slide.mpp > MAX_ENLARGEMENT * max(config.mpp, config.tile_um / config.image_px):
        raise ImageError(
            f"{slide.name} has {slide.mpp:.3g} µm/px, too coarse for tiles at {config.mpp:g}. "
            "Give a scan at a higher magnification, or its true value with 'mpp' or --mpp."
        )
    side = config.tile_um / slide.mpp
    mask_mpp = min(MASK_MPP, config.tile_um / MIN_MASK_PX_PER_TILE)
    mask_px = np.clip(round(max(slide.size_xy) * slide.mpp / mask_mpp), 1, MAX_MASK_PX)
    found = map_tissue(slide.thumbnail(int(mask_px)), config.foreground)
    columns, rows = (int((length + 1) / side) for length in slide.size_xy)
    cells = np.argwhere(np.ones((rows, columns), bool))[:, ::-1]
    stages = {"on the grid": cells}

    tissue = _coverage(found.tissue, cells * side, side, slide.size_xy)
    stages["with tissue"] = cells = cells[(tissue >= config.min_tissue_fraction) & (tissue > 0)]
    ink = _coverage(found.ink, cells * side, side, slide.size_xy)
    stages["free of ink"] = cells = cells[ink <= MAX_INK_FRACTION]
    if found.dark_field:
        raise _refusal(slide, stages, "It is dark, as fluorescence is. Give an H&E slide.")
    if not columns * rows:
        raise _refusal(slide, stages, f"It is smaller than one tile of {config.tile_um:g} µm.")
    if not len(cells):
        raise _refusal(slide, stages, "Give a slide that shows H&E tissue clear of ink.")
    scores = None
    if outlines:
        scores = np.array([outlines.mask(xy, side, OUTLINE_PX).mean() for xy in cells * side])
        inside = scores > config.tumour.min_score
        cells, scores = cells[inside], scores[inside]
        stages["inside the outlines"] = cells
        if not len(cells):
            raise _refusal(slide, stages, "Check that the outlines were drawn on this slide.")
    return Grid(
        cells=cells, side=side, scores=scores, outlines=outlines, glass=found.glass, stages=stages
    )


def cut_tiles(
    slide: Slide, grid: Grid, config: SlideConfig, count: int, finder: "Finder | None" = None
) -> Cut:
    """Sample up to `count` sharp tiles of tumour, or raise `ImageError` if there are none."""
    examiner = _Examiner(slide, grid, config, None if grid.outlines else finder, count)
    if config.sampling == "iterative":
        chosen = sample_iteratively(grid.cells, examiner.score, count, config.min_distance)
    else:
        chosen = sample_spread(grid.cells, examiner.score, count)
    examiner.require_sharpness()
    if not len(chosen):
        advice = f"No tumour was found: none scores above {config.tumour.min_score:g}."
        raise _refusal(slide, examiner.stages, advice)
    if len(chosen) < min(SPECK_TILES, count) and len(grid.stages["on the grid"]) >= WHOLE_SLIDE:
        advice = f"Only {len(chosen)} could be sampled, which is too little tissue for a call."
        raise _refusal(slide, examiner.stages, advice)
    chosen.sort()
    stages = examiner.stages | {"sampled": grid.cells[chosen]}
    doubts = {
        f"gave only {len(chosen)} tile(s)": len(chosen) < min(FEW_TILES, count),
        "is mostly blurred": len(stages["sharp"]) < len(stages["read"]) / 2,
        f"has only {slide.mpp:.2g} µm/px, so its tiles were enlarged": (
            min(config.image_px, config.tile_px) > 1.2 * grid.side
        ),
    }
    tiles, measures = examiner.finished(chosen)
    return Cut(
        tiles=tiles,
        measures=measures,
        scores=examiner.scores[chosen] if grid.outlines or finder else None,
        side=grid.side,
        stages={name: grid.origins(cells) for name, cells in stages.items()},
        warnings=tuple(f"{slide.name} {doubt}." for doubt in doubts if doubts[doubt]),
    )


class _Examiner:
    """Reads and scores tiles, and holds the pixels of the first `room` that pass."""

    def __init__(
        self, slide: Slide, grid: Grid, config: SlideConfig, finder: "Finder | None", room: int
    ) -> None:
        self._slide, self._grid, self._config = slide, grid, config
        self._finder, self._room = finder, room
        self._origins = grid.origins(grid.cells)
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
    def stages(self) -> dict[str, np.ndarray]:
        passed = {"read": self._read, "sharp": self._sharp}
        if self._finder:
            passed["tumour"] = ~np.isnan(self.scores)
        return self._grid.stages | {name: self._grid.cells[own] for name, own in passed.items()}

    def score(self, indices: np.ndarray) -> np.ndarray:
        """Return the score of equation 10 for each tile, or NaN if it is blurred or fails 11."""
        tiles = self._sharp_tiles(indices)
        sharp = indices[self._sharp[indices]]
        for index, tile, tumour in zip(sharp, tiles, self._tumour(sharp), strict=True):
            score = tumour.mean() if self._grid.scores is None else self._grid.scores[index]
            if score > self._config.tumour.min_score:
                self.scores[index] = score
                if len(self._held) < self._room:
                    self._held[index] = tile.copy(), tumour > 0
        return self.scores[indices]

    def require_sharpness(self) -> None:
        if self._sharp.sum() < MIN_SHARP_SHARE * self._read.sum():
            raise _refusal(self._slide, self.stages, "It is out of focus. Scan it again.")

    def finished(self, chosen: np.ndarray) -> tuple[np.ndarray, dict[str, float]]:
        """Return the chosen tiles, normalised and masked as the recipe asks, and their stain."""
        config, px = self._config, self._config.image_px
        self._held = {index: self._held[index] for index in chosen if index in self._held}
        missing = np.array([index for index in chosen if index not in self._held], int)
        for start in range(0, len(missing), BATCH):
            batch = missing[start : start + BATCH]
            found = self._tumour(batch) > 0 if config.tumour.mask else np.ones((len(batch), 1, 1))
            self._held.update(zip(batch, zip(self._tiles(batch), found, strict=True), strict=True))
        masks = [self._held[index][1] for index in chosen]
        tiles = np.stack([self._held.pop(index)[0] for index in chosen])
        measures = stain_measures(tiles, self._grid.glass)
        if config.stain == "macenko":
            tiles = (self._stain or fit_macenko(tiles, self._grid.glass))(tiles)
        if config.tumour.mask:  # Equation 9.
            for tile, mask in zip(tiles, masks, strict=True):
                fitted = cv2.resize(mask.view(np.uint8), (px, px), interpolation=cv2.INTER_NEAREST)
                tile[fitted == 0] = 255
        return tiles, measures

    def _tiles(self, indices: np.ndarray, px: int | None = None) -> np.ndarray:
        px = px or self._config.image_px
        return self._slide.read_tiles(self._origins[indices], self._grid.side, px)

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
            corners = self._origins[indices]
            return np.array([grid.outlines.mask(xy, grid.side, config.image_px) for xy in corners])
        if not finder:
            return np.ones((len(indices), 1, 1))
        px = max(1, round(config.tile_um / finder.mpp))
        tiles = self._tiles(indices, px)
        return finder(self._stain(tiles) if self._stain else tiles, config.tile_um / px)


def _coverage(
    mask: np.ndarray, origins_xy: np.ndarray, side: float, size_xy: tuple[int, int]
) -> np.ndarray:
    """Return the share of each tile that a mask of the whole slide covers."""
    shape_xy = np.array(mask.shape[::-1])
    low = np.minimum(np.rint(origins_xy * shape_xy / size_xy), shape_xy - 1).astype(int)
    high = np.clip(np.rint((origins_xy + side) * shape_xy / size_xy), low + 1, shape_xy).astype(int)
    (left, top), (right, bottom) = low.T, high.T
    sums = cv2.integral(mask.view(np.uint8))
    covered = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return covered / (high - low).prod(axis=1)


def _refusal(slide: Slide, stages: dict[str, np.ndarray], advice: str) -> ImageError:
    left = ", ".join(f"{len(cells)} {name}" for name, cells in stages.items())
    return ImageError(f"{slide.name} cannot be scored (tiles: {left}). {advice}")
