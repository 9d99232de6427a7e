import json
import re
import shutil

import numpy as np
import openpyxl
import pandas as pd
import pytest
from cohorts import CHEAP, write_cohort
from scipy.stats import chi2_contingency, kruskal
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import mmrnet
from mmrnet.cli import app
from mmrnet.errors import RecipeError, RunError
from mmrnet.stats import paired_delong, summarise
from mmrnet.tables import as_predictions, read_table
from mmrnet.workflows.run_folder import Run

RIDGE = {**CHEAP, "head.penalty": 1, "precision": "float32"}
REPEATED = {**RIDGE, "split.outer_folds": 2, "split.repeats": 3, "split.learning_curve": True}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """A repeated cross-validation, and its model at hospitals that use the same ids."""
    folder = tmp_path_factory.mktemp("study")
    table = write_cohort(folder, patients=76, signal_hu=15)
    table["path"] = [folder / name for name in table["path"]]
    own = table[:48].assign(split=["train"] * 40 + ["internal"] * 8)
    mmrnet.train(own, folder / "run", recipe="ct-quick", settings=REPEATED)
    north, south = table[48:60], table[61:]
    for name, rows in {"north": north, "south": south}.items():
        renamed = rows.assign(patient_id=[f"P{n}" for n in range(len(rows))])
        mmrnet.evaluate(renamed, folder / "run", folder / name)
    mmrnet.evaluate(table[52:62], folder / "run", folder / "renamed")
    return folder


def sheet(folder, name):
    return list(openpyxl.load_workbook(folder / "tables.xlsx")[name].values)


def test_each_repeat_tests_everyone_once_in_other_folds(study):
    metrics = json.loads((study / "run/metrics.json").read_bytes())
    table = pd.read_csv(study / "run/predictions.csv").query("split == 'cross-validation'")
    starts = ["", "repeat_2_", "repeat_3_"]
    areas = [roc_auc_score(table["label"], table[f"{start}probability"]) for start in starts]
    found = metrics["cohorts"]["cross-validation"]["cross_validation"]
    assert (found["repeats"], found["value"]) == (
        pytest.approx(areas),
        pytest.approx(np.mean(areas)),
    )
    assert f"AUC is {np.mean(areas):.3f}" in metrics["summary"][1]
    assert pd.crosstab(table["fold"], table["repeat_2_fold"]).all(axis=None)
    roles = pd.read_csv(study / "run/splits.csv").set_index("patient_id")
    for row in table.itertuples():
        assert roles.loc[row.patient_id, f"repeat-3-outer-{row.repeat_3_fold:g}"] == row.split


@pytest.mark.parametrize("more", [{}, {"split.outer_folds": 3, "split.group_by_site": True}])
def test_repeats_that_would_be_alike_are_refused(more):
    with pytest.raises(RecipeError, match="repeat"):
        mmrnet.load_recipe("ct-quick", {"split.repeats": 5, **more})


def test_a_runs_predictions_keep_their_whole_numbers(study):
    assert {*read_table(Run(study / "run").predictions)["fold"]} == {"1", "2", ""}


def test_the_learning_curve_ends_at_the_held_out_patients_own_auc(study):
    curve = json.loads((study / "run/metrics.json").read_bytes())["learning_curve"]
    assert [one["patients"] for one in curve] == [4, 8, 16, 24, 32]
    held_out = pd.read_csv(study / "run/splits.csv").query("final == 'held out in fold 1'")
    area = roc_auc_score(held_out["label"], held_out.filter(like="view_").mean(axis=1))
    assert curve[-1]["auc"]["value"] == pytest.approx(area)


def test_the_card_is_readable_and_names_no_patient_or_recipe_key(study):
    card = (study / "run/model/model_card.md").read_text("utf-8")
    assert all(part in card for part in (mmrnet.load_model(study / "run").id, "The AUC is"))
    assert not re.search(rf"\.nii|{study.name}|(?<![\d.])0\d\d\b", card)
    assert re.findall(r"\w+[_.][a-z]\w+", card.partition("## Methods")[2]) == ["test_resnet"]


def test_acquisition_is_that_of_the_series_that_were_read(tumour_run):
    cohort = pd.read_csv(tumour_run.parent / "cohort.csv")
    rows = {row[:2]: row[2] for row in sheet(tumour_run, "Acquisition")}
    assert (
        rows["Tube voltage (kVp)", "120"]
        == rows["Contrast phase", "portal venous"]
        == "30 (100.0%)"
    )
    for thickness, count in cohort["thickness"].value_counts().items():
        assert rows["Slice thickness (mm)", f"{thickness:g}"].startswith(f"{count} (")
    assert {"Scanner", "Pixel size (mm)"} <= {name for name, _ in rows}
    assert "(missing)" not in [row[1] for row in sheet(tumour_run, "Patients")]


def test_one_table_describes_and_compares_all_cohorts(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"split": np.repeat(["train", "internal", "external"], 60)}).assign(
        label=np.resize([0, 0, 1], 180),
        score=rng.random(180),
        age=(40 + rng.exponential(10, 180)).round(),
        sex=rng.choice(["F", "M"], 180),
    )
    mmrnet.write_report(table, tmp_path)
    headers, *rows = sheet(tmp_path, "Patients")
    assert headers[2:4] == ("All (n = 180)", "development (n = 60)")
    rows = {row[:2]: row[2:] for row in rows}
    ages = [own for _, own in table.groupby("split")["age"]]
    assert rows["age", "median (IQR)"][0].startswith(f"{table['age'].median():g} (")
    assert rows["age", "median (IQR)"][-1] == pytest.approx(kruskal(*ages).pvalue)
    sexes = pd.crosstab(table["sex"], table["split"])
    assert rows["sex", "F"][3].startswith(f"{sexes['external']['F']} (")
    assert rows["sex", "F"][-1] == pytest.approx(chi2_contingency(sexes).pvalue)


def test_hospitals_with_the_same_ids_are_pooled_from_folders_or_metrics_alone(study, tmp_path):
    whole = mmrnet.compare_runs([study / "north", study / "south"], tmp_path / "whole").metrics
    files = [shutil.copy(study / n / "metrics.json", tmp_path / f"{n}.json") for n in whole["runs"]]
    done = CliRunner().invoke(app, ["report", *map(str, files), "--out", str(tmp_path / "alone")])
    assert "Pooled over 2 cohorts" in done.stdout
    assert json.loads((tmp_path / "alone/metrics.json").read_bytes())["pooled"] == whole["pooled"]


def test_shared_patients_are_known_by_their_images_and_never_pooled(study, tmp_path):
    runs = [study / "north", study / "renamed"]
    found = mmrnet.compare_runs(runs, tmp_path / "paired", patients="different").metrics
    assert (found["pooled"], found["pairs"][0]["delong"]["n"]) == (None, 8)
    files = [shutil.copy(run / "metrics.json", tmp_path / f"{run.name}.json") for run in runs]
    alone = mmrnet.compare_runs(files, tmp_path / "alone", patients="different").metrics
    assert (alone["pooled"], alone["pairs"][0]["shared"]) == (None, True)


def other_images(run, folder, **changes):
    """Copy a run as if it had other scans of patients with the same ids and labels."""
    shutil.copytree(run, folder)
    table = pd.read_csv(run / "predictions.csv", dtype=str).drop(columns="image_hashes")
    table.assign(**{"path": "other" + table["path"], **changes}).to_csv(
        folder / "predictions.csv", index=False
    )
    return folder


def test_ids_alone_are_a_question_for_the_user(study, tmp_path):
    scores = np.random.default_rng(0).random(12)
    runs = [study / "north", other_images(study / "north", tmp_path / "slides", probability=scores)]
    with pytest.raises(RunError, match=r"same ids.*--patients"):
        mmrnet.compare_runs(runs, tmp_path / "out")
    (pair,) = mmrnet.compare_runs(runs, tmp_path / "out", patients="same").metrics["pairs"]
    table = pd.read_csv(study / "north/predictions.csv")
    expected = paired_delong(table["label"], table["probability"], scores)
    assert (pair["delong"]["value"], pair["delong"]["p"]) == pytest.approx(
        (expected.value, expected.p)
    )


def test_the_same_files_with_other_labels_are_not_taken_for_other_patients(study, tmp_path):
    table = pd.read_csv(study / "north/predictions.csv")
    changes = {"path": table["path"], "label": table["label"][::-1].to_numpy()}
    other = other_images(study / "north", tmp_path / "other", **changes)
    metrics = json.loads((other / "metrics.json").read_bytes())
    (other / "metrics.json").write_text(json.dumps(metrics | {"preprocessing": ""}))
    with pytest.raises(RunError, match="--patients"):
        mmrnet.compare_runs([study / "north", other], tmp_path / "out")


def test_the_same_images_with_the_other_class_as_positive_are_refused(study, tmp_path):
    table = pd.read_csv(study / "north/predictions.csv")
    changes = {"image_hashes": table["image_hashes"], "label": 1 - table["label"]}
    other = other_images(study / "north", tmp_path / "other", **changes)
    with pytest.raises(RunError, match="different labels to 12 of their 12"):
        mmrnet.compare_runs([study / "north", other], tmp_path / "out")


def test_no_patients_hash_travels_in_the_metrics(study):
    hashes = " ".join(pd.read_csv(study / "north/predictions.csv")["image_hashes"]).split()
    text = (study / "north/metrics.json").read_text("utf-8")
    assert len(hashes) >= 12
    assert not [one for one in hashes if one in text]


def test_cross_validated_runs_are_compared_over_their_repeats(study, tmp_path):
    table = pd.read_csv(study / "run/predictions.csv")
    names = ["probability", "repeat_2_probability", "repeat_3_probability"]
    scores = pd.DataFrame(np.random.default_rng(0).random((48, 3)), columns=names)
    other = other_images(study / "run", tmp_path / "other", path=table["path"], **scores)
    found = mmrnet.compare_runs(
        [study / "run", other], tmp_path / "out", cohorts=["cross-validation"], patients="same"
    ).metrics["pairs"][0]["delong"]
    own = table[table["split"] == "cross-validation"]
    plain = [paired_delong(own["label"], own[name], scores[name][own.index]) for name in names]
    values = [one.value for one in plain]
    variance = 2 * np.mean([(one.value / one.statistic) ** 2 for one in plain])
    error = np.sqrt(variance + np.var(values, ddof=1) / 3)
    assert found["statistic"] == pytest.approx(np.mean(values) / error)
    assert found["first_auc"] == pytest.approx(
        np.mean([roc_auc_score(own["label"], own[name]) for name in names])
    )


def hospital(folder, name, seed, **columns):
    """Write the metrics of 40 patients numbered from 1, of whom 10 are positive."""
    rng = np.random.default_rng(seed)
    labels = rng.permutation(40) < 10
    table = {"patient_id": range(1, 41), "label": labels, "score": labels + rng.normal(size=40)}
    table = read_table(pd.DataFrame(table | columns))
    predictions = as_predictions(table, facts=[*columns.keys() & {"site"}])
    metrics = summarise(predictions)
    file = folder / f"{name}.json"
    file.write_text(
        json.dumps(metrics | {"warnings": [], "audit": [], "exclusions": predictions.excluded})
    )
    return file


def test_hospitals_own_tables_are_pooled_without_a_question(tmp_path):
    files = [hospital(tmp_path, f"hospital-{seed}", seed) for seed in range(3)]
    found = mmrnet.compare_runs(files, tmp_path / "out").metrics
    assert len(found["pooled"]["weights"]) == 3
    assert "assumes that no patient is in two" in found["summary"][-1]


@pytest.mark.parametrize(
    ("first", "seed", "second", "message"),
    [
        ({}, 0, {"score": range(40)}, "equally many"),
        (
            {"split": ["train"] * 20 + ["test"] * 20},
            0,
            {"split": ["train", "test"] * 20},
            "equally",
        ),
        ({}, 0, {"label": [None] + [1] * 9 + [0] * 30}, "equally many"),
        ({"site": "Leeds"}, 1, {"site": ["Leeds", "York"] * 20}, "from the site"),
    ],
)
def test_metrics_that_suggest_shared_patients_are_a_question(
    tmp_path, first, seed, second, message
):
    files = [hospital(tmp_path, "first", 0, **first), hospital(tmp_path, "second", seed, **second)]
    with pytest.raises(RunError, match=message):
        mmrnet.compare_runs(files, tmp_path / "out")


def test_paired_tests_within_a_cross_validation_allow_for_it(study):
    views = json.loads((study / "run/metrics.json").read_bytes())["cohorts"]["cross-validation"]
    plain, ours = (views["views"][key][1] for key in ("delong", "cross_validation"))
    assert ours["statistic"] == pytest.approx(plain["statistic"] / np.sqrt(2))
    shown = [cell for row in sheet(study / "run", "Views, DeLong") for cell in row]
    assert pytest.approx(ours["p"]) in shown


def test_a_cross_validation_stored_without_its_interval_is_given_one(study, tmp_path):
    metrics = json.loads((study / "run/metrics.json").read_bytes())
    cohort = metrics["cohorts"]["cross-validation"]
    del cohort["cross_validation"]
    (tmp_path / "old.json").write_text(json.dumps(metrics))
    runs, names = [tmp_path / "old.json", study / "north"], ["cross-validation", "all"]
    found = mmrnet.compare_runs(runs, tmp_path / "out", cohorts=names).metrics["runs"]
    assert list(found) == ["old: cross-validation", "north"]
    variance = found["old: cross-validation"]["cross_validation"]["variance"]
    assert variance == pytest.approx(2 * cohort["auc"]["variance"])


def test_what_cannot_be_set_side_by_side_is_refused(study, tmp_path):
    metrics = json.loads((study / "south/metrics.json").read_bytes())
    kras = {"negative": "wild type", "positive": "mutant", "target": "KRAS"}
    (tmp_path / "kras.json").write_text(json.dumps(metrics | {"classes": kras}))
    for other, out, message in [
        (tmp_path / "kras.json", "out", "KRAS"),
        (study / "north", "out", "given twice"),
        (study / "run/run.json", "out", "not the report of one run"),
        (study / "south", study / "south", "is one of the runs"),
    ]:
        with pytest.raises(RunError, match=message):
            mmrnet.compare_runs([study / "north", other], tmp_path / out, overwrite=True)
