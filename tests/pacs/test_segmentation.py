import subprocess

import highdicom
import numpy as np
import pytest
from annotation_writer import STUDY_TAGS
from dicom_writer import as_multiframe, axial_affine, make_slices, save
from pydicom import uid

from mmrnet.dicom import SelectionRules, find_studies, read_ct
from mmrnet.dicom.annotations import Mask, read_annotation
from mmrnet.pacs.results.segmentation import segmentation
from mmrnet.pacs.results.study_attributes import read_study_attributes
from mmrnet.pacs.results.writing import is_own_result

AFFINE = axial_affine((1.5, 2, 3))
HU = np.full((27, 23, 12), 40, np.int16)
HU[:2] = -1000
BLOCK = np.random.default_rng(0).random((6, 5, 5)) < 0.7
BLOCK[..., 2] = False


def as_two_series(slices):
    for one in slices[6:]:
        one.SeriesNumber, one.SeriesInstanceUID = 3, "1.2.3.5"
    return slices


def without_uids(slices):
    for one in slices:
        del one.FrameOfReferenceUID, one.SeriesInstanceUID, one.StudyInstanceUID
    return slices


@pytest.mark.parametrize(
    ("store", "lean_mm", "references"),
    [
        (list, 0, [5]),
        (list, -1, [5]),
        (as_two_series, 0, [2, 3]),
        (lambda slices: [as_multiframe(slices)], 0, [1]),
        (without_uids, 0, []),
    ],
    ids=["plain", "tilted", "joined", "multi-frame", "no UIDs"],
)
def test_a_seg_is_valid_and_reads_back_as_the_same_voxels(
    tmp_path, program, store, lean_mm, references
):
    affine = AFFINE.copy()
    affine[1, 2] = lean_mm
    save(store(make_slices(HU, affine, **STUDY_TAGS)), tmp_path / "ct")
    (study,) = find_studies(tmp_path / "ct")
    volume = read_ct(study, rules=SelectionRules(region="any"))
    series, own = volume.choice.series, volume.affine.copy()
    own[:, 3] = own @ [9, 11, 4, 1]
    dataset = segmentation(
        Mask(marked=BLOCK, affine=own, source="The outline"),
        series,
        read_study_attributes(study, series),
        series_instance_uid=uid.generate_uid(),
        series_number=9904,
        sop_instance_uid=uid.generate_uid(),
        instance_number=1,
        manufacturer="mmrnet",
        manufacturer_model_name="mmrnet",
        software_versions="1",
    )
    dataset.save_as(path := tmp_path / "seg.dcm", enforce_file_format=True)

    expected = np.zeros(volume.hu.shape, bool)
    expected[9:15, 11:16, 4:9] = BLOCK
    mask = read_annotation({"mask": str(path)}, study, volume).mask
    assert np.array_equal(mask.on_scan(volume.hu, volume.affine), expected)
    assert is_own_result(dataset)
    assert (dataset.PatientID, dataset.PatientName) == ("P001", "Example^Erin")
    listed = dataset.get("ReferencedSeriesSequence", ())
    assert [len(one.ReferencedInstanceSequence) for one in listed] == references
    if store is list and not lean_mm:
        images = [frame.sop_uid for frame in series.frames[4:9]]
        pixels = highdicom.seg.segread(path).get_pixels_by_source_instance(images)
        assert np.array_equal(pixels[..., 0].T, expected[..., 4:9])
    report = subprocess.run([program("dciodvfy"), path], capture_output=True, text=True)
    assert "Error" not in report.stderr, report.stderr
