import numpy as np
import pytest
from dicom_writer import abdomen, as_multiframe, assert_same, make_slices, save, write_series
from pydicom import Dataset, uid

from mmrnet.dicom import SelectionRules, find_studies, read_ct
from mmrnet.errors import ImageError

DERIVED = ["DERIVED", "SECONDARY", "REFORMATTED"]


def add(folder, number, phase="portal venous", *, brighter=0, **tags):
    hu, affine = abdomen(phase, seed=number)
    hu[hu > 80] += brighter
    return write_series(folder / str(number), hu, affine, SeriesNumber=number, **tags)


def chosen(folder, **options):
    return read_ct(folder, **options).choice.series.id


def energy(kev):
    item = Dataset()
    item.MonoenergeticEnergyEquivalent = float(kev)
    return {"MultienergyCTCharacteristicsSequence": [item]}


def typed(term):
    return {"ImageType": ["DERIVED", "PRIMARY", "AXIAL", term]}


def described(text):
    return {"SeriesDescription": text}


@pytest.mark.parametrize(
    ("tags", "name"),
    [
        (typed("MAT_REMOVED") | energy(70), "virtual non-contrast"),
        (described("Portal venous VNC[HU*]"), "virtual non-contrast"),
        (described("ABD_VUE_2.5"), "virtual non-contrast"),
        (described("Water(Iodine)"), "virtual non-contrast"),
        ({"ImageComments": "Virtual Unenhanced"}, "virtual non-contrast"),
        (described("Sans contraste virtuel"), "virtual non-contrast"),
        (described("Abdomen Qr40 ME 50"), "at 50 keV"),
        (described("PureLumen"), "material"),
        (typed("VMI") | energy(50), "at 50 keV"),
        (typed("VMI") | energy(140) | {"syntax": uid.ExplicitVRBigEndian}, "at 140 keV"),
        (typed("GSI MONO"), "unstated energy"),
        (typed("ME55KEV"), "at 55 keV"),
        (described("MonoE 40keV[HU]"), "at 40 keV"),
        (described("PV Mono+ 45 Qr40"), "at 45 keV"),
        ({"ImageComments": "Monoenergetic Plus 50 keV"}, "at 50 keV"),
        (typed("MAT_SPECIFIC"), "material"),
        (typed("EFF_ATOMIC_NUM"), "material"),
        (typed("GSI MD"), "material"),
        (described("Iodine no Water [mg/ml*]"), "material"),
        (described("IodineMap 3.0"), "material"),
        (described("Z Effective"), "material"),
        (described("Venous ax MIP"), "projection"),
        (described("Abd MinIP 5mm"), "projection"),
        ({"ImageType": DERIVED, "SliceThickness": 15}, "slab"),
    ],
)
def test_an_unusable_kind_is_refused_alone_and_loses_to_routine_slices(tmp_path, tags, name):
    add(tmp_path, 2, brighter=60, **{"SliceThickness": 1.5} | tags)
    with pytest.raises(ImageError, match=f"{name}.*--series"):
        read_ct(tmp_path)
    add(tmp_path, 3)
    assert chosen(tmp_path) == "3"
    assert name in read_ct(tmp_path, series="2").warnings[0]


@pytest.mark.parametrize(
    "text",
    [
        "Abdomen with iodine contrast",
        "Iodine 350 100ml",
        "Abdomen monophasic",
        "Abdomen mono phase",
        "Abdomen post iodine",
        "Iodine allergy, premedicated",
        "Allergie à l'iode",
        "DE_Abdomen 1.5 Q30f M_0.5",
        "Conventional, iDose (3)",
        "GSI Abdomen 120kV",
        "Abdomen vue axiale",
        "Kevin's protocol",
    ],
)
def test_routine_descriptions_are_conventional(tmp_path, text):
    add(tmp_path, 2, **described(text))
    assert read_ct(tmp_path).choice.series.kind == "conventional"


def test_the_energy_of_a_multiframe_file_is_read_and_comments_are_not_kept(tmp_path):
    dataset = as_multiframe(make_slices(*abdomen(), ImageComments="Erin Example"))
    dataset.SharedFunctionalGroupsSequence[0].update(energy(40))
    save([dataset], tmp_path)
    (series,) = find_studies(tmp_path)[0].series
    assert series.kev == 40
    assert "Erin" not in repr(series.frames)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian])
@pytest.mark.parametrize(("creator", "kev"), [("GEHC_CT_ADVAPP_001", 45), ("OTHER", None)])
def test_the_energy_is_read_from_ges_private_annotation(tmp_path, syntax, creator, kev):
    slices = make_slices(*abdomen())
    for one in slices:
        one.private_block(0x53, creator, create=True).add_new(0x66, "LO", "45keV")
    save(slices, tmp_path, syntax=syntax)
    assert find_studies(tmp_path)[0].series[0].kev == kev


def test_70_kev_stands_in_only_where_its_phase_has_no_conventional_series(tmp_path):
    add(tmp_path, 2, "unenhanced")
    for number, kev in {3: 50, 4: 77, 5: 70}.items():
        add(tmp_path, number, brighter=(80 - kev) // 2, **typed("VMI"), **energy(kev))
    volume = read_ct(tmp_path)
    assert volume.choice.series.id == "5"
    assert "stands in" in volume.warnings[0]
    add(tmp_path, 6, brighter=-8)
    assert chosen(tmp_path) == "6"


@pytest.mark.parametrize("terms", [DERIVED, ["DERIVED", "PRIMARY", "AXIAL"]])
@pytest.mark.parametrize("time", ["100100", ""])
def test_an_unnamed_brighter_result_of_the_same_acquisition_loses(tmp_path, terms, time):
    tags = {"SeriesDescription": "", "AcquisitionTime": time}
    add(tmp_path, 2, **tags)
    add(tmp_path, 3, brighter=45, ImageType=terms, SliceThickness=1.5, **tags)
    assert chosen(tmp_path) == "2"


def test_a_recipe_may_ask_for_an_energy(tmp_path):
    add(tmp_path, 2, **described("Venous 50keV"))
    add(tmp_path, 3, **described("Venous"))
    for text, expected in ("50keV", "2"), ("venous", "3"):
        assert chosen(tmp_path, rules=SelectionRules(description_include=text)) == expected


def test_the_mixed_series_beats_one_tube(tmp_path):
    add(tmp_path, 2, brighter=45, **described("DE #PP Abdomen A_80kV"))
    add(tmp_path, 3, **described("DE Abdomen M_0.5"))
    assert chosen(tmp_path) == "3"


def test_a_small_field_is_refused_alone_and_loses_to_the_full_one(tmp_path):
    hu, affine = abdomen()
    write_series(tmp_path, hu[20:60, 15:55], affine, SliceThickness=2, **described("Venous"))
    with pytest.raises(ImageError, match="small field of 160 mm"):
        read_ct(tmp_path)
    assert chosen(tmp_path, series="2") == chosen(tmp_path, rules=SelectionRules(region="any"))
    add(tmp_path, 3)
    assert chosen(tmp_path) == "3"


@pytest.mark.parametrize("phase", ["unenhanced", "arterial"])
@pytest.mark.parametrize("named", [True, False])
def test_a_derived_venous_series_beats_an_original_of_another_phase(tmp_path, phase, named):
    add(tmp_path, 2, phase, AcquisitionTime="101500", SliceThickness=3, **described(phase * named))
    add(tmp_path, 107, ImageType=DERIVED, AcquisitionTime="101500")
    assert chosen(tmp_path) == "107"


def test_an_original_beats_a_slightly_brighter_derived_copy(tmp_path):
    add(tmp_path, 2, brighter=12, ImageType=DERIVED)
    add(tmp_path, 3)
    volume = read_ct(tmp_path)
    assert (volume.choice.series.id, volume.warnings) == ("3", ())


def test_unspecified_units_are_read_only_if_the_values_are_hu(tmp_path):
    hu, affine = abdomen()
    tags = {"ImageType": ["DERIVED", "SECONDARY"], "RescaleType": "US"}
    write_series(tmp_path / "itk", hu, affine, **tags)
    assert_same(read_ct(tmp_path / "itk"), hu, affine)
    iodine = np.clip(hu - 50, -5, 100)
    iodine[:4] = -1024
    write_series(tmp_path / "map", iodine, affine, **tags)
    with pytest.raises(ImageError, match=r"'US'.*not HU"):
        read_ct(tmp_path / "map")
