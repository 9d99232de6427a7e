import datetime

import pytest

from mmrnet.errors import TableError
from mmrnet.tables import Classes, read_cohort


def cohort(folder, *lines, **options):
    (folder / "cohort.csv").write_text("\n".join(lines), encoding="utf-8")
    return read_cohort(folder / "cohort.csv", **options)


def test_a_patients_rows_are_gathered(tmp_path):
    (patient,) = cohort(
        tmp_path,
        "Patient ID,Path,LABEL,Split,Date,Site,Series,T stage",
        r"007,ct\a,dMMR,Training,2021-05-01,Bern,4,",
        "007,../b,,,2020-01-02,,,T3",
        "007,ct/a,MSI-H,TRAIN,,BERN,4,T4",
    ).patients
    assert (patient.id, patient.label, patient.split) == ("007", 1, "train")
    assert patient.date == datetime.date(2020, 1, 2)
    assert [row.path for row in patient.rows] == [tmp_path / "ct" / "a", tmp_path.parent / "b"]
    assert [row.cells["series"] for row in patient.rows] == ["4", ""]
    assert patient.rows[1].cells["t_stage"] == "T3"
    assert patient.facts == {"Site": "BERN", "T stage": "T3"}


def test_the_same_id_at_two_sites_is_two_patients(tmp_path):
    found = cohort(tmp_path, "patient_id,path,label,site", "7,a,1,A", "7,b,0,B", "007,c,0,B")
    assert [(one.id, one.site) for one in found.patients] == [("7", "A"), ("7", "B"), ("007", "B")]
    assert "several sites" in found.notes[-1]


def test_a_second_patient_column_joins_rows_unless_it_holds_a_placeholder(tmp_path):
    rows = ("a,a,1,0", "b,b,0,0", "c,c,0,4711", "d,d,,4711", "e,e,1,4712")
    found = cohort(tmp_path, "patient_id,path,label,MRN", *rows)
    assert {one.id: len(one.rows) for one in found.patients} == {"a": 1, "b": 1, "c": 2, "e": 1}


def test_unusable_rows_are_listed(tmp_path):
    found = cohort(
        tmp_path,
        "patient_id,path,label",
        *("a,a,dMMR", "a,,dMMR", "b,b,NA", "c,,pMMR", "d,d1,dMMR", "d,d2,pMMR", ",,n = 4"),
    )
    assert [patient.id for patient in found.patients] == ["a"]
    assert [(one.patient_id, one.reason) for one in found.excluded] == [
        ("a", "row 3 has no path"),
        ("b", "row 4 has no label"),
        ("c", "row 5 has no path"),
        ("d", "rows 6, 7 have conflicting labels"),
        ("d", "rows 6, 7 have conflicting labels"),
        ("", "row 8 has no patient id"),
    ]


def test_patients_may_share_a_folder_if_their_studies_differ(tmp_path):
    found = cohort(tmp_path, "patient_id,path,label,study", "a,all,1,1.2.3", "b,all,0,1.2.4")
    assert len(found.patients) == 2


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["patient_id,path,label,split", "a,1,1,train", "a,2,1,test"], "'a'.*'test', 'train'"),
        (["patient_id,path,label,split", "a,1,1,train", "b,2,0,"], "'split' is blank for 'b'"),
        (["patient_id,path,label,site", "a,1,1,A", "a,2,1,B", "a,3,1,"], "row 4.*no site"),
        (["patient_id,path,label", "1.2E+17,x,1"], "row 2.*last digits"),
        (["patient_id,path,label", "a,x,1", "b,y,maybe"], "cohort.csv, row 3.*'maybe'"),
        (["patient_id,path,label,date", "a,x,1,03/04/2021"], "cohort.csv, row 2.*ambiguous"),
        (["patient_id,path,MMR", "a,x,dMMR"], "no column 'label'"),
        (["patient_id,path,label", "a,,1"], "no usable patient"),
        (["patient_id,path,label"], "no labels"),
    ],
)
def test_tables_that_need_a_guess_are_refused(tmp_path, lines, message):
    with pytest.raises(TableError, match=message):
        cohort(tmp_path, *lines)


@pytest.mark.parametrize(
    ("ending", "lost", "intact", "positive"),
    [
        ("", "lost", "intact", None),
        (" IHC", "Loss of expression", "no loss", None),
        (" loss", "yes", "no", None),
        (" (present/loss)", "loss", "present", None),
        (" (0=loss 1=intact)", "0", "1", "0"),
        (" loss", "present", "absent", None),
        ("", "absent", "present", None),
        ("", "neg", "pos", "negative"),
        ("", "perdita", "mantenuta", "perdita"),
    ],
)
def test_mmr_status_from_four_stains(tmp_path, ending, lost, intact, positive):
    stains = [f"{protein}{ending}" for protein in ("MLH1", "PMS-2", "hMSH2", "MSH6")]
    rows = {
        "a": [lost, lost, intact, intact],
        "b": [intact] * 4,
        "c": [intact, "", "n.d.", lost],
        "d": [intact, "equivocal", intact, intact],
        "e": [intact, intact, intact, ""],
    }
    lines = [
        ",".join(["patient_id,path,MLH1 methylation", *stains]),
        *(",".join([id_, id_, "yes", *cells]) for id_, cells in rows.items()),
    ]
    for label in ((), stains):
        found = cohort(tmp_path, *lines, label=label, positive=positive)
        assert {one.id: one.label for one in found.patients} == {"a": 1, "b": 0, "c": 1}
        assert (found.classes, found.classes.target) == (Classes("pMMR", "dMMR"), "MMR")


def test_stains_that_need_a_guess_are_refused(tmp_path):
    lines = ["patient_id,path,MLH1,PMS2,MSH2,MSH6", "a,a,0,0,1,1", "b,b,1,1,1,1"]
    with pytest.raises(TableError, match="loss with --positive"):
        cohort(tmp_path, *lines)
    with pytest.raises(TableError, match="one column, or the four"):
        cohort(tmp_path, *lines, label=["MLH1", "PMS2"])


def test_a_segment_without_a_mask_is_a_clinical_fact(tmp_path):
    (patient,) = cohort(tmp_path, "patient_id,path,label,Segment", "a,a,1,sigmoid").patients
    assert patient.facts == {"Segment": "sigmoid"}
    assert "segment" not in patient.rows[0].cells


def test_real_cohort(real_data):
    found = read_cohort(real_data / "tiles" / "msi-colorectal" / "cohort.csv")
    assert (len(found.patients), sum(one.label for one in found.patients)) == (230, 41)
    assert found.classes == Classes("MSS", "MSI-H")
    assert all(one.rows[0].path.is_dir() for one in found.patients)


@pytest.mark.parametrize("suffix", ["(0=loss 1=intact)", "no loss", "loss (0=yes 1=no)"])
def test_a_header_that_only_mentions_loss_does_not_make_1_a_loss(tmp_path, suffix):
    stains = ",".join(f"{protein} {suffix}" for protein in ("MLH1", "PMS2", "MSH2", "MSH6"))
    (tmp_path / "cohort.csv").write_text(f"patient_id,path,{stains}\nA,a,0,0,1,1\nB,b,1,1,1,1")
    with pytest.raises(TableError, match="means a loss with --positive"):
        read_cohort(tmp_path / "cohort.csv")
