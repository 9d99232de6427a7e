"""Who is who: no spreadsheet may put one patient's images on both sides of a split."""

import random
import re
from collections import defaultdict

import nibabel
import pytest
from dicom_writer import axial_affine, make_slices, noise_volume, save
from pydicom.uid import generate_uid

import mmrnet
from mmrnet.errors import TableError
from mmrnet.tables import SplitConfig, plan_splits, read_cohort, read_table
from mmrnet.workflows.outputs import Outputs

VOLUME = nibabel.Nifti1Image(noise_volume((8, 8, 4)), axial_affine()).to_bytes()
TITLED = [
    *("Patient ID", "case_id", "PatientID", "subject", "MRN", "Patienten-Nr.", "Fallnummer"),
    *("N° patient", "ID paciente", "bcr_patient_barcode", "患者编号", "Пациент", "donor_id"),
]
UNTITLED = ["Bệnh nhân", "Ασθενής", "who", "Kod", "group_id", "Name"]
IMAGES = ["Slide ID", "slide_id", "scan_id", "filename", "Schnitt", "ID", "Görüntü", "sample"]


def volumes(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.nii").write_bytes(VOLUME)


def study(folder, patient_id, **tags):
    tags = {"PatientID": patient_id, "StudyInstanceUID": generate_uid(), **tags}
    save(make_slices(noise_volume((8, 8, 4)), **tags), folder)


@pytest.fixture
def ct(tmp_path):
    return tmp_path / "ct"


@pytest.fixture
def build(tmp_path, ct):
    def run(*lines, folders=ct, **options):
        table = tmp_path / "sheets" / "labels.csv"
        table.parent.mkdir(exist_ok=True)
        table.write_text("\n".join(lines), encoding="utf-8")
        return mmrnet.build_cohort(folders, table, tmp_path / "a" / "b" / "cohort.csv", **options)

    return run


def images(built):
    return {
        one.id: sorted(row.path.stem for row in one.rows)
        for one in read_cohort(built.path).patients
    }


def left_out(built):
    return sorted(map(tuple, read_table(built.excluded_path)[["patient_id", "kind"]].to_numpy()))


def generated(rng, patient_header):
    """Return a table's rows, and the true patient of each image."""
    style = rng.choice(["P{:03}", "{}", "K-{}", "7100{:04}", "TCGA-AA-{:04}"])
    count = rng.randint(16, 22)
    serials = iter(rng.sample(range(1000, 9999), 3 * count))
    header = [patient_header, rng.choice(IMAGES), "label", "Yaş", "cT"]
    rows, owners = [], {}
    for number in range(1, count + 1):
        facts = [str(rng.randint(40, 85)), f"T{rng.randint(1, 4)}"]
        for place in range(rng.randint(1, 3)):
            image = f"H21-{next(serials)}"
            owners[image] = number
            label = "" if place and rng.random() < 0.2 else ["MSS", "MSI-H"][number % 2]
            rows.append([style.format(number), image, label, *facts])
    rng.shuffle(rows)
    order = rng.sample(range(len(header)), len(header))
    return [[row[place] for place in order] for row in (header, *rows)], owners


def assert_no_patient_is_parted(cohort, owners, seed):
    assert len(cohort.patients) == len(set(owners.values()))
    assert sum(len(one.rows) for one in cohort.patients) == len(owners)
    final = plan_splits(cohort.patients, SplitConfig(), seed=seed).final
    sides = defaultdict(set)
    for side, part in enumerate([final.folds[0].fit, final.folds[0].held_out, final.test["test"]]):
        for row in (row for index in part for row in cohort.patients[index].rows):
            sides[owners[row.path.stem]].add(side)
    assert {len(own) for own in sides.values()} == {1}


@pytest.mark.parametrize(("seed", "header"), list(enumerate(2 * [*TITLED, *UNTITLED])))
def test_no_patient_of_a_generated_spreadsheet_is_parted(ct, build, seed, header):
    rows, owners = generated(random.Random(seed), header)
    volumes(ct, *owners)
    lines = list(map(",".join, rows))
    if header in UNTITLED:
        with pytest.raises(TableError, match=f"may be one patient.*--patient '{header}'"):
            build(*lines)
    built = build(*lines, patient_column=header if header in UNTITLED else None)
    assert_no_patient_is_parted(read_cohort(built.path), owners, seed)


@pytest.mark.parametrize(("seed", "header"), list(enumerate(TITLED)))
@pytest.mark.parametrize("slides_as_patients", [False, True])
def test_no_patient_of_a_generated_cohort_table_is_parted(
    tmp_path, seed, header, slides_as_patients
):
    (names, *rows), owners = generated(random.Random(seed), header)
    image = next(place for place, name in enumerate(names) if name in IMAGES)
    if slides_as_patients and header not in ("Patient ID", "PatientID"):
        names[image] = "patient_id"
    lines = [",".join([*names, "path"]), *(",".join([*row, row[image]]) for row in rows)]
    (tmp_path / "cohort.csv").write_text("\n".join(lines), encoding="utf-8")
    assert_no_patient_is_parted(read_cohort(tmp_path / "cohort.csv"), owners, seed)


@pytest.mark.parametrize("seed", range(8))
def test_facts_that_repeat_by_chance_raise_no_question(ct, build, seed):
    rng = random.Random(seed)
    ids = [f"H{rng.randint(19, 22)}-{serial}" for serial in rng.sample(range(1000, 9999), 40)]
    volumes(ct, *ids)
    rows = (
        f"{id_},{int(rng.random() < 0.3)},{rng.randint(40, 85)},pT{rng.randint(1, 4)}N0,"
        f"{rng.randint(1, 60) / 10},S{rng.randint(1, 3)},2021-03-{rng.randint(1, 28):02}"
        for id_ in ids
    )
    assert build("scan_id,label,Yaş,TNM,CEA,Surgeon ID,OP", *rows).patients == 40


def test_a_patients_rows_share_one_label_and_a_blank_is_no_new_patient(ct, build):
    volumes(ct, *(f"S{number}" for number in range(11, 18)))
    built = build(
        "Patient ID,Slide ID,label",
        *("PA,S11,1", "pa,S12,", "PB,S13,0", "PB,S99,1", "PC,S14,0", ",S15,0"),
        *("PD,S16,0", "PE,S16,1", "PE,S17,1", "PF,,0"),
    )
    assert images(built) == {"PA": ["S11", "S12"], "PC": ["S14"], "PE": ["S17"]}
    assert ("PF", "no images") in left_out(built)
    assert {("PB", "conflicting labels"), ("S15", "no id"), ("PD", "ambiguous match")} <= set(
        left_out(built)
    )


def test_a_name_or_record_number_groups_rows_and_is_not_written(ct, build):
    volumes(ct, "S11", "S12", "S13")
    for header, first, second in (("Patient", "Aaa Bbb", "Ccc Ddd"), ("MRN", "400123", "400124")):
        built = build(
            f"Study ID,{header},label", f"S11,{first},1", f"S12,{first},1", f"S13,{second},0"
        )
        assert images(built) == {"S11": ["S11", "S12"], "S13": ["S13"]}
        assert first not in built.path.read_text()


@pytest.mark.parametrize(
    "name", ["P{patient}_{place}", "P{patient}{letter}", "K{patient}/H{serial}"]
)
def test_ids_or_folders_that_hint_at_patients_raise_the_question(ct, build, name):
    names = {
        name.format(
            patient=patient, place=place, letter="ab"[place], serial=2 * patient + place
        ): patient % 2
        for patient in range(11, 15)
        for place in (0, 1)
    }
    volumes(ct, *names)
    lines = ["scan,label", *(f"{one.split('/')[-1]},{label}" for one, label in names.items())]
    with pytest.raises(TableError, match=r"may be one patient.*'patient_id'.*--patient 'scan'"):
        build(*lines)
    assert build(*lines, patient_column="scan").patients == 8


def test_a_tcga_barcode_and_the_patient_id_of_the_images_keep_a_patient_whole(ct, build):
    slides = ["TCGA-AA-3516-01Z-00-DX1", "TCGA-AA-3516-01Z-00-DX2", "TCGA-AA-3517-01Z-00-DX1"]
    volumes(ct / "t", *slides)
    built = build("slide,label", *map("{},{}".format, slides, "110"), folders=ct / "t")
    assert images(built) == {"TCGA-AA-3516": slides[:2], "TCGA-AA-3517": slides[2:]}
    for folder, patient_id in (("S11", "X"), ("S12", "X"), ("S13", "Y")):
        study(ct / "d" / folder, patient_id)
    built = build("scan_id,label", "S11,1", "S12,1", "S13,0", folders=ct / "d")
    assert images(built) == {"S11": ["S11", "S12"], "S13": ["S13"]}


def test_a_folder_for_each_patient_makes_no_sites_of_the_patient_column(ct, build):
    rows = [(f"K{n}", f"H{n}{m}0", n % 2) for n in range(11, 19) for m in (1, 2)]
    volumes(ct, *(f"{patient}/{image}" for patient, image, _ in rows))
    lines, folders = [",".join(map(str, row)) for row in rows], sorted(ct.iterdir())
    assert build("patient,slide,label", *lines, folders=folders).patients == 8
    with pytest.raises(TableError, match="--patient 'who'"):
        build("who,slide,label", *lines, folders=folders)


def test_a_patient_with_images_in_two_exports_needs_a_site(ct, build):
    volumes(ct, "x/S11", "y/S12", "x/S13", "y/S14")
    rows = ["PA,S11,1", "PA,S12,1", "PB,S13,0", "PC,S14,1"]
    built = build("patient,scan,label", *rows, folders=[ct / "x", ct / "y"])
    assert left_out(built) == [("PA", "ambiguous match")] * 2
    placed = map("{},{}".format, rows, ["Bern", "", "Bern", "Basel"])
    built = build("patient,scan,label,site", *placed, folders=[ct / "x", ct / "y"])
    assert images(built)["PA"] == ["S11", "S12"]


@pytest.mark.parametrize("header", ["Patient ID", "Kod"])
def test_numeric_ids_as_a_spreadsheet_saves_them(ct, build, header):
    ids = [202103040011, 202103040012, 202104050013]
    for id_ in ids:
        study(ct / f"x{id_ % 100}", str(id_))
    built = build(f"{header},label", f"{ids[0]}.0,1", f"{ids[1]},0", f"{ids[2]}.00,0")
    assert list(images(built)) == list(map(str, ids))
    for texts in ([f"{id_:.5E}" for id_ in ids], [round(id_, -6) for id_ in ids]):
        with pytest.raises(TableError, match=r"row 2.*Excel has rounded"):
            build(f"{header},label", *map("{},{}".format, texts, "100"))


def test_series_and_masks_of_the_spreadsheet_reach_the_reader(tmp_path, ct, build):
    for folder, day in (
        ("P1/a", "01"),
        ("P1/b", "02"),
        ("P2", "01"),
        ("P3/a", "01"),
        ("P3/b", "02"),
    ):
        shared = {"StudyDate": f"202103{day}", "StudyInstanceUID": generate_uid()}
        for number in (2, 3):
            tags = {"SeriesNumber": number, "SliceThickness": number, **shared}
            study(ct / folder / f"s{number}", folder[:2], SeriesInstanceUID=generate_uid(), **tags)
    built = build(
        "Patient ID,CT date,Series,Mask,label",
        *(r"P1,2021-03-02,2.0,masks\b.nii,1", "P1,2021-03-01,3,masks/a.nii,1"),
        *("P2,,2,,0", "P2,,3,,0", "P3,,,masks/c.nii,0"),
    )
    masks = tmp_path / "sheets" / "masks"
    assert [
        (row.path.name, row.cells["series"], row.cells["mask"])
        for one in read_cohort(built.path).patients
        for row in one.rows
    ] == [
        ("a", "3", str(masks / "a.nii")),
        ("b", "2", str(masks / "b.nii")),
        ("P2", "2", ""),
        ("P2", "3", ""),
    ]
    assert read_table(built.path)["thickness"].tolist()[:2] == ["3", "2"]
    assert (built.studies, left_out(built)) == (3, [("P3", "ambiguous match")] * 2)
    assert any(re.match(r"2 mask.*do not exist", note) for note in built.notes)


@pytest.mark.parametrize("header", ["Patient ID,note", "Slide ID,Patient ID"])
def test_the_flow_counts_a_mistyped_id_once(tmp_path, ct, build, header):
    volumes(ct, "K1001", "K2002", "K3456", "K8778")
    built = build(f"{header},label", "K1001,PA,1", "K2002,PB,0", "K3465,PC,0", "K5115,PD,1")
    cohort = read_cohort(built.path)
    counts = Outputs(tmp_path, built.path, cohort, (), None).exclusions([], cohort.patients)
    assert counts == {"possibly mistyped id": 1, "no images": 1, "no row": 1}


@pytest.mark.parametrize(
    ("header", "value"),
    [
        ("Patient", lambda n: f"{'ABCDEFGHIJKLMNO'[n // 2]}.K."),
        ("Hospital No", lambda n: f"H{n % 5}"),
        ("Case No", lambda n: n % 17 + 1),
        ("donor", lambda n: ["living", "deceased"][n // 15]),
    ],
)
@pytest.mark.parametrize("id_header", ["patient_id", "Study ID"])
def test_values_that_strangers_share_join_no_patients(ct, build, id_header, header, value):
    volumes(ct, *(f"S{n}" for n in range(30)))
    rows = [f"S{n},{value(n)},{n % 2},{'FM'[n % 2]},S{n}.nii" for n in range(30)]
    assert build(f"{id_header},{header},label,sex,path", *rows).patients == 30
    (ct / "cohort.csv").write_text("\n".join([f"patient_id,{header},label,sex,path", *rows]))
    assert len(read_cohort(ct / "cohort.csv").patients) == 30


@pytest.mark.parametrize(
    ("header", "value"),
    [("Nimi", lambda n: f"{chr(65 + n)}aa Bbb"), ("Hospital ref", lambda n: 70100 + 7 * n)],
)
def test_one_repeated_name_or_reference_raises_the_question(ct, build, header, value):
    volumes(ct, *(f"S{n}" for n in range(15)))
    rows = (f"S{n},{value(n % 14)},{n % 2}" for n in range(15))
    with pytest.raises(TableError, match=f"--patient '{header}'"):
        build(f"Näyte,{header},label", *rows)


@pytest.mark.parametrize(
    ("header", "value"),
    [("Tamaño", "{} mm"), ("Ganglios", "0/{}"), ("RR", "1{}/80"), ("Leucocitos", "70{}")],
)
def test_a_measurement_that_two_people_share_raises_no_question(ct, build, header, value):
    volumes(ct, *(f"S{n}" for n in range(15)))
    ages = [40 + 3 * n if header == "Leucocitos" else "" for n in range(15)]
    rows = (f"S{n},{value.format(20 + 3 * (n % 14))},{n % 2},{ages[n]}" for n in range(15))
    assert build(f"ID,{header},label,Edad", *rows).patients == 15


def test_a_name_of_one_word_does_not_become_the_patients_id(ct, build):
    volumes(ct, "S11", "S12", "S13")
    built = build("影像号,患者,MMR状态", "S11,甲乙,dMMR", "S12,甲乙,dMMR", "S13,丙丁,pMMR")
    assert images(built) == {"S11": ["S11", "S12"], "S13": ["S13"]}


def test_a_tcga_barcode_stands_in_for_a_blank_patient_cell(ct, build):
    ids = ["TCGA-AA-3516", "TCGA-AA-3517"]
    volumes(ct, *ids)
    rows = (f"{ids[0]},{ids[0]},1", f"{ids[1]},,0")
    assert list(images(build("submitter_id,bcr_patient_barcode,label", *rows))) == ids


def test_discordant_labels_do_not_overrule_the_only_patient_column(ct, build):
    volumes(ct, *(f"S{n}" for n in range(24)))
    rows = (f"S{n},P{n // 3},{n % 2 if n < 18 else n // 3 % 2}" for n in range(24))
    assert list(images(build("ID,Patient ID,label", *rows))) == ["P6", "P7"]


def test_patients_numbered_afresh_at_each_site_are_still_grouped(ct, build):
    volumes(ct, *(f"S{n}" for n in range(24)))
    rows = (f"S{n},{n // 2 % 6 + 1},{'AB'[n // 12]},{'FM'[n // 12]},{n // 12}" for n in range(24))
    assert build("ID,Patient No,site,sex,label", *rows).patients == 12
