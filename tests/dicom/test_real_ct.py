import json
import tarfile

import nibabel
import numpy as np
import pydicom
import pytest
from scipy.ndimage import map_coordinates

from mmrnet.dicom import find_studies, read_ct, write_nifti
from mmrnet.dicom.reading.elements import Elements, Parsed, parse_fast
from mmrnet.errors import ImageError


@pytest.fixture(scope="module")
def ct(real_data):
    return real_data / "ct"


def assert_expected(volume, ct, name):
    expected = json.loads((ct / "expected.json").read_text())[name]
    image = nibabel.as_closest_canonical(nibabel.Nifti1Image(volume.hu, volume.affine))
    assert list(image.shape) == expected["shape"]
    np.testing.assert_allclose(image.affine, expected["affine"], atol=1e-3)
    assert volume.hu.mean() == pytest.approx(expected["mean_hu"], abs=1e-3)
    assert volume.hu.max() == expected["max_hu"]


@pytest.mark.parametrize(
    "name",
    [
        "crlm1004-abdomen",
        "philips-study",
        "multiframe-ct/classic",
        "multiframe-ct/multiframe",
        "totalseg-j2k-no-uids",
        "dicomdir-mixed/98892001/CT5N",
    ],
)
def test_real_series_are_exact(ct, name):
    assert_expected(read_ct(ct / name), ct, name)


def test_the_venous_pass_of_a_multiphase_study_is_chosen(ct, tmp_path):
    with tarfile.open(ct / "hcc007-multiphase-study.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    volume = read_ct(tmp_path)
    assert_expected(volume, ct, "hcc007-multiphase-study")
    assert (volume.choice.series.id, volume.enhanced) == ("4.3", True)
    phases = [series.phase for series in volume.choice.assessed]
    assert phases == ["unenhanced", "arterial", "portal venous"]

    for name, phase in ("4.1", "arterial"), ("4.3", "portal venous"):
        write_nifti(read_ct(tmp_path, series=name), converted := tmp_path / "pass.nii")
        assert read_ct(converted).facts["phase"] == phase
        converted.unlink()

    for file in tmp_path.glob("**/*PRE LIVER*/*.dcm"):
        file.write_bytes(file.read_bytes().replace(b"PRE LIVER", b" " * 9))
    plain = read_ct(tmp_path, series="2")
    assert (plain.choice.series.description, plain.enhanced) == ("", False)


def test_tilted_slices_lie_at_their_true_positions(ct):
    volume = read_ct(ct / "philips-tilt")
    assert "18.5°" in volume.warnings[0]
    rows, columns = np.mgrid[100:400:3, 100:400:3].reshape(2, -1)
    for file in sorted((ct / "philips-tilt").glob("I*"))[::5]:
        one = pydicom.dcmread(file)
        along, down = np.reshape(one.ImageOrientationPatient, (2, 3)) * one.PixelSpacing[0]
        lps = one.ImagePositionPatient + np.outer(columns, along) + np.outer(rows, down)
        voxels = nibabel.affines.apply_affine(np.linalg.inv(volume.affine), lps * [-1, -1, 1])
        found = map_coordinates(volume.hu, voxels.T, order=1, mode="nearest")
        assert np.abs(found - (one.pixel_array[rows, columns] - 1024.0)).mean() < 6


def test_one_slice_in_fifteen_syntaxes(ct):
    files = sorted((ct / "transfer-syntaxes").iterdir())
    (plain,) = (file for file in files if file.name.endswith("10008.1.2.1.dcm"))
    expected = np.maximum(pydicom.dcmread(plain).pixel_array.T - 1024, -1024)
    assert len(files) == 15
    for file in files:
        volume = read_ct(file)
        is_lossy = file.stem.rpartition(".")[2] in ("50", "51", "53", "55", "81", "91")
        assert any("lossy" in warning for warning in volume.warnings) == is_lossy
        assert np.abs(volume.hu[..., 0] - expected).mean() <= (25 if is_lossy else 0)


def test_quickly_parsed_headers_equal_what_pydicom_reads(ct):
    count = 0
    for file in sorted(path for path in ct.rglob("*") if path.is_file())[::2]:
        data, parsed = file.read_bytes(), Parsed(Elements(), pydicom.Dataset())
        if data[128:132] != b"DICM":
            continue
        whole = pydicom.dcmread(file)
        raw = {int(tag): one for tag, one in whole.items() if one.is_raw and tag < 0x7FE00010}
        if parse_fast(data, frozenset(raw), parsed):
            count += 1
            found = {tag: one.value for tag, one in parsed.dataset.items()}
            assert found == {tag: one.value or b"" for tag, one in raw.items()}
            assert data[parsed.pixel_offset :].startswith(whole.PixelData)
    assert count > 50


def test_a_missing_slice_is_resampled_and_said(ct):
    volume = read_ct(ct / "d2n-gap-ge")
    assert (volume.hu.shape[2], volume.affine[2, 2]) == (5, pytest.approx(5))
    assert "from 5 to 10 mm" in volume.warnings[0]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("enhanced-ct-perfusion", "not HU"),
        ("d2n-same-position", "4 images lie at one position"),
        ("dicomdir-mixed/77654033/CT2", "gap of 202.5 mm"),
        ("dicomdir-mixed/98892001/CT2N", "scout"),
        ("dicomdir-mixed/DICOMDIR", "6 studies"),
        ("non-ct/mr", "only MR"),
        ("non-ct/pet", "only PET"),
        ("non-ct/sr", "only SR"),
        ("non-ct/seg", "only SEG"),
        ("non-ct/rtstruct-no-preamble", "only RTSTRUCT"),
    ],
)
def test_real_refusals(ct, name, message):
    with pytest.raises(ImageError, match=message):
        read_ct(ct / name)


def test_real_nifti_files_and_their_enhancement(ct):
    """Which of them are enhanced is model-labelled."""
    studies = find_studies(ct / "nifti")
    assert len(studies) == 7
    for study in studies:
        volume = read_ct(study)
        expected = nibabel.load(study.path).get_fdata().clip(-1024)
        np.testing.assert_array_equal(volume.hu, expected)
        assert (volume.facts["phase"] == "arterial") == ("chest-cmb" in study.path.name)
        assert volume.enhanced is ("3mm" not in study.path.name and "lungdx" not in study.path.name)
