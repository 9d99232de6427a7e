import numpy as np
import pytest
from dicom_writer import abdomen, assert_same, write_series
from pydicom import uid

from mmrnet.dicom import find_studies, find_study, read_ct
from mmrnet.errors import ImageError

HU, AFFINE = abdomen(slices=24)
ONE_ORDER = {"AccessionNumber": "A77", "FrameOfReferenceUID": "1.2.3"}


def add(folder, number, start=0, stop=24, *, hu=HU, affine=AFFINE, **tags):
    affine = affine.copy()
    affine[2, 3] += 5 * start
    tags = {"SeriesNumber": number} | tags
    return write_series(folder / str(number), hu[..., start:stop], affine, **tags)


@pytest.mark.parametrize("overlap", [0, 1, 3])
@pytest.mark.parametrize("one_series", [False, True])
def test_parts_of_one_scan_are_read_as_the_whole(tmp_path, overlap, one_series):
    tags = {"SeriesNumber": 2, "SeriesInstanceUID": "1.2.4"} if one_series else {}
    add(tmp_path, 2, 12, 24, AcquisitionNumber=1, AcquisitionTime="100100", **tags)
    add(tmp_path, 3, 0, 12 + overlap, AcquisitionNumber=2, AcquisitionTime="100112", **tags)
    assert_same(read_ct(tmp_path), HU, AFFINE)


def test_a_second_breath_hold_with_a_long_overlap_is_joined(tmp_path):
    add(tmp_path, 2, 0, 16, SeriesDescription="Abdomen", AcquisitionTime="100100")
    add(tmp_path, 3, 8, 24, SeriesDescription="Abdomen", AcquisitionTime="100140")
    assert_same(read_ct(tmp_path), HU, AFFINE)


def test_three_parts_are_joined_and_each_can_be_asked_for(tmp_path):
    for number, name in enumerate(["Pelvis", "Abdomen venous", "Liver"]):
        add(tmp_path, number, 8 * number, 8 * number + 8, SeriesDescription=name)
    assert_same(read_ct(tmp_path, series="0+1+2"), HU, AFFINE)
    assert read_ct(tmp_path, series="1").facts["slices"] == 8


def test_parts_with_their_own_fields_of_view_keep_the_anatomy_in_place(tmp_path):
    from scipy.ndimage import affine_transform

    wide = affine_transform(HU, [1.1, 1.1, 1], [-4, -3, 0], order=1, cval=-1000)
    to_voxels = np.diag([1.1, 1.1, 1, 1])
    to_voxels[:2, 3] = -4, -3
    add(tmp_path, 2, 0, 14)
    add(tmp_path, 3, 14, 24, hu=wide, affine=AFFINE @ to_voxels)
    volume = read_ct(tmp_path)
    assert volume.hu.shape[2] == 24
    spine = (AFFINE @ [40, 32 + 65 / 4, 0, 1])[:2]
    for z in 0, 23:
        centre = np.argwhere(volume.hu[..., z] > 300).mean(axis=0)
        np.testing.assert_allclose((volume.affine @ [*centre, z, 1])[:2], spine, atol=2)


@pytest.mark.parametrize(
    "other",
    [
        {"hu": abdomen("arterial", slices=24)[0]},
        {"hu": abdomen("delayed", slices=24)[0]},
        {"SeriesDescription": "Delayed"},
        {"SeriesDescription": "Thorax"},
        {"SeriesDescription": "", "AcquisitionTime": "100140"},
        {"ConvolutionKernel": "LUNG"},
        {"FrameOfReferenceUID": "1.2.9"},
    ],
)
def test_two_phases_kernels_or_regions_are_never_joined(tmp_path, other):
    tags = {"SeriesDescription": "Abdomen venous", "AcquisitionTime": "100100"}
    add(tmp_path, 2, 0, 14, **tags)
    add(tmp_path, 3, 14, 24, **tags | other)
    assert [one.id for one in find_studies(tmp_path)[0].series] == ["2", "3"]


def test_damage_to_one_part_refuses_the_scan(tmp_path):
    add(tmp_path, 2, 0, 14)
    file = add(tmp_path, 3, 14, 24)[0]
    file.write_bytes(file.read_bytes()[:3000])
    with pytest.raises(ImageError, match=r"Series 2\+3 .*cut short"):
        read_ct(tmp_path)


def test_series_with_study_uids_of_their_own_are_one_study(tmp_path):
    add(tmp_path, 2, hu=abdomen("arterial", slices=24)[0], StudyInstanceUID="1.5", **ONE_ORDER)
    add(tmp_path, 3, StudyInstanceUID="1.4", **ONE_ORDER)
    report = {"Modality": "SR", "SOPClassUID": uid.XRayRadiationDoseSRStorage}
    add(tmp_path, 9, 0, 1, StudyInstanceUID="1.6", AccessionNumber="A77", **report)
    (study,) = find_studies(tmp_path)
    volume = read_ct(study)
    assert_same(volume, HU, AFFINE)
    assert volume.study_uids == ("1.4", "1.5", "1.6", "1.2.3")
    assert find_study(tmp_path, "1.5").key == study.key


@pytest.mark.parametrize(
    ("both", "other"),
    [
        ({}, {"PatientID": "P002"}),
        ({}, {"AccessionNumber": "A78"}),
        ({}, {"FrameOfReferenceUID": "1.2.9"}),
        ({}, {"StudyDate": "20220101"}),
        ({"AccessionNumber": ""}, {}),
        ({"FrameOfReferenceUID": ""}, {}),
    ],
)
def test_studies_that_do_not_plainly_agree_stay_apart(tmp_path, both, other):
    add(tmp_path, 2, 0, 4, StudyInstanceUID="1.4", **ONE_ORDER | both)
    add(tmp_path, 3, 0, 4, StudyInstanceUID="1.5", **ONE_ORDER | both | other)
    assert len(find_studies(tmp_path)) == 2
