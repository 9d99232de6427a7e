import json
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from cohorts import command
from PIL import Image

import mmrnet
from mmrnet.errors import RunError, TableError


def report(folder, columns, **options):
    pd.DataFrame(columns).to_csv(folder / "table.csv", index=False)
    mmrnet.write_report(folder / "table.csv", folder / "out", **options)
    metrics = json.loads((folder / "out/metrics.json").read_bytes(), parse_constant=pytest.fail)
    return metrics, (folder / "out/report.html").read_text("utf-8")


def test_a_published_table_needs_only_its_subgroups_named(real_data, tmp_path, check_page):
    table = real_data / "statistics/hinata2021_tcga.csv"
    done = command("report", table, "--out", tmp_path, "--subgroup=gender", "--subgroup=lauren")
    assert "AUC is 0.864 (95% interval 0.811 to 0.918)" in done.stdout
    text = check_page(tmp_path / "report.html")
    assert all(part in text for part in ("optimistic", "Intestinal", "Paired DeLong", "(missing)"))
    assert "TCGA-" not in text
    with Image.open(tmp_path / "figures/roc.png") as picture:
        assert picture.info["dpi"] == pytest.approx((300, 300), abs=0.1)
    sheet = dict(
        row[:2] for row in openpyxl.load_workbook(tmp_path / "tables.xlsx")["Accuracy"].values
    )
    assert sheet["AUC"] == pytest.approx(0.8644489417)


@pytest.mark.parametrize(
    ("labels", "scores", "area", "statement"),
    [
        ([0, 1, 0, 1], [0.5] * 4, 0.5, "cannot be told from chance"),
        ([1, 1, 1], [0.2, 0.5, 0.9], None, "One class only"),
        ([0] * 9 + [1] * 9, np.linspace(0, 1, 18), 1, "perfectly separated"),
        ([1] * 9 + [0] * 9, np.linspace(0, 1, 18), 0, "worse than chance"),
        ([0, 1, 0, 1, 1], [0.1, 0.3, 0.4, 0.9, "NA"], 0.75, "no score for another 1"),
        ([0, 1], ["", ""], None, "Nobody has a score"),
        ([0, 1], [0.1, 0.9], 1, "imprecise"),
        ([0, 1, 0, 1], [-3e9, 2, 7, 8e9], 0.75, "not probabilities"),
    ],
)
def test_awkward_scores_get_a_right_figure_or_a_statement(
    tmp_path, labels, scores, area, statement
):
    metrics, page = report(tmp_path, {"label": labels, "score": scores, "sex": "F"})
    assert metrics["cohorts"]["all"]["auc"]["value"] == area
    assert statement in page


def test_users_text_stays_text_and_models_meet_cohorts_in_a_matrix(tmp_path, check_page):
    rng = np.random.default_rng(0)
    columns = {
        "patient": [f"secret{n}" for n in range(120)],
        "label": [0, 1] * 60,
        "split": np.repeat(["<b>colon", "stomach"], 60),
        "<script>a</script>": rng.random(120),
        "$\\b{$": rng.random(120),
        "kind": np.repeat(["=1+1", "<b>$x^$", "胃\x01"] * 4, 10),
    }
    report(tmp_path, columns, subgroups=["kind"])
    text = check_page(tmp_path / "out/report.html")
    assert all(part in text for part in ("=1+1", "<b>$x^$", "each model in each test cohort"))
    assert "secret" not in text + (tmp_path / "out/metrics.json").read_text("utf-8")
    book = openpyxl.load_workbook(tmp_path / "out/tables.xlsx")
    cells = [cell for sheet in book for row in sheet.rows for cell in row if cell.value == "=1+1"]
    assert {cell.data_type for cell in cells} == {"s"}
    with pytest.raises(TableError, match="ids or names"):
        report(tmp_path, columns, subgroups=["patient"])


def test_slides_of_one_case_are_one_patient_and_a_call_is_not_a_score(tmp_path):
    columns = {
        "slide_id": range(8),
        "case_id": ["a1", "A1", "b2", "b2", "c3", "c3", "d4", "d4"],
        "site": ["colon", "liver"] * 4,
        "subtype": ["MSI"] * 2 + ["EBV"] * 2 + ["CIN"] * 2 + ["GS"] * 2,
        "y_pred": [1, 1, 0, 0, 0, 0, 0, 0],
        "y_pred_proba": [0.9, 0.8, 0.4, 0.45, 0.2, 0.3, 0.1, 0.2],
        "location": list("abcdefgh"),
    }
    (tmp_path / "out/figures").mkdir(parents=True)
    (tmp_path / "out/figures/training.png").write_text("the user's own")
    metrics, _ = report(tmp_path, columns, label="subtype", positive="MSI|EBV vs rest")
    assert (metrics["cohorts"]["all"]["n"], metrics["cohorts"]["all"]["auc"]["value"]) == (4, 1)
    assert metrics["classes"]["negative"] == "other (CIN, GS)"
    assert metrics["classes"]["positive"] == "MSI or EBV"
    assert (tmp_path / "out/figures/training.png").exists()


def test_the_probabilities_of_both_classes_are_not_guessed_between(tmp_path):
    with pytest.raises(TableError, match="add up to 1"):
        report(tmp_path, {"label": [0, 1, 1], "p_0": [0.9, 0.2, 0.4], "p_1": [0.1, 0.8, 0.6]})


def test_reporting_loads_no_torch(tmp_path):
    (tmp_path / "t.csv").write_text("label;score\n0;0,1\n1;0,8\n")
    code = "import sys, mmrnet; mmrnet.write_report(*sys.argv[1:]); print('torch' in sys.modules)"
    line = [sys.executable, "-c", code, tmp_path / "t.csv", tmp_path]
    assert subprocess.check_output(line, text=True) == "False\n"


@pytest.mark.parametrize("name", ["metrics.json", "tables.xlsx", "figures/roc.png"])
def test_a_file_that_no_report_wrote_is_not_replaced(tmp_path, name):
    (tmp_path / "out/figures").mkdir(parents=True)
    (tmp_path / "out" / name).write_text("{}")
    with pytest.raises(RunError, match="--overwrite"):
        report(tmp_path, {"label": [0, 1], "score": [0.1, 0.9]})
    assert [file.read_text() for file in (tmp_path / "out").rglob("*.*")] == ["{}"]


def test_a_second_report_removes_only_the_first_ones_figures(tmp_path):
    figures = tmp_path / "out/figures"
    figures.mkdir(parents=True)
    for name in ("roc.png", "roc.pdf"):
        (figures / name).write_text("the user's own")
    report(tmp_path, {"label": [0, 1], "score": [0.1, 0.9]}, overwrite=True)
    report(tmp_path, {"label": [1, 1], "score": [0.1, 0.9]})
    assert [file.name for file in figures.glob("roc.*")] == ["roc.pdf"]


def test_a_header_without_rows_is_refused(tmp_path):
    with pytest.raises(TableError, match="no labels"):
        report(tmp_path, {"label": [], "probability": [], "warnings": []})


def test_a_subgroup_is_not_cut_in_two_ways(tmp_path):
    columns = {"label": [0, 1], "score": [0.1, 0.9], "age": [40, 80]}
    with pytest.raises(RunError, match="'Age' is given twice"):
        report(tmp_path, columns, subgroups=["age=50", "Age=70"])


def test_the_page_the_workbook_and_the_metrics_name_the_target(tmp_path):
    columns = {"KRAS": ["wild-type", "mutant"], "score": [0.1, 0.9]}
    metrics, page = report(tmp_path, columns, label="KRAS")
    assert metrics["classes"]["target"] == "KRAS"
    assert "1 of them KRAS mutant" in metrics["summary"][0]
    title = "Predicting KRAS status: mutant against wild-type"
    assert f"<h1>{title}</h1>" in page
    for sheet in openpyxl.load_workbook(tmp_path / "out/tables.xlsx"):
        assert title in [row[0] for row in sheet.values]
    _, page = report(tmp_path, {"label": [0, 1], "probability": [0.1, 0.9], "target": "KRAS"})
    assert "<h1>Predicting KRAS status" in page


FORMAT_1 = "This model did no better than chance on its held-out patients, so it makes no call."


@pytest.mark.parametrize(
    "said", [{"warnings": "In other words.", "warning_codes": "no-signal"}, {"warnings": FORMAT_1}]
)
def test_a_model_that_makes_no_call_shows_no_figure_at_a_cut_off(tmp_path, said):
    columns = {"label": [0, 1] * 10, "probability": np.linspace(0.499, 0.501, 20), "sex": "F"}
    columns |= {"threshold": 0.5, "band_low": 0.4995, "band_high": 0.5005}
    report(tmp_path, columns | {"call": "indeterminate"} | said)
    book = openpyxl.load_workbook(tmp_path / "out/tables.xlsx")
    figures = dict(row[:2] for row in book["Accuracy"].values)
    assert figures["AUC"] == pytest.approx(0.55)
    assert {figures[name] for name in ("Cut-off", "Sensitivity", "Specificity", "PPV")} == {None}
    assert {"Double threshold", "Prevalence", "Worst errors"}.isdisjoint(book.sheetnames)
