"""Read NIfTI, NRRD and MHA files, which hold one volume each."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mmrnet.dicom import limits
from mmrnet.dicom.files import Source, brief
from mmrnet.dicom.geometry import LPS_TO_RAS, plane_of
from mmrnet.dicom.hounsfield import AIR_HU, clear_padding, compact, rescale_fault
from mmrnet.dicom.series import Series
from mmrnet.errors import ImageError, RunError
from mmrnet.extras import require

PHANTOM_MARK = "mmrnet phantom"
_NIFTI_ENDINGS = (".nii", ".nii.gz")
_ENDINGS = (*_NIFTI_ENDINGS, ".nrrd", ".nhdr", ".mha", ".mhd")
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # NIfTI's codes for metres and microns.
_REMEDY = "Give the DICOM study, or convert it again."


class _Opened(NamedTuple):
    shape: tuple[int, ...]
    affine: np.ndarray  # From voxel to RAS mm.
    load: Callable[[], np.ndarray]  # Returns [z, y, x].
    phantom: bool = False
    thickness_mm: float | None = None


def is_volume_file(source: Source) -> bool:
    name = source.name.lower()
    return name.endswith(_NIFTI_ENDINGS if source.member else _ENDINGS) and not name.startswith(".")


def is_nifti(path: Path) -> bool:
    return path.name.lower().endswith(_NIFTI_ENDINGS)


def slice_axis(affine: np.ndarray) -> int:
    """Return the voxel axis that runs most nearly from foot to head."""
    return int((np.abs(affine[2, :3]) / np.linalg.norm(affine[:3, :3], axis=0)).argmax())


def describe_volume_file(file: Source) -> Series:
    """Return the file's one series, from its header."""
    try:
        with _as_value_error():
            opened = _open(file)
    except ValueError as error:
        return Series(id="1", description=file.name, problem=str(error))
    axis = slice_axis(opened.affine)
    step = float(np.linalg.norm(opened.affine[:3, axis]))
    return Series(
        id="1",
        description=file.name,
        plane=plane_of(opened.affine[:3, axis]),
        slices=opened.shape[axis],
        thickness_mm=opened.thickness_mm or step,
        step_mm=step,
        coverage_mm=step * opened.shape[axis],
        phantom=opened.phantom,
    )


def read_volume_file(file: Source) -> tuple[np.ndarray, np.ndarray]:
    """Return HU as [x, y, z], and the affine from voxel to RAS mm."""
    try:
        with _as_value_error():
            opened = _open(file)
            values = opened.load()
        return _as_hu(values, slice_axis(opened.affine)).T, opened.affine
    except ValueError as error:
        raise ImageError(f"{file} cannot be read: {error}. {_REMEDY}") from error


@contextmanager
def _as_value_error() -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except RunError as error:  # One stray file of a format that needs an extra stops nothing else.
        raise ValueError(str(error)) from None
    except Exception as error:  # nibabel, ITK and gzip raise errors of many types on damage.
        known = type(error) is ValueError
        raise ValueError(brief(error) if known else f"it is damaged ({brief(error)})") from error


def _open(file: Source) -> _Opened:
    opened = _open_nifti(file) if is_nifti(Path(file.name)) else _open_with_itk(Path(file.path))
    if too_large := limits.size_problem(opened.shape):
        raise ValueError(too_large)
    spacing = np.linalg.norm(opened.affine[:3, :3], axis=0)
    if not all(limits.MIN_SPACING_MM <= mm <= limits.MAX_SPACING_MM for mm in spacing):
        raise ValueError(f"its voxels measure {' × '.join(f'{mm:g}' for mm in spacing)} mm")
    if (
        not np.isfinite(opened.affine).all()
        or abs(np.linalg.det(opened.affine)) < spacing.prod() / 2
    ):
        raise ValueError("its axes do not span a volume")
    return opened


def _three_axes(shape: tuple[int, ...], *, is_scalar: bool) -> tuple[int, ...]:
    if len(shape) < 3 or min(shape) < 1 or any(side != 1 for side in shape[3:]):
        raise ValueError(f"it is {len(shape)}-D ({' × '.join(map(str, shape))}), not one volume")
    if not is_scalar:
        raise ValueError("its voxels are colours or vectors, not HU")
    return shape[:3]


def _open_nifti(file: Source) -> _Opened:
    import nibabel
    from isal import igzip

    @contextmanager
    def open_stream() -> Iterator[Any]:
        with file.open() as stream:
            yield igzip.open(stream) if file.name.lower().endswith(".gz") else stream

    with open_stream() as stream:
        is_version_2 = stream.read(8)[4:] == b"n+2\0"
    kind = nibabel.Nifti2Header if is_version_2 else nibabel.Nifti1Header
    with open_stream() as stream:  # Unchecked, because the checks turn a spacing of 0 into 1.
        header: Any = kind(stream.read(kind.template_dtype.itemsize), check=False)
    if header["magic"].item() not in (b"n+1", b"n+2"):
        raise ValueError("it is not a NIfTI file")
    dtype = header.get_data_dtype()
    shape = _three_axes(header.get_data_shape(), is_scalar=dtype.kind in "iuf")
    if header["sform_code"] > 0:
        affine = header.get_sform()
    elif header["qform_code"] > 0:
        header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
        affine = header.get_qform()
    else:
        raise ValueError("it records no orientation (its qform and sform codes are 0)")
    if np.array_equal(affine, np.eye(4)) and not header["xyzt_units"]:
        raise ValueError("it records no spacing or orientation (an identity matrix without units)")
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)

    def load() -> np.ndarray:
        values = np.empty(shape[::-1], dtype)
        with open_stream() as stream:
            stream.read(max(header.get_data_offset(), header.single_vox_offset))
            if any(stream.readinto(plane.view(np.uint8)) < plane.nbytes for plane in values):
                raise ValueError("it is cut short")
            stream.read(1)  # The gzip checksum is tested on reaching the end.
        slope, intercept = header.get_slope_inter()
        if slope in (None, 1) and not intercept:
            return values
        return values.astype(np.float32) * np.float32(slope) + np.float32(intercept or 0)

    text = header["descrip"].item().decode("latin-1")
    thickness = re.search(r"thickness=(\d+\.?\d*)mm", text)
    return _Opened(shape, affine, load, PHANTOM_MARK in text, thickness and float(thickness[1]))


def _open_with_itk(path: Path) -> _Opened:
    itk = require("SimpleITK", extra="nrrd", purpose=f"Reading {path.name}")
    # ITK supplies a spacing of 1 and an orientation where the file has none.
    with path.open("rb") as file:
        text = file.read(65_536)
    if text.startswith(b"NRRD"):
        needed = [rb"space directions:", rb"space: *(left|right|LP|RA|LA)"]
    else:
        needed = [rb"Element(Spacing|Size) *=", rb"(TransformMatrix|Orientation|Rotation) *="]
    reader = itk.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    shape = _three_axes(reader.GetSize(), is_scalar=reader.GetNumberOfComponents() == 1)
    if not all(re.search(b"(?mi)^" + field, text) for field in needed):
        raise ValueError("it records no spacing or no anatomical orientation")
    axes = reader.GetDimension()
    affine = np.eye(4)
    affine[:3, :3] = (np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing())[:3, :3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    return _Opened(
        shape,
        LPS_TO_RAS @ affine,
        lambda: itk.GetArrayFromImage(reader.Execute()).reshape(shape[::-1]),
    )


def _as_hu(values: np.ndarray, axis: int) -> np.ndarray:
    """Check that values [z, y, x] can be HU, and turn their padding into air."""
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if values.dtype.kind == "f":
        np.nan_to_num(values, copy=False, nan=AIR_HU, posinf=np.inf)
    low, high = float(values.min()), float(values.max())
    if low == 0 and 0 < high <= 255 and (values == 0).mean() > 0.5:
        raise ValueError(f"its values run from 0 to {high:g}, so it is a mask and not raw HU")
    # A scan holds air or at least fat, and tissue. A window or a mask leaves a narrower range.
    if low > -200 or not -100 < high < 1e6 or (low > -500 and (values == low).mean() > 0.1):
        raise ValueError(f"its values run from {low:g} to {high:g}, so they are not raw HU")
    np.maximum(values, AIR_HU, out=values)
    for plane in np.moveaxis(values, 2 - axis, 0):
        clear_padding(plane, np.empty(0))
    if fault := rescale_fault(values):
        raise ValueError(f"its values are not raw HU: {fault}")
    return compact(values)
