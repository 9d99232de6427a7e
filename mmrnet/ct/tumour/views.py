"""Cutting images through a tumour, all at the same scale."""

import cv2
import numpy as np

from mmrnet.ct.slices import AXES, resized, spacing_zyx_mm

SURROUNDINGS = 0.25


def through_tumour(outline: np.ndarray, axis: str, shares: np.ndarray) -> np.ndarray:
    """Return the planes along an axis that have these shares of the tumour before them."""
    filled = np.count_nonzero(np.moveaxis(outline, AXES[axis], 0), axis=(1, 2)).cumsum()
    return filled.searchsorted(shares * filled[-1], side="right")


def tumour_images(
    grey: np.ndarray,
    outline: np.ndarray,
    affine: np.ndarray,
    axis: str,
    planes: np.ndarray,
    *,
    field_mm: float,
    image_px: int,
) -> tuple[np.ndarray, np.ndarray]:
    """Return images (n, image_px, image_px, 1) of a square field about the middle of a crop.

    The first are plain. In the second, what lies around the tumour is dimmed: that shows the
    network which of the many things in the field it is asked about.
    """
    spacing_mm = np.delete(spacing_zyx_mm(affine), AXES[axis])
    shape = np.delete(grey.shape, AXES[axis])
    # Whole planes are brought to the images' scale first, which averages them if they shrink.
    height, width = size = np.maximum(1, np.rint(shape * spacing_mm / field_mm * image_px)).astype(
        int
    )
    plain, dimmed = np.empty((2, len(planes), image_px, image_px, 1), np.uint8)
    for number, index in enumerate(planes):
        whole, inside = (
            cv2.getRectSubPix(
                resized(volume.take(index, AXES[axis]), height, width),
                (image_px, image_px),
                tuple((size[::-1] - 1) / 2),
            )[:: 1 if axis == "axial" else -1]
            for volume in (grey, outline)
        )
        plain[number, ..., 0] = whole
        dimmed[number, ..., 0] = np.rint(whole * np.interp(inside, (0, 255), (SURROUNDINGS, 1)))
    return plain, dimmed
