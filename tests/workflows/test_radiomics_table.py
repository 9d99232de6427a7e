import nibabel
import numpy as np
import pandas as pd
import pytest
from cohorts import command, lesion_centre

import mmrnet
from mmrnet.ct.radiomics import IBSI_CODES


def test_masks_are_measured_without_labels_or_a_model_and_failures_keep_their_rows(tmp_path):
    hu, inside = np.full((60, 60, 30), -1000, np.int16), np.zeros((60, 60, 30), np.uint8)
    hu[5:-5, 5:-5], hu[15:45, 15:45, 5:25], inside[20:40, 20:35, 10:20] = 0, 70, 1
    for name, voxels in {"ct": hu, "mask": inside}.items():
        affine = nibabel.affines.from_matvec(np.diag([1.5, 1.5, 3]), [10, 20, 30])
        nibabel.save(nibabel.Nifti1Image(voxels, affine), tmp_path / f"{name}.nii")
    cohort, out = tmp_path / "cohort.csv", tmp_path / "features.csv"
    cohort.write_text(
        "patient_id,path,mask\n006,ct.nii,\n007,ct.nii,mask.nii\n008,gone.nii,mask.nii\n009,,\n"
    )
    done = command("radiomics", cohort, "--out", out, "--set", "ct.selection.phase=any")
    assert (done.returncode, "Measured 1 of 4" in done.stdout) == (0, True), done.stderr
    table = pd.read_csv(out, dtype={"patient_id": str}).set_index("patient_id")
    assert table["reason_code"].fillna("").tolist() == ["annotation", "", "not-found", "not-found"]
    assert table[list(IBSI_CODES)].notna().sum(axis=1).tolist() == [0, len(IBSI_CODES), 0, 0]
    row = table.loc["007"]
    assert (row["mark"], row["voxel_mm"], row["tumour_intensity_mean"]) == ("mask", 1.5, 70)
    assert row["tumour_shape_volume"] == pytest.approx(30 * 22.5 * 30, rel=0.02)

    before = out.read_bytes(), cohort.read_bytes()
    for target, options, message in [
        (out, {}, "--overwrite"),
        (cohort, {"overwrite": True}, "the cohort table"),
        (tmp_path / "new.csv", {"recipe": "ct-quick"}, "focus=tumour"),
    ]:
        with pytest.raises(mmrnet.MmrnetError, match=message):
            mmrnet.radiomics(cohort, target, **options)
    assert (out.read_bytes(), cohort.read_bytes()) == before


def test_a_model_outlines_the_tumour_and_gives_the_features_that_it_scores(
    tumour_run, located_phantom, tmp_path
):
    study, mask = located_phantom
    point = " ".join(f"{mm:.0f}" for mm in lesion_centre(mask))
    cohort = tmp_path / "cohort.csv"
    cohort.write_text(f"patient_id,path,point\nA,{study},{point}\nB,{study},\n")
    with pytest.raises(mmrnet.MmrnetError, match="--model"):
        mmrnet.radiomics(cohort, tmp_path / "features.csv")
    model = mmrnet.load_model(tumour_run)
    table = pd.read_csv(mmrnet.radiomics(cohort, tmp_path / "features.csv", model=model).path)
    assert table["mark"].tolist() == ["point", "locator"]
    rows = model.preprocessor.preprocess(model.finder.find(study, {})[0]).rows
    for prefix, view in {"": "radiomics", "arterial_": "arterial-radiomics"}.items():
        exported = table.loc[1, [prefix + name for name in IBSI_CODES]]
        assert exported.tolist() == pytest.approx(rows[view], rel=1e-3)
