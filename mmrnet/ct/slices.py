"""Cutting square images out of a preprocessed volume.

A volume here is uint8 and indexed [z, y, x], running towards the head, the back and the patient's
left. Images are as a radiologist sees them: axial and coronal with the patient's left on the
right, sagittal facing left, and the head at the top.
"""

from typing import Literal

import cv2
import numpy as np

from mmrnet.model.cases import Bag

AXES = {"axial": 0, "coronal": 1, "sagittal": 2}
# The side of the patient at the left, right, top and bottom of each view.
SIDES = {"axial": "RLAP", "coronal": "RLHF", "sagittal": "APHF"}


def axis_of(view: str) -> str:
    """Return the axis of a view, whose name may begin with a contrast phase."""
    return view.rpartition("-")[2]


def spacing_zyx_mm(affine: np.ndarray) -> np.ndarray:
    """Return the voxel spacing of an affine that maps [x, y, z] to millimetres."""
    return np.linalg.norm(affine[:3, :3], axis=0)[::-1]


def even_indices(length: int, count: int | Literal["all"]) -> np.ndarray:
    """Return the middles of `count` equal parts of an axis, or every index if there are fewer.

    Examples
    --------
    >>> even_indices(12, 3).tolist()
    [2, 6, 10]
    """
    parts = length if count == "all" else min(count, length)
    return (2 * np.arange(parts) + 1) * length // (2 * parts)


def slice_views(
    volume_zyx: np.ndarray, affine: np.ndarray, count: int | Literal["all"], image_px: int
) -> dict[str, Bag]:
    """Return each view's evenly spaced images, whose positions are their indices on that axis."""
    bags = {}
    for view, axis in AXES.items():
        indices = even_indices(volume_zyx.shape[axis], count)
        images = take_slices(volume_zyx, affine, view, indices, image_px)
        bags[view] = Bag(images=images, positions=indices)
    return bags


def take_slices(
    volume_zyx: np.ndarray,
    affine: np.ndarray,
    view: str,
    indices: np.ndarray,
    image_px: int,
) -> np.ndarray:
    """Return images (n, image_px, image_px, 1), in true proportions and centred on black."""
    rows, columns = placement(volume_zyx.shape, affine, view, image_px)
    planes = np.moveaxis(volume_zyx, AXES[view], 0)
    images = np.zeros((len(indices), image_px, image_px, 1), np.uint8)
    for image, index in zip(images[:, rows, columns, 0], indices, strict=True):
        image[:] = resized(planes[index] if view == "axial" else planes[index, ::-1], *image.shape)
    return images


def placement(
    shape_zyx: tuple[int, ...], affine: np.ndarray, view: str, image_px: int
) -> tuple[slice, slice]:
    """Return the rows and the columns of a view's images that the volume fills."""
    extent_mm = np.delete(spacing_zyx_mm(affine) * shape_zyx, AXES[view])
    height, width = np.maximum(1, np.rint(extent_mm / extent_mm.max() * image_px)).astype(int)
    top, left = (image_px - height) // 2, (image_px - width) // 2
    return slice(top, top + height), slice(left, left + width)


def turn(image: np.ndarray, number: int, *, back: bool = False) -> np.ndarray:
    """Return a square image in one of its eight orientations, or bring it back from that."""
    quarters, step = number // 2, -1 if number % 2 else 1
    return np.rot90(image, -quarters)[::step] if back else np.rot90(image[::step], quarters)


def resized(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize, averaging along an axis that shrinks and interpolating along one that grows."""
    # In two steps, because INTER_AREA stops averaging on both axes as soon as one grows.
    shrunk = (min(width, image.shape[1]), min(height, image.shape[0]))
    image = cv2.resize(image, shrunk, interpolation=cv2.INTER_AREA)
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR)
