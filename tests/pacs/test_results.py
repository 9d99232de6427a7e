import logging
import subprocess
import zipfile
from dataclasses import replace

import cohorts
import highdicom
import numpy as np
import pytest
from dicom_writer import abdomen, as_multiframe, make_slices, save, write_series
from pydicom import dcmread, uid

from mmrnet.codes import PHANTOM_WARNING
from mmrnet.dicom import choose_series, find_studies
from mmrnet.model.result import Result
from mmrnet.pacs.results.sent import read_sent_result
from mmrnet.pacs.results.writing import is_own_result, write_results, write_withdrawal

SCORED = Result(
    path="study",
    status="ok",
    probability=0.8125,
    call="dMMR",
    threshold=0.375,
    band_low=0.25,
    band_high=0.625,
    source="series 2 (axial, 12 × 5 mm)",
    identifiers={"series": "2"},
    model="0123456789ab",
)


@pytest.fixture
def write(tmp_path, program):
    """Write a study's results, have them validated, and return the report, capture and dump."""

    def run(path, result=SCORED, positive="dMMR", study=None, files=None, **options):
        if not files:
            study = study or only_study(path)
            files = write_results(result, study, tmp_path / "out", positive=positive, **options)
        for file in files:
            check = subprocess.run([program("dciodvfy"), file], capture_output=True, check=False)
            lines = check.stderr.decode(errors="replace").splitlines()
            assert {"ComprehensiveSR", "SCImage", "KeyObjectSelectionDocument"} & set(lines)
            assert [line for line in lines if "Error" in line] == []
            assert file.stat().st_mode & 0o077 == 0
        dump = subprocess.run([program("dsrdump"), "+Pl", "+Pc", files[0]], capture_output=True)
        assert dump.returncode == 0
        return *map(dcmread, files), dump.stdout.decode()

    return run


@pytest.fixture
def study(tmp_path):
    write_series(tmp_path / "ward 7" / "study", *abdomen(), AccessionNumber="A1")
    return tmp_path / "ward 7" / "study"


def only_study(path):
    (study,) = find_studies(path)
    return study


def numbers(report):
    content = highdicom.sr.srread(report.filename).content
    (group,) = content.get_image_measurement_groups()
    return {one.name.value: one.value for one in group.get_measurements()}


def cited(sequence):
    (series,) = sequence[0].ReferencedSeriesSequence
    return [item.ReferencedSOPInstanceUID for item in series.ReferencedSOPSequence]


def test_both_objects_join_the_study_and_the_report_holds_the_result(study, write):
    report, capture, dump = write(study, replace(SCORED, warnings=(PHANTOM_WARNING,)))
    images = [dcmread(file) for file in study.iterdir()]
    for dataset in report, capture:
        for keyword in ("StudyInstanceUID", "PatientID", "PatientName", "AccessionNumber"):
            assert dataset[keyword] == images[0][keyword]
        assert dataset.PatientBirthDate == "19570203"
        assert dataset.ContentQualification == "RESEARCH"
        assert is_own_result(dataset)
    assert not is_own_result(images[0])
    assert report.ContentTemplateSequence[0].TemplateIdentifier == "1500"
    assert report.CodingSchemeIdentificationSequence[0].CodingSchemeDesignator == "99MMRNET"
    assert numbers(report) == {"PROBABILITY": 0.8125, "CUTOFF": 0.375}
    assert '(CTMMR,99MMRNET,"CT-predicted MMR status")=(PRED-dMMR,' in dump
    assert all(
        text in dump for text in (SCORED.model, PHANTOM_WARNING, images[0].SeriesInstanceUID)
    )
    assert PHANTOM_WARNING in capture.ImageComments
    used = cited(report.CurrentRequestedProcedureEvidenceSequence)
    assert sorted(used) == sorted(image.SOPInstanceUID for image in images)


def test_another_target_with_a_band_is_not_called_mmr(study, write):
    name = "EGFR exon 19 deletion or L858R substitution, by sequencing of tissue"
    report, _, dump = write(study, replace(SCORED, rule="double", call=name), positive=name)
    assert numbers(report) == {"PROBABILITY": 0.8125, "BANDLOW": 0.25, "BANDHIGH": 0.625}
    assert "CT-predicted status" in dump
    assert "MMR status" not in dump


@pytest.mark.parametrize("status", ["out-of-domain", "refused"])
def test_no_result_shows_no_figure_call_picture_or_path(study, write, status):
    reason = f"{study / 'IM0003.dcm'} is cut short; {study}: see /srv/spool/x.dcm."
    result = replace(SCORED, status=status, reason=reason)
    red = np.full((50, 200, 3), (255, 0, 0), np.uint8)
    report, capture, dump = write(study, result, picture=red)
    assert numbers(report) == {}
    assert "A file is cut short; the study: see a file." in dump
    assert "Predicted dMMR" not in dump + capture.ImageComments
    _, other, _ = write(study, replace(result, probability=0.1, call="pMMR"))
    above_the_time = np.s_[:-60]
    np.testing.assert_array_equal(
        capture.pixel_array[above_the_time], other.pixel_array[above_the_time]
    )


def test_the_picture_is_embedded(study, write):
    _, capture, _ = write(study, picture=np.full((50, 200, 3), (255, 0, 0), np.uint8))
    assert (capture.pixel_array == (255, 0, 0)).all(axis=2).sum() == 944 * 236


def issued(datasets):
    found = read_sent_result([dataset.filename for dataset in datasets])
    return type(found).model_validate_json(found.model_dump_json())


def rejected(note):
    return {item.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for item in note.ContentSequence}


def test_a_replacement_says_so_in_the_series_list_and_rejects_the_earlier_objects(study, write):
    first = write(study)[:2]
    report, capture, note, _ = write(study, replaces=issued(first))
    assert cited(report.PredecessorDocumentsSequence) == [first[0].SOPInstanceUID]
    assert capture.SeriesDescription == "RESEARCH REPLACEMENT 1: CT-predicted MMR status (summary)"
    assert [one.SeriesNumber for one in (*first, report, capture)] == [9901, 9902, 9911, 9912]
    assert note.ConceptNameCodeSequence[0].CodeValue == "113037"
    assert rejected(note) == {one.SOPInstanceUID for one in first}
    assert (note.PatientName, is_own_result(note)) == (report.PatientName, True)
    assert (
        "REPLACEMENT 2"
        in write(study, replaces=issued([report, capture, note]))[0].SeriesDescription
    )


@pytest.mark.parametrize(("reason", "code"), [("retracted", "113037"), ("wrong-patient", "113038")])
def test_a_withdrawal_needs_neither_the_images_nor_the_name(study, write, tmp_path, reason, code):
    first = write(study)[:2]
    record = issued(first)
    assert not any(text in record.model_dump_json() for text in ("Example", "19570203"))
    *written, dump = write(None, files=write_withdrawal(record, tmp_path / "later", reason=reason))
    report, capture, note = written
    for keyword in ("PatientID", "StudyInstanceUID", "AccessionNumber"):
        assert {one[keyword].value for one in written} == {first[0][keyword].value}
    assert capture.SeriesDescription == "RESEARCH result 1 is WITHDRAWN (summary)"
    assert (numbers(report), "Disregard" in dump) == ({}, True)
    assert note.ConceptNameCodeSequence[0].CodeValue == code
    assert rejected(note) == {one.SOPInstanceUID for one in first}
    assert (issued(written).kind, issued(written).number) == ("withdrawal", 2)


@pytest.mark.parametrize(
    ("charset", "name"),
    [
        ("ISO_IR 100", "Müller^Zoë"),
        ("ISO_IR 144", "Иванов^Пётр"),
        ("GB18030", "王小东"),
        (["", "ISO 2022 IR 87"], "Yamada^Tarou=山田^太郎=やまだ^たろう"),
    ],
)
def test_names_survive_in_any_character_set_and_are_not_logged(
    tmp_path, write, caplog, charset, name
):
    write_series(tmp_path / "in", *abdomen(), SpecificCharacterSet=charset, PatientName=name)
    caplog.set_level(logging.DEBUG)
    report, capture, _ = write(tmp_path / "in")
    assert report.PatientName == capture.PatientName == name
    assert name not in caplog.text


@pytest.mark.filterwarnings("ignore:Invalid value", "ignore:The value length")
def test_malformed_dates_and_sex_are_mended_or_left_empty(tmp_path, write):
    tags = {"PatientBirthDate": "00000000", "StudyDate": "2021.03.04", "PatientSex": "U"}
    write_series(tmp_path / "in", *abdomen(), StudyID="LONGER_THAN_SIXTEEN", **tags)
    report, _, _ = write(tmp_path / "in")
    assert [report.get(keyword) for keyword in tags] == ["", "20210304", ""]


def test_a_source_without_uids_gets_one_study_uid_and_no_invented_references(real_data, write):
    path = real_data / "ct" / "totalseg-j2k-no-uids"
    result = replace(SCORED, identifiers={"series": choose_series(only_study(path)).series.id})
    report, capture, _ = write(path, result)
    assert report.StudyInstanceUID == capture.StudyInstanceUID == write(path)[0].StudyInstanceUID
    assert "CurrentRequestedProcedureEvidenceSequence" not in report


def test_each_study_of_a_zip_gets_its_own_patient(tmp_path, write):
    enhanced = as_multiframe(make_slices(*abdomen(), PatientID="CT"))
    scout = make_slices(
        *abdomen(), PatientID="SCOUT", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]
    )
    with zipfile.ZipFile(tmp_path / "both.zip", "w") as archive:
        for file in save(
            [enhanced, scout[0]], tmp_path / "in", syntax=uid.DeflatedExplicitVRLittleEndian
        ):
            archive.write(file, file.name)
    studies = {one.patient_id: one for one in find_studies(tmp_path / "both.zip")}
    report, _, _ = write(None, study=studies["CT"])
    assert cited(report.CurrentRequestedProcedureEvidenceSequence) == [enhanced.SOPInstanceUID]
    refusal = Result(path="both.zip", status="refused", reason="A scout.", model="m")
    assert write(None, refusal, study=studies["SCOUT"])[0].PatientID == "SCOUT"


@pytest.mark.parametrize("tags", [{}, {"StudyInstanceUID": "", "SeriesInstanceUID": ""}])
def test_results_that_lie_in_a_study_do_not_change_what_is_read(tmp_path, tags):
    write_series(tmp_path, *abdomen(), **tags)
    before = only_study(tmp_path)
    write_results(SCORED, before, tmp_path, positive="dMMR")
    (after,) = find_studies(tmp_path)
    assert choose_series(after).series == choose_series(before).series
    assert after.warnings == ()


def test_a_nifti_file_has_no_study_to_join(tmp_path):
    cohorts.save(cohorts.volume(0), tmp_path / "a.nii")
    assert write_results(SCORED, only_study(tmp_path / "a.nii"), tmp_path, positive="dMMR") == []
