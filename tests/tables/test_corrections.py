import csv
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from mmrnet.errors import TableError
from mmrnet.tables import SplitConfig, plan_splits, read_cohort, read_table
from mmrnet.tables.cohorts.corrections import Corrections
from mmrnet.tables.cohorts.studies import read_studies

HEADER = "patient_id,path,label,series,mask,segment,thickness"
ROWS = ["007,ct/007,dMMR,,m/7.nii,2,5", "8,ct/8a,pMMR,,,,5", "8,ct/8b,pMMR,,,,1"]


@pytest.fixture
def table(tmp_path):
    (tmp_path / "study").mkdir()
    return write(tmp_path / "study" / "cohort.csv", ROWS)


def write(file, rows):
    file.write_text("\n".join([HEADER, *rows]))
    return file


def correct(table, row, *actions):
    name = read_studies(table, corrected=False)[row].row.name
    for action in actions:
        review = Corrections(table).add(name, *action.split(" ", 1), who="Zoë")
    return review


def read(table, *columns):
    """What both readers make of each study, by the name of its folder."""
    rows = [row for patient in read_cohort(table).patients for row in patient.rows]
    own, other = (
        {row.path.name: [row.cells.get(name, "") for name in columns] for row in some}
        for some in (rows, [one.row for one in read_studies(table)])
    )
    assert own == other
    return own


def test_a_click_replaces_the_mask_until_the_table_names_another(table):
    correct(table, 0, "point -41.5 12 -230")
    assert read(table, "point", "mask", "segment")["007"] == ["-41.5 12 -230", "", ""]
    write(table, [ROWS[0].replace("7.nii", "new.nii")])
    assert read(table, "point", "mask")["007"] == ["", str(table.parent / "m/new.nii")]


def test_another_series_withdraws_the_click_and_undo_brings_it_back(table):
    assert not correct(table, 1, "proposal 1 2 3", "series 4").is_checked
    assert read(table, "series", "point")["8a"] == ["4", ""]
    assert read_cohort(table).patients[1].facts["thickness"] == "1"
    assert correct(table, 1, "undo").is_proposal
    assert read(table, "series", "point")["8a"] == ["", "1 2 3"]
    assert len(correct(table, 1, "undo", "undo").history) == 4


def test_a_patient_is_left_out_with_their_last_study(table):
    correct(table, 1, "exclude Poor image quality: hip prosthesis")
    assert list(read(table)) == ["007", "8b"]
    correct(table, 2, "exclude this is Mrs Roe")
    cohort = read_cohort(table)
    assert [one.id for one in cohort.patients] == ["007"]
    assert [(one.kind, one.reason) for one in cohort.excluded] == [
        ("in review: poor image quality", "Excluded in review: Poor image quality: hip prosthesis"),
        ("in review: another reason", "Excluded in review: this is Mrs Roe"),
    ]
    assert len(read_cohort(table, corrected=False).patients) == 2


def test_corrections_follow_their_study_when_rows_and_folders_move(table, tmp_path):
    correct(table, 2, "series 4")
    expected = {"007": [""], "8a": [""], "8b": ["4"], "9": [""]}
    rows = ["9,ct/9,dMMR,,,,", *ROWS[::-1]]
    with_images = shutil.copytree(table.parent, tmp_path / "both") / table.name
    assert read(write(with_images, rows), "series") == expected
    alone = write(with_images, [row.replace("ct/", "../study/ct/") for row in rows])
    assert read(alone, "series") == expected


@pytest.mark.parametrize("row", ["9,ct/8b,pMMR,,,,", "8,ct/8c,pMMR,,,,", "8,ct/8b,pMMR,2,,,"])
def test_a_correction_is_reported_and_never_applied_to_another_study(table, row, caplog):
    correct(table, 2, "exclude wrong patient")
    cohort = read_cohort(write(table, [ROWS[0], row]))
    assert (cohort.excluded, cohort.unmatched_corrections) == ((), 1)
    assert "match no row" in caplog.text
    assert "'8'" in caplog.text
    assert len(read_cohort(write(table, ROWS)).excluded) == 1


def test_a_line_cut_short_spoils_nothing(table):
    correct(table, 1, "point 1 2 3")
    file, name = Corrections(table).path, read_studies(table)[1].row.name
    start = file.stat().st_size
    correct(table, 1, 'exclude größer, "than" =1')
    whole = file.read_bytes()
    for end in [start + 1, whole.rindex(b"\xc3") + 1, whole.index(b"than"), -32, -8, -2]:
        file.write_bytes(whole[:end])
        Corrections(table).add(name, "checked", who="")
        assert [one.action for one in Corrections(table).of(name).history] == ["point", "checked"]
    file.write_bytes(whole[:-1])
    assert correct(table, 1, "checked").exclusion == 'größer, "than" =1'


def test_writers_that_share_the_file_lose_nothing(table):
    name, writers = read_studies(table)[0].row.name, [Corrections(table), Corrections(table)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: writers[n % 2].add(name, "point", f"{n} 0 0", who=""), range(20)))
    history = writers[0].of(name).history
    assert [one.number for one in history] == list(range(1, 21))
    assert {one.value for one in history} == {f"{n} 0 0" for n in range(20)}


def test_the_file_survives_a_spreadsheet(table):
    correct(table, 0, "series 4.10", "point -1.5 2 3", "exclude =1+1", "undo")
    file = Corrections(table).path
    header, *rows = csv.reader(file.read_text("utf-8-sig").splitlines())
    assert not any(cell.startswith(("=", "-")) for row in rows for cell in row)
    with file.open("w", newline="", encoding="utf-8") as stream:
        saved = [["7" if cell == "007" else cell for cell in row] + ["seen"] for row in rows[::-1]]
        csv.writer(stream, delimiter=";").writerows([[*header, "remark"], *saved])
    assert read(table, "series", "point")["007"] == ["4.10", "-1.5 2 3"]
    correct(table, 0, "undo")
    assert read(table, "series", "point")["007"] == ["4.10", ""]
    assert read_table(file)["remark"].tolist() == ["seen"] * 4 + [""]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [("1 2 3", "1 2", "row 2: a point is three"), (",point,", ",click,", "row 2: the action")],
)
def test_a_row_that_cannot_be_understood_stops_the_run(table, old, new, message):
    correct(table, 0, "point 1 2 3")
    file = Corrections(table).path
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))
    with pytest.raises(TableError, match=message):
        read_cohort(table)


@pytest.mark.parametrize("action", ["point 1 2 nan", "series", "exclude", "rename x"])
def test_a_malformed_action_is_not_saved(table, action):
    with pytest.raises(ValueError, match=r"point|series|reason|Action"):
        correct(table, 0, action)
    assert not Corrections(table).path.exists()


def test_an_exclusion_moves_at_most_one_other_patient_across_the_split(table):
    write(table, [f"{n},ct/{n},{'dp'[n % 2]}MMR,,,," for n in range(40)])

    def tested():
        patients = read_cohort(table).patients
        return {patients[n].id for *_, n in plan_splits(patients, SplitConfig(), seed=0).tests}

    before = tested()
    for patient in (min(before), min(set(map(str, range(40))) - before)):
        correct(table, int(patient), "exclude after treatment")
        after = tested()
        assert len((before ^ after) - {patient}) <= 1
        before = after
