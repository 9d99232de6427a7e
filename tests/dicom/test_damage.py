import numpy as np
import pytest
from dicom_writer import (
    LOSSLESS_SYNTAXES,
    abdomen,
    as_multiframe,
    assert_same,
    make_slices,
    save,
    write_series,
)
from pydicom import uid
from pydicom.encaps import encapsulate, generate_frames
from pydicom.filereader import dcmread

from mmrnet.dicom import find_studies, read_ct
from mmrnet.errors import ImageError

HU, AFFINE = abdomen(slices=6)
PIXEL_DATA_TAGS = (b"\xe0\x7f\x10\x00", b"\x7f\xe0\x00\x10")
each_syntax = pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES, ids=lambda s: s.keyword)


@each_syntax
@pytest.mark.parametrize("index", [0, 3, 5])
def test_a_truncated_slice_is_refused_by_name(tmp_path, syntax, index):
    file = write_series(tmp_path, HU, AFFINE, syntax=syntax)[index]
    data = file.read_bytes()
    for length in (0, 50, 132, 200, 330, 500, 700, 850, len(data) // 2, len(data) - 30):
        file.write_bytes(data[:length])
        with pytest.raises(ImageError, match=file.name):
            read_ct(tmp_path)


@pytest.mark.parametrize("syntax", LOSSLESS_SYNTAXES[4:], ids=lambda s: s.keyword)
def test_a_short_frame_in_a_whole_file_is_refused(tmp_path, syntax):
    file = write_series(tmp_path, HU, AFFINE, syntax=syntax)[2]
    dataset = dcmread(file)
    (frame,) = generate_frames(dataset.PixelData)
    dataset.PixelData = encapsulate([frame[: len(frame) // 4 * 2]])
    dataset.save_as(file)
    with pytest.raises(ImageError, match=f"{file.name} cannot be decoded"):
        read_ct(tmp_path)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEG2000Lossless])
def test_a_truncated_multiframe_file_is_refused(tmp_path, syntax):
    (file,) = save([as_multiframe(make_slices(HU, AFFINE))], tmp_path, syntax=syntax)
    data = file.read_bytes()
    for length in (1200, len(data) // 2, len(data) - 30):
        file.write_bytes(data[:length])
        with pytest.raises(ImageError, match=file.name):
            read_ct(tmp_path)


@pytest.mark.parametrize("index", [0, 3])
@pytest.mark.parametrize(
    "tags",
    [
        {"RescaleIntercept": -124},
        {"RescaleSlope": 0},
        {"Rows": 32},
        {"Rows": 60_000, "Columns": 60_000},
        {"BitsStored": 8, "HighBit": 7},
        {"PixelSpacing": [4, 9]},
        {"SeriesInstanceUID": "1.2.3"},
        {"Modality": "CX"},
    ],
    ids=str,
)
def test_one_damaged_tag_is_refused_by_name(tmp_path, tags, index):
    slices = make_slices(HU, AFFINE)
    slices[index].update(tags)
    file = save(slices, tmp_path)[index]
    with pytest.raises(ImageError, match=file.name):
        read_ct(tmp_path)


@pytest.mark.parametrize("tag", ["PatientID", "StudyInstanceUID"])
@pytest.mark.parametrize("index", [0, 3])
def test_a_slice_that_names_another_study_is_refused_by_name(tmp_path, tag, index):
    slices = make_slices(*abdomen(slices=12))
    setattr(slices[index], tag, "1.2.3")
    files = save(slices, tmp_path)
    study = max(find_studies(tmp_path), key=lambda one: len(one.files))
    with pytest.raises(ImageError, match=files[index].name):
        read_ct(study)


def test_a_damaged_copy_of_an_intact_slice_does_no_harm(tmp_path):
    data = write_series(tmp_path, HU, AFFINE)[2].read_bytes()
    (tmp_path / "IM0007.dcm").write_bytes(data[:600])
    (tmp_path / "IM0008.dcm").write_bytes(data[:6000])
    assert_same(read_ct(tmp_path), HU, AFFINE)


def test_an_unrelated_damaged_file_is_said(tmp_path):
    write_series(tmp_path, HU, AFFINE)
    (tmp_path / "other.dcm").write_bytes(bytes(128) + b"DICM" + bytes(range(256)))
    volume = read_ct(tmp_path)
    assert_same(volume, HU, AFFINE)
    assert "other.dcm" in volume.warnings[0]


@each_syntax
def test_changed_header_bytes_give_the_volume_a_warning_or_a_refusal(tmp_path, syntax):
    rng = np.random.default_rng(LOSSLESS_SYNTAXES.index(syntax))
    slices = make_slices(HU, AFFINE, SeriesInstanceUID="1.2.3.4.5.6.7.8")
    for one in slices:
        one.SOPInstanceUID = f"1.2.3.4.5.6.7.8.{one.InstanceNumber}"
    files = save(slices, tmp_path, syntax=syntax)
    refusals = 0
    for _ in range(50):
        file = files[rng.integers(len(files))]
        intact = file.read_bytes()
        header_end = max(400, *(intact.find(tag, 0, 2000) for tag in PIXEL_DATA_TAGS)) + 8
        # A compressed frame starts after its offset table and item tag, with a header of its own.
        frame_header = 24 + 20 if syntax.is_compressed else 0
        start = header_end if frame_header and rng.random() < 0.3 else 128
        damaged = bytearray(intact)
        where = rng.integers(start, header_end + frame_header, rng.integers(1, 4))
        for place in where:
            damaged[place] = rng.integers(256)
        file.write_bytes(damaged)
        try:
            volume = read_ct(tmp_path)
        except ImageError as error:
            assert "\n" not in str(error)
            refusals += 1
        else:
            if not any("Dropped" in said or "resampled" in said for said in volume.warnings):
                why = (file.name, [(intact[p - 12 : p + 8], damaged[p - 2 : p + 3]) for p in where])
                assert np.array_equal(volume.hu, HU), why
                assert np.allclose(volume.affine, AFFINE, atol=0.5), why
        file.write_bytes(intact)
    assert refusals
