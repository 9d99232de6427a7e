import nibabel
import numpy as np
import pytest
import SimpleITK
from cohorts import ct
from dicom_writer import axial_affine

from mmrnet.dicom.annotations.mask_files import read_mask
from mmrnet.errors import ImageError
from mmrnet.progress import silent

AFFINE = axial_affine((2, 2, 4), (10, 10, -10))
HU = np.full((40, 36, 20), -1000, np.int16)
HU[8:-4, 4:-4] = np.random.default_rng(0).integers(-100, 200, HU[8:-4, 4:-4].shape)


def box(*sides):
    marked = np.zeros(HU.shape, np.uint8)
    marked[sides] = 1
    return marked


TUMOUR, ORGAN = box(*np.s_[12:18, 10:14, 5:8]), box(*np.s_[10:30, 8:24, 3:12])


def nifti(path, voxels, affine=AFFINE, unit="mm"):
    path.parent.mkdir(parents=True, exist_ok=True)
    image = nibabel.Nifti1Image(voxels, affine)
    image.header.set_xyzt_units(unit)
    nibabel.save(image, path)
    return path


def seg_nrrd(path, layers, segments, unit_mm=("mm", 1)):
    """Write as 3D Slicer does. A segment is its name, layer and label."""
    unit, mm = unit_mm
    many = len(layers) > 1
    lines = [
        "NRRD0004",
        "type: unsigned char",
        f"dimension: {3 + many}",
        "space: left-posterior-superior",
        f"sizes: {f'{len(layers)} ' * many}40 36 20",
        f"space directions: {'none ' * many}({2 / mm},0,0) (0,{2 / mm},0) (0,0,{4 / mm})",
        f"kinds: {'list ' * many}domain domain domain",
        f'space units: "{unit}" "{unit}" "{unit}"',
        "encoding: raw",
        f"space origin: ({-10 / mm},{-10 / mm},{-10 / mm})",
    ]
    for n, (name, layer, label) in enumerate(segments):
        fields = {"ID": f"Segment_{n + 1}", "Name": name, "Layer": layer, "LabelValue": label}
        lines += [f"Segment{n}_{key}:={value}" for key, value in fields.items()]
    path.write_bytes("\n".join([*lines, "", ""]).encode() + np.stack(layers).T.tobytes())
    return path


def placed(path, segment=None):
    return read_mask(path, segment, AFFINE).on_scan(HU, AFFINE)


@pytest.mark.parametrize("ending", ["nii.gz", "nrrd", "mha"])
def test_any_format_on_a_finer_cropped_and_turned_grid_marks_the_same(tmp_path, ending):
    image = SimpleITK.GetImageFromArray(np.kron(TUMOUR[10:20], np.ones((2, 2, 4), np.uint8)).T)
    image.SetOrigin((9.5, -10.5, -11.5))
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(image, "PIR"), tmp_path / f"m.{ending}")
    assert np.array_equal(placed(tmp_path / f"m.{ending}"), TUMOUR)


def test_any_unit_marks_the_same(tmp_path):
    for path in (
        nifti(tmp_path / "m.nii", TUMOUR, np.diag([1e-3] * 3 + [1]) @ AFFINE, "meter"),
        nifti(tmp_path / "um.nii", TUMOUR, np.diag([1e3] * 3 + [1]) @ AFFINE, "micron"),
        seg_nrrd(tmp_path / "cm.nrrd", [TUMOUR], [], ("cm", 10)),
    ):
        assert np.array_equal(placed(path), TUMOUR)


@pytest.mark.parametrize(("background", "label"), [(0, 255), (-1024, 1), (np.nan, 0.9999)])
def test_any_two_values_are_a_mask(tmp_path, background, label):
    voxels = np.where(TUMOUR, label, background).astype(np.float32)
    assert np.array_equal(placed(nifti(tmp_path / "m.nii", voxels)), TUMOUR)


@pytest.mark.parametrize(
    ("voxels", "affine", "message"),
    [
        (HU, AFFINE, "from -1000 to 199, so it is an image"),
        (HU.clip(0), AFFINE, "it is an image"),
        (TUMOUR * np.linspace(0, 1, 20), AFFINE, "probabilities"),
        (0 * TUMOUR, AFFINE, "marks nothing"),
        (box(*np.s_[12:14, 10:12, 5:7]), AFFINE, "only 8 voxel"),
        (TUMOUR, axial_affine((2, 2, 4), (10, 10, -38)), "67% outside"),
        (box(*np.s_[:6, :6, :6]), AFFINE, "mostly air"),
        (1 - TUMOUR, axial_affine((9, 9, 9)), "21 litres"),
        (TUMOUR, None, "no orientation"),
        (TUMOUR, np.eye(4), "default geometry"),
        (TUMOUR, np.diag([-1.0, -1, 1, 1]), "default geometry"),
        (TUMOUR, axial_affine((2, 2, 4), (0, 0, 0)), "without the scan's geometry"),
        (TUMOUR, axial_affine((1, 1, 1), (10, 10, -10)), "without the scan's geometry"),
        (TUMOUR + ORGAN, AFFINE, "2 segments: 1, 2.*--segment"),
    ],
)
def test_what_is_not_one_tumour_of_the_scan_is_refused(tmp_path, voxels, affine, message):
    with pytest.raises(ImageError, match=rf"m\.nii.*{message}"):
        placed(nifti(tmp_path / "m.nii", voxels, affine))


def test_one_of_many_labels_is_chosen_by_number(tmp_path):
    atlas = np.where(TUMOUR, 99, np.arange(36)[:, None] + 1).astype(np.uint8)
    path = nifti(tmp_path / "m.nii", atlas)
    assert np.array_equal(placed(path, "99.0"), TUMOUR)
    with pytest.raises(ImageError, match="no segment 'tumour'; it has 1, 2, "):
        placed(path, "tumour")


@pytest.mark.parametrize(
    ("layers", "segments"),
    [
        ([ORGAN + TUMOUR], [("Colon", 0, 1), ("Tumör", 0, 2)]),
        ([ORGAN, TUMOUR], [("Colon", 0, 1), ("Tumör", 1, 1)]),
    ],
    ids=["one layer", "overlapping"],
)
def test_a_slicer_segment_is_chosen_by_name_or_number(tmp_path, layers, segments):
    path = seg_nrrd(tmp_path / "m.seg.nrrd", layers, segments)
    assert np.array_equal(placed(path, "tumör"), TUMOUR)
    assert np.array_equal(placed(path, 2), TUMOUR)
    with pytest.raises(ImageError, match="2 segments: 1 'Colon', 2 'Tumör'"):
        placed(path)


def test_a_mask_and_its_segment_serve_one_study(tmp_path):
    finder, preprocessor = ct(**{"ct.roi": True, "ct.selection.phase": "any"})
    options = {"mask": str(nifti(tmp_path / "m.nii", ORGAN + TUMOUR)), "segment": "2"}
    nifti(tmp_path / "a.nii", HU)
    assert preprocessor.preprocess(*finder.find(tmp_path, options)).pixels.shape == (3, 4, 6)
    nifti(tmp_path / "b.nii", HU[::-1])
    with pytest.raises(ImageError, match="2 studies, and a mask or point belongs to one"):
        finder.find(tmp_path, options)


def test_masks_are_told_from_scans_by_their_voxels_and_not_their_names(tmp_path):
    padded = np.dstack([np.zeros_like(HU[..., :1]), HU])
    scans = {nifti(tmp_path / "seg/ct.nii", HU), nifti(tmp_path / "P2_roi.nii.gz", padded)}
    scans.add(nifti(tmp_path / "windowed_mask.nii", HU.clip(0)))
    nifti(tmp_path / "tumour.nii.gz", TUMOUR, np.eye(4))
    seg_nrrd(tmp_path / "drawn.nrrd", [ORGAN, TUMOUR], [("a", 0, 1), ("b", 1, 1)])
    finder, _preprocessor = ct()
    assert {case.path for case in finder.find(tmp_path, {})} == scans
    assert {one.path for one in finder.survey(tmp_path, silent) if not one.problem} == scans
