import json
import shutil

import matplotlib.image
import numpy as np
import pytest
from annotation_writer import STUDY_TAGS, rtstruct, seg, written
from cohorts import ct
from dicom_writer import abdomen, make_slices, save
from typer.testing import CliRunner

import mmrnet
from mmrnet.cli import app
from mmrnet.tables import read_cohort, read_table

HU, AFFINE = abdomen(slices=6)
TUMOUR, LIVER = np.zeros((2, *HU.shape), bool)
TUMOUR[55:61, 20:25, 2:5] = LIVER[15:30, 22:36, 1:5] = True


def study(folder, patient_id):
    slices = make_slices(HU, AFFINE, PatientID=patient_id, **STUDY_TAGS)
    save(slices, folder)
    return slices


def build(tmp_path, *lines):
    (tmp_path / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
    built = mmrnet.build_cohort(tmp_path / "ct", tmp_path / "labels.csv", tmp_path / "o/cohort.csv")
    return built, {one.id: one.rows[0].cells for one in read_cohort(built.path).patients}


def test_cohort_takes_the_only_segment_of_a_study_and_asks_about_several(tmp_path):
    export = tmp_path / "ct"
    slices = {name: study(export / name, name) for name in "ABCD"}
    written(seg(slices["A"], {"Mass": TUMOUR}), export / "A/seg.dcm")
    shutil.copy(export / "A/seg.dcm", export / "A/copy.dcm")
    shutil.make_archive(export / "A", "zip", export / "A")
    shutil.rmtree(export / "A")
    planned = rtstruct(slices["B"], {"GTV": TUMOUR})
    planned.StudyInstanceUID = "1.2.9"
    written(planned, export / "planning/RS.dcm")
    written(rtstruct(slices["C"], {"Liver": LIVER, "GTV": TUMOUR}), export / "C/RS.dcm")
    own = seg(slices["D"], {"Tumour": TUMOUR})
    own.Manufacturer = "mmrnet"
    written(own, export / "D/seg.dcm")

    built, cells = build(tmp_path, "patient_id,label", "A,dMMR", "B,pMMR", "C,dMMR", "D,pMMR")
    masks = ["../ct/A.zip/copy.dcm", "../ct/planning/RS.dcm", "", ""]
    assert read_table(built.path)["mask"].tolist() == masks
    notes = " ".join(built.notes)
    assert "'Mass (1)', 'GTV (1)'" in notes
    assert "C has 'Liver in RS.dcm', 'GTV in RS.dcm'" in notes
    assert "do not exist" not in notes

    _, cells = build(tmp_path, "patient_id,label,segment", "A,dMMR,", "B,pMMR,", "C,dMMR,gtv")
    finder, preprocessor = ct(**{"ct.roi": True})
    for name, path in {"A": "A.zip", "B": "B", "C": "C"}.items():
        options = {key: cells[name][key] for key in ("mask", "segment")}
        (case,) = finder.find(export / path, options | {"series": "2:cropped"})
        assert preprocessor.preprocess(case).pixels.shape == (3, 5, 6)


def test_points_pass_from_the_spreadsheet_to_the_cohort(tmp_path):
    points = {"A": "-41.5 -12 -230", "B": "-41.5 -12 -230", "C": "-4,5; 12; -23", "D": "p/D.fcsv"}
    for name in points:
        study(tmp_path / "ct" / name, name)
    rows = [f'{name},{"dp"[name > "B"]}MMR,"{point}",2' for name, point in points.items()]
    built, cells = build(tmp_path, "patient_id,label,Point,segment", *rows)
    assert {name: cells[name]["point"] for name in cells} == points | {
        "D": str(tmp_path / "p/D.fcsv")
    }
    assert cells["D"]["segment"] == "2"
    assert ",'-41.5 -12 -230" in built.path.read_text()


def test_inspect_measures_and_draws_a_mask_and_a_point(tmp_path):
    slices = study(tmp_path / "ct", "A")
    mask = written(rtstruct(slices, {"GTV": TUMOUR}), tmp_path / "RS.dcm")
    line = ["inspect", str(tmp_path / "ct"), "--series", "2:cropped", "--mask", mask, "--json"]
    picture = tmp_path / "marks.png"
    done = CliRunner().invoke(app, [*line, "--point", "60 90 -85", "--picture", str(picture)])
    marks = json.loads(done.stdout)["annotation"]
    assert marks["mask"]["ml"] == pytest.approx(90 * 4 * 4 * 5 / 1000)
    assert marks["point"] == {"xyz_mm": [60, 90, -85], "hu": HU[20, 30, 3]}
    red, green, blue = matplotlib.image.imread(picture)[..., :3].T
    assert (red - green > 0.6).any() and (blue - red > 0.8).any()

    done = CliRunner().invoke(app, [*line, "--point", "-19 -29 -85"])
    assert (done.exit_code, json.loads(done.stdout)["reason_code"]) == (1, "annotation")
