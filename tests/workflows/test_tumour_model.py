"""The recipe `ct-tumour` from a cohort to a result, on phantoms."""

import json
from dataclasses import replace
from datetime import date

import nibabel
import numpy as np
import pandas as pd
import pytest
from cohorts import CHEAP_TUMOUR, lesion_centre, write_cohort

import mmrnet
from mmrnet.ct.phantom import random_abdomen
from mmrnet.ct.phantom_cohort import SCANNERS, write_phantom_study
from mmrnet.errors import RecipeError, TableError
from mmrnet.model.variants import Variant, choose_variant


@pytest.fixture(scope="module")
def model(tumour_run):
    return mmrnet.load_model(tumour_run)


def results_of(run):
    return pd.read_csv(run / "predictions.csv", index_col="patient_id")


def place(text):
    return np.array(text.lstrip("'").split(), float)


def test_the_locator_finds_the_lesion_of_patients_who_never_trained_it(tumour_run):
    found = results_of(tumour_run)["unaided_tumour_point"].dropna()
    assert len(found) >= 4
    for patient, point in found.items():
        centre = lesion_centre(tumour_run.parent / "masks" / f"{patient}.nii.gz")
        assert np.linalg.norm(place(point) - centre) < 15


def test_a_mask_a_point_and_nothing_lead_to_the_same_tumour(tumour_run, model):
    row = (
        results_of(tumour_run).dropna(subset="unaided_tumour_point").query("tumour_mark == 'mask'")
    )
    study, mask = tumour_run.parent / "studies" / row.index[0], f"masks/{row.index[0]}.nii.gz"
    centre = lesion_centre(mask := tumour_run.parent / mask)
    ways = {
        "mask": {"mask": mask},
        "point": {"point": " ".join(map(str, centre + 5))},
        "locator": {},
    }
    for mark, options in ways.items():
        (result,) = model.predict(study, **options)
        assert (result.status, result.tumour_mark) == ("ok", mark)
        assert np.linalg.norm(place(result.tumour_point) - centre) < (1.5 if mark == "mask" else 15)
        if mark == "mask":  # What is served is what was tested.
            for view in ("axial", "arterial-coronal", "radiomics"):
                assert result.views[view] == pytest.approx(row[f"view_{view}"].iloc[0], abs=1e-4)


def test_a_scan_without_a_tumour_gets_no_status(model, tmp_path):
    rng = np.random.default_rng(5)
    healthy = replace(random_abdomen(rng, blotchy=False), lesion_diameter_mm=1e-3)
    facts = {"patient_id": "H", "date": date(2020, 1, 1), "sex": "F", "age": 60, "thickness": 5}
    write_phantom_study(tmp_path, healthy, SCANNERS[0], facts, rng)
    (result,) = model.predict(tmp_path)
    assert (result.call, result.probability, result.reason_code) == (
        "indeterminate",
        None,
        "no-tumour",
    )


def test_without_the_further_phase_the_answer_does_without_it_and_says_so(tumour_run, model):
    patient = results_of(tumour_run).index[0]
    mask = tumour_run.parent / "masks" / f"{patient}.nii.gz"
    (result,) = model.predict(tumour_run.parent / "studies" / patient / "SE3", mask=mask)
    assert result.status == "ok"
    assert not [view for view in result.views if view.startswith("arterial")]
    assert any("without the arterial phase" in warning for warning in result.warnings)


def test_a_mask_of_two_tumours_or_of_a_cut_one_is_refused_and_a_speck_is_ignored(
    tumour_run, model, tmp_path
):
    def result(*boxes):
        marked = np.zeros((60, 60, 60), np.uint8)
        for box in boxes:
            marked[box] = 1
        affine = nibabel.affines.from_matvec(4 * np.eye(3), [-120, -120, -120])
        nibabel.save(nibabel.Nifti1Image(marked, affine), tmp_path / "mask.nii")
        return model.predict(tumour_run.parent / "studies" / "PH001", mask=tmp_path / "mask.nii")[0]

    tumour = np.s_[15:25, 25:35, 25:35]
    assert "over 20 mm apart" in result(tumour, np.s_[40:48, 25:35, 25:35]).reason
    assert "cut off" in result(np.s_[15:25, 25:35, 35:]).reason
    assert result(tumour, np.s_[45, 30, 30]).tumour_point == result(tumour).tumour_point


def test_the_model_is_calibrated_on_the_locators_own_findings(tumour_run):
    stored = json.loads((tumour_run / "model" / "model.json").read_bytes())
    assert stored["variants"][0]["mark"] == "locator"
    assert {"locator-1.safetensors", "locator-2.safetensors"} <= stored["checksums"].keys()
    assert 70 <= stored["recipe"]["ct"]["tumour"]["diameter_mm"] <= 90


def test_each_case_gets_the_decision_for_its_mark_or_for_a_less_exact_one(model):
    def variant(mark, *views):
        return Variant(mark=mark, views=views, patients=9, decision=model.manifest.decision)

    variants = [variant("point", "a", "b"), variant("point", "a"), variant("mask", "a")]
    assert choose_variant(variants, "mask", ["a"]) is variants[2]
    assert choose_variant(variants, "mask", ["a", "b"]) is variants[0]
    assert choose_variant(variants, "point", ["a"]) is variants[1]
    assert choose_variant(variants, "locator", ["a", "b"]) is None


def test_one_key_turns_a_tuned_network_onto_the_tumour(tmp_path):
    table = write_cohort(tmp_path, patients=20)
    marked = np.zeros((40, 40, 24), np.uint8)
    marked[18:24, 18:24, 10:15] = 1
    nibabel.save(nibabel.Nifti1Image(marked, np.diag([8.0, 8, 8, 1])), tmp_path / "mask.nii")
    table.assign(mask="mask.nii").to_csv(tmp_path / "cohort.csv", index=False)
    settings = {
        "ct.focus": "tumour",
        "ct.tumour.locate": False,
        "ct.selection.phase": "any",
        "ct.image_px": 32,
        "network.name": "test_resnet",
        "network.pretrained": False,
        "training.epochs": 1,
        "training.images_per_patient": 4,
        "split.held_out_fraction": 0.4,
    }
    mmrnet.train(tmp_path / "cohort.csv", tmp_path / "run", settings=settings)
    model = mmrnet.load_model(tmp_path / "run")
    (result,) = model.predict(tmp_path / "000.nii", mask=tmp_path / "mask.nii")
    assert list(result.views) == ["axial", "coronal", "sagittal"]
    assert result.tumour_point == "-164 -164 96"
    assert model.predict(tmp_path / "000.nii")[0].reason_code == "annotation"


def test_a_cohort_without_marks_is_told_what_to_add(tmp_path):
    write_cohort(tmp_path, patients=20)
    settings = CHEAP_TUMOUR | {"clinical": [], "ct.tumour.phases": [], "ct.selection.phase": "any"}
    with pytest.raises(TableError, match="Add a column 'mask' or 'point'"):
        mmrnet.train(
            tmp_path / "cohort.csv", tmp_path / "run", recipe="ct-tumour", settings=settings
        )


@pytest.mark.parametrize(
    ("recipe", "settings", "message"),
    [
        ("mmrnet", {"ct.tumour.radiomics": True}, "need ct.focus=tumour"),
        ("ct-tumour", {"ct.roi": True}, "leave out ct.roi"),
        ("ct-tumour", {"ct.tumour.phases": ["portal venous"]}, "beside the main one"),
        ("ct-tumour", {"network.frozen": False}, "head.penalty=null"),
    ],
)
def test_settings_that_cannot_work_together_are_refused(recipe, settings, message):
    with pytest.raises(RecipeError, match=message):
        mmrnet.load_recipe(recipe, settings)
