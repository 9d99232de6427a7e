"""Where the networks found evidence for the positive class, as a volume and as pictures."""

from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np

from mmrnet.ct.preprocessor import VolumeGeometry
from mmrnet.ct.slices import AXES, placement, resized, turn
from mmrnet.dicom import Volume, write_nifti
from mmrnet.model.cases import Bag, Evidence, Preprocessed

OVERLAY_PX = 256


def heat_of(evidence: Evidence, view: str, bag: Bag, chosen: np.ndarray) -> np.ndarray:
    """Return the heat of some of a view's images, from 0 to 1, at the images' own size.

    The activation maps are scaled by their highest value, and each by its image's score.
    """
    maps = evidence.maps(view, bag.images[chosen]).clip(min=0)
    if bag.turned:
        maps = np.stack([turn(one, n, back=True) for one, n in zip(maps, chosen, strict=True)])
    size = bag.images.shape[1:3]
    heat = np.stack([cv2.resize(one, size, interpolation=cv2.INTER_LINEAR) for one in maps])
    return heat / max(heat.max(), 1e-12) * evidence.scores[view][chosen, None, None]


def heat_volume(
    preprocessed: Preprocessed[VolumeGeometry],
    bags: Mapping[str, Bag],
    heats: Mapping[str, np.ndarray],
) -> np.ndarray:
    """Return the mean of the views' heat on the preprocessed grid [z, y, x]."""
    shape = preprocessed.pixels.shape
    total = np.zeros(shape, np.float32)
    for view, heat in heats.items():
        planes = np.moveaxis(total, AXES[view], 0)
        rows, columns = placement(shape, preprocessed.geometry.affine, view, heat.shape[1])
        inside = heat[:, rows, columns].astype(np.float32)
        height, width = np.delete(shape, AXES[view])
        cut = np.stack([resized(one, height, width) for one in inside])
        cut = cut if view == "axial" else cut[:, ::-1]
        planes += between(cut, bags[view].positions, len(planes))
    return total / len(heats)


def between(planes: np.ndarray, positions: np.ndarray, length: int) -> np.ndarray:
    """Return every plane of an axis, interpolated from those at some positions on it."""
    places = np.interp(np.arange(length), positions, np.arange(len(planes)))
    below = places.astype(int)
    share = (places - below)[:, None, None]
    return (1 - share) * planes[below] + share * planes[np.minimum(below + 1, len(planes) - 1)]


def write_heat_nifti(
    heat_zyx: np.ndarray, preprocessed: Preprocessed[VolumeGeometry], target: Path
) -> None:
    """Write the heat, from 0 to 100, on the very grid of the series that was read."""
    to_mm, source_to_mm, shape = preprocessed.geometry
    # Preparation only swaps, flips, crops and scales axes, so each can be resampled by itself.
    to_prepared = np.linalg.inv(to_mm) @ source_to_mm
    axes = np.abs(to_prepared[:3, :3]).argmax(axis=0)
    (x, y, z), (left, top, first) = to_prepared[axes, range(3)], to_prepared[axes, 3]
    planes = np.pad(100 * heat_zyx.T.transpose(axes).T, ((1, 1), (0, 0), (0, 0)))
    in_plane, size = np.array([[x, 0, left], [0, y, top]]), (int(shape[0]), int(shape[1]))
    resampled = np.empty(shape[::-1].astype(int), np.uint8)
    for index, target_plane in enumerate(resampled):
        place = float(np.clip(1 + first + z * index, 0, len(planes) - 1))
        below = min(int(place), len(planes) - 2)
        plane = planes[below] + (place - below) * (planes[below + 1] - planes[below])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        target_plane[:] = cv2.warpAffine(plane, in_plane, size, flags=flags).round()
    write_nifti(Volume(hu=resampled.T, affine=source_to_mm, phantom=preprocessed.phantom), target)


def overlay(image: np.ndarray, heat: np.ndarray, side_px: int = OVERLAY_PX) -> np.ndarray:
    """Return a square grey image as RGB, tinted from blue to red as the heat rises."""
    size = (side_px, side_px)
    grey, level = (cv2.resize(one, size)[..., None] for one in (image[..., 0], heat.clip(0, 1)))
    colour = cv2.applyColorMap((255 * level).astype(np.uint8), cv2.COLORMAP_TURBO)[..., ::-1]
    alpha = 0.6 * np.minimum(1, 2 * level)
    return ((1 - alpha) * grey + alpha * colour).astype(np.uint8)
