import shutil
import subprocess
import sys

import nibabel
import numpy as np
import openpyxl
import pytest
from dicom_writer import axial_affine, make_slices, noise_volume, save
from pydicom.uid import generate_uid

import mmrnet
from mmrnet.errors import ImageError, TableError
from mmrnet.model.modality import modality_named
from mmrnet.tables import Classes, read_cohort, read_table


def study(folder, patient_id, *, name="IM{:04d}.dcm", **tags):
    tags = {"PatientID": patient_id, "StudyInstanceUID": generate_uid(), **tags}
    return save(make_slices(noise_volume((8, 8, 4)), **tags), folder, name=name)


def volume(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(noise_volume((8, 8, 4)), axial_affine()), path)


@pytest.fixture
def ct(tmp_path):
    return tmp_path / "ct"


@pytest.fixture
def build(tmp_path, ct):
    def run(*lines, folders=ct, **options):
        (tmp_path / "labels.csv").write_text("\n".join(lines), encoding="utf-8")
        out = tmp_path / "out" / "cohort.csv"
        return mmrnet.build_cohort(folders, tmp_path / "labels.csv", out, **options)

    return run


def cells(built, *columns):
    return read_table(built.path)[list(columns)].to_numpy().tolist()


def labels(built):
    return {(one.site or None, one.id): one.label for one in read_cohort(built.path).patients}


def left_out(built):
    return sorted(map(tuple, read_table(built.excluded_path)[["patient_id", "kind"]].to_numpy()))


def test_the_command_writes_both_tables_and_loads_no_torch(tmp_path, ct):
    study(ct / "a", "007", PatientSex="F", PatientAge="061Y", Manufacturer="Acme")
    study(ct / "b", "008", PatientSex="M")
    study(ct / "c", "009")
    study(ct / "d", "010", Modality="MR")
    study(ct / "e", "099")
    book = openpyxl.Workbook()
    for row in [
        ["Colorectal study"],
        [],
        ["No.", "Patient ID", "Name", "DOB", "MMR status", "Gender", "cT", "Split"],
        [1, "007", "Erin Example", "1957-02-03", "dMMR", "female", "<b>", "x"],
        [2, "008", "Sam Sample", "1950-01-01", "pmmr", None, "@T3", "y"],
        [3, "009", "A", "1950-01-01", "[Not Available]", "male", "T1", "z"],
        [4, "010", "B", "1950-01-01", "pMMR", "male", "T1", "z"],
        [5, "011", "C", "1950-01-01", "pMMR", "male", "T1", "z"],
    ]:
        book.active.append(row)
    book.save(tmp_path / "labels.xlsx")
    script = (
        "import atexit, sys; from mmrnet.cli import main;"
        "atexit.register(lambda: print('torch' in sys.modules)); main()"
    )
    arguments = ["cohort", "Bern=ct", "--labels", "labels.xlsx", "--out", "out/cohort.csv"]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "'dMMR' read as the positive class" in done.stdout
    assert done.stdout.endswith("False\n")
    assert (tmp_path / "out/cohort.csv").read_text().splitlines() == [
        "patient_id,path,label,site,date,thickness,scanner,sex,age,No.,cT,table_Split",
        "007,../ct/a,dMMR,Bern,2021-03-04,2.5,Acme,F,61,1,<b>,x",
        "008,../ct/b,pMMR,Bern,2021-03-04,2.5,,M,,2,'@T3,y",
    ]
    excluded = read_table(tmp_path / "out/cohort.excluded.csv")
    assert list(excluded) == ["patient_id", "site", "path", "reason", "kind"]
    assert dict(zip(excluded["patient_id"], excluded["kind"], strict=True)) == {
        "009": "no label",
        "010": "unreadable",
        "011": "no images",
        "099": "no row",
    }


def test_dotted_ids_match_the_start_of_file_names(ct, build):
    for name in ("TCGA-CA-6717-01Z", "TCGA-AA-A010", "TCGA-AA-A0101"):
        volume(ct / f"{name}.nii.gz")
    mask = nibabel.Nifti1Image(np.uint8(noise_volume() > 0), axial_affine())
    nibabel.save(mask, ct / "TCGA-CA-6717-01Z_tumour.nii.gz")
    built = build("id,,MSI", "1,TCGA.CA.6717,MSI_H", "2,TCGA.AA.A010,MSI_L")
    assert cells(built, "patient_id", "path", "label") == [
        ["TCGA.AA.A010", "../ct/TCGA-AA-A010.nii.gz", "MSI-L"],
        ["TCGA.CA.6717", "../ct/TCGA-CA-6717-01Z.nii.gz", "MSI-H"],
    ]
    assert built.excluded == {"unreadable": 1, "no row": 1}


@pytest.mark.parametrize("decoy", ["No.", "ID"])
def test_a_row_number_loses_to_the_id(ct, build, decoy):
    for id_ in "123":
        study(ct / f"x{id_}", id_)
    built = build(f"{decoy},case id,label", "1,3,1", "2,1,0", "3,9,0")
    assert labels(built) == {(None, "1"): 0, (None, "3"): 1}


def test_two_columns_that_match_differently_ask_for_the_id(ct, build):
    for id_ in ("P1", "P2"):
        study(ct / id_, id_)
    lines = ("old id,new id,label", "P1,P2,1", "P2,P1,0")
    with pytest.raises(TableError, match="--id"):
        build(*lines)
    assert labels(build(*lines, id_column="New_ID")) == {(None, "P1"): 0, (None, "P2"): 1}


def test_stripped_zeros_are_named_and_not_matched(ct, build):
    for id_ in ("007", "008", "123"):
        study(ct / id_, id_)
    with pytest.raises(TableError, match="leading zeros"):
        build("id,label", "7,1", "8,0")
    built = build("id,label", "7,1", "123,0")
    assert labels(built) == {(None, "123"): 0}
    assert any("leading zeros" in note for note in built.notes)


def test_one_id_at_two_hospitals(ct, build):
    folders = {"bern": ct / "a", "Basel": ct / "b"}
    for folder, other in zip(folders.values(), ("P2", "P3"), strict=True):
        study(folder / "x", "P1")
        study(folder / "y", other)
    lines = ("id,Hospital,label", "P1,Bern,1", "P1,Basel,0", "P2,Basel,0")
    built = build(*lines, folders=folders)
    assert labels(built) == {("Bern", "P1"): 1, ("Basel", "P1"): 0}
    with pytest.raises(TableError, match="'Genf' is none"):
        build(*lines, folders={"Genf": ct / "a"})
    for given in (folders, list(folders.values())):
        built = build("id,label", "P1,1", "P2,0", "P3,1", folders=given)
        assert left_out(built) == [("P1", "ambiguous match")] * 2


def test_a_misfiled_study_gets_no_label(ct, build):
    for folder, id_ in [("P1", "P1"), ("P2", "P2"), ("P3", "P4"), ("P5", "P9"), ("P10", "P10")]:
        study(ct / folder, id_)
    built = build("id,label", "P1,1", "P2,0", "P3,1", "P4,0", "P5,1")
    assert labels(built) == {(None, "P1"): 1, (None, "P2"): 0}
    assert built.excluded["ambiguous match"] == 2


def test_a_patient_id_that_everyone_bears_is_not_used(ct, build):
    for folder in ("P1", "P2", "P3", "other"):
        study(ct / folder / "1", "P1")
    assert cells(build("id,label", "P1,1", "P2,0", "P3,0"), "patient_id", "path") == [
        [id_, f"../ct/{id_}/1"] for id_ in ("P1", "P2", "P3")
    ]
    with pytest.raises(TableError, match="anonymisation"):
        build(
            "id,label", "P1,1", "Q2,0", folders=[ct / name / "1" for name in ("P2", "P3", "other")]
        )


def test_numbered_subfolders_are_not_patients(ct, build):
    for name in ("x", "y", "z"):
        volume(ct / name / "1" / "image.nii")
        volume(ct / name / "2" / "image.nii")
    with pytest.raises(TableError, match="folder"):
        build("id,label", "1,1", "2,0", "3,0")


def test_accession_numbers_match_and_keep_a_patient_whole(ct, build):
    for accession, id_ in [("A1", "P1"), ("A2", "P1"), ("A3", "P2"), ("A4", "P2")]:
        study(ct / f"x{accession}", id_, AccessionNumber=accession)
    built = build("Accession,label", "A1,1", "A2,1", "A3,0")
    assert cells(built, "patient_id") == [["P1"], ["P1"], ["P2"]]
    built = build("MRN,Accession,label", "P1,A2,1", "P2,A3,0")
    assert cells(built, "path") == [["../ct/xA2"], ["../ct/xA3"]]


@pytest.mark.parametrize("uid", [None, ""])
def test_each_row_finds_its_own_study_in_a_shared_folder(ct, build, uid):
    for id_ in ("P1", "P10"):
        tags = {} if uid is None else {"StudyInstanceUID": uid}
        study(ct / "flat", f"hash-{id_}", name=id_ + "_{}.dcm", **tags)
    modality = modality_named("ct").finder(mmrnet.load_recipe())
    patients = read_cohort(build("id,label", "P1,1", "P10,0").path).patients
    found = {
        one.id: [case.content.patient_id for case in modality.find(row.path, row.cells)]
        for one in patients
        for row in one.rows
    }
    assert found == {"P1": ["hash-P1"], "P10": ["hash-P10"]}


def test_filters_and_the_window_apply_to_everyone(ct, build):
    dates = {"P1": ["0301", "0101"], "P2": ["0228"], "P3": ["0316"], "P4": ["0315", "0310"]}
    for id_, days in (dates | {"P5": ["0310"], "P6": ["0310"], "P7": ["0310"]}).items():
        for day in days:
            age = "017Y" if id_ == "P7" else "060Y"
            study(ct / id_ / day, id_, StudyDate=f"2021{day}", PatientAge=age)
    built = build(
        "id;MMR;stage;Surgery",
        *(f"{id_};dMMR;II;15.03.2021" for id_ in ("P1", "P2", "P3", "P7")),
        "P4;pMMR;III;15 Mar 2021",
        "P5;equivocal;IV;15.03.2021",
        "P6;pMMR;II;",
        where=["stage!=iv", "age>=18"],
        before="surgery",
        within_days=14,
    )
    assert cells(built, "patient_id", "date") == [
        ["P1", "2021-03-01"],
        ["P4", "2021-03-10"],
        ["P4", "2021-03-15"],
    ]
    assert left_out(built) == [
        *((id_, "outside the date window") for id_ in ("P1", "P2", "P3")),
        ("P5", "filtered out"),
        ("P6", "no date"),
        ("P7", "filtered out"),
    ]
    assert any("several studies" in note and "'P4'" in note for note in built.notes)


def test_the_split_follows_the_earliest_date_and_the_site(ct, build):
    for site, id_, year in [
        ("a", "P1", 2019),
        ("a", "P1", 2022),
        ("a", "P2", 2021),
        ("b", "P3", 2018),
    ]:
        study(ct / site / f"{id_}-{year}", id_, StudyDate=f"{year}0101")
    built = build(
        "id,label,split,site",
        *("P1,1,x,colon", "P2,0,x,rectum", "P3,0,x,colon"),
        folders={"A": ct / "a", "B": ct / "b"},
        test_from="2021-01-01",
        external=["b"],
    )
    splits = {one.id: one.split for one in read_cohort(built.path).patients}
    assert splits == {"P1": "train", "P2": "internal", "P3": "external"}


@pytest.mark.parametrize(
    ("header", "values", "positive"),
    [("MMR", "01", "0"), ("MMR", "10", "1"), ("MMR", ["pMMR", "dMMR"], "pMMR"), ("x", "ab", "a")],
)
def test_labels_read_back_without_the_positive_option(ct, build, header, values, positive):
    study(ct / "a", "P1")
    study(ct / "b", "P2")
    lines = (f"id,{header}", f"P1,{values[0]}", f"P2,{values[1]}")
    built = build(*lines, label_column=header, positive=positive)
    assert labels(built) == {(None, "P1"): 1, (None, "P2"): 0}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["id,group", "P1,dMMR", "P2,pMMR"], "--label"),
        (["id,MMR,MSI", "P1,dMMR,MSS", "P2,pMMR,MSS"], "--label"),
        (["id,MMR", "P1,1", "P2,0"], "--positive"),
        (["id,MMR", "P1,dMMR", "P2,pMMR", "P3,dMRR"], "dMRR"),
        (["id,MMR", "P1,dMMR", "P1,pMMR"], "conflicting labels"),
        (["id,MMR", "Q1,dMMR", "Q2,pMMR"], "No id"),
    ],
)
def test_a_doubtful_table_is_refused(ct, build, lines, message):
    study(ct / "a", "P1")
    with pytest.raises(TableError, match=message):
        build(*lines)


def test_the_target_travels_through_the_cohort_table(ct, build):
    study(ct / "a", "P1")
    study(ct / "b", "P2")
    lines = ("id,KRAS status,MLH1,PMS2,MSH2,MSH6", "P1,mut" + 4 * ",intact", "P2,WT" + 4 * ",lost")
    path = build(*lines, label_column="KRAS status").path
    assert read_cohort(path).classes.target == "KRAS"
    assert read_cohort(path, classes=Classes("wild-type", "mutant")).patients[0].label == 1
    with pytest.raises(TableError, match="labels of KRAS, but the model predicts EGFR"):
        read_cohort(path, classes=Classes("wild-type", "mutant", "EGFR"))
    found = read_cohort(build(*lines).path, classes=Classes("MSS", "MSI-H", "MSI"))
    assert [one.label for one in found.patients] == [0, 1]


def test_a_pathology_sheet_gives_labels_and_no_personal_data(tmp_path, ct):
    for id_ in ("P1", "P2", "P3"):
        study(ct / id_, id_)
    (tmp_path / "labels.csv").write_text(
        'Patient ID,"Name, Vorname",Geburtstag,Path no,MLH1,PMS2,MSH2,MSH6\n'
        'P1,"Aaa, Bbb",13.02.1950,H21-1,lost,lost,intact,intact\n'
        'P2,"Ccc, Ddd",14.02.1951,H21-2,intact,intact,intact,intact\n'
        'P3,"Eee, Fff",15.02.1952,H21-3,intact,n.d.,intact,intact\n'
    )
    stains = [word for one in ("MLH1", "PMS2", "MSH2", "MSH6") for word in ("--label", one)]
    command = [sys.executable, "-m", "mmrnet", "cohort", "ct", "--labels", "labels.csv", *stains]
    done = subprocess.run(
        [*command, "--keep", "path_no"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "'Name, Vorname'" in done.stdout, done.stderr
    table = read_table(tmp_path / "cohort.csv")
    assert table[["label", "Path no"]].to_numpy().tolist() == [["dMMR", "H21-1"], ["pMMR", "H21-2"]]
    assert not {"Name, Vorname", "Geburtstag"} & set(table)


def test_bad_folders_and_copies_stop_nothing(ct, build):
    study(ct / "a" / "P1", "P1")
    damaged = study(ct / "a" / "P2", "P2")[1]
    damaged.write_bytes(damaged.read_bytes()[:-40])
    shutil.copytree(ct / "a" / "P1", ct / "b" / "P1")
    (ct / "c").mkdir()
    built = build("id,label", "P1,1", "P2,0", folders=[("A", ct / name) for name in "abc"])
    assert left_out(built) == [("", "unreadable"), ("P1", "duplicate"), ("P2", "unreadable")]
    with pytest.raises(ImageError, match="does not exist"):
        build("id,label", "P1,1", folders=ct / "d")


@pytest.mark.parametrize("name", ["cohort.csv", "cohort.excluded.csv"])
def test_the_labels_are_never_overwritten(tmp_path, ct, name):
    study(ct, "P1")
    (tmp_path / name).write_text("id,label\nP1,1\n")
    with pytest.raises(TableError, match="table of labels"):
        mmrnet.build_cohort(ct, tmp_path / name, ct / ".." / "cohort.csv")
    assert (tmp_path / name).read_text() == "id,label\nP1,1\n"


def test_the_real_clinical_table_gives_the_tile_patients_their_labels(real_data, tmp_path, ct):
    tiles = read_table(real_data / "tiles/msi-colorectal/cohort.csv").iloc[::6]
    for id_ in tiles["patient_id"]:
        volume(ct / f"{id_}-01Z-00-DX1.nii")
    table = real_data / "tables/merged_TCGA_TUM_clini_table_v1.xlsx"
    found = dict(cells(mmrnet.build_cohort(ct, table, tmp_path / "c.csv"), "patient_id", "label"))
    assert len(found) >= len(tiles) - 3
    assert found.items() <= set(zip(tiles["patient_id"], tiles["label"], strict=True))


def test_a_folder_of_several_people_gets_no_label(ct, build):
    for folder, patient_id in (("P1/a", "X1"), ("P1/b", "X2"), ("P2", "X3"), ("P3", "X4")):
        study(ct / folder, patient_id)
    built = build("id,label", "P1,dMMR", "P2,pMMR", "P3,dMMR")
    assert labels(built) == {(None, "P2"): 0, (None, "P3"): 1}


def test_a_study_that_the_table_does_not_name_is_left_out(ct, build):
    study(ct / "a", "P1", AccessionNumber="A101")
    study(ct / "b", "P2", AccessionNumber="A102")
    built = build("patient_id,accession,label", "P1,A999,dMMR", "P2,A102,pMMR")
    assert left_out(built) == [("P1", "another study is named")]


def test_sex_is_filtered_in_any_spelling_and_an_edited_table_is_kept(ct, build):
    study(ct / "a", "P1")
    study(ct / "b", "P2")
    table = "patient_id,Gender,label", "P1,female,dMMR", "P2,male,pMMR"
    build(*table)
    built = build(*table, where=["sex!=male"])
    assert labels(built) == {(None, "P1"): 1}
    built.path.write_text("my own work")
    with pytest.raises(TableError, match="--overwrite"):
        build(*table)


def test_a_filter_tells_long_numbers_apart(ct, build):
    for id_ in ("40012345", "40012346"):
        study(ct / id_, id_)
    built = build("MRN,label", "40012345,dMMR", "40012346,pMMR", where=["MRN!=40012345"])
    assert labels(built) == {(None, "40012346"): 0}
