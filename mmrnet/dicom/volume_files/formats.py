"""Open a NIfTI, NRRD or MHA file, whether it holds a scan or a mask."""

import io
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

from mmrnet.codes import Reason
from mmrnet.dicom.reading import limits
from mmrnet.dicom.reading.files import NIFTI_ENDINGS, Source, brief
from mmrnet.dicom.reading.geometry import LPS_TO_RAS
from mmrnet.dicom.volume_files.geometry import grid_fault, qform_sform_mismatch
from mmrnet.errors import ImageError, RunError
from mmrnet.extras import require

_NIFTI_UNITS = {1: "m", 3: "um"}
_NRRD_ENDINGS = (".nrrd", ".nhdr")
_NRRD_SPACES = {
    "right-anterior-superior": "ras",
    "left-anterior-superior": "las",
    "left-posterior-superior": "lps",
}
_SIGNS_TO_RAS = {"ras": (1, 1, 1), "las": (-1, 1, 1), "lps": (-1, -1, 1)}
_NO_GEOMETRY = "it records no spacing or no anatomical orientation"
_MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "mm": 1.0, "": 1.0, "um": 0.001, "microns": 0.001}


@dataclass(frozen=True, kw_only=True, eq=False)
class VolumeFile:
    """A file whose header has been read.

    Attributes
    ----------
    affine
        From voxel [x, y, z] to RAS mm. It means nothing if there is a `geometry_fault`.
    layers
        How many values each voxel has.
    load
        Given a number of slices, returns at least those first ones, as [z, y, x, layer].
    fields
        The header's free text: NIfTI's `descrip`, or the key-value pairs of NRRD and MHA.
    """

    shape: tuple[int, ...]
    affine: np.ndarray
    geometry_fault: str | None
    load: Callable[[int], np.ndarray]
    layers: int = 1
    fields: Mapping[str, str] = field(default_factory=dict)


@contextmanager
def as_image_error() -> Iterator[None]:
    """Turn any failure to open or load a file into an `ImageError` that says what is wrong."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except ImageError:
        raise
    except RunError as error:  # One stray file of a format that needs an extra stops nothing else.
        raise ImageError(str(error), Reason.UNREADABLE) from None
    except Exception as error:  # The libraries raise errors of many types on damage.
        raise ImageError(f"it is damaged ({brief(error)})", Reason.UNREADABLE) from error


def open_volume_file(file: Source) -> VolumeFile:
    if file.name.lower().endswith(NIFTI_ENDINGS):
        opened = _open_nifti(file)
    else:
        opened = _open_nrrd(file) if file.name.lower().endswith(_NRRD_ENDINGS) else _open_mha(file)
    if too_large := limits.size_problem([*opened.shape[:2], opened.shape[2] * opened.layers]):
        raise ImageError(too_large, Reason.TOO_LARGE)
    return opened


def _three_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) < 3 or min(shape) < 1 or any(side != 1 for side in shape[3:]):
        raise ImageError(
            f"it is {len(shape)}-D ({' × '.join(map(str, shape))}), not one volume", Reason.GEOMETRY
        )
    return shape[:3]


def _open_nifti(file: Source) -> VolumeFile:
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
        raise ImageError("it is not a NIfTI file", Reason.UNREADABLE)
    dtype, shape = header.get_data_dtype(), _three_axes(header.get_data_shape())
    if dtype.kind not in "iuf":
        raise ImageError("its voxels are colours or vectors, not single numbers", Reason.NOT_CT)

    def load(slices: int) -> np.ndarray:
        values = np.empty((slices, shape[1], shape[0], 1), dtype)
        with open_stream() as stream:
            stream.read(max(header.get_data_offset(), header.single_vox_offset))
            if any(stream.readinto(plane.view(np.uint8)) < plane.nbytes for plane in values):
                raise ImageError("it is cut short", Reason.UNREADABLE)
            stream.read(1)  # The gzip checksum is tested on reaching the end.
        slope, intercept = header.get_slope_inter()
        if slope in (None, 1) and not intercept:
            return values.astype(dtype.newbyteorder("="), copy=False)
        return values.astype(np.float32) * np.float32(slope) + np.float32(intercept or 0)

    affine, fault = _nifti_geometry(header, shape)
    fields = {"descrip": header["descrip"].item().decode("latin-1")}
    return VolumeFile(shape=shape, affine=affine, geometry_fault=fault, load=load, fields=fields)


def _nifti_geometry(header: Any, shape: tuple[int, ...]) -> tuple[np.ndarray, str | None]:
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    forms = [header.get_qform()] if header["qform_code"] > 0 else []
    forms += [header.get_sform()] if header["sform_code"] > 0 else []
    if not forms:
        return np.eye(4), "it records no orientation (its qform and sform codes are 0)"
    for form in forms:
        form[:3] *= _MM_PER_UNIT[_NIFTI_UNITS.get(int(header["xyzt_units"]) % 8, "mm")]
    fault = grid_fault(forms[-1], shape)
    return forms[-1], fault or (qform_sform_mismatch(*forms) if len(forms) == 2 else None)


def _open_nrrd(file: Source) -> VolumeFile:
    import nrrd

    def read_header(stream: IO[bytes]) -> Any:
        # Given bytes, pynrrd drops the letters of a segment's name that are not ASCII.
        return nrrd.read_header(line.decode(errors="replace") for line in stream)

    with file.open() as stream:
        header = read_header(stream)
    sizes = header["sizes"].tolist()
    directions = np.asarray(header.get("space directions", np.zeros((len(sizes), 3))))
    is_spatial = ~np.isnan(directions).all(axis=1)  # Layers have an axis without a direction.
    shape = _three_axes(tuple(np.compress(is_spatial, sizes).tolist()))

    def load(_: int) -> np.ndarray:
        with file.open() as stream:
            read_header(stream)
            values = nrrd.read_data(header, io.BytesIO(stream.read()), file.path)
        values = values.transpose(np.argsort(is_spatial, kind="stable")).T
        return np.require(
            values.reshape(*shape[::-1], -1), values.dtype.newbyteorder("="), ["C", "W"]
        )

    space = header.get("space", "").lower().removesuffix("-time")
    signs = _SIGNS_TO_RAS.get(_NRRD_SPACES.get(space, space))
    unit, *other_units = {one.lower() for one in header.get("space units", ())[:3]} or {"mm"}
    affine = np.eye(4)
    fault: str | None
    if not signs or "space directions" not in header:
        fault = _NO_GEOMETRY
    elif other_units or unit not in _MM_PER_UNIT:
        fault = f"its unit of length ({', '.join(sorted([unit, *other_units]))}) is not known"
    else:
        affine[:3, :3] = directions[is_spatial][:3, :3].T
        affine[:3, 3] = header.get("space origin", np.zeros(3))[:3]
        affine[:3] *= np.multiply(signs, _MM_PER_UNIT[unit])[:, None]
        fault = grid_fault(affine, shape)
    return VolumeFile(
        shape=shape,
        affine=affine,
        geometry_fault=fault,
        load=load,
        layers=math.prod(np.compress(~is_spatial, sizes).tolist()),
        fields={key: value for key, value in header.items() if isinstance(value, str)},
    )


def _open_mha(file: Source) -> VolumeFile:
    itk = require("SimpleITK", extra="nrrd", purpose=f"Reading {file.name}")
    # ITK supplies a spacing of 1 and an orientation where the file has none.
    with file.open() as stream:
        text = stream.read(65_536).decode("latin-1")
    needed = ["Element(Spacing|Size) *=", "(TransformMatrix|Orientation|Rotation) *="]
    reader = itk.ImageFileReader()
    reader.SetFileName(str(file))
    reader.ReadImageInformation()
    shape, axes = _three_axes(reader.GetSize()), reader.GetDimension()
    affine = np.eye(4)
    affine[:3, :3] = (np.reshape(reader.GetDirection(), (axes, axes)) * reader.GetSpacing())[:3, :3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    has_geometry = all(re.search(f"(?mi)^{line}", text) for line in needed)
    return VolumeFile(
        shape=shape,
        affine=LPS_TO_RAS @ affine,
        geometry_fault=grid_fault(affine, shape) if has_geometry else _NO_GEOMETRY,
        load=lambda _: itk.GetArrayFromImage(reader.Execute()).reshape(*shape[::-1], -1),
        layers=reader.GetNumberOfComponents(),
        fields={key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()},
    )
