"""Tumour outlines drawn in QuPath and exported as GeoJSON."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from mmrnet.codes import Reason
from mmrnet.errors import ImageError

TUMOUR_NAME = re.compile(
    r"(invasive |colorectal )?(tum|tumstu|tumou?r|cancer|(adeno)?carcinoma|malignant)"
    r"( (area|region|tissue|epithelium|cells))?"
)
SUBPIXEL_BITS = 4
EXPORT = "In QuPath, use File > Export objects as GeoJSON."


class OutlinesError(ImageError):
    """A file of outlines is unreadable, or outlines no tumour."""

    code = Reason.ANNOTATION


def names_tumour(name: str) -> bool:
    """Tell whether a class's name plainly means tumour.

    Examples
    --------
    >>> [names_tumour(name) for name in ("TUM", "Tumor: Positive", "non-tumour", "Tumor stroma")]
    [True, True, False, False]
    """
    words = re.findall(r"[a-z]+", name.partition(":")[0].lower())
    return bool(TUMOUR_NAME.fullmatch(" ".join(words)))


@dataclass(frozen=True, kw_only=True)
class _Polygon:
    rings: list[np.ndarray]
    """The outer ring and then the holes, each (n, 2) as x and y."""
    low_xy: np.ndarray
    high_xy: np.ndarray
    tumour: bool


@dataclass(frozen=True)
class Outlines:
    """Polygons in pixels of a slide's full resolution. Where two overlap, the smaller wins."""

    polygons: tuple[_Polygon, ...]

    def mask(self, origin_xy: Sequence[float] | np.ndarray, side: float, px: int) -> np.ndarray:
        """Return bool (px, px), true on tumour, for a square given in full-resolution pixels."""
        origin = np.asarray(origin_xy, np.float64)
        canvas = np.zeros((px, px), np.uint8)
        for polygon in self.polygons:
            if (polygon.high_xy > origin).all() and (polygon.low_xy < origin + side).all():
                # OpenCV puts whole numbers at the centres of pixels, and QuPath at their corners.
                rings = [((ring - origin) * px / side - 0.5) for ring in polygon.rings]
                fixed = [np.rint(ring * 2**SUBPIXEL_BITS).astype(np.int32) for ring in rings]
                cv2.fillPoly(canvas, fixed, int(polygon.tumour), shift=SUBPIXEL_BITS)
        return canvas.astype(bool)


def read_outlines(path: Path | str) -> Outlines:
    """Read the tumour's outlines from a GeoJSON file.

    Areas whose class names tumour are tumour, less any smaller area of another class inside
    them. If no area has a class, all are tumour. Points and lines are ignored, and so are cells
    and tiles beside annotations.

    Raises
    ------
    ImageError
        If the file is unreadable, or outlines no tumour.
    """
    path = Path(path)
    try:
        areas = list(_areas(json.loads(path.read_bytes())))
    except OSError as error:
        raise OutlinesError(f"The outlines {path} cannot be read ({error.strerror}).") from error
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise OutlinesError(f"{path.name} is damaged, or is not GeoJSON. {EXPORT}") from error
    if not areas:
        raise OutlinesError(f"{path.name} outlines no area. Draw around the tumour. {EXPORT}")
    classes = sorted({name for name, _ in areas if name})
    if classes and not any(map(names_tumour, classes)):
        raise OutlinesError(
            f"{path.name} has the classes {', '.join(classes[:8])}, and none is plainly tumour. "
            "Give the tumour the class 'Tumor' in QuPath."
        )
    areas.sort(key=lambda area: -cv2.contourArea(area[1][0].astype(np.float32)))
    return Outlines(
        tuple(
            _Polygon(
                rings=rings,
                low_xy=rings[0].min(axis=0),
                high_xy=rings[0].max(axis=0),
                tumour=not classes or names_tumour(name),
            )
            for name, rings in areas
            if name or not classes
        )
    )


def _areas(document: Any) -> Iterator[tuple[str, list[np.ndarray]]]:
    """Yield each polygon's class, which may be empty, and its rings."""
    features = document if isinstance(document, list) else document.get("features", [document])
    drawn = [feature for feature in features if _is_annotation(feature.get("properties") or {})]
    for feature in drawn or features:
        named = (feature.get("properties") or {}).get("classification") or ""
        if isinstance(named, dict):
            named = named.get("name") or ": ".join(named.get("names", []))
        for polygon in _polygons(feature.get("geometry", feature)):
            rings = [np.array(ring, np.float64)[:, :2] for ring in polygon]
            if not all(ring.shape[1] == 2 and (abs(ring) < 1e7).all() for ring in rings):
                raise ValueError("a corner is not a position on a slide")
            if rings:
                yield str(named), rings


def _is_annotation(properties: dict[str, Any]) -> bool:
    # QuPath 0.3 wrote `object_type`.
    return properties.get("objectType", properties.get("object_type", "annotation")) == "annotation"


def _polygons(geometry: dict[str, Any] | None) -> Iterator[list]:
    match geometry:
        case {"type": "Polygon", "coordinates": rings}:
            yield rings
        case {"type": "MultiPolygon", "coordinates": polygons}:
            yield from polygons
        case {"type": "GeometryCollection", "geometries": parts}:
            for part in parts:
                yield from _polygons(part)
