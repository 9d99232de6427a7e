import json
import zipfile

import nibabel
import numpy as np
import pytest
import SimpleITK
from annotation_writer import STUDY_TAGS, rtstruct, seg, written
from dicom_writer import axial_affine, make_slices, save
from pydicom import uid
from scipy.spatial.transform import Rotation

from mmrnet.codes import Reason
from mmrnet.dicom import SelectionRules, find_studies, read_ct
from mmrnet.dicom.annotations import annotation_files, read_annotation
from mmrnet.errors import ImageError

AFFINE = axial_affine((1.5, 2, 3), (20, 30, -100))
HU = np.full((27, 23, 12), -1000, np.int16)
HU[3:-3, 3:-3] = 40
HU[16:20, 13:17] = -1000  # Gas in the bowel.
TUMOUR = np.zeros(HU.shape, bool)
TUMOUR[5:15, 5:12, 2:5] = TUMOUR[17:21, 5:7, 3:5] = TUMOUR[6:9, 6:9, 8] = True
TUMOUR[8:12, 7:10, 3] = False  # So it has a hole, two parts on a slice, and empty slices between.
ORGAN = np.roll(TUMOUR, 6, axis=1) & ~TUMOUR
BOTH = {"Colon": ORGAN, "Tumour": TUMOUR}


def turned(axis, degrees):
    turn = np.eye(4)
    turn[:3, :3] = Rotation.from_euler(axis, degrees, degrees=True).as_matrix()
    return turn @ AFFINE


class Scan:
    def __init__(self, folder, affine=AFFINE, left_out=()):
        self.folder = folder
        slices = make_slices(HU, affine, **STUDY_TAGS)
        self.slices = [one for z, one in enumerate(slices) if z not in left_out]
        for number, one in enumerate(self.slices, 1):
            one.InstanceNumber = number
        save(self.slices, folder / "ct")

    def read(self, series="2", **options):
        (study,) = find_studies(self.folder / "ct")
        self.volume = read_ct(study, rules=SelectionRules(region="any"), series=series)
        return read_annotation(options, study, self.volume)

    def marked(self, mask, **options):
        path = mask if isinstance(mask, str) else written(mask, self.folder / "mask")
        return self.read(mask=path, **options).mask.on_scan(self.volume.hu, self.volume.affine)

    def refuses(self, message, **options):
        with pytest.raises(ImageError, match=message) as caught:
            self.read(**options)
        assert caught.value.code == Reason.ANNOTATION


@pytest.fixture
def scan(tmp_path):
    return Scan(tmp_path)


def in_every_format(folder, slices, affine, mask):
    nibabel.save(nibabel.Nifti1Image(mask.astype(np.uint8), affine), folder / "m.nii")
    yield str(folder / "m.nii")
    yield seg(slices, {"Tumour": mask})
    yield rtstruct(slices, {"Tumour": mask})


@pytest.mark.parametrize(
    "affine",
    [AFFINE, turned("z", 180), turned("y", 180), turned("x", 17), AFFINE * [1, 1, -1, 1]],
    ids=["supine", "prone", "feet first", "oblique", "head to foot"],
)
def test_one_mask_marks_the_same_voxels_in_every_format(tmp_path, affine):
    scan = Scan(tmp_path, affine)
    masks = list(in_every_format(tmp_path, scan.slices, affine, TUMOUR))
    image = SimpleITK.ReadImage(masks[0])
    SimpleITK.WriteImage(image, tmp_path / "m.nrrd", useCompression=True)
    masks += [str(tmp_path / "m.nrrd"), rtstruct(scan.slices, {"T": TUMOUR}, through_centres=True)]
    expected = TUMOUR[..., :: 1 if np.linalg.det(affine) > 0 else -1]
    for mask in masks:
        assert np.array_equal(scan.marked(mask), expected)


def test_a_mask_follows_the_slices_of_a_tilted_gantry(tmp_path):
    tilted = AFFINE.copy()
    tilted[1, 2] = -1.5  # Three quarters of a pixel for each slice.
    scan = Scan(tmp_path, tilted)
    expected = np.zeros((27, 32, 12), bool)
    for z in range(12):
        expected[:, int(np.ceil(0.75 * z - 0.5)) :, z][:, :23] = TUMOUR[..., z]
    label_map, segmentation, _ = in_every_format(tmp_path, scan.slices, tilted, TUMOUR)
    assert np.array_equal(scan.marked(label_map), expected)
    assert np.array_equal(scan.marked(segmentation), expected)
    contours = scan.marked(rtstruct(scan.slices, {"T": TUMOUR}))
    assert np.array_equal(contours[..., 3:], expected[..., 3:])  # Slice 2 lies on pixel edges.


@pytest.mark.parametrize("step_mm", [1, 6, 7.5])
def test_a_mask_from_a_series_with_other_slices_marks_the_nearest(scan, step_mm):
    affine = axial_affine((1.5, 2, step_mm), (20, 30, -100))
    drawn = TUMOUR.repeat(3, axis=2) if step_mm == 1 else TUMOUR[..., 1:8]
    slices = make_slices(np.zeros(drawn.shape), affine, **STUDY_TAGS)
    nearest = np.floor(np.arange(12) * 3 / step_mm + 0.5).astype(int)
    for mask in in_every_format(scan.folder, slices, affine, drawn):
        assert np.array_equal(scan.marked(mask), drawn[..., nearest])


def test_a_step_that_changes_leaves_no_holes(tmp_path):
    scan = Scan(tmp_path, left_out=(6, 8, 10))
    slices = scan.slices
    column = TUMOUR[..., [2] * 9] & (np.arange(9) > 2)
    for mask in (seg(slices, {"T": column}), rtstruct(slices, {"T": column})):
        assert np.array_equal(scan.marked(mask), TUMOUR[..., [2] * 12] & (np.arange(12) > 2))


@pytest.mark.parametrize(
    "make",
    [
        lambda slices: seg(slices, BOTH),
        lambda slices: seg(slices, BOTH, "LABELMAP", transfer_syntax_uid=uid.RLELossless),
        lambda slices: seg(slices, {name: 0.2 + 0.4 * m for name, m in BOTH.items()}, "FRACTIONAL"),
        lambda slices: rtstruct(slices, BOTH),
    ],
    ids=["binary", "label map", "fractional", "contours"],
)
def test_a_segment_is_chosen_by_name_or_number(scan, make):
    path = written(make(scan.slices), scan.folder / "mask.dcm")
    assert np.array_equal(scan.marked(path, segment="tumour"), TUMOUR)
    assert np.array_equal(scan.marked(path, segment="1"), ORGAN)
    scan.refuses("2 segments: 1 'Colon', 2 'Tumour'", mask=path)


def test_a_seg_may_be_unordered_and_lack_required_attributes(scan):
    dataset = seg(scan.slices, {"T": TUMOUR.astype(float)}, "FRACTIONAL")
    order = [2, 0, 3, 1]
    dataset.PixelData = dataset.pixel_array[order].tobytes()
    groups = [dataset.PerFrameFunctionalGroupsSequence[index] for index in order]
    for group in groups:
        del group.PlanePositionSequence
    dataset.PerFrameFunctionalGroupsSequence = groups
    del dataset.SharedFunctionalGroupsSequence, dataset.SegmentSequence, dataset.FrameOfReferenceUID
    assert np.array_equal(scan.marked(dataset), TUMOUR)
    del groups[1].DerivationImageSequence
    scan.refuses("frame 2 has no position", mask=written(dataset, scan.folder / "mask"))


def test_a_mask_is_read_within_a_zip(scan):
    with zipfile.ZipFile(archive := scan.folder / "export.zip", "w") as file:
        file.write(written(rtstruct(scan.slices, {"T": TUMOUR}), scan.folder / "RS"), "rt/RS")
    assert np.array_equal(scan.marked(f"{archive}/rt/RS"), TUMOUR)
    assert annotation_files({"mask": f"{archive}/rt/RS", "point": "1 2 3"}) == [archive]


@pytest.mark.parametrize("make", [seg, rtstruct])
def test_a_mask_of_other_images_is_refused(scan, make):
    for tags, message in [
        ({"PatientID": "P002"}, "another patient"),
        ({"FrameOfReferenceUID": "1.9"}, "another frame of reference"),
        ({"StudyInstanceUID": "1.9"}, "another study"),
    ]:
        other = make_slices(HU, AFFINE, **STUDY_TAGS | tags)
        scan.refuses(message, mask=written(make(other, {"T": TUMOUR}), scan.folder / "mask"))
    moved = make_slices(HU, AFFINE, **STUDY_TAGS | {"FrameOfReferenceUID": "1.9"}, SeriesNumber=7)
    save(moved, scan.folder / "ct/7")
    path = written(make(moved, {"T": TUMOUR}), scan.folder / "mask")
    scan.refuses("of series 7, but series 2 .*--series", mask=path)
    scan.refuses("of series 7, but series 2 .*--series", point="series 7 image 3 pixel 6 6")
    assert np.array_equal(scan.marked(path, series="7"), TUMOUR)


def test_a_file_that_is_no_mask_is_refused(scan):
    path = scan.folder / "mask"
    scan.refuses("does not exist", mask=str(path))
    scan.refuses("its modality is CT", mask=str(scan.folder / "ct/IM0001.dcm"))
    for make in (seg, rtstruct):
        written(make(scan.slices, {"T": TUMOUR}), path)
        path.write_bytes(path.read_bytes()[:-150])
        scan.refuses("cannot be used as a mask", mask=str(path))
    path.write_text("tumour")
    scan.refuses("not a NIfTI", mask=str(path))


@pytest.mark.parametrize(
    "text",
    [
        "-12.5 -18 -91",
        "-12.5,-18,-91",
        "(−12.5, −18.0, −91) mm",
        "[-12,5; -18; -91]",
        "-12,5 -18,0 -91,0",
        r"-12.5\-18\-9.1e1",
        "series 2 image 4 pixel 5 6",
        "Series: 2, Image: 4, Pixel: (5, 6)",
    ],
)
def test_a_point_is_read_as_people_type_it(scan, text):
    np.testing.assert_allclose(scan.read(point=text).point_ras_mm, (AFFINE @ [5, 6, 3, 1])[:3])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("-12,5,-18,-91", "cannot be read"),
        ("12,5 18", "cannot be read"),
        ("nan 1 2", "cannot be read"),
        ("-12.5 -18 91", "outside the scan, which covers x -20 to 19, y -30 to 14, z -100 to -67"),
        ("series 2 image 4 pixel 1 10", "air outside the body"),
        ("series 2 image 13 pixel 5 6", "names no images"),
        ("absent.fcsv", "cannot be read as a point list"),
    ],
)
def test_a_point_that_is_unclear_or_not_in_the_patient_is_refused(scan, text, message):
    scan.refuses(message, point=text)


def test_a_point_may_lie_in_gas_within_the_body(scan):
    point = scan.read(point="series 2 image 1 pixel 18 15").point_ras_mm
    np.testing.assert_allclose(point, (AFFINE @ [18, 15, 0, 1])[:3])


@pytest.mark.parametrize(("system", "sign"), [("LPS", -1), ("RAS", 1)])
def test_slicer_points_are_read_in_their_own_coordinate_system(scan, system, sign):
    points = {"liver": [0, 0, -80], "tumour, centre": [sign * 12.5, sign * 18, -91]}
    listed = [{"label": label, "position": place} for label, place in points.items()]
    markup = {"type": "Fiducial", "coordinateSystem": system, "controlPoints": listed}
    (scan.folder / "p.mrk.json").write_text(json.dumps({"markups": [markup]}))
    rows = [f'1,{x},{y},{z},0,0,0,1,1,1,0,"{label}",,' for label, (x, y, z) in points.items()]
    (scan.folder / "p.fcsv").write_text("\n".join([f"# CoordinateSystem = {system}", *rows]))
    for path in (scan.folder / "p.mrk.json", scan.folder / "p.fcsv"):
        for segment in ("2", "Tumour, centre"):
            point = scan.read(point=str(path), segment=segment).point_ras_mm
            assert point.tolist() == [12.5, 18, -91]
        scan.refuses("2 points: 1 'liver', 2 'tumour, centre'", point=str(path))
        assert annotation_files({"point": str(path)}) == [path]
