"""The preprocessing steps as MONAI transforms.

Each takes and gives a channel-first `MetaTensor` (1, x, y, z) whose affine maps voxels to RAS
millimetres, so they mix with MONAI's own.
"""

import os
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.transforms import Compose, MapTransform, Transform

from mmrnet.ct import steps
from mmrnet.ct.recipe import CtConfig
from mmrnet.ct.slices import slice_views
from mmrnet.dicom import SelectionRules, Study, read_ct
from mmrnet.model.cases import Bag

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
        volume = read_ct(source, rules=self.rules, series=self.series)
        meta = {
            "filename_or_obj": str(name),
            "original_channel_dim": 0,
            "series": volume.series,
            "warnings": "\n".join(volume.warnings),
            "facts": dict(volume.facts),
            "phantom": volume.phantom,
            "enhanced": volume.enhanced,
            "original_affine": volume.affine,
            "spatial_shape": np.array(volume.hu.shape),
        }
        voxels = volume.hu
        if min(voxels.strides) < 0 or not voxels.flags.writeable:  # torch cannot wrap those.
            voxels = voxels.copy(order="F")
        hu = torch.from_numpy(voxels)[None]
        return MetaTensor(hu.to(self.dtype or hu.dtype), torch.tensor(volume.affine), meta)


class LoadCTd(MapTransform):
    """`LoadCT` for the named keys of a dictionary. Other arguments are passed on to it."""

    def __init__(self, keys: KeysCollection, allow_missing_keys: bool = False, **options: Any):
        super().__init__(keys, allow_missing_keys)
        self.load = LoadCT(**options)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        return {**data, **{key: self.load(data[key]) for key in self.key_iterator(data)}}


class _Preprocess(Transform):
    """One of the steps of `steps`."""

    def __init__(self, step: steps.Step) -> None:
        self.step = step

    def __call__(self, data: MetaTensor) -> MetaTensor:
        name = data.meta.get("filename_or_obj", "The volume")
        scan = self.step(steps.Scan(voxels=_zyx(data), affine=data.affine.numpy(), name=name))
        meta = {key: value for key, value in data.meta.items() if key != "affine"}
        meta |= {"measures": scan.measures} if scan.measures else {}
        return MetaTensor(torch.from_numpy(scan.voxels.T)[None], torch.tensor(scan.affine), meta)


class OrientLPS(_Preprocess):
    """Flip and swap axes to run left, back and up."""

    def __init__(self) -> None:
        super().__init__(steps.orient_lps)


class CropToBody(_Preprocess):
    """Crop an LPS volume in HU to the body, and turn what lies outside it into air."""

    def __init__(self) -> None:
        super().__init__(steps.crop_to_body)


class CropToMask(_Preprocess):
    """Crop a volume in HU to the mask in a file, and turn what lies outside it into air.

    The mask may be on any grid: it is placed by its own affine. If it has several labels,
    `segment` gives the number or name of one.
    """

    def __init__(self, mask: str | os.PathLike[str], segment: str | int | None = None) -> None:
        super().__init__(partial(steps.crop_to_mask, mask=mask, segment=segment))


class Window(_Preprocess):
    """Map HU from `low_hu` to `high_hu` onto uint8."""

    def __init__(self, low_hu: float, high_hu: float) -> None:
        super().__init__(partial(steps.window, low_hu=low_hu, high_hu=high_hu))


class Shrink(_Preprocess):
    """Average a volume down until its wider in-plane side has at most `image_px` voxels."""

    def __init__(self, image_px: int) -> None:
        super().__init__(partial(steps.shrink, image_px=image_px))


class SliceViews(Transform):
    """Cut evenly spaced axial, coronal and sagittal images from a windowed LPS volume.

    Gives a `Bag` for each view, whose positions are the slices' indices along that axis.
    """

    def __init__(self, slices_per_axis: int | Literal["all"], image_px: int) -> None:
        self.slices_per_axis, self.image_px = slices_per_axis, image_px

    def __call__(self, data: MetaTensor) -> dict[str, Bag]:
        return slice_views(_zyx(data), data.affine.numpy(), self.slices_per_axis, self.image_px)


def preparation(
    config: CtConfig,
    *,
    series: str | None = None,
    mask: str | None = None,
    segment: str | int | None = None,
) -> Compose:
    """Return the path from a study to the volume that training and prediction both slice.

    Raises
    ------
    ValueError
        For a model of the tumour, whose images depend on its locator and its further phases.
    """
    if config.focus == "tumour":
        raise ValueError(
            "these transforms make the images of the whole body, which a recipe with "
            "ct.focus=tumour does not read. 'mmrnet predict --out' saves the outline that such a "
            "model used, and 'mmrnet inspect --picture' shows its images"
        )
    load = LoadCT(config.selection, series=series, dtype=None)
    return Compose([load, *map(_Preprocess, steps.steps(config, mask, segment))])


def _zyx(data: MetaTensor) -> np.ndarray:
    return data.as_tensor().numpy()[0].T
