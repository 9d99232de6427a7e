"""Telling the patient from the table, the blankets and the air."""

from collections.abc import Sequence

import cv2
import numpy as np

from mmrnet.ct.slices import even_indices
from mmrnet.model.cases import Measure

TISSUE_HU = -500
COARSE_MM = 3.0
# A table top is a shell a few millimetres thick around foam, so no disc this wide fits in it.
THINNEST_BODY_MM = 15.0
MARGIN_MM = 3.0
# Of the largest part. A second leg is kept; an arm that lies apart and a pillow are not.
SMALLEST_PART = 0.25

# Set to pass the abdomens of the public test data, whichever of them a model is made from.
MEASURES = {
    # A shorter scan may be part of a series whose headers do not show that it was cut.
    "scan_length_mm": Measure("the length scanned", 2.2, " mm", is_ratio=True, wary_below=160),
    "body_diameter_mm": Measure("the body's diameter", 1.35, " mm", is_ratio=True),
    "below_lungs_percent": Measure(
        "the share of the length that lies below the lungs", 45, "%", bounds=(0, 100)
    ),
    "bone_percent": Measure("the share of bone", 12, "%", bounds=(0, 100)),
    "soft_tissue_hu": Measure("soft tissue", 55, " HU"),
}
MEASURED_SLICES = 40
LUNG_SHARE = 0.15  # Of a slice. Gas in the bowel is darker than lung, or covers less.


def body_mask(hu_zyx: np.ndarray, spacing_zyx_mm: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return a uint8 mask of the body with its lungs and gas: a coarse plane for each slice.

    The planes have pixels of about 3 mm, and cover the same field as the slices.
    """
    from scipy import ndimage

    shape = np.array(hu_zyx.shape[1:])
    extent_mm = shape * np.asarray(spacing_zyx_mm)[1:]
    height, width = np.clip(np.rint(extent_mm / COARSE_MM), 1, shape).astype(int)
    pixel_mm = extent_mm / (height, width)

    def disc(diameter_mm: float) -> np.ndarray:
        rows, columns = 2 * np.rint((diameter_mm / pixel_mm - 1).clip(0) / 2).astype(int) + 1
        return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (columns, rows))

    tissue = np.empty((len(hu_zyx), height, width), np.uint8)
    solid = np.empty_like(tissue)
    thinnest = disc(THINNEST_BODY_MM)
    for z, plane in enumerate(hu_zyx):
        dense = (plane > TISSUE_HU).view(np.uint8) * np.uint8(255)
        tissue[z] = cv2.resize(dense, (width, height), interpolation=cv2.INTER_AREA) > 127
        solid[z] = cv2.morphologyEx(tissue[z], cv2.MORPH_OPEN, thinnest)

    parts, _ = ndimage.label(solid)
    sizes = np.bincount(parts[parts > 0], minlength=1)
    mask = (sizes >= max(1, SMALLEST_PART * sizes.max())).view(np.uint8)[parts]
    margin = disc(2 * MARGIN_MM + COARSE_MM)
    for plane in mask:
        # A hull also keeps a thin chest wall, and the skin over a gas-filled loop of bowel.
        outlines, _ = cv2.findContours(plane, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
        for outline in outlines:
            cv2.fillConvexPoly(plane, cv2.convexHull(outline), 1)
        plane[:] = cv2.dilate(plane, margin)
    return mask


def body_measures(
    hu_zyx: np.ndarray, mask: np.ndarray, spacing_zyx_mm: np.ndarray
) -> dict[str, float]:
    """Return the figures of `MEASURES`, from a volume and its `body_mask`."""
    filled = np.flatnonzero(mask.any(axis=(1, 2)))
    inside, areas = [], []
    for z in filled[even_indices(len(filled), MEASURED_SLICES)]:
        plane = cv2.resize(hu_zyx[z], mask.shape[:0:-1], interpolation=cv2.INTER_AREA)
        core = cv2.erode(mask[z], np.ones((5, 5), np.uint8)).view(bool)
        inside.append(plane[core if core.any() else mask[z].view(bool)])
        areas.append(mask[z].mean() * np.prod(spacing_zyx_mm[1:] * hu_zyx.shape[1:]))
    hu = np.concatenate(inside)
    lung = np.array([np.mean((own > -950) & (own < TISSUE_HU)) for own in inside])
    soft = hu[(hu > -30) & (hu < 200)]
    figures = (
        len(filled) * spacing_zyx_mm[0],
        2 * np.sqrt(np.median(areas) / np.pi),
        100 * np.argmax([*(lung > LUNG_SHARE), True]) / len(lung),
        100 * np.mean(hu > 250),
        np.median(soft if len(soft) > len(hu) / 50 else hu),
    )
    return dict(zip(MEASURES, map(float, figures), strict=True))
