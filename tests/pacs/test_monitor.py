import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from cohorts import command, volume
from dicom_writer import save, write_series
from nodes import study
from openpyxl import load_workbook
from pydicom import uid
from sklearn.metrics import roc_auc_score

import mmrnet
from mmrnet.errors import RunError, TableError
from mmrnet.tables import read_table

# Name, study date, whether the image looks dMMR, and what pathology found.
STUDIES = [
    ("PAT-01", "20240105", 1, "dMMR"),
    ("PAT-02", "20240111", 0, "pMMR"),
    ("PAT-03", "20240120", 0, "dMMR"),
    ("PAT-04", "20240302", 1, "pMMR"),
    ("PAT-05", "20240309", 0, "pMMR"),
    ("PAT-06", "20240310", 1, "dMMR"),
    ("PAT-07", "20240311", 1, "not tested"),
    ("PAT-01", "20240325", 0, "dMMR"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model_folder):
    """A batch's folder, whose model and images have since gone."""
    top = tmp_path_factory.mktemp("monitor")
    for number, (name, date, is_bright, _) in enumerate(STUDIES):
        write_series(
            top / "root" / str(number),
            volume(100 + number, 80 * is_bright),
            np.diag([8.0, 8, 8, 1]),
            PatientID=name,
            AccessionNumber=f"ACC-{number}",
            StudyInstanceUID=uid.generate_uid(),
            StudyDate=date,
            ManufacturerModelName="<b>Late" if date > "202402" else "Early",
        )
    save(study("PAT-09", 1, StudyDate="20240301"), top / "root" / "single")
    trained_on = read_table(model_folder.parent / "splits.csv").query("split == 'train'")
    shutil.copy(
        model_folder.parents[1] / f"{trained_on['patient_id'].iloc[0]}.nii", top / "root/PAT-10.nii"
    )
    shutil.copytree(model_folder, top / "model")
    mmrnet.batch(top / "root", top / "model", top / "out", settle_s=0, hold_hours=0)
    for name in ("root", "model"):
        shutil.rmtree(top / name)
    return top / "out"


@pytest.fixture
def pathology():
    rows = [(name, f"ACC-{number}", truth) for number, (name, *_, truth) in enumerate(STUDIES)]
    return pd.DataFrame(rows, columns=["MRN", "Accession", "MMR status"])


def accuracy_from(folder, table, tmp_path, **options):
    table.to_csv(tmp_path / "labels.csv", index=False)
    run = mmrnet.monitor(folder, tmp_path / "report", labels=tmp_path / "labels.csv", **options)
    (model,) = run.metrics["models"].values()
    return model["accuracy"]["cohorts"]["prospective"], model["exclusions"]


def expected(folder, numbers):
    """Count the served calls in results.csv against pathology."""
    rows = read_table(folder / "results.csv").set_index("accession")
    rows = rows.loc[[f"ACC-{number}" for number in numbers]]
    assert set(rows["status"]) == {"ok"}
    truth = np.array([STUDIES[number][3] == "dMMR" for number in numbers])
    called = (rows["call"] == "dMMR").to_numpy()
    cells = {"tp": truth & called, "fp": ~truth & called, "fn": truth & ~called}
    counts = {name: cell.sum() for name, cell in (cells | {"tn": ~truth & ~called}).items()}
    return counts, pytest.approx(roc_auc_score(truth, rows["probability"].astype(float)))


def test_the_page_counts_each_month_and_names_no_patient(folder, pathology, tmp_path, check_page):
    others = pd.DataFrame({"MRN": ["PAT-09", "PAT-10", "PAT-77"], "MMR status": "pMMR"})
    with pd.ExcelWriter(tmp_path / "labels.xlsx") as book:
        table = pd.concat([pathology.drop(columns="Accession"), others])
        table.assign(KRAS="mutant").to_excel(book, index=False, startrow=2)
        book.sheets["Sheet1"]["A1"] = "Pathology, first quarter"
    out = tmp_path / "report"
    done = command("monitor", folder, "--labels", tmp_path / "labels.xlsx", "--out", out)
    assert done.returncode == 0, done.stderr

    (model,) = (
        mmrnet.monitor(folder, out, labels=tmp_path / "labels.xlsx").metrics["models"].values()
    )
    months = [model["months"][f"2024-0{month}"] for month in (1, 2, 3)]
    assert [(one["studies"], one["refused"]["count"]) for one in months] == [(3, 0), (0, 0), (6, 1)]
    assert months[0]["acquisition"]["scanner"]["counts"] == {"Early": 3}
    assert months[0]["scores"]["distance"] is not None
    cohort = model["accuracy"]["cohorts"]["prospective"]
    assert (cohort["confusion"], cohort["auc"]["value"]) == expected(folder, range(6))
    assert cohort["cut_off"] == {"source": "table", "optimistic": False}
    assert model["exclusions"] == {"no label": 1, "refused": 1, "used to make the model": 1}

    sheets = [str(list(sheet.values)) for sheet in load_workbook(out / "tables.xlsx")]
    page = check_page(out / "report.html")
    assert "<b>Late" in page
    for text in (page, done.stdout, (out / "metrics.json").read_text(), *sheets):
        assert not any(secret in text for secret in ("PAT-", "ACC-", "Erin", str(folder.parent)))


def test_accession_numbers_choose_the_study_and_a_patient_counts_once(folder, pathology, tmp_path):
    by_accession = pathology.drop(columns="MRN")
    cohort, _ = accuracy_from(folder, by_accession, tmp_path)
    assert cohort["confusion"] == expected(folder, range(6))[0]
    for table in (by_accession[1:], pathology[1:]):
        cohort, _ = accuracy_from(folder, table, tmp_path)
        assert cohort["confusion"] == expected(folder, [1, 2, 3, 4, 5, 7])[0]

    by_accession.loc[7, "MMR status"] = "pMMR"
    cohort, left_out = accuracy_from(folder, by_accession, tmp_path)
    assert (cohort["n"], left_out["conflicting labels"]) == (5, 1)


def test_a_table_that_cannot_judge_the_model_is_refused(folder, pathology, tmp_path):
    labels = pathology.pop("MMR status").map({"dMMR": "1", "pMMR": "0"})
    for table, message in (
        (pathology.assign(EGFR=labels), "labels of EGFR, but the model predicts MMR"),
        (pathology.assign(MMR=labels), "--positive"),
        (pd.DataFrame({"MRN": ["X1", "X2"], "MMR": "dMMR"}), "No id in labels.csv matches"),
    ):
        with pytest.raises(TableError, match=message):
            accuracy_from(folder, table, tmp_path)
    cohort, _ = accuracy_from(folder, pathology.assign(MMR=labels), tmp_path, positive="1")
    assert cohort["confusion"] == expected(folder, range(6))[0]


def test_a_runs_report_is_not_replaced(folder, model_folder, tmp_path):
    shutil.copy(model_folder.parent / "metrics.json", tmp_path)
    with pytest.raises(RunError, match="would be replaced"):
        mmrnet.monitor(folder, tmp_path)


def test_an_empty_folder_gives_a_page_that_says_so(model_folder, pathology, tmp_path):
    (tmp_path / "root").mkdir()
    mmrnet.batch(tmp_path / "root", model_folder, tmp_path / "out")
    pathology.to_csv(tmp_path / "labels.csv")
    run = mmrnet.monitor(tmp_path / "out", tmp_path / "report", labels=tmp_path / "labels.csv")
    assert "holds no results yet" in (run.folder / "report.html").read_text()


def test_a_format_1_ledger_is_read_before_and_after_another_model_migrates_it(
    model_folder, tmp_path, monkeypatch
):
    with tarfile.open(Path(__file__).parents[1] / "stored/version-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    (old,) = set(read_table("batch/results.csv")["model"])
    before = mmrnet.monitor("batch", "report").metrics["models"]
    assert (before[old]["all"]["studies"], before[old]["all"]["refused"]["count"]) == (2, 1)

    Path("root").mkdir()
    shutil.copy("001.nii", "root")
    mmrnet.batch("root", model_folder, "batch", settle_s=0)
    after = mmrnet.monitor("batch", "report").metrics["models"]
    assert (len(after), after[old]) == (2, before[old])
