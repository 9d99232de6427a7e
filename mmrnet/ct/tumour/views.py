"""Cutting images through a tumour, all at the same scale."""

import cv2
import numpy as np

from mmrnet.ct.slices import AXES, resized, spacing_zyx_mm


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
) -> np.ndarray:
    """Return images (n, image_px, image_px, 3) of a square field about the middle of a crop.

    The first channel shows the tumour with its surroundings, and the others the tumour alone.
    """
    spacing_mm = np.delete(spacing_zyx_mm(affine), AXES[axis])
    shape = np.delete(grey.shape, AXES[axis])
    # Whole planes are brought to the images' scale first, which averages them if they shrink.
    height, width = size = np.maximum(1, np.rint(shape * spacing_mm / field_mm * image_px)).astype(
        int
    )
    images = np.empty((len(planes), image_px, image_px, 3), np.uint8)
    for image, index in zip(images, planes, strict=True):
        whole, inside = (
            cv2.getRectSubPix(
                resized(volume.take(index, AXES[axis]), height, width),
                (image_px, image_px),
                tuple((size[::-1] - 1) / 2),
            )[:: 1 if axis == "axial" else -1]
            for volume in (grey, outline)
        )
        image[..., 0] = whole
        image[..., 1:] = np.rint(whole * (inside / 255))[..., None]
    return images
