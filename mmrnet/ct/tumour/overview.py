"""Where in the whole scan the tumour was taken to be, for a person to check."""

from dataclasses import replace

import cv2
import numpy as np

from mmrnet.ct.slices import AXES, take_slices
from mmrnet.ct.steps import Scan, window
from mmrnet.ct.tumour import grids
from mmrnet.ct.tumour.views import through_tumour
from mmrnet.dicom.annotations import Mask
from mmrnet.model.cases import Preprocessed

OVERVIEW_PX = 512
OUTLINE_RGB = (255, 64, 64)


def whole_planes(
    scan: Scan, outline: Scan, window_hu: tuple[float, float]
) -> dict[str, np.ndarray]:
    """Return along each axis the scan's plane that halves an outline on a box of its grid.

    Each is uint8 (side, side, 2): the windowed scan, and the outline from 0 to 255.
    """
    corner = np.rint(grids.voxel_at(scan.affine, outline.affine[:3, 3])).astype(int)
    marked, planes = replace(outline, voxels=outline.voxels * np.uint8(255)), {}
    for axis, number in AXES.items():
        start, size = np.zeros(3, int), np.array(scan.voxels.shape)
        start[number], size[number] = corner[number] + _middle(outline.voxels, axis), 1
        grey = window(grids.cropped(scan, start, size), low_hu=window_hu[0], high_hu=window_hu[1])
        layers = (grey.voxels, grids.padded_box(marked.voxels, start - corner, size))
        images = [
            take_slices(one, scan.affine, axis, np.zeros(1, int), OVERVIEW_PX) for one in layers
        ]
        planes[axis] = np.concatenate(images, axis=-1)[0]
    return planes


def outlined(grey: np.ndarray, inside: np.ndarray, side_px: int) -> np.ndarray:
    """Return a square image as RGB, with a line just outside a region that is 255 in `inside`."""
    how = cv2.INTER_AREA if side_px < len(grey) else cv2.INTER_LINEAR
    grey, inside = (
        cv2.resize(one, (side_px, side_px), interpolation=how) for one in (grey, inside)
    )
    region = (inside > inside.max() / 2).view(np.uint8)
    picture = grey[..., None].repeat(3, axis=-1)
    picture[cv2.dilate(region, np.ones((3, 3)), iterations=2) > region] = OUTLINE_RGB
    return picture


def middle_image(preprocessed: Preprocessed) -> str:
    """Return the series and image number of the axial overview, if it has them."""
    names = preprocessed.image_names
    return names[_middle(preprocessed.pixels[0], "axial")] if names else ""


def outline_of(preprocessed: Preprocessed) -> Mask:
    """Return the region that a model of the tumour read."""
    marked = preprocessed.pixels[0].T > 0
    return Mask(marked=marked, affine=preprocessed.geometry.affine, source="The tumour's outline")


def _middle(outline: np.ndarray, axis: str) -> int:
    return int(through_tumour(outline, axis, np.array([0.5]))[0])
