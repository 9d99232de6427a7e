import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageFilter

import mmrnet
import wsi_bridge
from mmrnet.model.domain_gate import fit_gate
from wsi_bridge.measures import MEASURES
from wsi_bridge.phantom import write_slide

ROOT = Path(__file__).resolve().parents[2]
SMALL = {
    "network.pretrained": False,
    "training.epochs": 1,
    "training.images_per_patient": 4,
    "training.batch_size": 8,
    "split.folds": 1,
    "precision": "float32",
    "slide.image_px": 80,
    "slide.max_tiles": 4,
}


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    table = pd.DataFrame({"patient_id": range(29), "label": [*["MSS", "MSI-H"] * 14, "MSI-L"]})
    table = table.assign(path=table["patient_id"].astype(str) + ".tif", subtype="a")
    table["tissue"] = np.where(table["patient_id"] < 14, "colon", "stomach")
    for row in table.itertuples():
        file = folder / row.path
        write_slide(
            file,
            positive=row.label == "MSI-H",
            seed=row.Index,
            outline=file.with_suffix(".geojson"),
        )
    table.to_csv(folder / "all.csv", index=False)
    table.tail(15).to_csv(folder / "cohort.csv", index=False)
    return folder / "cohort.csv"


def test_mmrnet_never_imports_wsi_bridge():
    sources = ROOT.glob("mmrnet/**/*.py")
    assert [file for file in sources if "wsi_bridge" in file.read_text("utf-8")] == []
    code = (
        "import pkgutil, sys, mmrnet;"
        "[__import__(one.name) for one in pkgutil.walk_packages(mmrnet.__path__, 'mmrnet.')];"
        "mmrnet.load_recipe(); print('wsi_bridge' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


@pytest.mark.parametrize("recipe", ["slide-endometrial", "slide-multi-cancer", "slide-egfr"])
def test_each_papers_recipe_trains_and_predicts(cohort, tmp_path, recipe):
    run = mmrnet.train(cohort, tmp_path, recipe=recipe, settings=SMALL)
    assert ("label not in the task" in run.metrics["exclusions"]) == ("multi" in recipe)
    model, tested = (
        mmrnet.load_model(tmp_path, runtime="torch"),
        pd.read_csv(tmp_path / "predictions.csv"),
    )
    (result,) = model.predict(tested["path"][0], subtype="a")
    assert result.probability == pytest.approx(tested["probability"][0], abs=1e-4)
    write_slide(tmp_path / "raw.tif", positive=True, seed=99)
    assert "train-tumour" in model.predict(tmp_path / "raw.tif")[0].reason


def test_slides_get_their_own_default_recipe_and_stain_or_blur_is_out_of_domain(cohort, tmp_path):
    run = mmrnet.train(cohort, tmp_path / "run", settings=SMALL | {"network.name": "test_resnet"})
    model = mmrnet.load_model(run.folder)
    assert (model.recipe.modality, model.recipe.network.frozen) == ("slide", True)
    (result,) = model.predict(cohort.with_name("0.tif"), out=tmp_path / "out")
    assert result.status == "ok"
    assert len(list((tmp_path / "out").glob("*.png"))) == 3
    shutil.copy(cohort.with_name("20.tif"), tmp_path / "no outlines.tif")
    shutil.copy(cohort.with_name("21.tif"), tmp_path / "other.tif")
    seen = set(model.manifest.fingerprints)
    for name, patient in (("no outlines.tif", 20), ("other.tif", 21)):
        (origin,) = model.preprocessor.preprocess(
            *model.finder.find(tmp_path / name, {})
        ).source_hashes
        tested = patient in pd.read_csv(run.folder / "predictions.csv")["patient_id"].tolist()
        assert (origin in seen) != tested
    (tmp_path / "brown").mkdir()
    pixels = np.random.default_rng(0).normal([150, 110, 80], 20, (448, 448, 3))
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(tmp_path / "brown/tile.png")
    (result,) = model.predict(tmp_path / "brown", mpp="0.5")
    assert (result.status, "green" in result.reason) == ("out-of-domain", True)
    (tmp_path / "blurred").mkdir()
    tile = model.preprocessor.preprocess(*model.finder.find(tmp_path / "other.tif", {})).pixels[0]
    blurred = Image.fromarray(tile).filter(ImageFilter.GaussianBlur(6)).resize((448, 448))
    blurred.save(tmp_path / "blurred/tile.png")
    (result,) = model.predict(tmp_path / "blurred", mpp="0.5")
    assert (result.status, result.call) == ("out-of-domain", "indeterminate")
    assert "tiles in focus is 0%, outside the allowed range of 50 to 100" in result.reason


def test_a_few_blurred_training_patients_do_not_open_the_gate_to_blur():
    cases = [{"sharp_tiles_percent": percent} for percent in [0] * 5 + [100] * 45]
    gate = fit_gate(cases, [{"tiles": np.ones((2, 3))}] * 50, MEASURES)
    assert gate.rejection_reason([{"sharp_tiles_percent": 40}], {}, MEASURES)
    assert not gate.rejection_reason([{"sharp_tiles_percent": 60}], {}, MEASURES)


@pytest.mark.parametrize(
    "change", [{"head.pooling": "attention"}, {"head.hidden": [8]}, {"network.frozen": False}]
)
def test_one_setting_turns_the_default_head_into_a_trained_one(change):
    assert mmrnet.load_recipe("slide-msi").head.penalty
    assert mmrnet.load_recipe("slide-msi", change).head.penalty is None


@pytest.mark.parametrize(
    ("settings", "unused"),
    [
        ({"head.dropout": 0.5, "training.balance": "batches"}, "training.epochs, head.dropout"),
        ({"head.site_penalty": 3, "head.pooling": "attention"}, "head.site_penalty"),
        ({"head.penalty": None}, None),
    ],
)
def test_settings_that_the_head_ignores_are_named(tmp_path, caplog, settings, unused):
    (tmp_path / "own.yaml").write_text("extends: slide-msi\ntraining: {epochs: 3}")
    mmrnet.load_recipe(tmp_path / "own.yaml", settings)
    said = [message.partition(" has no effect")[0] for message in caplog.messages]
    assert said == ([f"Setting {unused}"] if unused else [])


def test_the_default_recipe_does_not_take_a_hospitals_darker_tiles_for_the_label(tmp_path):
    rng, number = np.random.default_rng(0), np.arange(62)
    is_dark, is_tested = number % 2 == 1, number >= 50
    labels = np.where(is_tested, number % 4 < 2, is_dark ^ (number % 10 < 2))
    for patient in number:
        (tmp_path / str(patient)).mkdir()
        pixels = rng.normal([200, 110, 170], 8, (32, 32, 3)) - 50 * is_dark[patient]
        Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / f"{patient}/tile.png")
    table = pd.DataFrame({"patient_id": number, "label": labels.astype(int)})
    table["path"], table["site"] = number, np.where(is_dark, "North", "South")
    table.assign(split=np.where(is_tested, "test", "train")).to_csv(tmp_path / "c.csv", index=False)
    settings = SMALL | {"network.name": "test_resnet", "slide.image_px": 32}
    run = mmrnet.train(tmp_path / "c.csv", tmp_path / "run", settings=settings)
    tested = pd.read_csv(run.folder / "predictions.csv").query("split == 'test'")
    north, south = tested.groupby("site")["view_tiles"].mean()
    # Four in five dark training patients are positive, so a plain ridge gives a gap near 0.5.
    assert abs(north - south) < 0.2


def test_a_finders_training_patients_are_never_tested(cohort, tmp_path):
    (tmp_path / "outlined").mkdir()
    for name in ("14.tif", "14.geojson", "27.tif", "27.geojson"):
        shutil.copy(cohort.with_name(name), tmp_path / "outlined" / f"other-{name}")
    finder = tmp_path / "finder.safetensors"
    tiny = {"network": "test_resnet", "pretrained": False, "tile_px": 32, "epochs": 1}
    wsi_bridge.train_tumour(tmp_path / "outlined", finder, tile_um=128, **tiny)
    table = pd.read_csv(cohort).assign(split=["train"] * 11 + ["test"] * 4)
    table.to_csv(split := cohort.with_name("split.csv"), index=False)
    settings = SMALL | {"network.name": "test_resnet", "slide.tumour.finder": finder}
    run = mmrnet.train(split, tmp_path / "run", settings=settings)
    later = mmrnet.evaluate(split, run.folder, tmp_path / "later")
    for one in (run, later):
        assert pd.read_csv(one.folder / "predictions.csv")["patient_id"].tolist() == [25, 26, 28]
    assert pd.read_csv(run.folder / "excluded.csv")["patient_id"].tolist() == [27]


@pytest.mark.slow
def test_the_cross_tissue_script_reports_every_model_on_every_tissue(cohort, tmp_path):
    line = [sys.executable, ROOT / "pipelines/cross_tissue.py", cohort.with_name("all.csv")]
    line += ["--out", tmp_path, "--set=network.name=test_resnet"]
    subprocess.run(line + [f"--set={k}={v}" for k, v in SMALL.items()], check=True)
    cohorts = json.loads((tmp_path / "metrics.json").read_bytes())["cohorts"]
    assert {name: len(one["comparison"]["scores"]) for name, one in cohorts.items()} == {
        "colon": 3,
        "stomach": 3,
    }
    assert (tmp_path / "figures/matrix.svg").exists()
