"""The steps from a CT volume to the one that the networks' images are cut from.

Training, prediction and the MONAI transforms all run the list that `steps` returns. The steps need
no torch, so a worker process starts quickly. They work slice by slice on the memory as DICOM lays
it out, which spares the float32 copies of the whole volume that general transforms make.
"""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import cv2
import numpy as np
from nibabel import orientations

from mmrnet.codes import Reason
from mmrnet.ct.body import body_mask, body_measures
from mmrnet.ct.recipe import CtConfig
from mmrnet.ct.slices import resized, spacing_zyx_mm
from mmrnet.dicom.annotations.mask_files import read_mask
from mmrnet.dicom.annotations.masks import Mask, bounding_box
from mmrnet.errors import ImageError

AIR_HU = -1024
MIN_SLICES = 4


@dataclass(frozen=True, kw_only=True)
class Scan:
    """Voxels [z, y, x], and the affine that maps [x, y, z] to RAS millimetres.

    `name` is for messages, and `measures` are those of the body, for the domain gate.
    """

    voxels: np.ndarray
    affine: np.ndarray
    name: str
    measures: Mapping[str, float] = field(default_factory=dict)


Step = Callable[[Scan], Scan]


def steps(
    config: CtConfig,
    mask: Mask | str | os.PathLike[str] | None = None,
    segment: str | int | None = None,
) -> list[Step]:
    """Return the steps of a recipe, in order."""
    low_hu, high_hu = config.window_hu
    return [
        orient_lps,
        partial(crop_to_mask, mask=mask, segment=segment) if mask else crop_to_body,
        partial(window, low_hu=low_hu, high_hu=high_hu),
        partial(shrink, image_px=config.image_px),
    ]


def orient_lps(scan: Scan) -> Scan:
    """Flip and swap axes to run left, back and up. Most DICOM series do, and are not copied."""
    # NIfTI holds an affine in float32. Rounding alike keeps a converted study identical.
    affine = scan.affine.astype(np.float32).astype(float)
    turn = orientations.ornt_transform(
        orientations.io_orientation(affine), orientations.axcodes2ornt("LPS")
    )
    voxels = orientations.apply_orientation(scan.voxels.T, turn)
    affine = affine @ orientations.inv_ornt_aff(turn, scan.voxels.T.shape)
    return replace(scan, voxels=np.ascontiguousarray(voxels.T), affine=affine)


def crop_to_body(scan: Scan) -> Scan:
    """Crop an LPS volume in HU to the body, and turn what lies outside it into air."""
    hu, name = scan.voxels, scan.name
    if min(hu.shape) < MIN_SLICES:
        raise ImageError(
            f"{name} has only {min(hu.shape)} slice(s). Give the whole series.", Reason.INCOMPLETE
        )
    spacing = spacing_zyx_mm(scan.affine)
    mask = body_mask(hu, spacing)
    if not mask.any():
        raise ImageError(
            f"{name} shows no body. Check that it is a CT of a patient, in Hounsfield units.",
            Reason.NO_BODY,
        )
    scale = np.divide(hu.shape, mask.shape)
    first, last = bounding_box(mask)
    start, stop = np.floor(first * scale).astype(int), np.ceil(last * scale).astype(int)
    z, y, x = map(slice, start, stop)
    body = np.full(hu[z, y, x].shape, AIR_HU, hu.dtype)
    for target, plane, coarse in zip(body, hu[z], mask[z], strict=True):
        inside = cv2.resize(coarse, plane.shape[::-1], interpolation=cv2.INTER_LINEAR)
        np.copyto(target, plane[y, x], where=inside[y, x].view(bool))
    affine = scan.affine.copy()
    affine[:, 3] = affine @ [*start[::-1], 1]
    return replace(scan, voxels=body, affine=affine, measures=body_measures(hu, mask, spacing))


def crop_to_mask(
    scan: Scan, *, mask: Mask | str | os.PathLike[str], segment: str | int | None
) -> Scan:
    """Crop a volume in HU to a mask, and turn what lies outside it into air."""
    from scipy import ndimage

    mask = mask if isinstance(mask, Mask) else read_mask(mask, segment, scan.affine)
    inside = mask.on_scan(scan.voxels.T, scan.affine).T
    (box,) = ndimage.find_objects(inside.view(np.uint8))
    affine = scan.affine.copy()
    affine[:, 3] = affine @ [*(side.start for side in reversed(box)), 1]
    return replace(scan, voxels=np.where(inside[box], scan.voxels[box], AIR_HU), affine=affine)


def window(scan: Scan, *, low_hu: float, high_hu: float) -> Scan:
    """Map HU from `low_hu` to `high_hu` onto uint8."""
    gain, grey = 255 / (high_hu - low_hu), np.empty(scan.voxels.shape, np.uint8)
    for target, plane in zip(grey, scan.voxels, strict=True):
        # OpenCV rounds and saturates in the same pass.
        cv2.addWeighted(plane, gain, plane, 0, -low_hu * gain, target, cv2.CV_8U)
    return replace(scan, voxels=grey)


def shrink(scan: Scan, *, image_px: int) -> Scan:
    """Average a volume down until its wider in-plane side has at most `image_px` voxels.

    No axis keeps a finer spacing than that gives, and none is enlarged.
    """
    extent_mm = spacing_zyx_mm(scan.affine) * scan.voxels.shape
    wanted = np.rint(extent_mm / extent_mm[1:].max() * image_px)
    return resize(scan, np.clip(wanted, 1, scan.voxels.shape).astype(int))


def resize(scan: Scan, shape: np.ndarray) -> Scan:
    """Bring a volume to another shape [z, y, x] over the same extent."""
    depth, height, width = shape
    planes = np.stack([resized(plane, height, width) for plane in scan.voxels])
    shrunk = resized(planes.reshape(len(planes), -1), depth, height * width).reshape(shape)
    factor = (scan.voxels.shape / shape)[::-1]
    to_source = np.diag([*factor, 1.0])
    to_source[:3, 3] = (factor - 1) / 2
    return replace(scan, voxels=shrunk, affine=scan.affine @ to_source)
