"""A study's card in the gallery: its picture, and what is known of its tumour."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from nibabel.affines import from_matvec
from PIL import Image

from mmrnet.codes import Reason
from mmrnet.ct.body import MEASURES
from mmrnet.ct.slices import AXES, placement, take_slices
from mmrnet.ct.steps import Scan, crop_to_body, window
from mmrnet.ct.tumour import grids
from mmrnet.ct.tumour.views import through_tumour, tumour_images
from mmrnet.errors import ImageError
from mmrnet.model.cases import Measure
from mmrnet.review.planes import Layer, outlines, side_marks
from mmrnet.review.points import is_in_body, ras_of, voxel_of
from mmrnet.review.records import Card, Measured, Note, Point, Reading
from mmrnet.review.redaction import Redactor
from mmrnet.storage import atomic_write

PANEL_PX = 224
# The page's style sheet gives these things the same colours.
_COLOURS_RGB = {"mask": (255, 107, 107), "proposal-0": (255, 196, 61), "point": (61, 220, 255)}
_SIDE_RGB = (200, 208, 218)
_NEAR_PROPOSAL_MM = 15


def measured(values: Mapping[str, float], measures: Mapping[str, Measure]) -> tuple[Measured, ...]:
    return tuple(
        Measured(float(values[code]), one.name, one.unit, one.reach, one.is_ratio)
        for code, one in measures.items()
        if math.isfinite(values.get(code, math.nan))
    )


def plain_card(reading: Reading) -> Card:
    """Return a card with no more than what the reading says."""
    return Card(**{name: value for name, value in reading if name in Card.model_fields})


def scan_card(
    reading: Reading,
    scan: Scan,
    layers: Mapping[str, Layer],
    point: Point | None,
    redactor: Redactor,
    field_mm: float | None,
) -> tuple[Card, np.ndarray]:
    """Return a scan's card, and the three planes through its tumour or the middle of its body.

    If the networks read a field of `field_mm` around the tumour, that is shown under each plane.
    """
    changes: dict[str, object] = {}
    point = point or reading.point
    if point and not is_in_body(point, scan.voxels, scan.affine):
        text = "The tumour's point lies outside the body or the scan. Click the tumour."
        point, changes["mark_problem"] = None, Note(Reason.ANNOTATION, text)
    try:
        body = crop_to_body(scan)
    except ImageError as error:
        body, changes["problem"] = scan, reading.problem or redactor.note(error.reason)
    proposal = reading.proposals[0].point if reading.proposals else None
    places = {"mask": reading.mask_point, "point": point, "proposal": proposal}
    kind = next(filter(places.get, places), "none")
    changes |= {
        "tumour": kind,
        "tumour_doubt": _tumour_doubt(reading, reading.mask_point or point),
        "measures": measured(body.measures, MEASURES),
    }
    shown = {
        name: layers[name] for name in {"mask": ["mask"], "proposal": ["proposal-0"]}.get(kind, ())
    }
    picture = _three_planes(scan, body, reading.window_hu, place := places.get(kind), shown)
    if place and field_mm:
        region = _region_at(place, scan, shown or layers)
        close_ups = _close_ups(scan, region, place, reading.window_hu, field_mm)
        picture = np.vstack([picture, close_ups])
    return plain_card(reading).model_copy(update=changes), picture


def side_by_side(files: Sequence[Path]) -> np.ndarray:
    """Return a card's picture of a slide: the first picture, and the last one beside it."""
    chosen = [np.array(Image.open(file)) for file in (*files[:-1][:1], files[-1])]
    strip = np.zeros((PANEL_PX, 3 * PANEL_PX, 3), np.uint8)
    for panel, picture in zip(np.array_split(strip, len(chosen), axis=1), chosen, strict=True):
        zoom = min(np.divide(panel.shape[:2], picture.shape[:2]))
        height, width = np.maximum(1, zoom * np.array(picture.shape[:2])).astype(int)
        top, left = (panel.shape[0] - height) // 2, (panel.shape[1] - width) // 2
        small = cv2.resize(picture, (width, height), interpolation=cv2.INTER_AREA)
        panel[top : top + height, left : left + width] = small
    return strip


def save_picture(rgb: np.ndarray, target: Path) -> None:
    with atomic_write(target) as draft:
        Image.fromarray(rgb).save(draft, quality=88, subsampling=0)


def _tumour_doubt(reading: Reading, mark: Point | None) -> str:
    if reading.locator_doubt is None or mark is None:
        return reading.locator_doubt or ""
    agrees = any(
        math.dist(one.point, mark) <= one.diameter_mm / 2 + _NEAR_PROPOSAL_MM
        for one in reading.proposals
    )
    return "" if agrees else "The model finds no tumour at the mark."


def _region_at(place: Point, scan: Scan, layers: Mapping[str, Layer]) -> Scan | None:
    """Return the mask or the proposal that holds a place, with values from 0 to 1."""
    voxel = grids.around(scan, ras_of(place), 0)
    for voxels, scale, offset in layers.values():
        affine = scan.affine @ np.linalg.inv(from_matvec(np.diag(scale[::-1]), offset[::-1]))
        region = replace(scan, voxels=voxels / np.float32(255), affine=affine)
        if grids.interpolated(region, voxel).item() > 0.25:
            return region
    return None


def _close_ups(
    scan: Scan, region: Scan | None, place: Point, window_hu: tuple[float, float], field_mm: float
) -> np.ndarray:
    """Return the middle image of each view. Without a region, nothing around it is dimmed."""
    centre = ras_of(place)
    if region:
        centre = grids.centre_of(replace(region, voxels=region.voxels > region.voxels.max() / 2))
    crop = grids.around(scan, centre, field_mm / 2)
    share = grids.interpolated(region, crop) if region else np.ones(crop.voxels.shape)
    outline = np.uint8(255) * (share >= share.max() / 2)
    grey = window(crop, low_hu=window_hu[0], high_hu=window_hu[1]).voxels
    panels = []
    for view in AXES:
        middle = through_tumour(outline, view, np.array([0.5]))
        _, (image,) = tumour_images(
            grey, outline, crop.affine, view, middle, field_mm=field_mm, image_px=PANEL_PX
        )
        panels.append(image.repeat(3, -1))
    return np.hstack(panels)


def _three_planes(
    scan: Scan,
    body: Scan,
    window_hu: tuple[float, float],
    place: Point | None,
    layers: Mapping[str, Layer],
) -> np.ndarray:
    """Draw the body as preprocessing crops and windows it. `layers` lie on the grid of `scan`."""
    shape = np.array(body.voxels.shape)
    corner = np.rint(grids.voxel_at(scan.affine, body.affine[:3, 3])).astype(int)
    centre = voxel_of(place, body.affine)[::-1] if place else shape / 2
    grey = window(body, low_hu=window_hu[0], high_hu=window_hu[1]).voxels
    sides, panels = side_marks(scan.affine)[::-1], []
    for view, axis in AXES.items():
        index = int(np.clip(round(centre[axis]), 0, shape[axis] - 1))
        panel = take_slices(grey, body.affine, view, np.array([index]), PANEL_PX)[0].repeat(3, -1)
        rows, columns = placement(grey.shape, body.affine, view, PANEL_PX)
        start, stop = np.array([[columns.start, rows.start], [columns.stop, rows.stop]])
        if axis:  # The head is at the top.
            start[1], stop[1] = stop[1], start[1]
        zoom = (stop - start) / np.delete(shape, axis)[::-1]
        origin = start + zoom / 2 - 0.5
        for name, layer in layers.items():
            for ring in outlines(layer, axis, index + corner[axis]):
                pixels = np.rint(origin + zoom * (ring - np.delete(corner, axis)[::-1]))
                cv2.polylines(
                    panel, [pixels.astype(np.int32)], True, _COLOURS_RGB[name], 1, cv2.LINE_AA
                )
        if place and not layers:
            x, y = np.rint(origin + zoom * np.delete(centre, axis)[::-1]).astype(int)
            cv2.circle(panel, (x, y), 12, _COLOURS_RGB["point"], 2, cv2.LINE_AA)
        vertical, horizontal = (own for number, own in enumerate(sides) if number != axis)
        for text, x, y in ((horizontal[0], 3, 117), (vertical[bool(axis)], 106, 15)):
            panel[y - 14 : y + 3, x - 2 : x + 12 * len(text) + 1] = 0
            cv2.putText(
                panel, text, (x, y), cv2.FONT_HERSHEY_SIMPLEX, 0.55, _SIDE_RGB, 1, cv2.LINE_AA
            )
        panels.append(panel)
    return np.hstack(panels)
