"""What each released format version wrote must go on opening. An archive is never made again.

Each holds a run folder with a CT model, a slide model, a batch's folder with one undelivered
result, three generated cases, and `recorded.json` with the results that they got at the time.
"""

import json
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
from nodes import Pacs

import mmrnet
from mmrnet.inference.runtime import faster_runtimes
from mmrnet.review.roster import run_roster
from mmrnet.tables import read_table
from mmrnet.training.cache import fingerprint


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda file: file.name)
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("recorded.json").read_bytes())


def test_each_model_gives_its_recorded_results(stored):
    for case, recorded in stored.items():
        (result,) = mmrnet.load_model(recorded["model"], runtime="torch").predict(case)
        assert (result.model, result.status, result.call) == tuple(
            recorded[name] for name in ("id", "status", "call")
        )
        assert result.probability == pytest.approx(recorded["probability"], abs=1e-4)
        assert result.views == pytest.approx(recorded["views"], abs=1e-4)


def test_a_training_patient_still_gives_the_very_pixels_that_the_model_knows(stored):
    """If this fails, a step has changed. Keep the old one, under its preprocessing version."""
    model = mmrnet.load_model("run")
    preprocessed = model.preprocessor.preprocess(*model.finder.find(Path("000.nii"), {}))
    assert fingerprint(preprocessed.pixels) in model.manifest.fingerprints


@pytest.mark.skipif("openvino-int8" not in faster_runtimes(), reason="needs VNNI")
def test_the_stored_8_bit_form_stays_within_its_limit(stored):
    (result,) = mmrnet.load_model("run", runtime="openvino-int8").predict("001.nii")
    assert result.probability == pytest.approx(stored["001.nii"]["probability"], abs=0.02)


def test_the_run_gives_its_report_again(stored):
    again = mmrnet.write_report("run/predictions.csv", "again")
    recorded = json.loads(Path("run/metrics.json").read_bytes())["cohorts"]["test"]
    for figure in ("auc", "sensitivity", "specificity"):
        found = again.metrics["cohorts"]["test"][figure]["value"]
        assert found == pytest.approx(recorded[figure]["value"])
    assert stored["000.nii"]["id"] in Path("again/report.html").read_text("utf-8")


def test_the_run_is_reviewed_with_its_own_labels_and_cuts_once_its_table_is_given(stored):
    with pytest.raises(mmrnet.MmrnetError, match="--cohort"):
        run_roster(Path("run"), None)
    (table := Path("cohort.csv")).write_text("patient_id,path,label\nA,a,dMMR\nB,b,pMMR")
    with pytest.raises(mmrnet.MmrnetError, match="none of the patients"):
        run_roster(Path("run"), table)
    table.write_text("patient_id,path,label,age\n000,000.nii,dMMR,40\n001,001.nii,pMMR,60")
    tested = read_table("run/predictions.csv")
    tested.assign(age=50).to_csv("run/predictions.csv", index=False)
    metrics = json.loads(Path("run/metrics.json").read_bytes())
    metrics["cohorts"]["test"]["subgroups"]["age"] = dict.fromkeys(["> 45 to 70", "> 70"])
    Path("run/metrics.json").write_text(json.dumps(metrics))
    found = [(one.score.label, one.levels["age"]) for one in run_roster(Path("run"), table).entries]
    assert found == [("pMMR", "≤ 45"), ("dMMR", "> 45 to 70")]


def test_the_runs_metrics_are_pooled_with_those_of_a_table(stored):
    elsewhere = {"label": ["pMMR", "dMMR"] * 7, "score": range(14)}
    runs = ["run/metrics.json", mmrnet.write_report(pd.DataFrame(elsewhere), "elsewhere")]
    pooled = mmrnet.compare_runs(runs, "both").metrics["pooled"]
    assert 28 / 49 < pooled["auc"]["value"] < 1


def test_warnings_that_were_stored_as_sentences_get_their_codes(stored):
    phantom = "This model was trained on phantoms. Its output says nothing about a patient."
    record = json.loads(Path("run/run.json").read_bytes())
    record["facts"]["warnings"] = [phantom]
    Path("run/run.json").write_text(json.dumps(record))
    with closing(sqlite3.connect("batch/ledger.sqlite")) as db, db:
        change = "UPDATE results SET result = json_set(result, '$.warnings', json_array(?))"
        db.execute(change, (phantom,))
    report = mmrnet.write_report("run/predictions.csv", "again").metrics
    (monitored,) = mmrnet.monitor("batch", "monitoring").metrics["models"].values()
    assert report["warning_codes"] == monitored["warning_codes"] == ["phantom-model"]


def test_the_ledger_keeps_its_rows_and_delivers_what_it_owed(stored):
    before, found = read_table("batch/results.csv"), mmrnet.status("batch")
    assert (found.done, found.refused, found.undelivered) == (1, 1, 1)
    Path("empty").mkdir()
    pacs = Pacs()
    try:
        run = mmrnet.batch("empty", "run", "batch", send_to=pacs.address, eligible="all")
        assert (run.status.delivered, list(pacs.current())) == (1, ["sample"])
    finally:
        pacs.stop()
    kept = ["patient_id", "status", "probability", "call"]
    assert read_table(run.results)[kept].equals(before[kept])


def test_a_newer_version_of_each_is_refused(stored):
    for file in (Path("run/run.json"), Path("run/model/model.json")):
        file.write_text(json.dumps(json.loads(file.read_bytes()) | {"format_version": 99}))
    with closing(sqlite3.connect("batch/ledger.sqlite")) as db:
        db.execute("PRAGMA user_version = 99")
    for opening in (
        lambda: mmrnet.load_model("run"),
        lambda: mmrnet.write_report("run/predictions.csv", "again"),
        lambda: mmrnet.status("batch"),
    ):
        with pytest.raises(mmrnet.MmrnetError, match=r"format version 99.*Upgrade mmrnet"):
            opening()
