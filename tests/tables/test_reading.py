import csv
import datetime

import openpyxl
import pandas as pd
import pytest

from mmrnet.errors import TableError
from mmrnet.tables import default_subgroups, find_column, parse_ids, read_table, write_table
from mmrnet.tables.reading import MAX_TABLE_BYTES

LONG_ID = "123456789012345678"
CLEAN = f"id,label,size\n007,dMMR,1.5\n{LONG_ID},pMMR,\n"
CELLS = {"id": ["007", LONG_ID], "label": ["dMMR", "pMMR"], "size": ["1.5", ""]}


def from_text(folder, text, **options):
    (folder / "t.csv").write_bytes(text.encode())
    return read_table(folder / "t.csv", **options)


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def from_book(folder, book, **options):
    book.save(folder / "t.xlsx")
    return read_table(folder / "t.xlsx", **options)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , "),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Cohort, 2021\nSurgery, Bern\n" + CLEAN.replace(",", ";").replace(".", ","),
        "Cohort 2021,,\nExported:,today,by me\n,,\n" + CLEAN,
        CLEAN.replace("\n", ",,\n\n"),
        "".join(f",{line}\n" for line in CLEAN.splitlines()),
        CLEAN.replace("pMMR,", "pMMR"),
        CLEAN.replace("007", '="007"'),
        CLEAN + "id,label,size\n",
        CLEAN + "Total,,1.5\n",
        "Cohort, Bern, 2021\n\n" + CLEAN,
        *(
            CLEAN.replace("pMMR,", f"pMMR,{marker}")
            for marker in ("NA", "n/a", "--", "'--", "-", "[Not Available]", "#N/A")
        ),
    ],
)
def test_ways_of_saving_a_table_give_the_same_cells(tmp_path, text):
    assert from_text(tmp_path, text).to_dict("list") == CELLS


def test_the_index_is_the_row_that_a_spreadsheet_shows(tmp_path):
    table = from_text(tmp_path, 'Title\n\nid,note\na,"two\nlines"\n\nb,x\n')
    assert table.index.tolist() == [4, 6]


def test_a_blank_first_header_does_not_hide_the_header_row(tmp_path):
    assert from_text(tmp_path, '"",label\na,1\nb,0\n')["label"].tolist() == ["1", "0"]


def test_semicolons_inside_cells_are_not_the_separator(tmp_path):
    table = from_text(tmp_path, "id,genes\n1,a;b;c\n2,d;e;f\n")
    assert table["genes"].tolist() == ["a;b;c", "d;e;f"]


def test_a_dash_is_a_value_beside_a_plus(tmp_path):
    assert from_text(tmp_path, "id,EGFR\n1,+\n2,-\n")["EGFR"].tolist() == ["+", "-"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "t.csv is empty"),
        ("id,site\n1,Zürich\n".encode("cp1252"), "UTF-8 CSV or as xlsx"),
        (CLEAN.encode("utf-16-le"), "UTF-8 CSV or as xlsx"),
        (b'id,note\n1,"open\n2,x\n', "row 2: a quotation mark"),
        (b"id,note\n1,a\n2,b,c\n3,d\n", "row 3 has 3 cells"),
    ],
)
def test_unreadable_text_is_one_clear_line(tmp_path, content, message):
    (tmp_path / "t.csv").write_bytes(content)
    with pytest.raises(TableError, match=message) as error:
        read_table(tmp_path / "t.csv")
    assert "\n" not in str(error.value)


def test_absent_damaged_and_huge_files_are_refused(tmp_path):
    (tmp_path / "bad.xlsx").write_bytes(b"PK\x03\x04 cut short")
    with (tmp_path / "huge.csv").open("wb") as stream:
        stream.truncate(MAX_TABLE_BYTES + 1)
    for name, message in [
        ("absent.csv", "cannot be read"),
        (".", "cannot be read"),
        ("bad.xlsx", "damaged"),
        ("huge.csv", "larger than 256 MB"),
    ]:
        with pytest.raises(TableError, match=message):
            read_table(tmp_path / name)


def test_workbook_cells_read_as_they_are_shown(tmp_path):
    book = workbook(
        [
            ["Cohort"],
            ["id", "flag", "date", "size", "site"],
            [7, True, datetime.datetime(2021, 3, 4), 1.25, "Bern"],
            [12345, False, datetime.datetime(2021, 3, 4, 9, 30), 5.0, None],
        ]
    )
    book.active["A3"].number_format = "000"
    book.active["A4"].number_format = '"P"00-00'
    book.active["Z1000000"].number_format = "0.0"
    book.active.merge_cells("E3:E4")
    assert from_book(tmp_path, book).to_dict("list") == {
        "id": ["007", "P123-45"],
        "flag": ["TRUE", "FALSE"],
        "date": ["2021-03-04", "2021-03-04 09:30:00"],
        "size": ["1.25", "5"],
        "site": ["Bern", "Bern"],
    }


def test_the_sheet_with_the_expected_headers_is_read(tmp_path, caplog):
    book = workbook([["column", "meaning"], ["id", "hospital number"]])
    for row in (["ID", "Label"], ["a", 1]):
        (book["data"] if "data" in book else book.create_sheet("data")).append(row)
    assert from_book(tmp_path, book, expect=["id", "label"])["ID"].tolist() == ["a"]
    assert "read the sheet 'data', not 'Sheet'" in caplog.text


def test_ids_whose_digits_a_spreadsheet_lost_are_refused(tmp_path):
    for table in (
        from_book(tmp_path, workbook([["id", "x"], [int(LONG_ID), 1]])),
        from_text(tmp_path, "id;x\n1,23457E+17;1\n"),
        from_text(tmp_path, "id,x\n123456789012345000,1\n223456789012346000,1\n"),
    ):
        with pytest.raises(TableError, match=r"t\.\w+, row 2, column 'id'.*as text"):
            parse_ids(table["id"])
    assert parse_ids([LONG_ID, "12E3"]).tolist() == [LONG_ID, "12E3"]


def test_columns_are_found_in_any_spelling_but_never_guessed(tmp_path):
    table = from_text(tmp_path, " Patient  ID ,label,label\n1,a,b\n")
    assert find_column(table, "patient_id") == "Patient ID"
    with pytest.raises(TableError, match="several columns for 'label'"):
        find_column(table, "label")
    with pytest.raises(TableError, match=r"t\.csv has no column 'path'.*'Patient ID'"):
        find_column(table, "path")


def test_default_subgroups_are_the_site_and_the_papers_six():
    chosen = [
        "Site",
        "slice_thickness_mm",
        "T",
        "pN stage",
        "SEX",
        "diameter_cm",
        "Tumour location",
    ]
    assert default_subgroups(["name", "age", "stage", "M", *chosen, "notes"]) == chosen


def test_written_text_is_no_formula_and_reads_back(tmp_path):
    texts = ["=1+1", "+41 31", "-a", "@x", "'=1", "'quoted", "<b>", "-1.5", 'a,"b"\nc', '="007"']
    numbers = [-1 / 3] * len(texts)
    write_table(pd.DataFrame({"=text": texts, "number": numbers}), tmp_path / "out" / "t.csv")
    with (tmp_path / "out" / "t.csv").open(newline="") as stream:
        rows = list(csv.reader(stream))
    assert [text for text, _ in rows if text[0] in "=+-@"] == ["-1.5"]
    assert [float(number) for _, number in rows[1:]] == numbers
    assert read_table(tmp_path / "out" / "t.csv")["=text"].tolist() == texts
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["t.csv"]


def test_missing_values_are_written_blank(tmp_path):
    frame = pd.DataFrame({"id": ["a", "b"], "call": [None, "x"], "p": [float("nan"), 0.5]})
    write_table(frame, tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text() == "id,call,p\na,,\nb,x,0.5\n"


@pytest.mark.parametrize(
    ("name", "reader"),
    [
        ("tables/COAD_MSI_CLASS.csv", pd.read_csv),
        ("tables/hinata2021_training4_tcga.xlsx", pd.read_excel),
        ("statistics/hinata2021_tcga.csv", pd.read_csv),
    ],
)
def test_real_tables_read_as_in_pandas(real_data, name, reader):
    expected = reader(real_data / name, dtype=str).fillna("").to_numpy().tolist()
    assert read_table(real_data / name).to_numpy().tolist() == expected


def test_neoadjuvant_therapy_is_not_pandas_missing_time(tmp_path):
    table = from_text(tmp_path, "id,x\n1,NAT\n2,nat\n3,NaT\n")
    assert table["x"].tolist() == ["NAT", "nat", ""]


@pytest.mark.parametrize(
    ("upper", "lower", "merged", "headers"),
    [
        (
            "Patient ID,Age,MMR,",
            ",,Status,Method",
            "A1:A2 B1:B2 C1:D1",
            "Age,MMR Status,MMR Method",
        ),
        ("Patient ID,MMR,,", ",MLH1,PMS2,MSH2", "A1:A2 B1:D1", "MLH1,PMS2,MSH2"),
        ("Patient ID,CEA,Tumour,", ",ng/ml,Side,Size", "A1:A2 C1:D1", "CEA ng/ml,Side,Size"),
        ("Potilas,Labs,,", ",CEA,AFP,CRP", "A1:A2 B1:D1", "CEA,AFP,CRP"),
        (",,MMR,", "Patient ID,Age,Status,Method", "C1:D1", "Age,MMR Status,MMR Method"),
    ],
)
def test_a_header_merged_over_two_rows_is_one_header(
    tmp_path, caplog, upper, lower, merged, headers
):
    lines = [upper, lower, "P1,60,dMMR,IHC", "P2,61,pMMR,IHC", "P3,62,pMMR,PCR"]
    book = workbook([[cell or None for cell in line.split(",")] for line in lines])
    for cells in merged.split():
        book.active.merge_cells(cells)
    for expect in ([], ["patient id", "age", "mmr"]):
        for table in (
            from_book(tmp_path, book, expect=expect),
            from_text(tmp_path, "\n".join(lines), expect=expect),
        ):
            assert list(table)[1:] == headers.split(",")
            assert table.iloc[:, 0].to_dict() == {3: "P1", 4: "P2", 5: "P3"}
    assert "merged over two rows (1 and 2)" in caplog.text


@pytest.mark.parametrize(
    "text", ["id,MSI,\nab,MSI,late\ncd,MSS,\n", "site,id,\n,P1,late\nBern,P2,\n"]
)
def test_a_first_patient_is_not_taken_for_a_second_header(tmp_path, text):
    assert from_text(tmp_path, text).index.tolist() == [2, 3]


@pytest.mark.parametrize("last", ["Total,,2", "Gesamt:,n=2,", ",SUM,2", "Total,2,1 dMMR"])
def test_a_row_of_totals_is_left_out_and_named(tmp_path, caplog, last):
    assert len(from_text(tmp_path, f"name,id,label\nAa,11,dMMR\nBb,12,pMMR\n{last}\n")) == 2
    assert "row 4" in caplog.text


@pytest.mark.parametrize("last", ["Sum,13,", "Sum,,MSI-H", ",SUM,1", "Total,13,pMMR"])
def test_a_last_patient_whose_name_means_total_is_kept(tmp_path, last):
    assert len(from_text(tmp_path, f"name,id,label\nAa,11,1\nBb,12,pMMR\n{last}\n")) == 3
