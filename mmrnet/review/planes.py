"""Cutting planes for the viewer out of a stored scan, and out of the layers that lie over it.

A scan and its layers are indexed [z, y, x], and their axes run the same way. A layer is uint8, and
may cover only a part of the scan, at another spacing.
"""

import json
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from contourpy import contour_generator

from mmrnet.storage import atomic_write

HEAT = "heat"
_DIRECTIONS = ("LR", "PA", "FH")  # Of the negative and the positive end of each RAS axis.
_SECOND_LETTER_FROM = 0.25  # An axis is 15° from its main direction.


class Layer(NamedTuple):
    """Voxels, and the place in them of the scan's voxel v, which is `scale * v + offset`."""

    voxels: np.ndarray
    scale: np.ndarray
    offset: np.ndarray


def layer_on(scan_affine: np.ndarray, voxels: np.ndarray, affine: np.ndarray) -> Layer:
    """Return a layer from values between 0 and 1 and their own affine."""
    to_layer = np.linalg.solve(affine, scan_affine)
    levels = np.rint(255.0 * voxels.clip(0, 1)).astype(np.uint8)
    return Layer(levels, np.diag(to_layer)[2::-1], to_layer[2::-1, 3])


def save_layers(layers: Mapping[str, Layer], target: Path) -> None:
    arrays = {f"{name}/{n}": one for name in layers for n, one in enumerate(layers[name])}
    with atomic_write(target) as draft:
        np.savez_compressed(draft, allow_pickle=False, **arrays)


@lru_cache(maxsize=6)
def load_layers(file: Path) -> dict[str, Layer]:
    with np.load(file) as arrays:
        names = dict.fromkeys(name.partition("/")[0] for name in arrays)
        return {name: Layer(*(arrays[f"{name}/{n}"] for n in range(3))) for name in names}


def save_volume(hu: np.ndarray, target: Path) -> None:
    with atomic_write(target) as draft:
        np.save(draft, hu if hu.dtype == np.int16 else np.rint(hu.clip(max=32767)).astype(np.int16))


@lru_cache(maxsize=3)
def load_volume(file: Path) -> np.ndarray:
    return np.load(file, mmap_mode="r")


def outlines(layer: Layer, axis: int, index: int) -> list[np.ndarray]:
    """Return where a layer crosses its middle value, as rings of the scan's (column, row)."""
    plane = _nearest_plane(layer, axis, index)
    if plane is None:
        return []
    scale, offset = (np.delete(one, axis)[::-1] for one in (layer.scale, layer.offset))
    rings = contour_generator(z=np.pad(plane, 1)).lines(127.5)
    return [(np.asarray(ring) - 1 - offset) / scale for ring in rings]


def packed_plane(volume: np.ndarray, layers: Mapping[str, Layer], axis: int, index: int) -> bytes:
    """Return a plane's HU as little-endian int16, then any heat as uint8, then outlines as JSON."""
    hu = np.moveaxis(volume, axis, 0)[index]
    rings = {
        name: [ring.round(2).tolist() for ring in outlines(layer, axis, index)]
        for name, layer in layers.items()
        if name != HEAT
    }
    heat = _resampled(layers[HEAT], axis, index, hu.shape).tobytes() if HEAT in layers else b""
    return hu.astype("<i2").tobytes() + heat + json.dumps(rings).encode()


def side_marks(affine: np.ndarray) -> list[list[str]]:
    """Return the patient's sides at the start and at the end of the axes x, y and z.

    Examples
    --------
    >>> side_marks(np.array([[-1, 0, 0], [0, -0.94, -0.34], [0, -0.34, 0.94]]))
    [['R', 'L'], ['AH', 'PF'], ['FA', 'HP']]
    """

    def towards(step: np.ndarray) -> str:
        axes = [n for n in np.argsort(-abs(step)) if abs(step[n]) > _SECOND_LETTER_FROM]
        return "".join(_DIRECTIONS[n][int(step[n] > 0)] for n in axes)

    steps = (affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)).T
    return [[towards(-step), towards(step)] for step in steps]


def _nearest_plane(layer: Layer, axis: int, index: int) -> np.ndarray | None:
    own = round(layer.scale[axis] * index + layer.offset[axis])
    return layer.voxels.take(own, axis) if 0 <= own < layer.voxels.shape[axis] else None


def _resampled(layer: Layer, axis: int, index: int, shape: tuple[int, ...]) -> np.ndarray:
    import cv2

    plane = _nearest_plane(layer, axis, index)
    if plane is None:
        return np.zeros(shape, np.uint8)
    scale, offset = (np.delete(one, axis)[::-1] for one in (layer.scale, layer.offset))
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(
        plane, np.column_stack([np.diag(scale), offset]), shape[::-1], flags=flags
    )
