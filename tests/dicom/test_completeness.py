import shutil
import tarfile

import numpy as np
import pytest
from pydicom.fileset import FileSet
from typer.testing import CliRunner

import mmrnet
from mmrnet.cli import app
from mmrnet.ct.case_finder import CtFinder
from mmrnet.ct.phantom_cohort import write_phantom_cohort
from mmrnet.ct.recipe import CtRecipe
from mmrnet.dicom import find_studies, read_ct
from mmrnet.errors import IncompleteError
from mmrnet.progress import silent
from tests.dicom_writer import abdomen, axial_affine, make_slices, save

STEP_MM = 10
ARTERIAL = {"phase": "arterial", "SeriesDescription": "Arterial"}


def scan(number, top, bottom, *, phase="portal venous", first=1, upwards=False, lungs=(), **tags):
    """Return slices between two heights in mm, in the order of their numbers."""
    heights = np.arange(bottom, top + 1, STEP_MM)
    hu, _ = abdomen(phase, slices=len(heights))
    hu[45:70, 20:45, np.isin(heights, lungs)] = -800
    tags = {"SeriesDescription": "Venous", "SeriesNumber": number} | tags
    slices = make_slices(hu, axial_affine((4, 4, STEP_MM), (0, 0, bottom)), **tags)
    slices = slices if upwards else slices[::-1]
    for instance, one in enumerate(slices, first):
        one.InstanceNumber = instance
    return slices


def coronal(number, top, bottom, *, body_to=None, count=4, **tags):
    heights = np.arange(top, bottom - 1, -STEP_MM)
    hu = np.full((40, len(heights), count), -1000)
    hu[10:30, heights >= (bottom if body_to is None else body_to)] = 50
    affine = np.array([[-8, 0, 0, 0], [0, 0, -5, 0], [0, -STEP_MM, 0, top], [0, 0, 0, 1.0]])
    return make_slices(hu, affine, SeriesNumber=number, **tags)


def scout(top, bottom):
    return coronal(1, top, bottom, count=1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])


def philips(slices, length_mm):
    for one in slices:
        one.private_block(0x01F1, "ELSCINT1", create=True).add_new(0x08, "DS", length_mm)
    return slices


def one_series(*passes):
    for acquisition, slices in enumerate(passes, 1):
        for one in slices:
            one.SeriesInstanceUID, one.AcquisitionNumber = "1.2.3", acquisition
            one.SeriesDescription = "Liver"
    return [one for slices in passes for one in slices]


def lung_kernel(top, bottom, time="101500"):
    return scan(4, top, bottom, ConvolutionKernel="LUNG", AcquisitionTime=time)


PARTS = {
    "arterial goes lower": (lambda: scan(2, 0, -290, **ARTERIAL) + scan(3, 0, -290)[:20], "feet"),
    "arterial goes higher": (
        lambda: scan(2, 0, -190, **ARTERIAL) + scan(3, 0, -390, upwards=True)[:28],
        "120 mm more towards the head",
    ),
    "phases by their images": (
        lambda: (
            scan(2, 0, -290, phase="arterial", SeriesDescription="")
            + scan(3, 0, -290, SeriesDescription="")[:5]
        ),
        "250 mm more",
    ),
    "numbered afresh": (
        lambda: scan(2, 0, -290, **ARTERIAL) + scan(3, 0, -170, upwards=True),
        "120 mm more",
    ),
    "another reconstruction": (
        lambda: scan(3, 0, -390, AcquisitionTime="101500")[:30] + lung_kernel(0, -390),
        "series 4 goes on for 100 mm",
    ),
    "a reformat": (lambda: scan(3, 0, -390)[:30] + coronal(5, 0, -390), "series 5 .* 100 mm"),
    "the scout": (lambda: scout(0, -290) + scan(3, 0, -290)[:12], "scout"),
    "a late start": (
        lambda: scout(80, -500) + scan(3, 0, -390)[10:],
        "first 10 images are missing",
    ),
    "a late start after a pass": (
        lambda: (
            scout(80, -500)
            + scan(2, -200, -390, phase="unenhanced", SeriesDescription="Plain")
            + scan(3, 0, -390, first=21)[10:]
        ),
        "first 10 images are missing",
    ),
    "a stub beside another phase": (
        lambda: scan(2, 0, -390, phase="delayed", SeriesDescription="Delayed") + scan(3, 0, 0),
        "covers only 10 mm",
    ),
    "the other bed position": (
        lambda: scan(3, 0, -190)[:14] + scan(4, -200, -390),
        "70 mm are missing",
    ),
    "images in acquisition": (lambda: scan(3, 0, -390, ImagesInAcquisition=40)[:30], "count 40"),
    "related instances": (
        lambda: scan(3, 0, -390, NumberOfSeriesRelatedInstances=40)[10:],
        "count 40 images, and 30",
    ),
    "the scan length": (lambda: philips(scan(3, 0, -390)[:20], 400), "200 mm of a scan of 400"),
    "every second slice": (lambda: scan(3, 0, -390)[::2], "19 of its images"),
    "a scatter": (
        lambda: [one for one in scan(3, 0, -390) if one.InstanceNumber not in (4, 15, 16, 30)],
        "4 of its images",
    ),
    "a scatter without numbers": (
        lambda: [one for at, one in enumerate(scan(3, 0, -390)) if at % 7 != 3],
        "missing at 6 places",
    ),
    "the end of a second pass": (
        lambda: one_series(scan(3, 0, -190, phase="arterial"), scan(3, 0, -390, first=21)[20:]),
        "20 images are missing, and the images after them are of another phase",
    ),
    "a gap": (lambda: (slices := scan(3, 0, -390))[:10] + slices[20:], "gap of 110"),
    "an end in the liver": (lambda: through_liver(scan(3, 0, -110, lungs=[0])), "within the liver"),
}


def through_liver(slices):
    last = slices[-1]
    stored = np.frombuffer(last.PixelData, "i2").reshape(last.Rows, last.Columns).copy()
    stored[15:45, 10:55] = 1024 + 115  # 30 × 45 pixels of 4 mm are 216 cm².
    last.PixelData = stored.tobytes()
    return slices


def counted_in_tens(slices):
    for one in slices:
        one.InstanceNumber *= 10
    return slices


CHEST = {"lungs": range(-20, 300, STEP_MM)}
WHOLES = {
    "a long scout": lambda: scout(150, -600) + scan(3, 0, -110),
    "a scout that begins with the scan": lambda: scout(0, -600) + scan(3, 0, -190),
    "an arterial liver": lambda: scan(2, 0, -150, **ARTERIAL) + scan(3, 0, -390),
    "an arterial chest": lambda: (
        scan(2, 250, -150, **ARTERIAL, **CHEST) + scan(3, 0, -290, upwards=True, **CHEST)
    ),
    "a chest first": lambda: (
        scan(2, 250, -30, SeriesDescription="Chest", **CHEST)
        + scan(3, 0, -290, first=30, SeriesDescription="Abdomen", **CHEST)
        + scout(300, -400)
    ),
    "an angiogram of the legs": lambda: scan(2, 0, -900, **ARTERIAL) + scan(3, 0, -390),
    "longer plain and delayed scans": lambda: (
        scan(2, 0, -390, phase="unenhanced", SeriesDescription="Plain")
        + scan(3, 0, -190)
        + scan(4, 0, -390, phase="delayed", SeriesDescription="Delayed")
        + coronal(5, 0, -390)
    ),
    "numbers that run on": lambda: one_series(
        scan(3, 0, -190), scan(3, 0, -390, phase="arterial", first=21)
    ),
    "bed positions numbered apart": lambda: one_series(
        scan(3, 0, -190), scan(3, -200, -390, first=101)
    ),
    "a pass that was not exported": lambda: (
        scout(300, -500)
        + one_series(scan(3, 0, -150, phase="arterial"), scan(3, 0, -390, first=33))
    ),
    "lungs from the same scan": lambda: (
        scan(3, 0, -290, upwards=True, AcquisitionTime="101500", **CHEST) + lung_kernel(250, -30)
    ),
    "a padded reformat": lambda: scan(3, 0, -190) + coronal(5, 0, -390, body_to=-190),
    "another frame of reference": lambda: (
        scan(2, -100, -390, FrameOfReferenceUID="1.2", **ARTERIAL) + scan(3, 0, -290)
    ),
    "a count of thinner slices": lambda: (
        scout(50, -450) + scan(3, 0, -390, ImagesInAcquisition=160)
    ),
    "a count of both phases": lambda: (
        scan(2, 0, -190, ImagesInAcquisition=50, **ARTERIAL)
        + scan(3, 0, -290, ImagesInAcquisition=50)
    ),
    "a derived image's count": lambda: scan(
        3, 0, -190, ImagesInAcquisition=80, ImageType=["DERIVED", "SECONDARY"]
    ),
    "a count that is met": lambda: scout(0, -400) + scan(3, 0, -110, ImagesInAcquisition=12),
    "a lone excerpt": lambda: scan(3, 0, -190, first=45),
    "numbers in tens": lambda: counted_in_tens(scan(3, 0, -190)),
    "a short stretch below the lungs": lambda: through_liver(scan(3, 0, -50)),
}


@pytest.mark.parametrize("name", PARTS)
def test_a_part_of_a_series_is_refused(tmp_path, name):
    make, evidence = PARTS[name]
    slices = make()
    for one in slices if "without numbers" in name else ():
        del one.InstanceNumber
    save(slices, tmp_path)
    with pytest.raises(IncompleteError, match=f"Series [34] .*{evidence}"):
        read_ct(tmp_path)


@pytest.mark.parametrize("name", WHOLES)
def test_a_whole_scan_is_read(tmp_path, name):
    save(WHOLES[name](), tmp_path)
    volume = read_ct(tmp_path)
    assert (volume.choice.series.number, volume.facts["phase"]) == (3, "portal venous")


@pytest.mark.parametrize("zipped", [False, True])
def test_a_dicomdir_tells_of_absent_files(tmp_path, zipped):
    files = save(scan(3, 0, -290, StudyTime="10", StudyID="1", AccessionNumber="1"), tmp_path / "a")
    disc = FileSet()
    for file in files:
        disc.add(file)
    disc.write(tmp_path / "disc")
    assert read_ct(tmp_path / "disc").hu.shape[2] == 30
    for instance in disc.find(load=True):
        if instance.InstanceNumber > 20:
            (tmp_path / instance.path).unlink()
    path = tmp_path / "disc"
    with pytest.raises(IncompleteError, match="DICOMDIR lists 30 images, and 20"):
        read_ct(shutil.make_archive(path, "zip", path) if zipped else path)


@pytest.fixture
def cut_study(tmp_path):
    save(scan(2, 0, -290, **ARTERIAL) + scan(3, 0, -290)[:17], tmp_path / "study")
    return tmp_path / "study"


def test_inspect_convert_and_cohort_say_so(cut_study, tmp_path):
    shown = CliRunner().invoke(app, ["inspect", str(cut_study)])
    assert shown.exit_code == 1
    assert "is incomplete: it covers 170 mm, and series 2 goes on for 130 mm" in shown.stdout
    (converted,) = mmrnet.convert(cut_study, tmp_path / "out")
    (listing,) = CtFinder(CtRecipe()).survey(cut_study, silent)
    assert converted.file is None
    assert "--series 3:cropped" in converted.reason
    assert listing.problem == converted.reason


def test_only_the_word_cropped_accepts_a_part(cut_study):
    with pytest.raises(IncompleteError):
        read_ct(cut_study, series="3")
    for series in "cropped", "3:cropped":
        volume = read_ct(cut_study, series=series)
        assert volume.hu.shape[2] == 17
        assert "cropped on purpose" in volume.warnings[0]


def test_phantoms_cut_from_either_end_are_refused(tmp_path):
    write_phantom_cohort(tmp_path, patients=4)
    for number, study in enumerate(sorted((tmp_path / "studies").iterdir())):
        assert read_ct(study).choice.series.id == "3"
        files = sorted((study / "SE3").iterdir(), reverse=number % 2)
        for file in files[round(0.55 * len(files)) :]:
            file.unlink()
        with pytest.raises(IncompleteError):
            read_ct(study)
        shutil.rmtree(study / "SE2")
        with pytest.raises(IncompleteError):
            read_ct(study)


@pytest.mark.parametrize("kept", [slice(None, 80), slice(-60, None), slice(None, None, 2)])
def test_a_cut_pass_of_a_real_study_is_refused(real_data, tmp_path, kept):
    with tarfile.open(real_data / "ct" / "hcc007-multiphase-study.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    (venous,) = (one for one in find_studies(tmp_path)[0].series if one.id == "4.3")
    for frame in set(venous.frames) - set(venous.frames[kept]):
        (tmp_path / frame.source.path).unlink()
    with pytest.raises(IncompleteError, match=r"Series 4\.3"):
        read_ct(tmp_path)
