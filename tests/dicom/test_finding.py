import datetime
import pickle
import subprocess
import sys
import zipfile

import pytest
from dicom_writer import assert_same, make_slices, noise_volume, save, write_series
from pydicom import uid
from pydicom.dataset import Dataset

from mmrnet.dicom import choose_series, find_studies, read_ct
from mmrnet.dicom.reading import limits
from mmrnet.errors import ImageError

HU = noise_volume()
ANONYMOUS = dict.fromkeys(
    ["PatientID", "PatientName", "StudyDate", "StudyInstanceUID", "SeriesInstanceUID"], ""
) | {"SOPInstanceUID": "", "SOPClassUID": ""}


def zipped(folder, target, prefix=""):
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(folder.rglob("*")):
            archive.writestr(prefix + file.name, file.read_bytes())
    return target


def test_nested_files_among_strays_reports_and_screenshots(tmp_path):
    slices = make_slices(HU)
    save(slices[:3], tmp_path / "a" / "b", name="{}")
    save(slices[3:], tmp_path / "c", name="X{}")
    (tmp_path / "c" / ".DS_Store").write_bytes(b"\0\0\0\1Bud1" * 40)
    (tmp_path / "c" / "empty.txt").touch()
    report = Dataset()
    report.update({key: slices[0][key].value for key in ("PatientID", "StudyInstanceUID")})
    report.Modality, report.SOPClassUID = "SR", uid.XRayRadiationDoseSRStorage
    (screenshot,) = make_slices(HU[..., :1], SeriesNumber=999, ImagePositionPatient=None)
    save([report, screenshot], tmp_path)
    (study,) = find_studies(tmp_path)
    assert study.skipped_files == 4
    assert_same(read_ct(study), HU)


def test_study_facts_hold_no_name_or_birth_date(tmp_path):
    files = write_series(
        tmp_path / "ct", HU, AccessionNumber="007", PatientAge="064Y", PatientSex="F"
    )
    (study,) = find_studies(tmp_path)
    assert (study.patient_id, study.accession, study.sex, study.age_years) == (
        "P001",
        "007",
        "F",
        64,
    )
    assert (study.date, study.path) == (datetime.date(2021, 3, 4), tmp_path / "ct")
    assert study.files == tuple(files)
    assert b"Example" not in pickle.dumps(study)
    assert b"19570203" not in pickle.dumps(study)


@pytest.mark.parametrize("prefix", ["study/", "../../", "/"])
def test_zip_is_read_in_place(tmp_path, prefix):
    write_series(tmp_path / "ct", HU, syntax=uid.JPEGLSLossless)
    (tmp_path / "in" / "box").mkdir(parents=True)
    archive = zipped(tmp_path / "ct", tmp_path / "in" / "box" / "export", prefix)
    before = set(tmp_path.rglob("*"))
    assert_same(read_ct(archive), HU)
    assert find_studies(archive)[0].files == (archive,)
    assert set(tmp_path.rglob("*")) == before


def test_truncated_zip_is_refused(tmp_path):
    write_series(tmp_path / "ct", HU)
    archive = zipped(tmp_path / "ct", tmp_path / "export.zip")
    archive.write_bytes(archive.read_bytes()[:3000])
    with pytest.raises(ImageError, match=r"export\.zip cannot be opened"):
        find_studies(archive)


@pytest.mark.parametrize("limit", ["MAX_ZIP_BYTES", "MAX_FILES", "MAX_VOXELS", "MAX_SIDE_PX"])
def test_limits_refuse(tmp_path, monkeypatch, limit):
    write_series(tmp_path / "ct", HU)
    archive = zipped(tmp_path / "ct", tmp_path / "export.zip")
    monkeypatch.setattr(limits, limit, 5)
    with pytest.raises(ImageError, match=r"limit|more than 5 files"):
        read_ct(archive)


def test_dicomdir_stands_for_its_folder(tmp_path):
    write_series(tmp_path / "DICOM", HU)
    index = Dataset()
    index.SOPClassUID = uid.MediaStorageDirectoryStorage
    (path,) = save([index], tmp_path, name="DICOMDIR")
    assert_same(read_ct(path), HU)


def test_link_loops_end_and_do_not_climb(tmp_path):
    write_series(tmp_path / "one", HU)
    write_series(tmp_path / "two", HU, PatientID="P002")
    for name, target in {"up": "..", "here": ".", "self": "self"}.items():
        (tmp_path / "one" / name).symlink_to(target)
    assert_same(read_ct(tmp_path / "one"), HU)


def test_patients_in_one_folder_are_never_mixed(tmp_path):
    other = noise_volume(seed=1)
    same = {"StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.3.4"}
    save(make_slices(HU, **same) + make_slices(other, PatientID="P002", **same), tmp_path)
    first, second = find_studies(tmp_path)
    assert_same(read_ct(first), HU)
    assert_same(read_ct(second), other)
    with pytest.raises(ImageError, match=f"2 studies.*{first.key}.*{second.key}.*which"):
        read_ct(tmp_path)


def test_anonymised_studies_are_told_apart_by_folder(tmp_path):
    volumes = {"a": HU, "b": noise_volume(seed=1)}
    for name, hu in volumes.items():
        write_series(tmp_path / name / "ct", hu, **ANONYMOUS)
        scout = {"SeriesNumber": 1, "ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}
        write_series(tmp_path / name / "scout", hu[..., :1], **ANONYMOUS, **scout)
    studies = find_studies(tmp_path)
    assert len({study.key for study in studies}) == 2
    for study in studies:
        assert_same(read_ct(study), volumes[study.path.name])


@pytest.mark.parametrize(
    ("modality", "sop_class", "named"),
    [("MR", uid.MRImageStorage, "MR"), ("PT", uid.PositronEmissionTomographyImageStorage, "PET")],
)
def test_other_modalities_are_found_and_refused_by_name(tmp_path, modality, sop_class, named):
    write_series(tmp_path, HU, Modality=modality, SOPClassUID=sop_class)
    (study,) = find_studies(tmp_path)
    with pytest.raises(ImageError, match=f"no CT .* only {named}"):
        choose_series(study)


def test_no_study_is_refused_with_what_was_found(tmp_path):
    with pytest.raises(ImageError, match="does not exist"):
        find_studies(tmp_path / "absent")
    with pytest.raises(ImageError, match="is empty"):
        find_studies(tmp_path)
    (tmp_path / "letter.pdf").write_text("%PDF")
    with pytest.raises(ImageError, match=r"1 \.pdf"):
        find_studies(tmp_path)


def test_import_loads_no_heavy_library():
    heavy = "{'torch', 'monai', 'pandas', 'scipy', 'SimpleITK', 'nibabel', 'imagecodecs', 'cv2'}"
    code = f"import sys, mmrnet.dicom; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
