import json
import shutil
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import pytest
from cohorts import CHEAP, command, save, volume, write_cohort
from sklearn.metrics import roc_auc_score

import mmrnet
from mmrnet.errors import RecipeError, RunError, TableError


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cohort")
    table = write_cohort(folder)
    return table.assign(path=[folder / name for name in table["path"]])


def train(table, out, overwrite=False, subgroups=(), **changes):
    file = out.with_suffix(".csv")
    table.to_csv(file, index=False)
    settings = {**CHEAP, **{key.replace("__", "."): value for key, value in changes.items()}}
    return mmrnet.train(
        file, out, recipe="ct-quick", settings=settings, subgroups=subgroups, overwrite=overwrite
    )


def read(run, name="predictions.csv"):
    return pd.read_csv(run.folder / name, dtype={"patient_id": str})


@pytest.mark.slow
def test_shuffled_labels_score_a_half_and_a_planted_leak_does_not(tmp_path):
    table = write_cohort(tmp_path, patients=60, signal_hu=0)
    for index in range(60):  # Displaced near-copies, which no hash can tell are the same patient.
        noise = np.random.default_rng(index).integers(-2, 3, (40, 40, 24), dtype=np.int16)
        save(np.roll(volume(index), 1, axis=0) + noise, tmp_path / f"copy{index:03}.nii")

    def mean_auc(name, shuffles, leak):
        aucs = []
        for seed in range(shuffles):
            rng = np.random.default_rng(seed)
            rows = table.assign(label=rng.permutation(table["label"]))
            if leak:
                copies = rows.assign(patient_id="copy" + rows.patient_id, path="copy" + rows.path)
                rows = pd.concat([rows, copies])
            run = train(rows, tmp_path / f"{name}{seed}", split__test_fraction=0.4)
            aucs.append(run.metrics["cohorts"]["test"]["auc"]["value"])
        return np.mean(aucs)

    honest, leaking = mean_auc("honest", 8, leak=False), mean_auc("leak", 4, leak=True)
    print(f"mean test AUC {honest:.3f}, with the leak {leaking:.3f}")
    # An AUC of 12 against 12 has a standard deviation of 0.12, so the mean of 8 has 0.04.
    assert abs(honest - 0.5) < 0.09 < leaking - 0.5


def test_test_patients_influence_nothing(cohort, tmp_path):
    table = cohort.assign(split=["train"] * 30 + ["internal"] * 10)
    changed = table.copy()
    changed.loc[30:, "label"] = changed.loc[30:, "label"].to_numpy()[::-1]
    runs = train(table, tmp_path / "a"), train(changed.iloc[:-3], tmp_path / "b")
    assert len({mmrnet.load_model(run.folder).id for run in runs}) == 1
    assert runs[0].metrics["cohorts"]["internal"]["auc"]["value"] == 1


def test_evaluate_repeats_the_test_figures_and_leaves_out_training_patients(cohort, tmp_path):
    run = train(cohort, tmp_path / "run", split__folds=3)
    again = mmrnet.evaluate(tmp_path / "run.csv", run.folder / "model", tmp_path / "again")
    first, second = (read(r).set_index("patient_id").sort_index() for r in (run, again))
    assert second.index.tolist() == first.index.tolist()
    assert second["probability"].tolist() == pytest.approx(first["probability"].tolist(), abs=1e-6)
    assert again.metrics["exclusions"] == {"used to make the model": 32}


def test_the_papers_split_by_date_and_site(cohort, tmp_path):
    table = cohort.assign(
        date=["2017-05-01"] * 24 + ["2019-05-01"] * 16, site=["A"] * 32 + ["B"] * 8
    )
    run = train(table, tmp_path / "run", split__test_from="2018-05-01", split__external_sites="B")
    assert read(run).sort_values("patient_id")["split"].tolist() == (
        ["internal"] * 8 + ["external"] * 8
    )


def test_outer_folds_test_everyone_once(cohort, tmp_path):
    run = train(cohort, tmp_path / "run", split__outer_folds=3)
    predictions = read(run)
    assert sorted(predictions["patient_id"]) == sorted(cohort["patient_id"])
    assert predictions["model"].nunique() == 3
    assert run.metrics["cohorts"]["cross-validation"]["auc"]["value"] == pytest.approx(
        roc_auc_score(predictions["label"], predictions["probability"])
    )


def test_copies_and_unreadable_studies_are_listed_and_stop_nothing(cohort, tmp_path):
    shutil.copy(cohort["path"][0], tmp_path / "copy.nii")
    (tmp_path / "broken.nii").write_bytes(cohort["path"][1].read_bytes()[:2000])
    extra = pd.DataFrame(
        {"patient_id": ["a", "b"], "path": ["copy.nii", "broken.nii"], "label": "pMMR"}
    )
    table = pd.concat([extra, cohort]).assign(split=["test"] * 2 + ["train"] * 30 + ["test"] * 10)
    run = train(table, tmp_path / "run")
    reasons = read(run, "excluded.csv").set_index("patient_id")["reason"]
    assert reasons["a"].startswith("The same images as 000")
    assert "broken.nii" in reasons["b"]
    assert run.metrics["cohorts"]["test"]["n"] == 10
    assert read(run).query("status == 'refused'")["patient_id"].tolist() == ["b"]


def test_too_few_of_a_class_is_refused_before_anything_is_read(cohort, tmp_path):
    table = cohort.assign(label=["dMMR"] * 3 + ["pMMR"] * 37, path="absent")
    with pytest.raises(TableError, match="dMMR"):
        train(table, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_finished_run_is_replaced_only_when_asked(cohort, tmp_path):
    manifest = train(cohort, tmp_path / "run").folder / "model" / "model.json"
    written = manifest.stat().st_mtime_ns
    train(cohort, tmp_path / "run")
    with pytest.raises(RunError, match="--overwrite"):
        train(cohort, tmp_path / "run", seed=1)
    with pytest.raises(RecipeError):
        train(cohort, tmp_path / "run", overwrite=True, network__name="resnet1O1")
    with pytest.raises(RunError, match="training run"):
        mmrnet.evaluate(tmp_path / "run.csv", manifest.parent, tmp_path / "run", overwrite=True)
    assert manifest.stat().st_mtime_ns == written
    train(cohort, tmp_path / "run", overwrite=True, seed=1)
    assert json.loads(manifest.read_bytes())["recipe"]["seed"] == 1


def test_a_model_applies_each_subtypes_band_and_leaves_unknown_ones_open(cohort, tmp_path):
    table = cohort.assign(Subtype=["Solid"] * 36 + ["rare"] * 4)
    settings = {"decision.rule": "double", "decision.by": "subtype", "split.folds": 3}
    run = train(table, tmp_path / "run", **settings)
    assert run.metrics["cohorts"]["test"]["double_threshold"]["levels"]["Solid"]["bands"]
    model, path = mmrnet.load_model(run.folder), cohort["path"][1]
    assert model.predict(path, subtype=" SOLID")[0].call == "dMMR"
    for subtype, reason in (("rare", "'rare' has no cut-offs"), ("", "not given")):
        (result,) = model.predict(path, subtype=subtype)
        assert (result.call, reason in result.reason) == ("indeterminate", True)
    done = command("predict", path, "--model", run.folder, "--subtypes", tmp_path / "run.csv")
    assert "Call: dMMR" in done.stdout


def test_a_finished_run_takes_new_subgroups_and_a_wrong_one_stops_it_at_once(cohort, tmp_path):
    table = cohort.assign(cea=range(40))
    with pytest.raises(TableError, match="no column 'kea'"):
        train(table, tmp_path / "run", subgroups=["kea"])
    assert not (tmp_path / "run").exists()
    train(table, tmp_path / "run")
    run = train(table, tmp_path / "run", subgroups=["CEA=19.5"])
    assert run.metrics["characteristics"]["train"]["n"] == [16, 16]
    low = (read(run)["patient_id"].astype(int) < 20).sum()
    assert run.metrics["cohorts"]["test"]["subgroups"]["cea"]["≤ 19.5"]["n"] == low


def test_without_test_patients_the_figures_are_labelled_apparent(cohort, tmp_path):
    run = train(cohort.assign(split="train"), tmp_path / "run")
    assert run.metrics["cohorts"]["train"]["apparent"]
    assert "apparent" in run.metrics["summary"][0]


def test_a_users_own_folder_is_never_replaced(cohort, tmp_path):
    (tmp_path / "run" / "model").mkdir(parents=True)
    (tmp_path / "run" / "model" / "thesis.txt").write_text("mine")
    with pytest.raises(RunError, match="not made by mmrnet"):
        train(cohort, tmp_path / "run", overwrite=True)


@pytest.mark.slow
def test_a_killed_run_resumes_with_the_same_command_to_the_same_model(cohort, tmp_path):
    changes = {"network.frozen": False, "training.epochs": 4, "training.batch_size": 16}
    unbroken = train(cohort, tmp_path / "whole", **changes)
    line = [sys.executable, "-m", "mmrnet", "train", tmp_path / "whole.csv", "--recipe=ct-quick"]
    line += ["--overwrite"]
    line += ["--out", tmp_path / "run", *(f"--set={k}={v}" for k, v in (CHEAP | changes).items())]
    with subprocess.Popen(line) as process:
        while (
            process.poll() is None and not (tmp_path / "run/unfinished/final/axial-1.json").exists()
        ):
            time.sleep(0.01)
        process.kill()
    resumed = subprocess.run(line, capture_output=True, text=True, check=True)
    assert "Resuming" in resumed.stderr
    again = pd.read_csv(tmp_path / "run/predictions.csv").filter(regex="^view_|^probability")
    assert again.to_numpy() == pytest.approx(read(unbroken)[again.columns].to_numpy(), abs=1e-3)
