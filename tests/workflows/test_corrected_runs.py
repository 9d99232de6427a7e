import json
import shutil

import pytest
from cohorts import CHEAP, write_cohort

import mmrnet
from mmrnet.errors import RunError
from mmrnet.tables import read_table
from mmrnet.tables.cohorts.corrections import Corrections
from mmrnet.tables.cohorts.studies import read_studies
from mmrnet.workflows.run_folder import cohort_of, read_cohort_of


def test_a_run_applies_and_counts_corrections_and_flags_the_late_ones(tmp_path):
    folder = tmp_path / "study"
    folder.mkdir()
    write_cohort(folder, patients=24)
    table, run = folder / "cohort.csv", folder / "run"

    def correct(id_, *action, **options):
        Corrections(table).add(
            dict(read_studies(table, corrected=False))[id_].name,
            *action,
            who="Dr Reader",
            **options,
        )

    def train(**options):
        return mmrnet.train(table, run, recipe="ct-quick", settings=CHEAP, **options).metrics

    correct("000", "exclude", "no tumour visible, says Dr Reader")
    correct("001", "proposal", "-100 -100 80")
    metrics = train()
    assert metrics["corrections"] == {"excluded": 1, "proposal": 1}
    assert metrics["exclusions"] == {"in review: no tumour visible": 1}
    assert "corrected-after-scores" not in metrics["warning_codes"]
    assert "says Dr Reader" in read_table(run / "excluded.csv")["reason"].item()

    roles = read_table(run / "splits.csv").query("patient_id != '001'").groupby("split")
    seen, later, undone, *_ = roles.get_group("test")["patient_id"]
    trained = roles.get_group("train")["patient_id"].iloc[0]
    first_key = json.loads((run / "run.json").read_bytes())["key"]
    correct(seen, "exclude", "after treatment", scores_seen_in=run)
    correct(later, "point", "-100 -100 80")
    correct(undone, "exclude", "after treatment", scores_seen_in=run)
    correct(undone, "undo", scores_seen_in=run)
    metrics = train(overwrite=True)
    assert json.loads((run / "run.json").read_bytes())["key"] != first_key
    counts = {"excluded": 2, "proposal": 1, "point": 1, "after_scores": 2}
    assert metrics["corrections"] == counts
    assert "corrected-after-scores" in metrics["warning_codes"]
    page = (run / "report.html").read_text("utf-8")
    assert "2 patient(s) were corrected or excluded after" in page
    assert "Studies with the tumour placed by hand" in page
    for file in ("report.html", "run.json", "model/model.json"):
        assert "Dr Reader" not in (run / file).read_text("utf-8")

    assert len(read_cohort_of(run).patients) == 24
    run = shutil.move(run, tmp_path / "run")
    with pytest.raises(RunError, match=r"no longer at .*cohort\.csv\. Give .* --cohort"):
        cohort_of(run)
    table = shutil.move(folder, tmp_path / "moved") / "cohort.csv"
    correct(trained, "checked")
    assert train() == metrics
    assert cohort_of(run) == table


def test_a_run_of_format_1_says_that_it_does_not_name_its_table(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 1, "key": ""}))
    with pytest.raises(RunError, match="does not say which cohort table"):
        cohort_of(tmp_path)


def test_building_the_cohort_again_keeps_the_corrections(tmp_path):
    labels, table = tmp_path / "labels.csv", tmp_path / "built.csv"
    rows = write_cohort(tmp_path, patients=4)[["patient_id", "label"]]
    rows[2:].to_csv(labels, index=False)
    mmrnet.build_cohort(tmp_path, labels, table)
    Corrections(table).add(read_studies(table)[0].row.name, "exclude", "wrong patient", who="")
    rows.to_csv(labels, index=False)
    built = mmrnet.build_cohort(tmp_path, labels, table)
    assert "built.corrections.csv is kept, and applies to 1 of these studies." in built.notes
    assert [one.patient_id for one in read_studies(table)] == ["000", "001", "003"]
