"""Reading a further contrast phase of a study, and laying it over the crop of the main one."""

from dataclasses import replace

import numpy as np

from mmrnet.ct.recipe import CtConfig
from mmrnet.ct.slices import spacing_zyx_mm
from mmrnet.ct.steps import AIR_HU, Scan
from mmrnet.ct.tumour import grids
from mmrnet.dicom import SelectionRules, Study, Volume, read_ct
from mmrnet.errors import ImageError

# Breathing moves a tumour between two phases, by up to about this much.
MAX_SHIFT_MM = 20
# Gas, fat and soft tissue differ in this range, and contrast medium changes little in it.
_ANATOMY_HU = (-200, 30)


def read_phases(study: Study, main: Volume, config: CtConfig) -> list[Scan | None]:
    """Return each further phase, or None where the study has none in the main series' space."""
    return [_read_phase(study, main, config.selection, one) for one in config.tumour.phases]


def _read_phase(study: Study, main: Volume, rules: SelectionRules, phase: str) -> Scan | None:
    try:
        volume = read_ct(study, rules=rules.model_copy(update={"phase": phase}))
    except ImageError:
        return None
    if not (volume.choice and main.choice) or volume.facts.get("phase") != phase:
        return None
    own, other = volume.choice.series, main.choice.series
    if own.id == other.id or own.frame_of_reference != other.frame_of_reference:
        return None
    return Scan(voxels=volume.hu.T, affine=volume.affine, name=volume.series)


def aligned(phase: Scan, crop: Scan, outline: np.ndarray) -> np.ndarray | None:
    """Return a phase on the crop's grid, shifted by the whole voxels that match the anatomy best.

    The answer is None if the phase does not cover the tumour's outline.
    """
    from scipy.signal import correlate

    size = np.array(crop.voxels.shape)
    margin = np.ceil(MAX_SHIFT_MM / spacing_zyx_mm(crop.affine)).astype(int)
    wide = grids.interpolated(phase, grids.cropped(crop, -margin, size + 2 * margin), fill=np.nan)
    # Only where both were scanned: the mean squared difference at each shift.
    fixed, moving = crop.voxels.clip(*_ANATOMY_HU).astype(float), wide.clip(*_ANATOMY_HU)
    in_fixed, in_moving = (crop.voxels > AIR_HU).astype(float), np.isfinite(wide).astype(float)
    fixed, moving = fixed * in_fixed, np.nan_to_num(moving).astype(float)
    pairs = [(in_moving, in_fixed), (moving**2, in_fixed), (in_moving, fixed**2), (moving, fixed)]
    count, first, second, products = (correlate(*pair, "valid", "fft") for pair in pairs)
    error = np.where(
        count > in_fixed.sum() / 2, (first + second - 2 * products) / count.clip(1), np.inf
    )
    start = np.array(np.unravel_index(error.argmin(), error.shape))
    hu = grids.cropped(replace(crop, voxels=wide), start, size).voxels
    is_covered = np.isfinite(error.min()) and np.isfinite(hu[outline]).all()
    return np.nan_to_num(hu, nan=AIR_HU) if is_covered else None
