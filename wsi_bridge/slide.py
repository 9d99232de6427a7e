"""One slide, read at a physical scale. Positions are (x, y) in level-0 pixels from the top left."""

import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import product
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike

from mmrnet.codes import Reason
from mmrnet.errors import ImageError
from mmrnet.hardware import cpu_count
from wsi_bridge.pyramids import READ_ERRORS, Pyramid, open_pyramid

MIN_SCAN_MPP, MAX_SCAN_MPP = 0.05, 10.0
MAX_THREADS = 8
BLOCK_PX = 1024
# Scanners' "20x" runs from 0.45 to 0.51 µm/px: a level this much too coarse still serves.
LEVEL_TOLERANCE = 1.03
MAX_ANISOTROPY = 0.03


class Slide:
    """Use `open_slide` to get one.

    Attributes
    ----------
    name
        The file's name, and the scene if one was asked for.
    mpp
        Microns per level-0 pixel.
    size_xy
        Width and height at level 0.
    """

    def __init__(self, name: str, pyramid: Pyramid, mpp: float, pool: ThreadPoolExecutor) -> None:
        self.name, self.mpp = name, mpp
        self.size_xy = pyramid.sizes_xy[0]
        self.description = pyramid.description
        self._pyramid, self._pool = pyramid, pool

    def thumbnail(self, max_px: int) -> np.ndarray:
        """Return the whole slide as RGB uint8, with no side longer than `max_px`."""
        shrink = max(1.0, max(self.size_xy) / max_px)
        width, height = (max(1, round(side / shrink)) for side in self.size_xy)
        level = self._level(shrink)
        scale_x, scale_y = np.divide(self._pyramid.sizes_xy[level], (width, height))
        step = max(1, int(BLOCK_PX / scale_x))
        out = np.empty((height, width, 3), np.uint8)

        def fill(corner: tuple[int, int]) -> None:
            x, y = corner
            block = out[y : y + step, x : x + step]
            rows, columns = block.shape[:2]
            left, top = round(x * scale_x), round(y * scale_y)
            right, bottom = round((x + columns) * scale_x), round((y + rows) * scale_y)
            pixels = self._region(level, left, top, max(1, right - left), max(1, bottom - top))
            block[:] = resized(pixels, columns, rows)

        list(self._pool.map(fill, product(range(0, width, step), range(0, height, step))))
        return out

    def read_tiles(self, origins_xy: ArrayLike, side_level0_px: float, out_px: int) -> np.ndarray:
        """Return square tiles as RGB uint8 (n, out_px, out_px, 3), white beyond the slide."""
        level = self._level(side_level0_px / out_px)
        factor = self._pyramid.downsamples[level]
        corners = np.rint(np.reshape(origins_xy, (-1, 2)) / factor).astype(int).tolist()
        side = max(1, round(side_level0_px / factor))
        out = np.empty((len(corners), out_px, out_px, 3), np.uint8)

        def fill(index: int) -> None:
            x, y = corners[index]
            out[index] = resized(self._region(level, x, y, side, side), out_px, out_px)

        list(self._pool.map(fill, range(len(corners))))
        return out

    def _level(self, shrink: float) -> int:
        """Return the smallest level that has the detail asked for."""
        factors = enumerate(self._pyramid.downsamples)
        return max((i for i, factor in factors if factor <= shrink * LEVEL_TOLERANCE), default=0)

    def _region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        try:
            return self._pyramid.region(level, x, y, width, height)
        except READ_ERRORS as error:
            raise _unreadable(self.name, error) from None


@contextmanager
def open_slide(
    path: Path | str, mpp: float | None = None, *, scene: int | None = None
) -> Iterator[Slide]:
    """Open a slide file. `mpp` overrides the microns per pixel that it records.

    Of an OME-TIFF with several scenes it opens `scene`, counted from 1, or else the largest.

    Raises
    ------
    ImageError
        If it is unreadable, or its resolution is unknown or is not one that a scanner gives.
    """
    path = Path(path)
    name = slide_name(path, scene)
    try:
        pyramid = open_pyramid(path, scene)
    except READ_ERRORS as error:
        raise _unreadable(name, error) from None
    with closing(pyramid), ThreadPoolExecutor(min(cpu_count(), MAX_THREADS)) as pool:
        yield Slide(name, pyramid, _checked_mpp(name, pyramid.mpp_xy, mpp), pool)


def slide_name(path: Path, scene: int | None) -> str:
    return f"{path.name} scene {scene}" if scene else path.name


def resized(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize, by averaging where the image shrinks."""
    # Exact halving has a fast path in OpenCV.
    while image.shape[1] >= 4 * width and not (image.shape[0] % 2 or image.shape[1] % 2):
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    if image.shape[:2] == (height, width):
        return image
    method = cv2.INTER_AREA if width < image.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(image, (width, height), interpolation=method)


def _checked_mpp(name: str, recorded_xy: tuple[float, float] | None, given: float | None) -> float:
    x, y = (given, given) if given is not None else recorded_xy or (math.nan, math.nan)
    is_square = math.isclose(x, y, rel_tol=MAX_ANISOTROPY)
    if is_square and MIN_SCAN_MPP <= x <= MAX_SCAN_MPP:
        return (x + y) / 2
    if given is not None:
        found = f"was given {given:g} µm/px"
    elif recorded_xy is None:
        found = "records no resolution"
    else:
        found = f"records {x:.4g} µm/px" if is_square else f"records {x:.4g} by {y:.4g} µm/px"
    raise ImageError(
        f"{name} {found}; a scan has square pixels of {MIN_SCAN_MPP:g} to {MAX_SCAN_MPP:g} "
        "µm. Give the true value in the cohort's 'mpp' column, or with --mpp.",
        Reason.RESOLUTION,
    )


def _unreadable(name: str, error: Exception) -> ImageError:
    cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
    return ImageError(f"{name} cannot be read as a slide ({cause}). Copy or export it again.")
