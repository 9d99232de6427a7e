import json
import subprocess
import sys

import cv2
import nibabel
import numpy as np
import pandas as pd
import pytest
import SimpleITK
from cohorts import command, ct
from dicom_writer import abdomen, write_series

import mmrnet
from mmrnet.errors import ImageError, RunError


@pytest.fixture
def export(tmp_path):
    """A patient with two phases and no descriptions, one with an unenhanced scan, and an MR."""
    root = tmp_path / "export"
    for number, phase in enumerate(["portal venous", "arterial"], 2):
        write_series(root / "a" / str(number), *abdomen(phase), SeriesNumber=number)
    write_series(root / "b", *abdomen("unenhanced"), PatientID="../=P2")
    write_series(root / "c", *abdomen(), PatientID="P3", Modality="MR")
    return root


def test_inspect_gives_each_series_the_choice_and_the_reasons(export):
    done = command("inspect", export, "--json")
    first, _, mr = map(json.loads, done.stdout.splitlines())
    assert (done.returncode, first["chosen"], mr["status"]) == (0, "2", "refused")
    assert [series["phase"] for series in first["series"]] == ["portal venous", "arterial"]
    assert "aorta" in first["series"][1]["passed_over"]
    assert (first["series"][0]["thickness_mm"], first["series"][0]["coverage_mm"]) == (5, 60)
    assert "Example" not in done.stdout + command("inspect", export).stdout


def test_inspect_follows_a_recipe_and_draws_the_views(export, tmp_path):
    (tmp_path / "r.yaml").write_text("ct: {selection: {phase: arterial}}")
    picture = tmp_path / "views.png"
    done = command("inspect", export / "a", "--recipe", tmp_path / "r.yaml", "--picture", picture)
    assert "* Series 3" in done.stdout
    assert (cv2.imread(str(picture)) == 0).all(axis=-1).mean() > 0.2  # The views' black field.


def test_inspect_loads_no_heavy_library(export):
    code = (
        "import sys, mmrnet, mmrnet.cli; list(mmrnet.inspect(sys.argv[1]));"
        "print({'torch', 'pandas', 'matplotlib', 'SimpleITK'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, export], text=True) == "set()\n"


def test_itk_and_nibabel_both_read_the_converted_study(export, tmp_path):
    assert command("convert", export / "a", "--out", tmp_path / "a.nii.gz").returncode == 0
    hu, affine = abdomen("portal venous")
    image, itk = nibabel.load(tmp_path / "a.nii.gz"), SimpleITK.ReadImage(tmp_path / "a.nii.gz")
    assert np.array_equal(image.get_fdata(), hu)
    assert image.affine == pytest.approx(affine)
    assert np.array_equal(SimpleITK.GetArrayFromImage(itk).T, hu)
    ras = (affine @ [5, 7, 3, 1])[:3]
    assert itk.TransformIndexToPhysicalPoint((5, 7, 3)) == pytest.approx(ras * [-1, -1, 1])


def test_convert_asks_which_of_several_studies(export, tmp_path):
    done = command("convert", export, "--out", tmp_path / "x.nii")
    assert (done.returncode, "--study" in done.stderr) == (1, True)
    key = list(mmrnet.inspect(export))[1].study.key
    (converted,) = mmrnet.convert(export, tmp_path / "x.nii", study=key)
    assert converted.patient_id == "../=P2"


def test_a_whole_export_is_converted_and_its_refusals_listed(export):
    for _ in range(2):  # The second run meets the first one's files inside the export.
        assert command("convert", export, "--out", export / "nifti").returncode == 0
        index = pd.read_csv(export / "nifti" / "converted.csv", keep_default_na=False)
        assert ["MR" in reason for reason in index["reason"]] == [False, False, True]
        written = {file.name for file in export.rglob("*.nii.gz")}
        assert written == set(index["path"][:2]) == {f.name for f in export.glob("nifti/*.gz")}


def test_convert_never_replaces_its_input(export, tmp_path):
    mmrnet.convert(export / "a", tmp_path / "a.nii")
    with pytest.raises(RunError, match="is the input"):
        mmrnet.convert(tmp_path / "a.nii", tmp_path / "a.nii")
    assert command("convert", export / "a", "--out", tmp_path / "a.nrrd").returncode == 2


def test_a_recipe_for_enhanced_ct_refuses_an_unenhanced_study(export):
    def preprocess(**settings):
        finder, preprocessor = ct(**settings)
        return preprocessor.preprocess(*finder.find(export / "b", {}))

    with pytest.raises(ImageError, match="no intravenous contrast"):
        preprocess()
    assert "unenhanced" in preprocess(**{"ct.selection.phase": "any"}).source


def test_convert_replaces_another_file_only_when_asked(export, tmp_path):
    out = tmp_path / "a.nii.gz"
    out.write_bytes(b"a mask drawn by hand")
    with pytest.raises(mmrnet.MmrnetError, match="--overwrite"):
        mmrnet.convert(export / "a", out)
    assert out.read_bytes() == b"a mask drawn by hand"
    mmrnet.convert(export / "a", out, overwrite=True)
    assert mmrnet.convert(export / "a", out)[0].file == out
