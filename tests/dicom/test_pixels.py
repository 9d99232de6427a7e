import numpy as np
import pytest
from dicom_writer import (
    LOSSLESS_SYNTAXES,
    abdomen,
    as_multiframe,
    assert_same,
    make_slices,
    noise_volume,
    save,
    write_series,
)
from pydicom import uid

from mmrnet.dicom import read_ct
from mmrnet.errors import ImageError

HU = noise_volume()
each_syntax = pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES, ids=lambda s: s.keyword)


@each_syntax
def test_every_lossless_syntax_gives_the_same_volume(tmp_path, syntax):
    write_series(tmp_path, HU, syntax=syntax, intercept=0)
    volume = read_ct(tmp_path)
    assert_same(volume, HU)
    assert (volume.hu.dtype, volume.warnings) == (np.int16, ())


@each_syntax
def test_multiframe_equals_classic_files(tmp_path, syntax):
    slices = make_slices(HU, intercept=-1024 - np.arange(8))
    save([as_multiframe([slices[z] for z in (3, 0, 7, 5, 1, 6, 2, 4)])], tmp_path, syntax=syntax)
    assert_same(read_ct(tmp_path), HU)


def test_multiframe_that_is_not_hu_is_refused(tmp_path):
    merged = as_multiframe(make_slices(HU))
    for group in merged.PerFrameFunctionalGroupsSequence:
        group.PixelValueTransformationSequence[0].RescaleType = "MGML"
    save([merged], tmp_path)
    with pytest.raises(ImageError, match=r"not HU.*MGML"):
        read_ct(tmp_path)


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES[:3], ids=lambda s: s.keyword)
@pytest.mark.parametrize("keep_meta", [True, False])
def test_files_without_a_preamble_are_read(tmp_path, syntax, keep_meta):
    for file in write_series(tmp_path, HU, syntax=syntax):
        data = file.read_bytes()
        meta_end = 144 + int.from_bytes(data[140:144], "little")
        file.write_bytes(data[132 if keep_meta else meta_end :])
    assert_same(read_ct(tmp_path), HU)


def test_a_header_longer_than_the_first_read(tmp_path):
    slices = make_slices(HU)
    for one in slices:
        one.private_block(0x0019, "BULK", create=True).add_new(0x10, "OB", bytes(70_000))
    save(slices, tmp_path)
    assert_same(read_ct(tmp_path), HU)


def test_lossy_compression_is_said(tmp_path):
    write_series(tmp_path, HU, syntax=uid.JPEGLSNearLossless)
    volume = read_ct(tmp_path)
    assert np.abs(volume.hu - HU).max() <= 2
    assert "lossy" in volume.warnings[0]


@pytest.mark.parametrize(
    "options",
    [
        {"intercept": 0, "RescaleSlope": None, "RescaleIntercept": None},
        {"slope": 0.25},
        {"slope": [1, 0.5] * 4, "intercept": [-1024, -1000, 0, -3000] * 2},
        {"intercept": -40_000, "dtype": "u2"},
        {"intercept": 0, "BitsStored": 12, "HighBit": 11},
    ],
)
def test_rescale_gives_the_right_hu(tmp_path, options):
    write_series(tmp_path, HU, **options)
    volume = read_ct(tmp_path)
    assert_same(volume, HU)
    assert volume.hu.dtype == np.int16


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLosslessSV1])
def test_signed_twelve_bits_ignore_the_unused_bits(tmp_path, syntax):
    slices = make_slices(HU, intercept=0, BitsStored=12, HighBit=11)
    for one in slices:
        one.PixelData = (np.frombuffer(one.PixelData, "u2") & 0x0FFF | 0x2000).tobytes()
    save(slices, tmp_path, syntax=syntax)
    assert_same(read_ct(tmp_path), HU)


@pytest.mark.parametrize(
    ("hu", "options"),
    [(HU + 0.5, {"slope": 0.5}), (np.abs(HU) * 50.0 - 1000, {"dtype": "u2"})],
)
def test_values_that_int16_cannot_hold_stay_exact(tmp_path, hu, options):
    write_series(tmp_path, hu, **options)
    volume = read_ct(tmp_path)
    assert volume.hu.dtype == np.float32
    assert_same(volume, hu)


@pytest.mark.parametrize(
    ("intercept", "tag", "padded", "fault"),
    [(-1024, None, False, "lost"), (-1024, 0, True, "lost"), (0, -1024, False, "twice")],
)
def test_values_that_belie_their_intercept_are_refused(tmp_path, intercept, tag, padded, fault):
    hu, affine = abdomen()
    if padded:
        hu[:2] = -3024
    slices = make_slices(hu, affine, intercept=intercept)
    for one in slices:
        one.RescaleIntercept = tag
    save(slices, tmp_path)
    with pytest.raises(ImageError, match=f"not in HU.*{fault}"):
        read_ct(tmp_path)


def test_stored_values_without_their_intercept_are_refused(tmp_path):
    write_series(tmp_path, HU, RescaleSlope=None, RescaleIntercept=None)
    with pytest.raises(ImageError, match=r"IM0001\.dcm has no RescaleIntercept"):
        read_ct(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "intercept", "stored", "tagged"),
    [
        ("i2", -1024, -2000, -2000),
        ("i2", -1024, -2000, None),
        ("i2", 0, -2000, 0),  # The tag names water.
        ("i2", 0, 0, 0),
        ("i2", -1024, 32767, 32767),
        ("u2", -1024, 63536, None),
        ("u2", -1024, 4095, 1069),
    ],
)
def test_padding_becomes_air_and_tissue_stays(tmp_path, dtype, intercept, stored, tagged):
    hu, affine = abdomen(slices=3)
    hu[38:42, 20:24] = 0
    x, y = np.meshgrid(np.linspace(-1, 1, 80), np.linspace(-1, 1, 64), indexing="ij")
    outside = (np.hypot(x, y) > 1)[..., None]
    padded = np.where(outside, stored + intercept, hu.astype(int))
    slices = make_slices(padded, affine, dtype=dtype, intercept=intercept)
    for one in slices if tagged is not None else ():
        one.add_new("PixelPaddingValue", "SS" if dtype == "i2" else "US", tagged)
    save(slices, tmp_path)
    assert_same(read_ct(tmp_path), np.where(outside, -1024, hu), affine)
