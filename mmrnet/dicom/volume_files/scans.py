"""Read the scan in a NIfTI, NRRD or MHA file."""

import re
from pathlib import Path

import numpy as np

from mmrnet.codes import Caution, Message, Reason
from mmrnet.dicom.reading.files import NIFTI_ENDINGS, Source
from mmrnet.dicom.reading.geometry import plane_of
from mmrnet.dicom.reading.hounsfield import AIR_HU, clear_padding, compact, rescale_fault
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.volume_files.formats import VolumeFile, as_image_error, open_volume_file
from mmrnet.dicom.volume_files.geometry import shear_deg, slice_axis, without_shear
from mmrnet.errors import ImageError

PHANTOM_MARK = "mmrnet phantom"
_REMEDY = "Give the DICOM study, or convert it again."


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(NIFTI_ENDINGS)


def describe_volume_file(file: Source) -> Series:
    """Return the file's one series, from its header."""
    try:
        with as_image_error():
            opened = _open_scan(file)
    except ImageError as error:
        return Series(id="1", description=file.name, problem=error.reason)
    axis = slice_axis(opened.affine)
    normal = np.cross(*np.delete(opened.affine[:3, :3], axis, axis=1).T)
    step = float(abs(opened.affine[:3, axis] @ normal) / np.linalg.norm(normal))
    text = opened.fields.get("descrip", "")
    thickness = re.search(r"thickness=(\d+\.?\d*)mm", text)
    shear = shear_deg(opened.affine, opened.shape)
    note = f"The volume's axes are sheared by {shear:.1f}°; it was resampled to right angles."
    return Series(
        id="1",
        description=file.name,
        plane=plane_of(normal),
        slices=opened.shape[axis],
        thickness_mm=(thickness and float(thickness[1])) or step,
        step_mm=step,
        coverage_mm=step * opened.shape[axis],
        phantom=PHANTOM_MARK in text,
        notes=(Message(Caution.RESAMPLED, note),) if shear else (),
    )


def read_volume_file(file: Source) -> tuple[np.ndarray, np.ndarray]:
    """Return HU as [x, y, z], and the affine from voxel to RAS mm. A shear is resampled away."""
    try:
        with as_image_error():
            opened = _open_scan(file)
            values = opened.load(opened.shape[2])[..., 0]
        hu, affine = _as_hu(values, slice_axis(opened.affine)).T, opened.affine
        return without_shear(hu, affine) if shear_deg(affine, hu.shape) else (hu, affine)
    except ImageError as error:
        raise ImageError(f"{file} cannot be read: {error}. {_REMEDY}", error.code) from error


def _open_scan(file: Source) -> VolumeFile:
    opened = open_volume_file(file)
    if opened.layers > 1:
        raise ImageError("its voxels are colours or vectors, not HU", Reason.NOT_CT)
    if opened.geometry_fault:
        fault = f"{opened.geometry_fault}; convert it again from the DICOM study"
        raise ImageError(fault, Reason.GEOMETRY)
    return opened


def _as_hu(values: np.ndarray, axis: int) -> np.ndarray:
    """Check that values [z, y, x] can be HU, and turn their padding into air."""
    if values.dtype.kind == "f":
        np.nan_to_num(values, copy=False, nan=AIR_HU, posinf=np.inf)
    low, high = float(values.min()), float(values.max())
    span = f"its values run from {low:g} to {high:g}"
    if low == 0 and 0 < high <= 255 and (values == 0).mean() > 0.5:
        raise ImageError(f"{span}, so it is a mask and not raw HU", Reason.NOT_CT)
    # A scan holds air or at least fat, and tissue. A window or a mask leaves a narrower range.
    if low > -200 or not -100 < high < 1e6 or (low > -500 and (values == low).mean() > 0.1):
        raise ImageError(f"{span}, so they are not raw HU", Reason.NOT_CT)
    np.maximum(values, AIR_HU, out=values)
    for plane in np.moveaxis(values, 2 - axis, 0):
        clear_padding(plane, np.empty(0))
    if fault := rescale_fault(values):
        raise ImageError(f"its values are not raw HU: {fault}", Reason.NOT_CT)
    return compact(values)
