"""Moving between the grids of a scan [z, y, x], of the locator and of a crop around the tumour."""

from dataclasses import replace
from typing import Any

import numpy as np

from mmrnet.ct.slices import spacing_zyx_mm
from mmrnet.ct.steps import AIR_HU, Scan
from mmrnet.dicom.annotations.masks import bounding_box


def voxel_at(affine: np.ndarray, ras_mm: np.ndarray) -> np.ndarray:
    """Return the place [z, y, x] in voxels of a point in RAS millimetres."""
    return np.linalg.solve(affine, [*ras_mm, 1])[2::-1]


def ras_at(affine: np.ndarray, zyx: np.ndarray) -> np.ndarray:
    """Return the RAS millimetres of a place in voxels."""
    return affine[:3] @ [*zyx[::-1], 1]


def point_text(ras_mm: np.ndarray) -> str:
    """Return a point as the option `point` takes it: `x y z` in DICOM patient millimetres."""
    return " ".join(str(round(mm)) for mm in ras_mm * [-1, -1, 1])


def diameter_mm(region: Scan) -> float:
    """Return the diameter of a ball with the volume of a region."""
    volume_mm3 = np.count_nonzero(region.voxels) * spacing_zyx_mm(region.affine).prod()
    return float(np.cbrt(6 * volume_mm3 / np.pi))


def centre_of(region: Scan) -> np.ndarray:
    """Return the centre of mass of a region, in RAS millimetres."""
    return ras_at(region.affine, np.argwhere(region.voxels).mean(axis=0))


def inner_point(region: Scan) -> np.ndarray:
    """Return the voxel of a region that is nearest to its centre, in RAS millimetres."""
    voxels = np.argwhere(region.voxels)
    nearest = np.square(voxels - voxels.mean(axis=0)).sum(axis=1).argmin()
    return ras_at(region.affine, voxels[nearest])


def padded_box(
    voxels: np.ndarray, start: np.ndarray, size: np.ndarray, fill: int = 0
) -> np.ndarray:
    """Return a box of the last three axes, filled where it lies beyond them."""
    low, high = (np.clip(side, 0, voxels.shape[-3:]) for side in (start, start + size))
    box = np.full((*voxels.shape[:-3], *size), fill, voxels.dtype)
    if (high > low).all():
        inside: list[Any] = [..., *map(slice, low - start, high - start)]
        source: list[Any] = [..., *map(slice, low, high)]
        box[tuple(inside)] = voxels[tuple(source)]
    return box


def cropped(scan: Scan, start: np.ndarray, size: np.ndarray, fill: int = AIR_HU) -> Scan:
    """Return a box of a scan on its own grid."""
    affine = scan.affine.copy()
    affine[:3, 3] = ras_at(scan.affine, start)
    return replace(scan, voxels=padded_box(scan.voxels, start, size, fill), affine=affine)


def tight(region: Scan) -> Scan:
    """Return the smallest box that holds a region."""
    start, stop = bounding_box(region.voxels)
    return cropped(region, start, stop - start)


def around(
    scan: Scan, ras_mm: np.ndarray, reach_mm: np.ndarray | float, fill: int = AIR_HU
) -> Scan:
    """Return the box that reaches this far along each axis from the voxel at a point."""
    reach = np.ceil(reach_mm / spacing_zyx_mm(scan.affine)).astype(int)
    return cropped(
        scan, np.rint(voxel_at(scan.affine, ras_mm)).astype(int) - reach, 2 * reach + 1, fill
    )


def interpolated(source: Scan, target: Scan, fill: float = 0) -> np.ndarray:
    """Return a scan's values at the voxels of another, by linear interpolation."""
    from scipy import ndimage

    return ndimage.affine_transform(
        source.voxels.T,
        np.linalg.solve(source.affine, target.affine),
        output_shape=target.voxels.shape[::-1],
        output=np.float32,
        order=1,
        mode="grid-constant",
        cval=fill,
    ).T
