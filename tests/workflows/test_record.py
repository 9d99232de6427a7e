"""A model and its report record what really happened, and a model is held to that record."""

import json
from importlib.metadata import version

import nibabel
import pandas as pd
import pytest
from chores import FAULTY_DECODERS
from cohorts import CHEAP, command
from dicom_writer import abdomen, write_series
from pydicom import dcmread, uid

import mmrnet
from mmrnet.errors import ModelError, TableError
from mmrnet.model.folder import MANIFEST, write_model


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A KRAS model of venous scans, of which one patient has two and two cannot be decoded."""
    folder = tmp_path_factory.mktemp("kras")
    rows = []
    for index in range(50):
        hu, affine = abdomen(seed=index)
        hu[hu < -50] += 60 * (index % 2) * (hu[hu < -50] > -200)
        syntax = {0: uid.JPEGLSLossless, 1: uid.JPEG2000Lossless}.get(index)
        tags = {"PatientID": f"P{index}", "SeriesDescription": "Portal venous"}
        write_series(
            folder / f"s{index}", hu, affine, **tags, **({"syntax": syntax} if syntax else {})
        )
        rows.append(
            [f"P{min(index, 46 + index % 2)}", f"s{index}", ["wild-type", "mutant"][index % 2]]
        )
    table = pd.DataFrame(rows, columns=["patient_id", "path", "KRAS"])
    table.assign(EGFR=table["KRAS"]).to_csv(folder / "cohort.csv", index=False)
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(FAULTY_DECODERS)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder / "site")
        options = {"recipe": "ct-quick", "settings": CHEAP, "label": ["KRAS"], "time_limit_s": 3}
        return mmrnet.train(folder / "cohort.csv", folder / "run", **options)


def test_a_decoder_that_crashes_or_hangs_costs_only_its_patient(run):
    crashed, hung = pd.read_csv(run.folder / "excluded.csv")["reason"]
    assert "crashed" in crashed
    assert "gave no answer within 3 s" in hung


def test_the_methods_tell_of_several_series_and_of_the_phases_read(run):
    page = (run.folder / "report.html").read_text("utf-8")
    assert "2 of 46 patients had more than one series" in page
    assert "portal venous (48)" in page
    assert "cross-fitted held-out" not in page  # A mean of the views is not fitted.


def test_the_target_is_in_every_output(run, tmp_path):
    write_series(tmp_path / "in", *abdomen(seed=99), SeriesDescription="Portal venous")
    done = command("predict", tmp_path / "in", "--model", run.folder, "--out", tmp_path / "out")
    assert "Target: KRAS status" in done.stdout
    (result,) = (tmp_path / "out").glob("*.json")
    assert json.loads(result.read_bytes())["target"] == "KRAS"
    descriptions = [dcmread(file).SeriesDescription for file in (tmp_path / "out").glob("*.dcm")]
    assert ["KRAS status" in text for text in descriptions] == [True, True]
    assert set(pd.read_csv(run.folder / "predictions.csv")["target"]) == {"KRAS"}
    assert "KRAS status" in (run.folder / "report.html").read_text("utf-8")


def test_evaluate_refuses_another_target(run, tmp_path):
    with pytest.raises(TableError, match=r"EGFR.*KRAS|KRAS.*EGFR"):
        mmrnet.evaluate(run.folder.parent / "cohort.csv", run.folder, tmp_path, label=["EGFR"])


def test_a_phase_that_the_model_was_not_trained_on_gets_no_call(run, tmp_path):
    nibabel.save(nibabel.Nifti1Image(*abdomen("arterial")), tmp_path / "arterial.nii")
    nibabel.save(nibabel.Nifti1Image(*abdomen()), tmp_path / "venous.nii")
    arterial, venous = mmrnet.load_model(run.folder).predict(tmp_path)
    assert (arterial.status, arterial.call, venous.status) == (
        "out-of-domain",
        "indeterminate",
        "ok",
    )
    assert "arterial phase" in arterial.reason


def test_a_model_of_unknown_preprocessing_is_refused(run, tmp_path):
    model = mmrnet.load_model(run.folder)
    stored = json.loads((model.folder / MANIFEST).read_bytes())
    assert stored["mmrnet_version"] == version("mmrnet")
    later = {"preprocessing_version": stored["preprocessing_version"] + 1, "mmrnet_version": "9.1"}
    write_model(model.manifest.model_copy(update=later), model.files.values(), tmp_path / "model")
    with pytest.raises(ModelError, match=r"preprocessing version.*Install mmrnet 9\.1"):
        mmrnet.load_model(tmp_path / "model")
