"""From a crop around a tumour to its features: resampling, regions, filters and grey levels."""

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from mmrnet.ct.radiomics import intensity, morphology, texture
from mmrnet.ct.radiomics.names import IBSI_CODES, REGIONS

GREY_LEVELS = 32
# The margin that is taken off to leave the core, as a share of the depth of the deepest voxel.
CORE_MARGIN = 1 / 3
GAUSSIAN_SIGMA_VOXELS = 1
LAPLACIAN_SIGMA_VOXELS = 2
_OF_GREY_LEVELS = {
    "histogram": intensity.histogram,
    "glcm": texture.glcm,
    "glrlm": texture.glrlm,
    "glszm": texture.glszm,
    "ngtdm": texture.ngtdm,
}


def radiomics(
    hu_zyx: np.ndarray,
    inside_zyx: np.ndarray,
    spacing_zyx_mm: ArrayLike,
    *,
    voxel_mm: float,
    range_hu: tuple[float, float],
    rim_mm: float = 5,
) -> dict[str, float]:
    """Return the features of a tumour, its rim and its core, named and ordered as in `IBSI_CODES`.

    Parameters
    ----------
    hu_zyx, inside_zyx
        A volume that holds the tumour and its rim, and the tumour's mask on the same grid.
    spacing_zyx_mm
        The distance between that grid's voxels along each axis.
    voxel_mm
        The side of the cubic voxels to which both are resampled.
    range_hu
        Voxels outside this range count for the shape only. It is cut into 32 grey levels.
    rim_mm
        How far the rim reaches beyond the tumour.

    Raises
    ------
    ValueError
        If the mask is empty or on another grid, or if a length or the range is not positive.
    """
    spacing, (low, high) = np.asarray(spacing_zyx_mm, float), range_hu
    if hu_zyx.ndim != 3 or inside_zyx.shape != hu_zyx.shape or not inside_zyx.any():
        raise ValueError(
            f"need a 3D volume and a mask of its shape that is not empty, got {hu_zyx.shape} and "
            f"{np.count_nonzero(inside_zyx)} voxels in {inside_zyx.shape}"
        )
    if spacing.shape != (3,) or not np.min([*spacing, voxel_mm, rim_mm, high - low]) > 0:
        raise ValueError(
            "need three positive spacings, a positive voxel_mm and rim_mm, and a rising range_hu, "
            f"got {spacing.tolist()}, {voxel_mm}, {rim_mm} and {range_hu}"
        )
    hu, tumour = _resample(hu_zyx, inside_zyx != 0, voxel_mm / spacing, int(rim_mm / voxel_mm))
    if not np.isfinite(hu).all():
        raise ValueError("need finite HU in and around the tumour, got NaN or infinity")
    in_range, hu = (low <= hu) & (hu <= high), hu.clip(low, high)
    levels = np.minimum((hu - low) * GREY_LEVELS // (high - low) + 1, GREY_LEVELS).astype(np.uint8)

    def resegmented(region: np.ndarray) -> np.ndarray:
        return kept if (kept := region & in_range).any() else region

    rim = ~tumour & (ndimage.distance_transform_edt(~tumour) <= rim_mm / voxel_mm)
    rim = resegmented(rim if rim.any() else tumour)
    box = _box(tumour)
    depth = ndimage.distance_transform_edt(np.pad(tumour[box], 1))[1:-1, 1:-1, 1:-1]
    core = np.zeros_like(tumour)
    core[box] = depth > CORE_MARGIN * depth.max()
    core, tissue = resegmented(core), resegmented(tumour)

    # The filters must not smear fat or gas into the core, so all else takes the core's median.
    median = np.median(hu[core])
    centred = np.where(tissue | core, hu - median, 0)[box]
    gaussian = ndimage.gaussian_filter(centred, GAUSSIAN_SIGMA_VOXELS, mode="constant") + median
    laplacian = ndimage.gaussian_laplace(centred, LAPLACIAN_SIGMA_VOXELS, mode="constant")

    found = {
        "tumour_shape": morphology.shape(tumour[box], voxel_mm),
        "core_gaussian_intensity": intensity.statistics(gaussian[core[box]]),
        "core_laplacian_intensity": intensity.statistics(laplacian[core[box]]),
    }
    for name, region in {"tumour": tissue, "rim": rim, "core": core}.items():
        found[f"{name}_intensity"] = intensity.statistics(hu[region])
        bordered = np.pad((levels * region)[_box(region)], 1)
        for family in _OF_GREY_LEVELS.keys() & REGIONS[name]:
            found[f"{name}_{family}"] = _OF_GREY_LEVELS[family](bordered)
    values = {f"{group}_{name}": found[group][name] for group in found for name in found[group]}
    return {name: float(values[name]) for name in IBSI_CODES}


def _box(region: np.ndarray) -> tuple[slice, ...]:
    return ndimage.find_objects(region.view(np.uint8))[0]


def _resample(
    hu: np.ndarray, inside: np.ndarray, steps: np.ndarray, margin: int
) -> tuple[np.ndarray, np.ndarray]:
    """Interpolate the tumour's box and `margin` new voxels around it, `steps` old voxels apart.

    The new grid is centred on the box, so that the size of the crop has no effect.
    """
    places = []
    for side, step, size in zip(_box(inside), steps, hu.shape, strict=True):
        count = np.ceil(round((side.stop - side.start) / step, 3)) + 2 * margin
        along = (side.start + side.stop - 1) / 2 + step * (np.arange(count) - (count - 1) / 2)
        places.append(along[(along >= -0.5) & (along <= size - 0.5)].clip(0, size - 1))

    def linear(volume: np.ndarray) -> np.ndarray:
        volume = volume[tuple(slice(int(along[0]), int(along[-1]) + 2) for along in places)]
        for along in places:
            share, below = np.modf(along - int(along[0]))
            lower, upper = (volume.take(below.astype(int) + i, 0, mode="clip") for i in (0, 1))
            volume = np.moveaxis(lower, 0, -1) * (1 - share) + np.moveaxis(upper, 0, -1) * share
        return volume

    tumour = linear(inside).round(6) >= 0.5
    if not tumour.any():  # It is thinner than a new voxel, and takes the nearest ones.
        pairs = zip(places, np.nonzero(inside), strict=True)
        tumour[tuple(abs(new - old[:, None]).argmin(axis=1) for new, old in pairs)] = True
    return linear(hu).round(), tumour
