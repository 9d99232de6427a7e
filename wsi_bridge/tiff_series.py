"""Which images of a TIFF file are scans of tissue, and the resolution of each.

An OME-TIFF may hold several scenes (separately scanned areas of one glass slide), beside reduced
copies of them and photographs of the label and of the whole glass.
"""

import math
import re
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

import tifffile

_MICRONS_IN = {"nm": 1e-3, "µm": 1.0, "μm": 1.0, "um": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}
_MICRONS_IN_TIFF_UNIT = {2: 25_400.0, 3: 1e4, 4: 1e3, 5: 1.0}
_PHOTOGRAPH = re.compile(r"(?<![a-z])(label|macro|thumbnail|overview|preview)([ _]?image)?$", re.I)
_MAX_PHOTOGRAPH_PX = 2048
_OVERVIEW_FACTOR = 8  # An image this much coarser than the main one is an overview.


@dataclass(frozen=True, eq=False)
class TiffImage:
    """One of tifffile's series, and its recorded microns per pixel."""

    series: Any
    mpp_xy: tuple[float, float] | None

    @property
    def size_xy(self) -> tuple[int, int]:
        return self.series.keyframe.imagewidth, self.series.keyframe.imagelength

    @property
    def area_px(self) -> int:
        return math.prod(self.size_xy)

    def has_shape_of(self, other: "TiffImage") -> bool:
        """Tell whether it has the proportions of a larger image, up to rounding."""
        (x, y), (width, height) = self.size_xy, other.size_xy
        return abs(x * height - y * width) <= width + height


def scanned_images(file: tifffile.TiffFile) -> list[TiffImage]:
    """Return the scenes in the file's order. A file that is not OME has one: its largest image."""
    ome = file.ome_metadata
    described = ElementTree.fromstring(ome).findall(".//{*}Pixels") if ome else []
    images = []
    for series in file.series:
        frame = series.keyframe
        size = str(frame.imagewidth), str(frame.imagelength)
        pixels = next((p for p in described if (p.get("SizeX"), p.get("SizeY")) == size), None)
        if pixels is not None:
            described.remove(pixels)
        if frame.parent is file:  # The header may describe the other files of a set too.
            images.append(TiffImage(series, _mpp(frame, pixels)))
    if not images:
        raise OSError("it holds no image")
    scans = [one for one in images if not _PHOTOGRAPH.search(one.series.name or "")] or images
    main = max(scans, key=lambda one: one.area_px)
    if not file.is_ome:
        return [main]
    return [
        one
        for one in scans
        if one is main
        or not (_is_photograph(one, main) or any(_is_reduced(one, other) for other in scans))
    ]


def _is_photograph(image: TiffImage, main: TiffImage) -> bool:
    """Recognise an unnamed label or overview, which is very coarse, or small with no scale."""
    if image.mpp_xy and main.mpp_xy:
        return image.mpp_xy[0] > _OVERVIEW_FACTOR * main.mpp_xy[0]
    side = max(image.size_xy)
    return side <= _MAX_PHOTOGRAPH_PX and (bool(main.mpp_xy) or 4 * side <= max(main.size_xy))


def _is_reduced(image: TiffImage, other: TiffImage) -> bool:
    """Recognise a pyramid level that is stored as an image of its own."""
    factor = other.size_xy[0] / image.size_xy[0]
    if factor < 1.5 or not image.has_shape_of(other):
        return False
    if image.mpp_xy and other.mpp_xy:
        return math.isclose(image.mpp_xy[0], factor * other.mpp_xy[0], rel_tol=0.02)
    return True


def _mpp(frame: Any, pixels: ElementTree.Element | None) -> tuple[float, float] | None:
    if frame.description.startswith("Aperio"):
        fields = (field.partition("=") for field in frame.description.split("|"))
        if mpp := next((text for key, _, text in fields if key.strip() == "MPP"), "").strip():
            return (float(mpp.replace(",", ".")),) * 2
    if pixels is not None and pixels.get("PhysicalSizeX"):
        x, y = (
            float(pixels.get(f"PhysicalSize{axis}", "nan"))
            * _MICRONS_IN.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), math.nan)
            for axis in "XY"
        )
        return x, y
    microns = _MICRONS_IN_TIFF_UNIT.get(frame.resolutionunit)
    if microns and "XResolution" in frame.tags and min(frame.resolution) > 0:
        return microns / frame.resolution[0], microns / frame.resolution[1]
    return None
