import nibabel
import numpy as np
import pytest
from nibabel.processing import resample_from_to
from scipy import ndimage

from mmrnet.ct.heatmap import write_heat_nifti
from mmrnet.ct.preprocessor import VolumeGeometry
from mmrnet.model.cases import Preprocessed


@pytest.mark.parametrize("seed", range(8))
def test_the_heat_lands_where_nibabel_resamples_it_in_any_orientation(seed, tmp_path):
    rng = np.random.default_rng(seed)
    heat_zyx = ndimage.gaussian_filter(rng.random((9, 12, 14), np.float32), 1)
    to_mm = np.diag([-3.0, -3, 5, 1])
    source_to_mm = np.eye(4)
    source_to_mm[:3, :3] = np.eye(3)[rng.permutation(3)] * rng.choice([-2, -1.3, 1.5, 4], 3)
    shape = rng.integers(20, 40, 3)
    source_to_mm[:3, 3] = [-20, -17, 20] - source_to_mm[:3, :3] @ shape / 2
    geometry = VolumeGeometry(to_mm, source_to_mm, shape)
    write_heat_nifti(
        heat_zyx, Preprocessed(pixels=heat_zyx, geometry=geometry, source=""), tmp_path / "a.nii"
    )
    heat = nibabel.Nifti1Image(100 * heat_zyx.T, to_mm)
    expected = resample_from_to(heat, (shape, source_to_mm), order=1, mode="grid-constant")
    assert expected.get_fdata().max() > 50
    assert nibabel.load(tmp_path / "a.nii").get_fdata() == pytest.approx(
        expected.get_fdata(), abs=2
    )
