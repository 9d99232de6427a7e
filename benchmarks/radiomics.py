"""Set our radiomic features of a tumour beside those of mirp, for values and for speed.

    python benchmarks/radiomics.py CT MASK [--voxel-mm 2]

CT is a study or a volume file, and MASK a NIfTI file on the same grid. mmrnet does not depend on
mirp: `pip install mirp==2.7.0` in an environment that you can discard.
"""

import argparse
import time
from math import ceil

import nibabel
import numpy as np
import pandas as pd
from mirp import extract_features
from mirp._features.feature_generator import generate_features
from mirp._images.ct_image import CTImage
from mirp._masks.base_mask import BaseMask
from mirp.settings.generic import SettingsClass
from scipy.ndimage import find_objects

from mmrnet.ct.radiomics import IBSI_CODES, radiomics
from mmrnet.dicom import read_ct

LOW_HU, HIGH_HU = RANGE_HU = -160, 240


def load(ct: str, mask: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the HU, the mask and the spacing, in the order z, y, x."""
    volume = read_ct(ct)
    scan = nibabel.as_closest_canonical(nibabel.Nifti1Image(volume.hu, volume.affine))
    outline = nibabel.as_closest_canonical(nibabel.load(mask))
    if scan.shape != outline.shape or not np.allclose(scan.affine, outline.affine, atol=0.01):
        raise SystemExit(f"{mask} is not on the grid of {ct}.")
    spacing = np.array(scan.header.get_zooms()[::-1], float)
    return np.asarray(scan.dataobj).T, np.asarray(outline.dataobj).T > 0, spacing


def centred(hu: np.ndarray, inside: np.ndarray, zooms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut out the tumour's box, and pad it so that both programs resample at the same points.

    mirp centres its new grid on the volume and we on the tumour's box. The two coincide if both
    have an even number of points along an axis, or both an odd number.
    """
    (box,) = find_objects(inside.astype(np.uint8))
    margins = [
        [next(m for m in range(5, 50) if (ceil((n + 2 * m) * zoom) - ceil(n * zoom)) % 2 == 0)] * 2
        for n, zoom in zip(hu[box].shape, zooms, strict=True)
    ]
    return np.pad(hu[box], margins, mode="edge"), np.pad(inside[box], margins)


def with_mirp(
    hu: np.ndarray, inside: np.ndarray, spacing: np.ndarray, voxel_mm: float
) -> dict[str, float]:
    """Return mirp's features of the same families under our settings, by their IBSI codes."""
    settings = SettingsClass(
        new_spacing=voxel_mm,
        spline_order=1,
        anti_aliasing=False,
        resegmentation_intensity_range=[float(LOW_HU), float(HIGH_HU)],
        base_discretisation_method="fixed_bin_size",
        base_discretisation_bin_width=(HIGH_HU - LOW_HU) / 32,
        base_feature_families=["morph", "stat", "ih", "glcm", "glrlm", "glszm", "ngtdm"],
        glcm_spatial_method="3d_volume_merge",
        glrlm_spatial_method="3d_volume_merge",
    )
    grid = {
        "image_origin": (0.0, 0.0, 0.0),
        "image_orientation": np.eye(3),
        "image_spacing": tuple(spacing),
        "image_dimensions": hu.shape,
        "sample_name": "scan",
    }
    image = CTImage(image_data=hu.astype(float), image_modality="ct", **grid)
    mask = BaseMask(roi_name="tumour", image_data=inside, image_modality="generic_mask", **grid)
    (table,) = extract_features(image=image, mask=mask, settings=settings)
    found = {}
    for feature in generate_features(settings.feature_extr):
        feature.create_table_name()
        if feature.table_name in table:
            found[feature.ibsi_id[:4]] = table[feature.table_name].item()
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ct")
    parser.add_argument("mask")
    parser.add_argument("--voxel-mm", type=float, default=2)
    options = parser.parse_args()
    hu, inside, spacing = load(options.ct, options.mask)
    hu, inside = centred(hu, inside, spacing / options.voxel_mm)
    started = time.process_time()
    theirs = with_mirp(hu, inside, spacing, options.voxel_mm)
    between = time.process_time()
    ours = radiomics(hu, inside, spacing, voxel_mm=options.voxel_mm, range_hu=RANGE_HU)
    ended = time.process_time()

    rows = {n: (ours[n], theirs[IBSI_CODES[n]]) for n in ours if n.startswith("tumour")}
    table = pd.DataFrame(rows, index=["mmrnet", "mirp"]).T
    table["relative difference"] = (table["mmrnet"] / table["mirp"] - 1).abs()
    print(table.to_string(float_format="{:.5g}".format))
    print(f"mirp: {len(theirs)} features of the tumour in {between - started:.2f} CPU seconds")
    print(f"mmrnet: {len(ours)} of the tumour, rim and core in {ended - between:.2f} CPU seconds")
