import subprocess

import nibabel
import numpy as np
import pytest
from cohorts import lesion_centre
from nibabel.processing import resample_from_to
from nodes import Node, Pacs, push, until
from pydicom import dcmread, uid

import mmrnet
from mmrnet.ct.steps import Scan
from mmrnet.ct.tumour.candidates import Candidate, only_tumour
from mmrnet.ct.tumour.overview import OUTLINE_RGB
from mmrnet.dicom import find_studies
from mmrnet.errors import ImageError
from mmrnet.pacs.peers import parse_destination
from mmrnet.pacs.results.sent import read_sent_result
from mmrnet.pacs.results.writing import write_results, write_withdrawal
from mmrnet.pacs.sender import send


@pytest.fixture(scope="module")
def saved(tumour_run, located_phantom, tmp_path_factory):
    """What `predict --out` writes for a study with its mask."""
    out, model = tmp_path_factory.mktemp("out"), mmrnet.load_model(tumour_run, runtime="torch")
    (result,) = model.predict(located_phantom[0], out=out, mask=located_phantom[1])
    assert result.status == "ok"
    return out


@pytest.fixture
def validated(program):
    def check(file):
        report = subprocess.run([program("dciodvfy"), file], capture_output=True, text=True)
        assert "Error" not in report.stderr, report.stderr
        return dcmread(file)

    return check


def only(folder, ending):
    (file,) = folder.glob(f"*-{ending}")
    return file


def texts(report):
    return " ".join(str(one.value) for one in report.iterall() if one.keyword == "TextValue")


def marked_places(seg):
    """The DICOM patient millimetres of the pixels that an axial SEG marks."""
    spacing = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing
    groups = seg.PerFrameFunctionalGroupsSequence
    corners = np.array([one.PlanePositionSequence[0].ImagePositionPatient for one in groups])
    frame, row, column = np.nonzero(seg.pixel_array)
    return corners[frame] + np.transpose([column * spacing[1], row * spacing[0], 0 * row])


def test_a_study_pushed_to_the_node_gets_a_report_a_capture_and_a_seg_on_its_lesion(
    tumour_run, located_phantom, tmp_path, validated
):
    study, mask = located_phantom
    pacs = Pacs(more_classes=(uid.SegmentationStorage,))
    options = ("--quiet-time", 1, "--runtime", "torch", "--eligible", "all")
    try:
        with Node(
            tumour_run, tmp_path / "spool", tmp_path / "log", *options, "--send-to", pacs.address
        ) as node:
            assert set(push(node.port, list(map(dcmread, study.glob("*/*"))))) == {0}
            until(lambda: mmrnet.status(tmp_path / "spool").delivered == 1)
    finally:
        pacs.stop()
    received = []
    for one in sorted(pacs.objects.values(), key=lambda one: one.SeriesNumber):
        file = tmp_path / f"{one.Modality}.dcm"
        one.ensure_file_meta()
        one.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        one.save_as(file, enforce_file_format=True)
        received.append(validated(file))
    report, capture, seg = received
    assert [one.SeriesNumber for one in received] == [9901, 9902, 9904]
    assert "no person has checked it" in texts(report)
    assert "no person has checked it" in capture.ImageComments
    assert (capture.pixel_array == OUTLINE_RGB).all(axis=-1).sum() > 1000
    assert seg.SegmentSequence[0].SegmentAlgorithmType == "AUTOMATIC"
    radius_mm = nibabel.load(mask).shape[0] - 1  # The ball fills its grid of 2 mm.
    apart_mm = np.linalg.norm(marked_places(seg) - lesion_centre(mask), axis=1)
    assert (apart_mm < radius_mm + 5).mean() > 0.9


def test_a_given_mask_comes_back_as_nifti_and_seg_and_the_report_names_its_image(
    saved, located_phantom, validated
):
    study, mask = located_phantom
    outline, heat = (nibabel.load(only(saved, f"{one}.nii.gz")) for one in ("tumour", "heatmap"))
    given = resample_from_to(nibabel.load(mask), outline, order=0).get_fdata() > 0
    inside = outline.get_fdata() > 0
    assert 2 * (given & inside).sum() / (given.sum() + inside.sum()) > 0.95
    assert (heat.shape, heat.affine.tolist()) == (outline.shape, outline.affine.tolist())
    assert heat.get_fdata()[inside].any()

    seg = validated(only(saved, "segmentation.dcm"))
    assert seg.SegmentSequence[0].SegmentAlgorithmType == "MANUAL"
    assert len(marked_places(seg)) == inside.sum()
    assert marked_places(seg).mean(axis=0) == pytest.approx(lesion_centre(mask), abs=2)
    nearest = min(
        map(dcmread, study.glob("SE3/*")),
        key=lambda image: abs(image.ImagePositionPatient[2] - marked_places(seg)[:, 2].mean()),
    )
    said = texts(validated(only(saved, "report.dcm")))
    assert f"series 3, image {nearest.InstanceNumber} " in said
    assert "A person outlined it." in said


def test_a_pacs_without_seg_gets_the_rest_and_a_withdrawal_rejects_all_three(
    saved, tmp_path, validated, caplog
):
    files, pacs = sorted(saved.glob("*.dcm")), Pacs()
    try:
        send(files, parse_destination(pacs.address))
    finally:
        pacs.stop()
    assert sorted(one.Modality for one in pacs.objects.values()) == ["OT", "SR"]
    assert "does not take DICOM Segmentations" in caplog.text
    *_, note = map(
        validated, write_withdrawal(read_sent_result(files), tmp_path, reason="retracted")
    )
    rejected = [(one.ValueType, one.ReferencedSOPSequence[0]) for one in note.ContentSequence]
    assert {one.ReferencedSOPInstanceUID: kind for kind, one in rejected} == {
        one.SOPInstanceUID: "COMPOSITE" if one.Modality == "SR" else "IMAGE"
        for one in map(dcmread, files)
    }


@pytest.mark.parametrize(("count", "words"), [(0, "not rule out"), (2, "not a finding")])
def test_a_tumour_that_was_not_located_is_no_finding_and_has_no_seg(
    tumour_run, located_phantom, saved, tmp_path, count, words
):
    (study,) = find_studies(located_phantom[0])
    region = Candidate(1, Scan(voxels=np.ones((3, 3, 3)), affine=np.eye(4), name=""))
    with pytest.raises(ImageError) as caught:
        only_tumour([region] * count, 0.5, str(study.path))
    refusal = mmrnet.load_model(tumour_run).refusal(str(study.path), caught.value.reason)
    earlier = read_sent_result(list(saved.glob("*.dcm")))
    files = write_results(refusal, study, tmp_path, positive="dMMR", replaces=earlier)
    report, _, note = map(dcmread, files)
    assert words in texts(report)
    assert not any(text in texts(report) for text in ("--", "/", "No tumour"))
    assert len(note.ContentSequence) == 3
