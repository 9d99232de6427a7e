import nibabel
import numpy as np
import pytest
import torch
from cohorts import ct
from monai import transforms
from nibabel import orientations

from mmrnet.ct import CtConfig, LoadCT, LoadCTd, SliceViews, preparation
from mmrnet.ct.slices import resized
from mmrnet.errors import ImageError

MARK_RAS_MM = (-50, 30, 40)  # On the patient's left, in front, towards the head.


def body(spacing=(2, 2, 4), *, table=True):
    """An elliptic cylinder of 40 HU, 240 × 160 × 160 mm, with a bright mark, as RAS NIfTI."""
    axes = [
        np.arange(-half, half, step) + step / 2
        for half, step in zip((180, 180, 80), spacing, strict=True)
    ]
    x, y, z = np.meshgrid(*axes, indexing="ij")
    hu = np.where((x / 120) ** 2 + (y / 80) ** 2 < 1, 40, -1000)
    if table:  # Its raised edges reach into the body's bounding box.
        hu[abs(y + 90 - x**2 / 600) < 2.5] = 200
    hu[np.linalg.norm(np.stack([x, y, z], -1) - MARK_RAS_MM, axis=-1) < 15] = 240
    affine = nibabel.affines.from_matvec(np.diag(spacing), [axis[0] for axis in axes])
    return nibabel.Nifti1Image(hu.astype(np.int16), affine)


def preprocessed(image, folder, **config):
    nibabel.save(image, folder / "ct.nii")
    return preparation(CtConfig(**config))(folder / "ct.nii")


def test_the_table_and_the_air_around_the_body_are_removed(tmp_path):
    with_table, without = preprocessed(body(), tmp_path), preprocessed(body(table=False), tmp_path)
    assert torch.equal(with_table, without)
    extent_mm = np.array(with_table.shape[1:]) * with_table.pixdim.numpy()
    assert extent_mm == pytest.approx([246, 166, 160], abs=5)
    assert np.median(with_table.numpy()) == pytest.approx((40 + 160) * 255 / 400, abs=0.5)


@pytest.mark.parametrize("seed", range(6))
def test_any_storage_order_gives_the_same_volume_with_the_mark_in_place(tmp_path, seed):
    rng = np.random.default_rng(seed)
    image = body(rng.choice([1.5, 2, 3], 3))
    turn = np.column_stack([rng.permutation(3), rng.choice([-1, 1], 3)])
    volume = preprocessed(image.as_reoriented(turn), tmp_path, image_px=64)
    assert torch.equal(volume, preprocessed(image, tmp_path, image_px=64))
    assert orientations.aff2axcodes(volume.affine.numpy()) == tuple("LPS")
    centre = np.argwhere(volume.numpy()[0] > 200).mean(axis=0)
    assert nibabel.affines.apply_affine(volume.affine, centre) == pytest.approx(MARK_RAS_MM, abs=1)


def test_views_are_upright_and_in_true_proportion(tmp_path):
    bags = SliceViews(32, 224)(preprocessed(body(), tmp_path))
    # Right and down in each image: axial left and back, coronal left and feet, sagittal back, feet.
    expected_mm = {"axial": (50, -30), "coronal": (50, -40), "sagittal": (-30, -40)}
    for view, field_mm in {"axial": 246, "coronal": 246, "sagittal": 166}.items():
        assert bags[view].images.shape == (32, 224, 224, 1)
        mark = np.argwhere(bags[view].images[..., 0].max(axis=0) > 200)[:, ::-1]
        assert (mark.mean(axis=0) - 111.5) * field_mm / 224 == pytest.approx(
            expected_mm[view], abs=2
        )
        assert np.ptp(mark, axis=0) * field_mm / 224 == pytest.approx([29, 29], abs=4)


def test_all_takes_every_slice(tmp_path):
    volume = preprocessed(body(), tmp_path)
    bags = SliceViews("all", 224)(volume)
    assert bags["axial"].positions.tolist() == list(range(40))
    assert [len(bags[view].images) for view in ("sagittal", "coronal")] == [*volume.shape[1:3]]


def test_stripes_do_not_alias_when_the_other_axis_is_enlarged():
    stripes = np.tile(np.uint8([0, 0, 240]), (10, 100))
    assert (resized(stripes, 50, 100) == 80).all()


def test_the_reader_composes_with_monai(tmp_path):
    image = body()
    nibabel.save(image, tmp_path / "ct.nii")
    chain = transforms.Compose([LoadCTd("ct"), transforms.Orientationd("ct", "RAS", labels=None)])
    volume = chain({"ct": tmp_path / "ct.nii"})["ct"]
    assert np.array_equal(volume[0], image.get_fdata())
    assert volume.affine.numpy() == pytest.approx(image.affine)


def test_real_dicom_through_monai_has_the_expected_grid(real_data):
    chain = transforms.Compose([LoadCT(), transforms.Orientation("RAS", labels=None)])
    volume = chain(real_data / "ct" / "crlm1004-abdomen")
    assert volume.shape == (1, 512, 512, 41)
    assert volume.affine[:3, 3].numpy() == pytest.approx([-209.0031, -203.2031, -375], abs=1e-3)


def test_a_mask_on_another_grid_keeps_only_its_own_region(tmp_path):
    nibabel.save(body(), tmp_path / "ct.nii")
    affine = nibabel.affines.from_matvec(np.eye(3), np.subtract(MARK_RAS_MM, 7.5))
    nibabel.save(nibabel.Nifti1Image(np.ones((16, 16, 16), np.uint8), affine), tmp_path / "m.nii")
    volume = preparation(CtConfig(), mask=str(tmp_path / "m.nii"))(tmp_path / "ct.nii")
    assert volume.shape == (1, 8, 8, 4)
    assert (volume == 255).all()


def test_the_monai_transforms_give_the_volume_that_prediction_uses(tmp_path):
    volume = preprocessed(body(), tmp_path)
    finder, preprocessor = ct(**{"ct.selection.phase": "any"})
    used = preprocessor.preprocess(*finder.find(tmp_path, {}))
    assert np.array_equal(volume.numpy()[0].T, used.pixels)
    assert np.array_equal(volume.affine, used.geometry.affine)


def test_a_single_slice_is_refused(tmp_path):
    nibabel.save(body().slicer[:, :, :1], tmp_path / "ct.nii")
    finder, preprocessor = ct()
    with pytest.raises(ImageError, match="only 1 slice"):
        preprocessor.preprocess(*finder.find(tmp_path, {}))


def test_an_empty_table_is_refused(tmp_path):
    image = body()
    hu = np.where(image.get_fdata() == 200, 200, -1000).astype(np.int16)
    nibabel.save(nibabel.Nifti1Image(hu, image.affine), tmp_path / "ct.nii")
    finder, preprocessor = ct()
    with pytest.raises(ImageError, match=r"ct\.nii shows no body"):
        preprocessor.preprocess(*finder.find(tmp_path, {}))
