from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cohorts import CHEAP, write_cohort

import mmrnet
from mmrnet.errors import RunError, TableError
from mmrnet.tables import read_cohort, read_table


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "patient_id": ["007", "7a", "123456789012345678", "=1+1"],
            "path": [Path("a.nii"), "deep/b, c.nii", None, "d.nii"],
            "label": pd.Categorical(["dMMR", "pMMR", "pMMR", None]),
            "smoker": pd.array([True, False, None, True], "boolean"),
            "date": pd.to_datetime(["2021-04-03", "2020-01-02", None, "2019-12-25"]),
            "cea": [4.25, np.nan, 1e-7, 3],
        },
        index=[9, 9, 2, 0],
    )


def test_a_dataframe_is_read_as_its_file_is(frame, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame.to_csv("table.csv", index=False)
    assert read_table(frame).equals(read_table("table.csv"))
    assert read_table(frame.set_index("patient_id")).equals(read_table("table.csv"))
    assert read_table(frame).iloc[0].tolist() == [
        "007",
        "a.nii",
        "dMMR",
        "True",
        "2021-04-03",
        "4.25",
    ]
    cohort = read_cohort(frame)
    assert cohort == read_cohort("table.csv")
    assert cohort.patients[1].rows[0].path == tmp_path.resolve() / "deep/b, c.nii"


@pytest.mark.parametrize("labels", [[1, 0, np.nan], [True, False, None]])
def test_labels_with_a_gap_keep_their_meaning(labels):
    cohort = read_cohort(pd.DataFrame({"patient_id": [1, 2, 3], "path": "a", "label": labels}))
    assert [(one.id, one.label) for one in cohort.patients] == [("1", 1), ("2", 0)]


def test_what_a_dataframe_has_lost_is_named(frame):
    with pytest.raises(TableError, match=r"DataFrame.*row 2.*losing its last digits"):
        read_cohort(frame.assign(patient_id=123456789012345678.0 + 1000 * np.arange(4)))
    with pytest.raises(TableError, match="several levels of headers"):
        read_table(pd.concat({"a": frame}, axis=1))


def test_a_whole_study_needs_no_table_on_disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = write_cohort(tmp_path, patients=24)
    Path("cohort.csv").unlink()
    run = mmrnet.train(table[:16], "run", recipe="ct-quick", settings=CHEAP)
    tested = mmrnet.evaluate(table[16:], "run", "tested").predictions
    assert tested["patient_id"].tolist() == table["patient_id"][16:].tolist()
    assert tested["label"].tolist() == [0, 1] * 4

    model = mmrnet.load_model("run")
    results = model.predict([*table["path"][16:18], "absent.nii"])
    assert [one.probability for one in results[:2]] == pytest.approx(tested["probability"][:2])
    assert results[2].status == "refused"
    with pytest.raises(ValueError, match="single path"):
        model.predict(table["path"], point="0 0 0")
    with pytest.raises(TypeError, match="column of paths"):
        model.predict(table)

    again = mmrnet.write_report(run.predictions, "again")
    assert again.metrics["cohorts"]["test"]["auc"] == run.metrics["cohorts"]["test"]["auc"]
    with pytest.raises(RunError, match=r"no predictions\.csv"):
        _ = again.predictions
