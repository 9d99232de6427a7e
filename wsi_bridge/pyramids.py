"""Pixels of a slide file, level by level. Plain TIFFs are decoded directly, the rest by OpenSlide.

Direct decoding is about twice as fast as OpenSlide, and reads the OME-TIFFs that it cannot open.
"""

import logging
import math
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product
from pathlib import Path
from typing import Any, Protocol
from xml.etree import ElementTree

import numpy as np
import openslide
import tifffile
from PIL import Image

from mmrnet.codes import Reason
from mmrnet.errors import ImageError
from wsi_bridge.tiff_series import TiffImage, scanned_images

WHITE = 255
CACHE_BYTES = 32 * 2**20
# What the libraries raise on a damaged file. The codecs' errors are RuntimeErrors.
READ_ERRORS = (
    openslide.OpenSlideError,
    ElementTree.ParseError,
    OSError,
    ValueError,
    RuntimeError,
    LookupError,
    TypeError,
    ArithmeticError,
    struct.error,
)

_APERIO_YCBCR_JPEG_2000 = 33003

# It logs each oddity of a vendor's tags as an error, and we raise our own.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class Pyramid(Protocol):
    """The levels of one image, largest first. Any thread may read it."""

    sizes_xy: Sequence[tuple[int, int]]
    downsamples: Sequence[float]
    mpp_xy: tuple[float, float] | None
    description: str

    def region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        """Return RGB uint8 for a box in that level's pixels. What was not scanned is white."""

    def close(self) -> None: ...


def count_scenes(path: Path) -> int:
    """Return how many scenes an OME-TIFF has. Any other file, or a damaged one, counts as one."""
    with suppress(*READ_ERRORS), tifffile.TiffFile(path) as file:
        return len(scanned_images(file)) if file.is_ome else 1
    return 1


def open_pyramid(path: Path, scene: int | None = None) -> Pyramid:
    """Open a scene, counted from 1, or else the largest, with the library that reads it best."""
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor not in (None, "aperio", "generic-tiff"):
        return _OpenSlidePyramid(path)
    file = tifffile.TiffFile(path)
    try:
        scenes = scanned_images(file)
        chosen = scenes[scene - 1] if scene else max(scenes, key=lambda one: one.area_px)
        levels = _tiff_levels(file, chosen)
        if _is_plain_rgb(levels[0]):
            return _TiffPyramid(file, levels, chosen.mpp_xy)
        is_colour = levels[0][0].keyframe.samplesperpixel >= 3
    except BaseException:
        file.close()
        raise
    file.close()
    if vendor and is_colour and len(scenes) == 1:  # OpenSlide sees only the first.
        return _OpenSlidePyramid(path)
    raise ImageError(
        f"{path.name} holds no 8-bit colour image, so it is not a brightfield scan. "
        "Give an H&E slide.",
        Reason.NOT_BRIGHTFIELD,
    )


def on_white(image: Image.Image) -> np.ndarray:
    """Return an image as RGB uint8, white where it is transparent."""
    rgba = image if image.mode == "RGBA" else image.convert("RGBA")
    canvas = Image.new("RGB", image.size, "white")
    canvas.paste(rgba, mask=rgba)
    return np.asarray(canvas)


class _OpenSlidePyramid:
    """Coordinates start at the corner of the scanned area, as they do in QuPath."""

    def __init__(self, path: Path) -> None:
        self._slide = openslide.OpenSlide(path)
        self._slide.set_cache(openslide.OpenSlideCache(CACHE_BYTES))
        about = self._slide.properties
        self._corner = [int(about.get(f"openslide.bounds-{axis}", 0)) for axis in "xy"]
        width = int(about.get("openslide.bounds-width", self._slide.dimensions[0]))
        height = int(about.get("openslide.bounds-height", self._slide.dimensions[1]))
        self.downsamples: Sequence[float] = self._slide.level_downsamples
        self.sizes_xy: Sequence[tuple[int, int]] = [
            (round(width / factor), round(height / factor)) for factor in self.downsamples
        ]
        x, y = about.get("openslide.mpp-x"), about.get("openslide.mpp-y")
        self.mpp_xy = (float(x), float(y)) if x and y else None
        self.description = about.get("openslide.comment", "")

    def region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        factor = self.downsamples[level]
        origin = (self._corner[0] + round(x * factor), self._corner[1] + round(y * factor))
        return on_white(self._slide.read_region(origin, level, (width, height)))

    def close(self) -> None:
        self._slide.close()


class _TiffPyramid:
    """Each level is a list of pages: one in colour, or three that are red, green and blue."""

    def __init__(
        self, file: tifffile.TiffFile, levels: list[list[Any]], mpp_xy: tuple[float, float] | None
    ) -> None:
        self._file, self._levels = file, levels
        self._reading = threading.Lock()
        frames = [pages[0].keyframe for pages in levels]
        self._decoders = [frame.decode for frame in frames]
        self.sizes_xy: Sequence[tuple[int, int]] = [(f.imagewidth, f.imagelength) for f in frames]
        self.downsamples: Sequence[float] = [
            _downsample(self.sizes_xy[0], size) for size in self.sizes_xy
        ]
        self.description = frames[0].description
        self.mpp_xy = mpp_xy
        largest = max(math.prod(frame.chunks) for frame in frames)
        self._segment = lru_cache(max(3, CACHE_BYTES // largest))(self._decode)

    def region(self, level: int, x: int, y: int, width: int, height: int) -> np.ndarray:
        pages = self._levels[level]
        frame = pages[0].keyframe
        full_x, full_y = self.sizes_xy[level]
        step_x = frame.tilewidth or full_x
        step_y = frame.tilelength or frame.rowsperstrip
        across, down = math.ceil(full_x / step_x), math.ceil(full_y / step_y)
        planes = 3 if len(pages) == 3 or frame.planarconfig == 2 else 1
        left, top = max(x, 0), max(y, 0)
        right, bottom = min(x + width, full_x), min(y + height, full_y)
        out = np.full((height, width, 3), WHITE, np.uint8)
        if left >= right or top >= bottom:
            return out
        rows = range(top // step_y, math.ceil(bottom / step_y))
        columns = range(left // step_x, math.ceil(right / step_x))
        for plane, row, column in product(range(planes), rows, columns):
            page, layer = (plane, 0) if len(pages) == 3 else (0, plane)
            segment = self._segment(level, page, (layer * down + row) * across + column)
            if segment is None:
                continue
            at_x, at_y = column * step_x, row * step_y
            x0, x1 = max(left, at_x), min(right, at_x + step_x)
            y0, y1 = max(top, at_y), min(bottom, at_y + step_y)
            channels = slice(plane, plane + 1) if planes == 3 else slice(None)
            part = segment[y0 - at_y : y1 - at_y, x0 - at_x : x1 - at_x]
            out[y0 - y : y1 - y, x0 - x : x1 - x, channels] = part
        return out

    def close(self) -> None:
        self._segment.cache_clear()
        self._file.close()

    def _decode(self, level: int, page_number: int, index: int) -> np.ndarray | None:
        page = self._levels[level][page_number]
        size = page.databytecounts[index]
        if not size:
            return None
        with self._reading:
            self._file.filehandle.seek(page.dataoffsets[index])
            data = self._file.filehandle.read(size)
        if len(data) < size:
            raise OSError("the file is cut short")
        pixels = self._decoders[level](data, index, jpegtables=page.jpegtables)[0][0]
        if pixels.shape[-1] == 4:
            return np.where(pixels[..., 3:] < 128, np.uint8(WHITE), pixels[..., :3])
        return pixels


def _tiff_levels(file: tifffile.TiffFile, scene: TiffImage) -> list[list[Any]]:
    """Return the pages of a scene and of its reduced copies."""
    main = scene.series
    levels = {TiffImage(level, None).size_xy: level for level in main.levels}
    for other in [] if file.is_ome else (TiffImage(series, None) for series in file.series):
        if other.series.keyframe.is_tiled and other.has_shape_of(scene):
            levels.setdefault(other.size_xy, other.series)
    pages = [list(levels[key].pages) for key in sorted(levels, reverse=True)]
    if any(page is None for own in pages for page in own):
        raise OSError("some of its images are missing")
    # Further colour pages are other planes of focus.
    return [own[:1] if main.keyframe.samplesperpixel > 1 else own for own in pages]


def _is_plain_rgb(pages: list[Any]) -> bool:
    frame = pages[0].keyframe
    if frame.dtype != np.uint8 or frame.compression == _APERIO_YCBCR_JPEG_2000:
        return False
    if frame.samplesperpixel == 1:
        return len(pages) == 3
    if frame.photometric == tifffile.PHOTOMETRIC.YCBCR:
        return frame.compression == tifffile.COMPRESSION.JPEG
    return frame.photometric == tifffile.PHOTOMETRIC.RGB and frame.samplesperpixel <= 4


def _downsample(full_xy: tuple[int, int], size_xy: tuple[int, int]) -> float:
    """Return the whole factor that gives these sizes when they are rounded, or else the ratio."""
    ratio = max(full_xy) / max(size_xy)
    is_whole = abs(max(full_xy) / round(ratio) - max(size_xy)) < 1
    return round(ratio) if is_whole else ratio
