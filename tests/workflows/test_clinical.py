"""Models with clinical facts and further phases, in every command that uses a model."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from cohorts import CHEAP, save, volume, write_cohort
from dicom_writer import make_slices
from dicom_writer import save as save_dicom
from nodes import push, until
from pydicom import dcmread
from typer.testing import CliRunner

import mmrnet
from mmrnet.cli import app
from mmrnet.errors import ModelError, TableError
from mmrnet.model.clinical import learn_fact
from mmrnet.tables import read_table

SETTINGS = CHEAP | {"network.frozen": True, "split.folds": 2, "clinical": ["age", "sex", "cea"]}


def with_facts(table):
    """CEA is from 2 to 6 in pMMR, and from 8 to 24 in dMMR. Age and sex say nothing."""
    rng, count = np.random.default_rng(0), len(table)
    cea = rng.uniform(2, 6, count) * np.where(table["label"] == "dMMR", 4, 1)
    sex = rng.choice(["female", "Male", "w", "M"], count)
    return table.assign(age=rng.integers(40, 86, count), sex=sex, cea=cea.round(1))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("facts")
    with_facts(write_cohort(folder, signal_hu=0)).to_csv(folder / "cohort.csv", index=False)
    mmrnet.train(folder / "cohort.csv", folder / "run", recipe="ct-quick", settings=SETTINGS)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return mmrnet.load_model(folder / "run", runtime="torch")


def study(name, **tags):
    tags = {"PatientID": name, "PatientAge": "061Y", "PatientSex": "F"} | tags
    return make_slices(volume(100 + len(name)), np.diag([8.0, 8, 8, 1]), **tags)


def unused(result):
    pairs = zip(result.warning_codes, result.warnings, strict=True)
    return " ".join(text for code, text in pairs if code == "view-unused")


def test_facts_come_from_a_table_an_option_or_the_headers(model, folder, tmp_path):
    path, table = tmp_path / "study", tmp_path / "facts.csv"
    save_dicom(study("P1"), path)

    def clinical(facts):
        return model.predict(path, facts=facts)[0].views.get("clinical")

    expected = clinical({"age": 61, "sex": "female", "CEA": 18.5})
    assert expected > 0.5 > clinical({"cea": 2.5})
    assert clinical({"cea": "18,5"}) == expected
    table.write_text("Patient ID;Gender;CEA\nP1;;18,5\nP1;weiblich;18,50\nP2;M;pending\n")
    assert clinical(table) == expected
    table.write_text("patient_id,age,Gender,cea\nP1,45,male,18.5\n")
    assert clinical(table) == clinical({"age": 45, "sex": "M", "cea": 18.5}) != expected
    table.write_text("patient_id,age,cea\nP1,45,18.5\nP1,46,18.5\n")
    assert "age has different values" in unused(model.predict(path, facts=table)[0])
    table.write_text("patient_id,age,CEA (ng/ml)\nP1,45,18.5\n")
    with pytest.raises(TableError, match="no column 'cea'"):
        clinical(table)

    line = ["predict", str(path), "--model", str(folder / "run"), "--runtime", "torch", "--json"]
    done = CliRunner().invoke(app, [*line, "--fact", "cea=18.5"])
    assert json.loads(done.stdout)["views"]["clinical"] == pytest.approx(expected, abs=1e-4)
    assert CliRunner().invoke(app, [*line, "--fact", "kea=18.5"]).exit_code == 2
    assert model.predict(folder, facts={"cea": 3})[0].reason_code == "ambiguous"


@pytest.mark.parametrize(
    ("fact", "why"),
    [
        ({"age": 732}, "age is 732"),
        ({"age": -61}, "age is -61"),
        ({"age": 0.5}, "age is 0.5"),
        ({"cea": 4200}, "cea is 4200"),
        ({"cea": "4 ng/l"}, "cea is not a plain number"),
        ({"cea": None}, "cea is not given"),
        ({"sex": 1}, "sex is none of 'f', 'm'"),
    ],
)
def test_an_unusable_fact_counts_as_missing_and_the_result_says_why(model, folder, fact, why):
    (result,) = model.predict(folder / "001.nii", facts={"age": 61, "sex": "F", "cea": 18} | fact)
    assert why in unused(result)
    assert result.probability == model.predict(folder / "001.nii")[0].probability


def test_a_column_in_another_unit_or_coding_gives_no_value_at_all():
    cea = learn_fact("cea", pd.Series([str(value) for value in range(2, 30)]))
    cells = cea.cells(pd.Series(["20", "400", "900", "1500", "2100"]))
    assert cea.values("20")
    assert [cea.values(cell) for cell in cells] == [None] * 5
    sex = learn_fact("sex", pd.Series(["1", "2"] * 5))
    assert (sex.in_headers, sex.values("2.0")) == (None, [1])
    assert not any(map(sex.values, sex.cells(pd.Series(["0", "1"] * 5))))
    assert learn_fact("sexo", pd.Series(["H", "M"] * 5)).in_headers is None


@pytest.mark.parametrize("name", ["label", "patient_id", "mrn", "msi"])
def test_the_label_or_an_identifier_is_no_fact(folder, tmp_path, name):
    table = pd.read_csv(folder / "cohort.csv", dtype=str)
    msi = table["label"].map({"dMMR": "high", "pMMR": "stable"})
    table.assign(mrn=range(5000, 5040), msi=msi).to_csv(folder / "more.csv", index=False)
    with pytest.raises(TableError, match=r"cannot be a clinical fact|seems to hold ids"):
        mmrnet.train(folder / "more.csv", tmp_path / "run", settings=SETTINGS | {"clinical": name})


@pytest.mark.slow
def test_a_batch_scores_again_only_the_study_whose_row_changed(model, tmp_path):
    for name in ("P1", "P22"):
        save_dicom(study(name), tmp_path / "in" / name)
    table, scored = tmp_path / "facts.csv", []
    for rows in ("P1,3\n", "P1,3\nP22,20\n"):
        table.write_text("patient_id,cea\n" + rows)
        run = mmrnet.batch(tmp_path / "in", model, tmp_path / "out", facts=table, settle_s=0)
        scored.append(run.scored)
        months = mmrnet.monitor(tmp_path / "out", tmp_path / "report").metrics["models"][model.id]
        scored.append(months["all"]["scores"]["n"])
    # At first the two are answered by different variants, and drift follows one of them.
    assert scored == [2, 1, 1, 2]
    (expected,) = model.predict(tmp_path / "in" / "P22", facts={"cea": 20})
    found = read_table(run.results).set_index("patient_id").loc["P22", "probability"]
    assert float(found) == pytest.approx(expected.probability, abs=1e-4)


def test_a_running_node_sees_a_new_row(model, tmp_path):
    table, results = tmp_path / "facts.csv", tmp_path / "spool" / "results.csv"
    table.write_text("patient_id,cea\nP0,3\n")
    stop, ports, images = threading.Event(), [], study("P1")
    options = {"port": 0, "facts": table, "quiet_s": 0.2, "stop": stop, "listening": ports.append}
    with ThreadPoolExecutor() as threads:
        node = threads.submit(mmrnet.serve, model, tmp_path / "spool", **options)
        try:
            assert {*push(until(lambda: ports)[0], images)} == {0}
            until(lambda: results.exists() and "cea is not given" in results.read_text("utf-8"))
            table.write_text("patient_id,cea\nP0,3\nP1,20\n")
            until(lambda: "cea is not given" not in results.read_text("utf-8"))
        finally:
            stop.set()
        node.result()
    assert json.loads(read_table(results)["views"].item())["clinical"] > 0.5


def test_calibration_refits_the_variants_that_a_site_supports(model, tmp_path):
    table = pd.DataFrame({"patient_id": range(24), "label": ["pMMR", "dMMR"] * 12})
    table = with_facts(table.assign(path=[f"{number}.nii" for number in range(24)]))
    for number, name in enumerate(table["path"]):
        save(volume(200 + number), tmp_path / name)
    # The laboratory here reads higher, so the old cut-off calls pMMR patients positive.
    table.assign(cea=table["cea"] * 1.8).to_csv(tmp_path / "site.csv", index=False)
    new = mmrnet.calibrate(tmp_path / "site.csv", model, tmp_path / "new").model
    assert [one.patients for one in new.manifest.variants] == [24, 24]
    facts = {"age": 60, "sex": "F", "cea": 9}
    before, after = (one.predict(tmp_path / "0.nii", facts=facts)[0] for one in (model, new))
    assert after.probability < before.probability

    table.drop(columns="cea").to_csv(tmp_path / "site.csv", index=False)
    done = mmrnet.calibrate(tmp_path / "site.csv", model, tmp_path / "without")
    assert "Dropped, with fewer than 10 patients of a class: with every view" in done.guarantee
    assert "without any clinical facts" in unused(
        done.model.predict(tmp_path / "0.nii", facts=facts)[0]
    )


def test_a_model_with_variants_is_not_fused(model, folder, tmp_path):
    with pytest.raises(ModelError, match="reads the tumour or clinical facts"):
        mmrnet.fuse([folder / "cohort.csv"] * 2, [model, model], tmp_path / "both")


def test_evaluation_of_a_tumour_model_repeats_the_answers_of_training(tumour_run, tmp_path):
    trained = read_table(tumour_run / "predictions.csv").set_index("patient_id")
    table = pd.read_csv(tumour_run.parent / "cohort.csv", dtype=str).set_index("patient_id")
    seen = table.index.difference(trained.index)[0]
    table = table.loc[[*trained.groupby("label").head(2).index, seen]]
    for column in ("path", "mask"):
        table[column] = table[column].map(tumour_run.parent.joinpath, na_action="ignore")
    table.to_csv(tmp_path / "cohort.csv")
    model = mmrnet.load_model(tumour_run, runtime="torch")
    run = mmrnet.evaluate(tmp_path / "cohort.csv", model, tmp_path / "out")
    found = read_table(run.folder / "predictions.csv").set_index("patient_id")
    assert list(found.index) == list(table.index[:-1])
    for column in ("probability", "view_clinical", "unaided_probability", "unaided_dice"):
        ours, theirs = (pd.to_numeric(one.loc[found.index, column]) for one in (found, trained))
        np.testing.assert_allclose(ours, theirs, atol=0.01)
    assert found["unaided_status"].equals(trained.loc[found.index, "unaided_status"])


def test_a_study_is_held_for_a_further_phase_that_the_model_reads(tumour_run, tmp_path):
    trained = read_table(tumour_run / "predictions.csv")
    name = trained["patient_id"][trained["unaided_status"] == "ok"].iloc[0]
    files = [one for one in (tumour_run.parent / "studies" / name).rglob("*") if one.is_file()]
    early = [one for one in files if "art" in dcmread(one).SeriesDescription.lower()]
    model, options = mmrnet.load_model(tumour_run, runtime="torch"), {"settle_s": 0}
    (tmp_path / "in" / name).mkdir(parents=True)
    blank = [dcmread(file) for file in files if file not in early]
    for image in blank:  # Another patient, whose body is of one density throughout.
        image.PatientID, image.StudyInstanceUID, image.AccessionNumber = "none", "2.25.1", "B1"
        air = (-500 - image.get("RescaleIntercept", 0)) / image.get("RescaleSlope", 1)
        pixels = image.pixel_array
        image.PixelData = np.where(pixels > air, air + 400, pixels).astype(pixels.dtype).tobytes()
    save_dicom(blank, tmp_path / "in" / "none")
    states = []
    for part in ({*files} - {*early}, early):
        for file in part:
            (tmp_path / "in" / name / f"{files.index(file)}.dcm").write_bytes(file.read_bytes())
        states.append(mmrnet.batch(tmp_path / "in", model, tmp_path / "out", **options).status)
    assert "No usable arterial series" in states[0].problems[0].reason
    assert [(one.held, one.done, one.refused) for one in states] == [(1, 0, 1), (0, 1, 1)]
    assert [one.reason_code for one in states[1].problems] == ["no-tumour"]
