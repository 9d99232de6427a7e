import numpy as np
import pytest
from dicom_writer import abdomen, assert_same, write_series
from pydantic import ValidationError

from mmrnet.ct.case_finder import CtFinder
from mmrnet.ct.recipe import CtRecipe
from mmrnet.dicom import SelectionRules, choose_series, find_studies, read_ct, write_nifti
from mmrnet.errors import ImageError

CORONAL = np.array([[-4, 0, 0, 0], [0, 0, 5, 0], [0, -4, 0, 0], [0, 0, 0, 1.0]])


def add(folder, number, phase="portal venous", *, slices=12, step_mm=5.0, affine=None, **tags):
    hu, axial = abdomen(phase, slices=slices, step_mm=step_mm, seed=number)
    affine = axial if affine is None else affine
    return write_series(folder / str(number), hu, affine, SeriesNumber=number, **tags)


def choose(folder, **rules):
    (study,) = find_studies(folder)
    return choose_series(study, SelectionRules(**rules))


@pytest.fixture(scope="module")
def full_study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    venous = {"SeriesDescription": "Abdomen venös", "ConvolutionKernel": "Br40"}
    add(folder, 1, slices=1, affine=CORONAL, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    add(folder, 2, "unenhanced", slices=20, SeriesDescription="Abdomen nativ")
    add(folder, 3, "arterial", slices=20, SeriesDescription="Abdomen arteriell")
    add(folder, 4, **venous)
    add(folder, 5, slices=30, step_mm=2, **venous)
    add(folder, 6, slices=40, step_mm=1.5, **venous | {"ConvolutionKernel": "Bl57"})
    add(folder, 7, slices=20, affine=CORONAL, **venous)
    add(folder, 8, slices=20, ImageType=["DERIVED", "SECONDARY", "MPR"], **venous)
    add(folder, 9, slices=20, step_mm=1.5, **venous)
    return folder


def test_the_rules_pick_one_series_and_explain_the_others(full_study):
    choice = choose(full_study)
    assert (choice.series.id, choice.warnings) == ("5", ())
    assert any("venös" in reason for reason in choice.reasons)
    words = ["scout", "unenhanced", "arterial", "thickness", "Bl57", "coronal", "derived", "30 mm"]
    for name, word in zip("12346789", words, strict=True):
        assert word in choice.passed_over[name]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ({"phase": "arterial"}, "3"),
        ({"phase": "unenhanced"}, "2"),
        ({"phase": "any"}, "2"),
        ({"thickness_mm": 5}, "4"),
        ({"description_include": ["NATIV"]}, "2"),
        ({"description_include": "nativ"}, "2"),
        ({"description_exclude": ["venös"]}, "3"),
    ],
)
def test_the_recipe_overrides(full_study, rules, expected):
    assert choose(full_study, **rules).series.id == expected


def test_a_named_series_overrides(full_study):
    (study,) = find_studies(full_study)
    for name in ("3", study.series[2].uid):
        assert_same(read_ct(study, series=name), *abdomen("arterial", slices=20, seed=3))
    with pytest.raises(ImageError, match=r"no series '33'.*1, 2, 3"):
        read_ct(study, series="33")
    with pytest.raises(ImageError, match="scout"):
        read_ct(study, series="1")
    with pytest.raises(ImageError, match="'pelvis'"):
        choose(full_study, description_include=["pelvis"])


def test_unknown_rules_are_errors():
    with pytest.raises(ValidationError):
        SelectionRules(fase="arterial")


@pytest.mark.parametrize(
    ("description", "phase"),
    [
        ("Portal Venous Phase 5mm", "portal venous"),
        ("ABD_PV_3.0", "portal venous"),
        ("Abdomen 70s", "portal venous"),
        ("门静脉期", "portal venous"),
        ("V期", "portal venous"),
        ("AbdVenous", "portal venous"),
        ("PV70s", "portal venous"),
        ("KM spätvenös", "portal venous"),
        ("Abdomen veineux", "portal venous"),
        ("Fase venosa", "portal venous"),
        ("Addome portale MdC", "portal venous"),
        ("静脉增强", "enhanced"),
        ("Abdomen sin CIV", "unenhanced"),
        ("Abd with oral contrast", "unknown"),
        ("門脈相", "portal venous"),
        ("Венозная фаза", "portal venous"),
        ("문맥기", "portal venous"),
        ("Temps artériel", "arterial"),
        ("Late arterial", "arterial"),
        ("Spätphase", "delayed"),
        ("Abdomen sin contraste", "unenhanced"),
        ("Abdomen ohne KM", "unenhanced"),
        ("Non-Contrast", "unenhanced"),
        ("Без контраста", "unenhanced"),
        ("腹部平扫", "unenhanced"),
        ("Abdomen con contraste", "enhanced"),
        ("腹部平扫+增强", "unknown"),
        ("Pre and post", "unknown"),
        ("Pre-op staging", "unknown"),
        ("Abdomen without and with", "unknown"),
        ("Heart 4.0 B60s", "unknown"),
        ("AP routine", "unknown"),
        ("Liver PP 5mm", "portal venous"),
        ("Liver_EQP", "delayed"),
        ("DE #PP Abdomen", "unknown"),
    ],
)
def test_descriptions_in_many_languages(tmp_path, description, phase):
    add(tmp_path, 2, slices=1, SeriesDescription=description)
    assert find_studies(tmp_path)[0].series[0].phase == phase


def test_a_chinese_character_set_is_decoded(tmp_path):
    add(tmp_path, 2, slices=1, SpecificCharacterSet="GB18030", SeriesDescription="动脉期")
    assert find_studies(tmp_path)[0].series[0].phase == "arterial"


def test_the_delay_after_injection_tells_the_phase(tmp_path):
    for number, time in enumerate(["100030", "100110", "100400"], 2):
        add(tmp_path, number, ContrastBolusStartTime="100000", AcquisitionTime=time)
    choice = choose(tmp_path)
    assert choice.series.id == "3"
    assert "70 s" in choice.series.phase_evidence


@pytest.mark.parametrize("place", range(4))
def test_without_tags_the_images_tell_the_phase(tmp_path, place):
    phases = ["delayed", "unenhanced", "arterial"]
    phases.insert(place, "portal venous")
    for number, phase in enumerate(phases):
        add(tmp_path, number, phase, slices=10 if number == place else 12)
    choice = choose(tmp_path)
    assert (choice.series.number, choice.series.phase) == (place, "portal venous")
    assert choice.warnings == ()
    assert choose(tmp_path, phase="arterial").series.number == phases.index("arterial")


def test_a_toss_up_falls_to_order_and_is_reported(tmp_path):
    for number, time in {2: "100140", 3: "100100"}.items():
        add(tmp_path, number, AcquisitionTime=time, ContrastBolusAgent="Iohexol")
    choice = choose(tmp_path)
    assert choice.series.id == "2"
    assert "phase is uncertain" in choice.warnings[0]


@pytest.mark.parametrize("names", [("Thorax venös", "Abdomen"), ("胸部", "腹部"), ("", "")])
def test_the_abdomen_is_preferred_to_a_longer_chest_series(tmp_path, names):
    hu, affine = abdomen(slices=20)
    hu[14:34, 20:42] = hu[48:66, 20:42] = -820
    affine[2, 3] += 50
    write_series(tmp_path, hu, affine, SeriesDescription=names[0])
    add(tmp_path, 3, SeriesDescription=names[1])
    assert "another part of the body" in choose(tmp_path).passed_over["2"]
    assert [choose(tmp_path, region=region).series.id for region in ("chest", "any")] == ["2", "2"]


def test_a_series_named_for_the_chest_that_spans_the_abdomen_stays(tmp_path):
    add(tmp_path, 2, slices=30, SeriesDescription="Thorax venös")
    add(tmp_path, 3, "unenhanced", SeriesDescription="Abdomen nativ")
    assert choose(tmp_path).series.id == "2"


def test_two_reconstructions_of_one_scan_are_no_toss_up(tmp_path):
    add(tmp_path, 2, AcquisitionTime="100100")
    add(tmp_path, 3, slices=30, step_mm=2, AcquisitionTime="100100")
    choice = choose(tmp_path)
    assert (choice.series.id, choice.warnings) == ("3", ())


@pytest.mark.parametrize("described", [True, False])
@pytest.mark.parametrize("fault", ["truncated", "gap"])
def test_a_damaged_best_series_is_refused_not_replaced(tmp_path, fault, described):
    add(tmp_path, 2, "arterial", SeriesDescription="Arterial" * described)
    files = add(tmp_path, 3, SeriesDescription="Venous" * described)
    for file in files[4:7]:
        file.unlink() if fault == "gap" else file.write_bytes(file.read_bytes()[:3000])
    with pytest.raises(ImageError, match=r"Series 3 .*--series \(2\)"):
        read_ct(tmp_path)
    assert read_ct(tmp_path, series="2").facts["phase"] == "arterial"


def test_damage_to_a_worse_series_does_no_harm(tmp_path):
    add(tmp_path, 2, "arterial")[4].write_bytes(b"")
    add(tmp_path, 3)
    assert_same(read_ct(tmp_path), *abdomen(seed=3))


@pytest.mark.parametrize(
    ("phase", "tags", "enhanced"),
    [
        ("unenhanced", {}, False),
        ("unenhanced", {"ContrastBolusAgent": "Oral & IV"}, False),
        ("unenhanced", {"SeriesDescription": "Venous"}, None),
        ("arterial", {}, True),
        ("portal venous", {"SeriesDescription": "Plain"}, True),
    ],
)
def test_enhancement_is_stated_only_when_plain(tmp_path, phase, tags, enhanced):
    add(tmp_path, 2, phase, **tags)
    assert read_ct(tmp_path).enhanced is enhanced


@pytest.mark.parametrize(("agent", "enhanced"), [("", False), ("Iohexol", None)])
def test_dim_organs_without_an_aorta_do_not_overrule_the_agent(tmp_path, agent, enhanced):
    hu, affine = abdomen("unenhanced")
    hu[39:49, 33:43] = -95
    write_series(tmp_path, hu, affine, ContrastBolusAgent=agent)
    assert read_ct(tmp_path).enhanced is enhanced


@pytest.mark.parametrize(
    ("names", "phase"),
    [
        (("Liver AP", "Liver EQP"), "arterial"),
        (("AP", "PP"), "arterial"),
        (("CT AP", "CT AP DP"), "unknown"),
        (("AP", "Delayed"), "unknown"),
    ],
)
def test_ap_is_arterial_only_beside_other_abbreviated_phases(tmp_path, names, phase):
    for number, name in enumerate(names):
        add(tmp_path, number, slices=1, SeriesDescription=name)
    assert find_studies(tmp_path)[0].series[0].phase == phase


@pytest.mark.parametrize(
    ("shown", "description", "phase"),
    [
        ("arterial", "", "arterial"),
        ("arterial", "Venous", "arterial"),
        ("unenhanced", "Venous", "unenhanced"),
        ("portal venous", "Plain", "portal venous"),
        ("portal venous", "", "portal venous"),
        ("delayed", "", "enhanced"),
    ],
)
def test_the_phase_read_rests_on_the_images_in_any_format(tmp_path, shown, description, phase):
    add(tmp_path, 2, shown, SeriesDescription=description)
    volume = read_ct(tmp_path)
    write_nifti(volume, tmp_path / "ct.nii")
    assert volume.facts["phase"] == read_ct(tmp_path / "ct.nii").facts["phase"] == phase


@pytest.mark.parametrize("flip", [1, -1])
def test_a_dense_vertebra_is_not_an_arterial_aorta(tmp_path, flip):
    hu, affine = abdomen()
    hu[34:47, 42:55] = -95
    hu[36:45, 44:52] = 450
    write_series(tmp_path, hu[:, ::flip], affine @ np.diag([1, flip, 1, 1]))
    assert read_ct(tmp_path).facts["phase"] == "portal venous"


def test_a_listing_describes_the_series_that_is_read(tmp_path):
    add(tmp_path, 2, "unenhanced", slices=20, step_mm=10, Manufacturer="Old")
    add(tmp_path, 3, slices=40, step_mm=2.5, Manufacturer="New")
    (listing,) = CtFinder(CtRecipe()).survey(tmp_path, lambda *_: None)
    assert (listing.facts["thickness"], listing.facts["scanner"]) == ("2.5", "New")


def test_facts_describe_the_series(tmp_path):
    tags = {"Manufacturer": "Acme", "ManufacturerModelName": "One", "ConvolutionKernel": "B30f"}
    add(tmp_path, 2, SliceThickness=7, SeriesDescription="Venous", **tags)
    assert read_ct(tmp_path).facts == {
        "thickness": 7,
        "scanner": "Acme One",
        "kernel": "B30f",
        "pixel_mm": 4,
        "phase": "portal venous",
        "scan_length_mm": 60,
        "slices": 12,
        "year": 2021,
    }
