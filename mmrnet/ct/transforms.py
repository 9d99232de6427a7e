"""MONAI transforms from a CT study to three views.

Each takes and gives a channel-first `MetaTensor` (1, x, y, z) whose affine maps voxels to RAS
millimetres, so they mix with MONAI's own. Ours work slice by slice on the memory as DICOM lays it
out, which spares the float32 copies of the whole volume that general transforms make.
"""

import os
from collections.abc import Hashable, Mapping
from typing import Any, Literal

import cv2
import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import Compose, MapTransform, Transform
from nibabel import orientations
from scipy import ndimage

from mmrnet.core.modality import Bag
from mmrnet.ct.body import body_mask, body_measures
from mmrnet.ct.mask_files import read_mask
from mmrnet.ct.recipe import CtConfig
from mmrnet.ct.slices import AXES, even_indices, resized, spacing_zyx_mm, take_slices
from mmrnet.dicom import SelectionRules, Study, Volume, read_ct
from mmrnet.errors import ImageError

__all__ = [
    "CropToBody",
    "CropToMask",
    "LoadCT",
    "LoadCTd",
    "OrientLPS",
    "Shrink",
    "SliceViews",
    "Window",
    "preparation",
]

AIR_HU = -1024
MIN_SLICES = 4


class LoadCT(Transform):
    """Read the diagnostic series of a study, or a NIfTI, NRRD or MHA file, in HU.

    The result's `meta` holds `series`, `warnings` (one a line), `facts`, `phantom` and
    `enhanced`. What cannot be read rightly raises `ImageError`. `dtype=None` keeps the stored
    type, which is usually int16.
    """

    def __init__(
        self,
        rules: SelectionRules | None = None,
        *,
        series: str | None = None,
        dtype: torch.dtype | None = torch.float32,
    ) -> None:
        self.rules, self.series, self.dtype = rules or SelectionRules(), series, dtype

    def __call__(self, data: str | os.PathLike[str] | Study) -> MetaTensor:
        source = data if isinstance(data, Study) else os.fspath(data)
        name = data.path if isinstance(data, Study) else source
        return loaded(read_ct(source, rules=self.rules, series=self.series), str(name), self.dtype)


class LoadCTd(MapTransform):
    """`LoadCT` for the named keys of a dictionary. Other arguments are passed on to it."""

    def __init__(self, keys: KeysCollection, allow_missing_keys: bool = False, **options: Any):
        super().__init__(keys, allow_missing_keys)
        self.load = LoadCT(**options)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: self.load(data[key]) for key in self.key_iterator(data)}}


class OrientLPS(Transform):
    """Flip and swap axes to run left, back and up. Most DICOM series do, and are not copied."""

    def __call__(self, data: MetaTensor) -> MetaTensor:
        # NIfTI holds an affine in float32. Rounding alike keeps a converted study identical.
        affine = data.affine.numpy().astype(np.float32).astype(float)
        turn = orientations.ornt_transform(
            orientations.io_orientation(affine), orientations.axcodes2ornt("LPS")
        )
        voxels = orientations.apply_orientation(_zyx(data).T, turn)
        affine = affine @ orientations.inv_ornt_aff(turn, data.shape[1:])
        return as_meta_tensor(np.ascontiguousarray(voxels.T), affine, data.meta)


class CropToBody(Transform):
    """Crop an LPS volume in HU to the body, and turn what lies outside it into air."""

    def __call__(self, data: MetaTensor) -> MetaTensor:
        hu, name = _zyx(data), data.meta.get("filename_or_obj", "The volume")
        if min(hu.shape) < MIN_SLICES:
            raise ImageError(f"{name} has only {min(hu.shape)} slice(s). Give the whole series.")
        spacing = spacing_zyx_mm(data.affine.numpy())
        mask = body_mask(hu, spacing)
        if not mask.any():
            raise ImageError(
                f"{name} shows no body. Check that it is a CT of a patient, in Hounsfield units."
            )
        scale = np.divide(hu.shape, mask.shape)
        filled = [np.flatnonzero(mask.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
        start = np.floor([indices[0] for indices in filled] * scale).astype(int)
        stop = np.ceil([indices[-1] + 1 for indices in filled] * scale).astype(int)
        z, y, x = map(slice, start, stop)
        body = np.full(hu[z, y, x].shape, AIR_HU, hu.dtype)
        for target, plane, coarse in zip(body, hu[z], mask[z], strict=True):
            inside = cv2.resize(coarse, plane.shape[::-1], interpolation=cv2.INTER_LINEAR)
            np.copyto(target, plane[y, x], where=inside[y, x].view(bool))
        affine = data.affine.numpy().copy()
        affine[:, 3] = affine @ [*start[::-1], 1]
        measures = body_measures(hu, mask, spacing)
        return as_meta_tensor(body, affine, {**data.meta, "measures": measures})


class CropToMask(Transform):
    """Crop a volume in HU to a mask in NIfTI, NRRD or MHA, and turn what lies outside it into air.

    The mask may be on any grid: it is placed by its own affine. If it has several labels,
    `segment` gives the number or name of one.
    """

    def __init__(self, mask: str | os.PathLike[str], segment: str | int | None = None) -> None:
        self.mask, self.segment = mask, segment

    def __call__(self, data: MetaTensor) -> MetaTensor:
        affine = data.affine.numpy().copy()
        inside = read_mask(self.mask, self.segment).on_scan(_zyx(data).T, affine).T
        (box,) = ndimage.find_objects(inside.view(np.uint8))
        affine[:, 3] = affine @ [*(side.start for side in reversed(box)), 1]
        return as_meta_tensor(np.where(inside[box], _zyx(data)[box], AIR_HU), affine, data.meta)


class Window(Transform):
    """Map HU from `low_hu` to `high_hu` onto uint8."""

    def __init__(self, low_hu: float, high_hu: float) -> None:
        self.low_hu, self.gain = low_hu, 255 / (high_hu - low_hu)

    def __call__(self, data: MetaTensor) -> MetaTensor:
        hu = _zyx(data)
        grey = np.empty(hu.shape, np.uint8)
        for target, plane in zip(grey, hu, strict=True):
            # OpenCV rounds and saturates in the same pass.
            offset = -self.low_hu * self.gain
            cv2.addWeighted(plane, self.gain, plane, 0, offset, target, cv2.CV_8U)
        return as_meta_tensor(grey, data.affine.numpy(), data.meta)


class Shrink(Transform):
    """Average a volume down until its wider in-plane side has at most `image_px` voxels.

    No axis keeps a finer spacing than that gives, and none is enlarged.
    """

    def __init__(self, image_px: int) -> None:
        self.image_px = image_px

    def __call__(self, data: MetaTensor) -> MetaTensor:
        voxels = _zyx(data)
        extent_mm = spacing_zyx_mm(data.affine.numpy()) * voxels.shape
        wanted = np.rint(extent_mm / extent_mm[1:].max() * self.image_px)
        depth, height, width = shape = np.clip(wanted, 1, voxels.shape).astype(int)
        planes = np.stack([resized(plane, height, width) for plane in voxels])
        shrunk = resized(planes.reshape(len(planes), -1), depth, height * width).reshape(shape)
        factor = (voxels.shape / shape)[::-1]
        to_source = np.diag([*factor, 1.0])
        to_source[:3, 3] = (factor - 1) / 2
        return as_meta_tensor(shrunk, data.affine.numpy() @ to_source, data.meta)


class SliceViews(Transform):
    """Cut evenly spaced axial, coronal and sagittal images from a windowed LPS volume.

    Gives a `Bag` for each view, whose positions are the slices' indices along that axis.
    """

    def __init__(self, slices_per_axis: int | Literal["all"], image_px: int) -> None:
        self.slices_per_axis, self.image_px = slices_per_axis, image_px

    def __call__(self, data: MetaTensor) -> dict[str, Bag]:
        voxels, affine = _zyx(data), data.affine.numpy()
        bags = {}
        for view, axis in AXES.items():
            indices = even_indices(voxels.shape[axis], self.slices_per_axis)
            images = take_slices(voxels, affine, view, indices, self.image_px)
            bags[view] = Bag(images=images, positions=indices)
        return bags


def preparation(
    config: CtConfig,
    *,
    series: str | None = None,
    mask: str | None = None,
    segment: str | int | None = None,
) -> Compose:
    """Return the path from a study to the volume that training and prediction both slice."""
    return Compose(
        [
            LoadCT(config.selection, series=series, dtype=None),
            OrientLPS(),
            CropToMask(mask, segment) if mask else CropToBody(),
            Window(*config.window_hu),
            Shrink(config.image_px),
        ]
    )


def loaded(volume: Volume, name: str, dtype: torch.dtype | None = None) -> MetaTensor:
    """Return what `LoadCT` gives for a volume that has been read."""
    chosen = volume.choice and volume.choice.series
    meta = {
        "filename_or_obj": name,
        "original_channel_dim": 0,
        "series": volume.series,
        "warnings": "\n".join(volume.warnings),
        "facts": dict(volume.facts),
        "phantom": volume.phantom,
        "enhanced": volume.enhanced,
        "identifiers": {"series": chosen.id, "series_uid": chosen.uid} if chosen else {},
        "original_affine": volume.affine,
        "spatial_shape": np.array(volume.hu.shape),
    }
    voxels = volume.hu
    if min(voxels.strides) < 0 or not voxels.flags.writeable:  # torch cannot wrap those.
        voxels = voxels.copy(order="F")
    hu = torch.from_numpy(voxels)[None]
    return MetaTensor(hu.to(dtype or hu.dtype), torch.tensor(volume.affine), meta)


def as_meta_tensor(
    voxels_zyx: np.ndarray, affine: np.ndarray, meta: Mapping[str, Any] | None = None
) -> MetaTensor:
    """Wrap an array [z, y, x] without copying it."""
    others = {key: value for key, value in (meta or {}).items() if key != "affine"}
    return MetaTensor(torch.from_numpy(voxels_zyx.T)[None], torch.tensor(affine), others)


def _zyx(data: MetaTensor) -> np.ndarray:
    return data.as_tensor().numpy()[0].T
