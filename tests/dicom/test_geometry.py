import copy

import numpy as np
import pytest
from dicom_writer import (
    LOSSLESS_SYNTAXES,
    assert_same,
    axial_affine,
    decimals,
    make_slices,
    noise_volume,
    save,
    write_series,
)
from pydicom import uid
from scipy.spatial.transform import Rotation

from mmrnet.dicom import find_studies, read_ct
from mmrnet.errors import ImageError

HU = noise_volume()
ONE_UID = {"SeriesInstanceUID": "1.2.3.4", "SeriesNumber": 4}


def ramp(heights_mm):
    """Return slices at these heights whose HU is ten times the height, but for a dark corner."""
    hu = np.tile(np.array(heights_mm) * 10.0, (6, 6, 1))
    hu[0, 0] = -1000
    slices = make_slices(hu)
    for one, height in zip(slices, heights_mm, strict=True):
        one.ImagePositionPatient = [0, 0, height]
    return slices


def test_order_comes_from_positions_alone(tmp_path):
    slices = make_slices(HU, SpacingBetweenSlices=-7, SliceThickness=5)
    for one, number in zip(slices, [5, 1, 8, 2, 7, 3, 6, 4], strict=True):
        one.InstanceNumber = number
    save([slices[z] for z in (3, 0, 7, 5, 1, 6, 2, 4)], tmp_path)
    volume = read_ct(tmp_path)
    assert_same(volume, HU)
    assert volume.warnings == ()


def test_rounding_noise_changes_nothing(tmp_path):
    hu, affine = noise_volume((8, 8, 40)), axial_affine((0.7, 0.7, 0.625))
    slices, rng = make_slices(hu, affine), np.random.default_rng(0)
    for one in slices:
        one.ImagePositionPatient = decimals(np.round(one.ImagePositionPatient, 1))
        one.ImageOrientationPatient = decimals(one.ImageOrientationPatient + rng.normal(0, 1e-4, 6))
    save(slices, tmp_path)
    volume = read_ct(tmp_path)
    np.testing.assert_array_equal(volume.hu, hu)
    np.testing.assert_allclose(volume.affine, affine, atol=0.01)


@pytest.mark.parametrize("flips", [(-1, 1, -1), (-1, -1, 1), (1, -1, -1), (1, 1, -1)])
def test_feet_first_and_prone_put_anatomy_in_the_same_place(tmp_path, flips):
    affine = axial_affine((0.6, 0.9, 3))
    flip = np.diag([*flips, 1.0])
    flip[:3, 3] = (np.array(HU.shape) - 1) * (np.array(flips) < 0)
    write_series(tmp_path, HU[:: flips[0], :: flips[1], :: flips[2]], affine @ flip)
    assert_same(read_ct(tmp_path), HU, affine)


@pytest.mark.parametrize("acquisitions", [range(8), [1, 1, 1, 2, 2, 2, 3, 3], [2, 1] * 4])
@pytest.mark.parametrize("numbered", [True, False])
def test_changing_acquisition_number_is_one_volume(tmp_path, acquisitions, numbered):
    slices = make_slices(HU, **({} if numbered else {"InstanceNumber": None}))
    for one, number in zip(slices, acquisitions, strict=True):
        one.AcquisitionNumber = number
    save(slices, tmp_path)
    assert_same(read_ct(tmp_path), HU)


@pytest.mark.parametrize("shift_mm", [0, 1.25, 0.7, -10])
@pytest.mark.parametrize("mark", ["acquisition", "instance", "time", "folder"])
def test_overlapping_passes_are_split(tmp_path, mark, shift_mm):
    second_hu, affine = noise_volume((20, 16, 10), seed=1), axial_affine()
    affine[2, 3] += shift_mm
    first, second = make_slices(HU, **ONE_UID), make_slices(second_hu, affine, **ONE_UID)
    for number, slices in enumerate([first, second], 1):
        for one in slices:
            if mark == "acquisition":
                one.AcquisitionNumber = number
            elif mark == "instance":
                one.InstanceNumber += (number - 1) * len(first)
            elif mark == "time":
                one.AcquisitionTime = f"10{number:02d}00"
        save(slices, tmp_path / (str(number) if mark == "folder" else ""), name=f"{number}-{{}}")
    assert_same(read_ct(tmp_path, series="4.1"), HU)
    assert_same(read_ct(tmp_path, series="4.2"), second_hu, affine)


def test_passes_that_nothing_tells_apart_are_refused(tmp_path):
    save(make_slices(HU, **ONE_UID) + make_slices(noise_volume(seed=1), **ONE_UID), tmp_path)
    with pytest.raises(ImageError, match=r"different images at position -100\.0 mm"):
        read_ct(tmp_path)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSLossless])
@pytest.mark.parametrize("new_uid", [False, True])
@pytest.mark.parametrize("count", [2, 8])
def test_files_exported_twice_count_once(tmp_path, new_uid, syntax, count):
    slices = make_slices(HU)
    copies = copy.deepcopy(slices[:count])
    for one in copies if new_uid else ():
        one.SOPInstanceUID = uid.generate_uid()
    save(slices, tmp_path)
    save(copies, tmp_path / "again", syntax=syntax)
    assert len(find_studies(tmp_path)[0].series) == 1
    assert_same(read_ct(tmp_path), HU)


@pytest.mark.parametrize(
    "tags",
    [
        {"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]},
        {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1]},
        {"ImagePositionPatient": None},
        {"ImageOrientationPatient": [0] * 6},
    ],
)
def test_a_localiser_or_frame_without_geometry_is_dropped_and_said(tmp_path, tags):
    save(make_slices(HU[..., 4:5], **ONE_UID, **tags) + make_slices(HU, **ONE_UID), tmp_path)
    volume = read_ct(tmp_path)
    assert_same(volume, HU)
    assert "Dropped 1 image" in volume.warnings[0]


@pytest.mark.parametrize(
    ("heights", "step"), [([0, 2, 4, 8, 10, 12], 2), ([0, 1, 2, 3, 8, 13, 18, 23], 1)]
)
def test_uneven_steps_are_resampled_from_true_positions(tmp_path, heights, step):
    save(ramp(heights), tmp_path)
    volume = read_ct(tmp_path)
    assert volume.affine[2].tolist() == [0, 0, step, 0]
    assert volume.hu[3, 3].tolist() == list(range(0, heights[-1] * 10 + 1, step * 10))
    assert "resampled" in volume.warnings[0]


@pytest.mark.parametrize(
    "heights", [[0, 3, 6, 18, 21], [6, 18, 21, 24], [0, 3, 6, 18, 30, 33, 36], [6, 18]]
)
def test_a_gap_is_refused_with_its_position(tmp_path, heights):
    save(ramp(heights), tmp_path)
    with pytest.raises(ImageError, match=r"gap of 12\.0 mm between positions 6\.0 and 18\.0"):
        read_ct(tmp_path)


@pytest.mark.parametrize("heights", [[0, 1, 2, 11, 12, 13], [0, 5, 10, 25, 30, 35]])
def test_a_gap_within_either_bound_is_filled(tmp_path, heights):
    save(ramp(heights), tmp_path)
    assert "missing" in read_ct(tmp_path).warnings[0]


@pytest.mark.parametrize("seed", range(45))
def test_landmarks_are_recovered_within_half_a_voxel(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = (*rng.integers(18, 28, 2), rng.integers(8, 12))
    affine = np.eye(4)
    tilt = np.tan(np.radians(rng.choice([0, rng.uniform(-30, 30)])))
    lean = np.array([[1, 0, 0], [0, 1, tilt], [0, 0, rng.choice([-1, 1])]])
    spacing = rng.uniform([0.5, 0.5, 0.6], [1.2, 1.2, 5])
    affine[:3, :3] = Rotation.random(rng=rng).as_matrix() @ lean * spacing
    affine[:3, 3] = rng.uniform(-300, 300, 3)
    marks = [rng.integers([x, 2, 1], [x + 5, shape[1] - 2, shape[2] - 1]) for x in (2, 11)]
    hu = np.full(shape, -1000.0)
    for mark in marks:
        hu[tuple(mark)] = 1000
    slices = make_slices(
        hu,
        affine,
        slope=rng.choice([1, 0.5, 0.1, 2], shape[2]),
        intercept=rng.choice([-1024, -1000, -2000], shape[2]),
        dtype=rng.choice(["i2", "u2"]),
    )
    for one, number in zip(slices, rng.permutation(len(slices)), strict=True):
        one.InstanceNumber = int(number)
    syntax = LOSSLESS_SYNTAXES[seed % len(LOSSLESS_SYNTAXES)]
    save([slices[z] for z in rng.permutation(len(slices))], tmp_path, syntax=syntax)

    volume = read_ct(tmp_path)
    bright = np.argwhere(volume.hu > -990)
    for mark in marks:
        expected = (np.linalg.inv(volume.affine) @ affine @ [*mark, 1])[:3]
        near = bright[np.abs(bright - expected).max(axis=1) < 2]
        weights = volume.hu[tuple(near.T)] + 1000.0
        assert weights.sum() == pytest.approx(2000, abs=25)
        assert np.abs(np.average(near, axis=0, weights=weights) - expected).max() < 0.1
    assert any("tilted" in warning for warning in volume.warnings) == bool(tilt)
