import zipfile

import nibabel
import numpy as np
import pytest
import SimpleITK
from dicom_writer import assert_same, axial_affine, noise_volume, write_series
from scipy import ndimage
from scipy.spatial.transform import Rotation

from mmrnet.dicom import find_studies, read_ct, write_nifti
from mmrnet.errors import ImageError

HU = noise_volume()


@pytest.mark.parametrize("name", ["ct.nii", "ct.nii.gz"])
@pytest.mark.parametrize("hu", [HU, HU + 0.5], ids=["int16", "float32"])
def test_written_nifti_is_read_alike_by_us_nibabel_and_itk(tmp_path, name, hu):
    affine = axial_affine((0.6, 0.9, 3))
    affine[:3] = Rotation.from_euler("x", 15, degrees=True).as_matrix() @ affine[:3]
    write_series(
        tmp_path / "ct", hu, affine, slope=0.5, QualityControlSubject="YES", SliceThickness=5
    )
    volume = read_ct(tmp_path / "ct")
    write_nifti(volume, tmp_path / name)

    again = read_ct(tmp_path / name)
    assert_same(again, hu, affine)
    assert (again.hu.dtype, again.phantom, again.facts["thickness"]) == (volume.hu.dtype, True, 5)
    image = nibabel.load(tmp_path / name)
    np.testing.assert_array_equal(image.get_fdata(), hu)
    np.testing.assert_allclose(image.affine, affine, atol=1e-4)
    itk = SimpleITK.ReadImage(tmp_path / name)
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(itk).T, hu)
    point_lps = (affine @ [3, 5, 7, 1])[:3] * [-1, -1, 1]
    np.testing.assert_allclose(itk.TransformIndexToPhysicalPoint((3, 5, 7)), point_lps, atol=1e-3)
    assert {path.name for path in tmp_path.iterdir()} == {"ct", name}


@pytest.mark.parametrize("ending", ["nii.gz", "nrrd", "mha", "mhd"])
@pytest.mark.parametrize("orientation", ["LPS", "RAI", "PSL"])
def test_any_format_and_orientation_gives_the_same(tmp_path, ending, orientation):
    image = SimpleITK.GetImageFromArray(HU.T)
    image.SetSpacing((0.8, 0.8, 2.5))
    image.SetOrigin((-20, -30, -100))
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(image, orientation), tmp_path / f"ct.{ending}")
    volume = read_ct(tmp_path)
    assert_same(volume, HU)
    assert (volume.facts["slices"], volume.phantom) == (8, False)


def test_skewed_scaled_big_endian_nifti_2_in_metres(tmp_path):
    affine = axial_affine()
    affine[1, 2] = 0.01
    header = nibabel.Nifti2Header(endianness=">")
    image = nibabel.Nifti2Image(
        HU[..., None] * 2 + 2000, np.diag([1e-3] * 3 + [1]) @ affine, header
    )
    image.set_data_dtype("u2")
    image.header.set_xyzt_units("meter")
    image.header.set_slope_inter(0.5, -1000)
    image.to_filename(tmp_path / "ct.nii")
    assert_same(read_ct(tmp_path / "ct.nii"), HU, affine)


def test_nifti_files_in_a_zip_are_read_in_place(tmp_path):
    volumes = {"a/ct.nii.gz": HU, "b/ct.nii": noise_volume(seed=1)}
    with zipfile.ZipFile(tmp_path / "set.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for name, hu in volumes.items():
            nibabel.save(nibabel.Nifti1Image(hu, axial_affine()), tmp_path / name[2:])
            archive.write(tmp_path / name[2:], name)
    first, second = find_studies(tmp_path / "set.zip")
    assert first.key != second.key
    for study in (first, second):
        assert_same(read_ct(study), volumes[study.member])


def test_each_file_is_a_study(tmp_path):
    for name in ("a.nii", "b.nii.gz"):
        nibabel.Nifti1Image(HU, axial_affine()).to_filename(tmp_path / name)
    assert [study.path.name for study in find_studies(tmp_path)] == ["a.nii", "b.nii.gz"]


@pytest.mark.parametrize(
    ("values", "affine", "message"),
    [
        (HU, None, "no orientation"),
        (HU, np.eye(4), "no spacing"),
        (HU, axial_affine((800, 800, 2500)), "voxels measure"),
        (np.stack([HU, HU], axis=-1), axial_affine(), "4-D"),
        (HU + 1024, axial_affine(), "not raw HU"),
        (HU / 1000, axial_affine(), "not raw HU"),
        (HU.clip(-250, 250), axial_affine(), "not raw HU"),
    ],
)
def test_nifti_that_would_need_a_guess_is_refused(tmp_path, values, affine, message):
    nibabel.Nifti1Image(values, affine).to_filename(tmp_path / "ct.nii")
    with pytest.raises(ImageError, match=rf"ct\.nii.*{message}"):
        read_ct(tmp_path / "ct.nii")


def test_nrrd_without_spacing_is_refused(tmp_path):
    header = (
        "NRRD0004\ntype: short\ndimension: 3\nsizes: 20 16 8\nendian: little\nencoding: raw\n\n"
    )
    (tmp_path / "ct.nrrd").write_bytes(header.encode() + HU.T.tobytes())
    with pytest.raises(ImageError, match="no spacing"):
        read_ct(tmp_path)


@pytest.mark.parametrize("ending", ["nii", "nii.gz", "nrrd", "mha"])
@pytest.mark.parametrize("length", [0, 100, 3000])
def test_truncated_files_are_refused(tmp_path, ending, length):
    path = tmp_path / f"ct.{ending}"
    image = SimpleITK.GetImageFromArray(HU.T)
    image.SetSpacing((0.8, 0.8, 2.5))
    SimpleITK.WriteImage(image, path)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ImageError, match=path.name):
        read_ct(path)


@pytest.mark.parametrize("ending", ["nii.gz", "nrrd", "mha"])
@pytest.mark.parametrize("orientation", ["LPS", "RAI", "PSL"])
def test_an_array_saved_with_the_default_geometry_is_refused(tmp_path, ending, orientation):
    image = SimpleITK.DICOMOrient(SimpleITK.GetImageFromArray(HU.T), orientation)
    SimpleITK.WriteImage(image, tmp_path / f"ct.{ending}")
    with pytest.raises(ImageError, match="default geometry"):
        read_ct(tmp_path)


@pytest.mark.parametrize(
    "affine", [axial_affine((1.5, 1.5, 5), (0, 0, 0)), axial_affine((1, 1, 1), (50, 50, -50))]
)
def test_origin_0_or_1_mm_voxels_alone_are_no_default(tmp_path, affine):
    nibabel.Nifti1Image(HU, affine).to_filename(tmp_path / "ct.nii")
    assert_same(read_ct(tmp_path), HU, affine)


@pytest.mark.parametrize(
    "sform",
    [
        axial_affine() @ np.diag([1, -1, 1, 1]),
        axial_affine(origin_ras=(20, 30, -90)),
        axial_affine((0.8, 0.8, 5)),
    ],
    ids=["mirrored", "shifted", "stretched"],
)
def test_a_qform_and_an_sform_that_disagree_are_refused(tmp_path, sform):
    image = nibabel.Nifti1Image(HU, sform)
    image.set_qform(axial_affine(), code="scanner", update_affine=False)
    image.to_filename(tmp_path / "ct.nii")
    with pytest.raises(ImageError, match=r"qform \(LPS, 0.8 × 0.8 × 2.5 mm.*sform.*disagree"):
        read_ct(tmp_path)


def test_a_sheared_nifti_is_resampled_as_tilted_dicom_is(tmp_path):
    affine = axial_affine()
    affine[1, 2] = 0.75
    write_series(tmp_path / "dicom", HU, affine)
    image = nibabel.Nifti1Image(HU, affine)
    image.set_qform(affine, code="scanner", update_affine=False)
    image.to_filename(tmp_path / "ct.nii")
    tilted, sheared = read_ct(tmp_path / "dicom"), read_ct(tmp_path / "ct.nii")
    np.testing.assert_allclose(sheared.hu, tilted.hu, atol=1)
    np.testing.assert_allclose(sheared.affine, tilted.affine, atol=1e-3)
    assert "sheared by 16.7°" in sheared.warnings[0]
    assert sheared.facts["thickness"] == pytest.approx(2.5)


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1), (1, 2, 0)])
def test_any_shear_leaves_a_mark_in_its_place(tmp_path, order):
    hu = np.full((20, 16, 8), -1000, np.int16)
    hu[2:-2, 2:-2] = 0
    hu[12:15, 5:8, 4:7] = 1000
    affine = axial_affine()
    affine[0, 1], affine[0, 2], affine[1, 2] = 0.1, -0.4, 0.75
    nibabel.Nifti1Image(hu.transpose(order), affine[:, [*order, 3]]).to_filename(tmp_path / "a.nii")
    volume = read_ct(tmp_path)
    axes = volume.affine[:3, :3]
    np.testing.assert_allclose(np.triu(axes.T @ axes, 1), 0, atol=1e-6)
    centre = ndimage.center_of_mass(volume.hu.clip(0))
    np.testing.assert_allclose(volume.affine @ [*centre, 1], affine @ [13, 6, 5, 1], atol=0.05)
