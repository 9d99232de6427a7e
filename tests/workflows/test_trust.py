"""The domain gate, the audit and recalibration, through the workflows."""

import json
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from cohorts import CHEAP, command, write_cohort

import mmrnet
from mmrnet.ct.body import MEASURES
from mmrnet.errors import RunError, TableError
from mmrnet.model.domain_gate import fit_gate


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A model from 40 patients, and 140 more with weaker signal, in one folder."""
    folder = tmp_path_factory.mktemp("site")
    table = write_cohort(folder, patients=180, signal_hu=20)
    table.head(40).to_csv(folder / "first.csv", index=False)
    mmrnet.train(folder / "first.csv", folder / "run", recipe="ct-quick", settings=CHEAP)
    return folder


@pytest.mark.slow
def test_a_gate_from_copies_of_two_abdomens_passes_others_and_stops_the_rest(real_data, tmp_path):
    ct, rng, rows = real_data / "ct", np.random.default_rng(0), []
    for number in range(16):
        image = nibabel.load(ct / "nifti" / f"abdomen-hcc00{'27'[number % 2]}.nii.gz")
        hu = image.get_fdata()[..., rng.integers(8) :] + rng.normal(0, 5)
        zoomed = image.affine @ np.diag([*rng.uniform(0.95, 1.05, 3), 1])
        nibabel.save(nibabel.Nifti1Image(hu.astype(np.int16), zoomed), tmp_path / f"{number}.nii")
        rows.append({"patient_id": number, "path": f"{number}.nii", "label": number // 8})
    pd.DataFrame(rows).to_csv(tmp_path / "cohort.csv", index=False)
    settings = CHEAP | {"ct.image_px": 64, "ct.slices_per_axis": 16}
    run = mmrnet.train(
        tmp_path / "cohort.csv", tmp_path / "run", recipe="ct-quick", settings=settings
    )
    model = mmrnet.load_model(run.folder)
    others = [ct / name for name in ("crlm1004-abdomen", "philips-study", "totalseg-j2k-no-uids")]
    for path in [*sorted(ct.glob("nifti/*")), *others]:
        (result,) = model.predict(path)
        is_alike = "abdomen" in path.name and "unenhanced" not in result.source
        assert result.status == ("ok" if is_alike else "out-of-domain"), result
        assert ("Unlike" in str(result.reason)) == ("abdomen" not in path.name), result
        assert result.probability is not None


def test_a_report_leads_with_all_patients_and_the_audit_flags_the_scanner(site, tmp_path):
    table = pd.read_csv(site / "cohort.csv", dtype=str).iloc[30:100]
    table = table.assign(path=[site / name for name in table["path"]], age=range(70))
    table["scanner"] = table["label"].map({"dMMR": "new", "pMMR": "old"})
    image = nibabel.load(table["path"].iloc[-1])
    nibabel.save(image.slicer[:, :, :5], tmp_path / "short.nii")
    table.loc[table.index[-1], "path"] = tmp_path / "short.nii"
    table.to_csv(tmp_path / "cohort.csv", index=False)
    run = mmrnet.evaluate(tmp_path / "cohort.csv", site / "run", tmp_path / "out", clinical=["age"])
    cohort, audit = run.metrics["cohorts"]["all"], {a["check"]: a for a in run.metrics["audit"]}
    assert cohort["n"] - 1 == cohort["in_domain"]["n"]
    assert audit["scanner"]["flagged"]
    assert audit["overlap with training"]["flagged"]
    assert "Clinical columns alone (age)" in audit["clinical baseline"]["message"]
    page = (run.folder / "report.html").read_text("utf-8")
    assert page.index("could use it as a shortcut") < page.index("<nav>")


@pytest.mark.slow
def test_the_audit_flags_the_number_of_real_tiles(real_data, tmp_path):
    settings = {key: value for key, value in CHEAP.items() if not key.startswith("ct.")}
    settings |= {"slide.image_px": 32, "training.epochs": 1}
    run = mmrnet.train(real_data / "tiles/msi-colorectal/cohort.csv", tmp_path, settings=settings)
    (finding,) = (one for one in run.metrics["audit"] if one["check"] == "number of tiles")
    assert finding["flagged"]
    assert finding["auc"] == pytest.approx(0.81, abs=0.03)


def test_calibrate_makes_a_new_model_with_a_guaranteed_band(site, tmp_path):
    before = (site / "run/model/model.json").read_bytes()
    done = command(
        "calibrate", site / "cohort.csv", "--model", site / "run", "--out", tmp_path / "new"
    )
    assert "misses at most 5% of dMMR" in done.stdout
    assert "32 left out" in done.stdout
    assert (site / "run/model/model.json").read_bytes() == before
    model = mmrnet.load_model(tmp_path / "new")
    used = pd.read_csv(site / "run/splits.csv").query("split == 'train'")["patient_id"].tolist()
    calls = [model.predict(site / f"{n:03}.nii")[0] for n in range(1, 180, 2) if n not in used]
    # With 74 positives, the cut-off is the lowest of their scores.
    assert min(result.probability for result in calls) == pytest.approx(calls[0].band_low)
    assert {result.rule for result in calls} == {"double"}
    with pytest.raises(RunError, match="not empty"):
        mmrnet.calibrate(site / "cohort.csv", site / "run", tmp_path / "new")
    with pytest.raises(TableError, match="new to the model"):
        mmrnet.calibrate(site / "cohort.csv", model, tmp_path / "again")


def test_too_few_positives_get_no_guarantee(site, tmp_path):
    pd.read_csv(site / "cohort.csv", dtype=str).iloc[40:100].to_csv(site / "few.csv", index=False)
    new = mmrnet.calibrate(site / "few.csv", site / "run", tmp_path / "new")
    assert "needs 59 dMMR" in new.guarantee
    card = (tmp_path / "new/model_card.md").read_text("utf-8")
    assert new.model.id in card
    assert "not been tested since" in card
    assert new.model.recipe.decision.rule == "youden"


@pytest.mark.slow
def test_kernels_are_compared_on_one_runs_scores(site, tmp_path):
    line = [sys.executable, Path(__file__).parents[2] / "pipelines/ct_paper.py", "kernels"]
    line += [site / "cohort.csv", "--out", tmp_path, "--recipe=ct-quick"]
    line += [f"--set={key}={value}" for key, value in (CHEAP | {"split.folds": 2}).items()]
    subprocess.run(line, check=True, capture_output=True)
    metrics = json.loads((tmp_path / "kernels/metrics.json").read_bytes())
    assert len(metrics["cohorts"]["test"]["comparison"]["scores"]) == 4


def test_a_mask_beside_a_scan_is_not_another_case(site, tmp_path):
    image = nibabel.load(site / "100.nii")
    nibabel.save(image, tmp_path / "ct.nii")
    mask = nibabel.Nifti1Image((image.get_fdata() > 80).astype(np.uint8), image.affine)
    nibabel.save(mask, tmp_path / "Segmentation.nii")
    model = mmrnet.load_model(site / "run", runtime="torch")
    assert [Path(result.path).name for result in model.predict(tmp_path)] == ["ct.nii"]
    assert "it is a mask" in model.predict(tmp_path / "Segmentation.nii")[0].reason


@pytest.mark.parametrize(
    ("usual_mm", "passed_mm", "declined_mm"),
    [((170, 210), 160, 0.7 * 210), ((95, 100), 90, 55), ((380, 460), 205, 150)],
)
def test_the_gate_declines_a_scan_that_stops_short(usual_mm, passed_mm, declined_mm):
    name, look = next(iter(MEASURES)), {"axial": np.ones((2, 3))}
    gate = fit_gate([{name: mm} for mm in np.linspace(*usual_mm, 80)], [look], MEASURES)
    assert gate.rejection_reason([{name: passed_mm}], look, MEASURES) is None
    assert "length" in gate.rejection_reason([{name: declined_mm}], look, MEASURES)
