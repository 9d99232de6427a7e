"""Check and straighten the grid of a volume file. An affine maps voxels [x, y, z] to RAS mm."""

from itertools import product

import numpy as np

from mmrnet.codes import Reason
from mmrnet.dicom.reading import limits
from mmrnet.dicom.reading.hounsfield import AIR_HU
from mmrnet.errors import ImageError

_SAME_PLACE_MM = 1.0
_SAME_AXIS = 2e-3  # A qform's quaternion, in float32, is good to about 1e-3.
_IGNORED_SHEAR_VOXELS = 0.25


def slice_axis(affine: np.ndarray) -> int:
    """Return the voxel axis that runs most nearly from foot to head."""
    return int((np.abs(affine[2, :3]) / spacing_mm(affine)).argmax())


def spacing_mm(affine: np.ndarray) -> np.ndarray:
    return np.linalg.norm(affine[:3, :3], axis=0)


def corners(affine: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return where the eight corner voxels lie, as (8, 3)."""
    indices = np.array(list(product(*((0, side - 1) for side in shape))))
    return indices @ affine[:3, :3].T + affine[:3, 3]


def grid_fault(affine: np.ndarray, shape: tuple[int, ...]) -> str | None:
    """Say why a grid cannot be that of a real scan or of its mask."""
    spacing = spacing_mm(affine)
    if not all(limits.MIN_SPACING_MM <= mm <= limits.MAX_SPACING_MM for mm in spacing):
        return f"its voxels measure {' × '.join(f'{mm:g}' for mm in spacing)} mm"
    if not np.isfinite(affine).all() or abs(np.linalg.det(affine)) < spacing.prod() / 2:
        return "its axes do not span a volume"
    # An array saved alone gets 1 mm and origin 0. Reorienting it moves 0 to another corner.
    has_unit_axes = np.allclose([spacing, np.abs(affine[:3, :3]).max(axis=0)], 1)
    if has_unit_axes and np.abs(corners(affine, shape)).max(axis=1).min() < 1e-3:
        return (
            "it records no spacing or position of its own, only the default geometry of a "
            "library such as nibabel or SimpleITK (1 mm voxels, origin 0)"
        )
    return None


def qform_sform_mismatch(qform: np.ndarray, sform: np.ndarray) -> str | None:
    """Say how a NIfTI file's two affines disagree, beyond the shear that a qform cannot hold."""
    from nibabel import aff2axcodes

    axes = sform[:3, :3] / spacing_mm(sform)
    shear = np.abs(axes.T @ axes - np.eye(3)).max()
    same_axes = spacing_mm(qform - sform) <= (_SAME_AXIS + 1.2 * shear) * spacing_mm(sform)
    if same_axes.all() and np.linalg.norm((qform - sform)[:3, 3]) <= _SAME_PLACE_MM:
        return None

    def described(affine: np.ndarray) -> str:
        sides = " × ".join(f"{mm:.3g}" for mm in spacing_mm(affine))
        origin = ", ".join(f"{mm:.0f}" for mm in affine[:3, 3])
        return f"{''.join(code or '?' for code in aff2axcodes(affine))}, {sides} mm, from {origin}"

    return (
        f"its qform ({described(qform)}) and its sform ({described(sform)}) disagree, "
        "so programs differ on where its voxels lie"
    )


def shear_deg(affine: np.ndarray, shape: tuple[int, ...]) -> float:
    """Return how far the axes are from right angles, or 0 if that moves no voxel noticeably."""
    order, _, to_square = _squared(affine)
    if (np.abs(to_square - np.eye(3)) @ (np.take(shape, order) - 1)).max() <= _IGNORED_SHEAR_VOXELS:
        return 0.0
    axes = affine[:3, :3] / spacing_mm(affine)
    return float(np.degrees(np.arcsin(np.abs(axes.T @ axes - np.eye(3)).max())))


def without_shear(hu: np.ndarray, affine: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shift each slice of HU [x, y, z] onto a grid with right angles. Return it and its affine.

    As with a tilted DICOM series, the slices keep their planes, and what none covers is air.
    """
    import cv2

    order, axes, to_square = _squared(affine)
    hu = hu.transpose(order)
    places = corners(np.pad(to_square, (0, 1)), hu.shape)
    start = np.floor(places.min(axis=0) + 1e-3)
    width, height, depth = (np.ceil(places.max(axis=0) - start - 1e-3).astype(int) + 1).tolist()
    if too_large := limits.size_problem((width, height, depth)):
        raise ImageError(too_large, Reason.TOO_LARGE)
    result = np.empty((depth, height, width), hu.dtype)
    for z, plane in enumerate(hu.T):
        move = np.column_stack([to_square[:2, :2], z * to_square[:2, 2] - start[:2]])
        moved = cv2.warpAffine(
            np.ascontiguousarray(plane, np.float32), move, (width, height), borderValue=(AIR_HU,)
        )
        result[z] = np.maximum(np.rint(moved) if hu.dtype.kind == "i" else moved, AIR_HU)
    square = affine.copy()
    square[:3, :3] = axes
    square[:3, 3] += axes @ start
    return result.T, square


def _squared(affine: np.ndarray) -> tuple[list[int], np.ndarray, np.ndarray]:
    """Return the axes' order, slices last; axes at right angles; and the map onto their voxels."""
    last = slice_axis(affine)
    order = [axis for axis in range(3) if axis != last] + [last]
    directions, steps = np.linalg.qr(affine[:3, order])
    return order, directions * np.diag(steps), steps / np.diag(steps)[:, None]
