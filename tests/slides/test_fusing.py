import json

import numpy as np
import pandas as pd
import pytest
from cohorts import CHEAP, command, save, volume
from PIL import Image

import mmrnet
from mmrnet.errors import ModelError

PATIENTS, DEVELOPMENT = 220, 60


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    """Each modality sees the label through noise of its own."""
    folder, rng = tmp_path_factory.mktemp("paired"), np.random.default_rng(0)
    labels = np.arange(PATIENTS) % 2
    for number, (in_ct, in_slide) in enumerate(
        1.3 * labels[:, None] + rng.normal(size=(PATIENTS, 2))
    ):
        save(volume(number, 15 * in_ct), folder / f"{number}.nii")
        (folder / str(number)).mkdir()
        for tile in range(2):
            pixels = rng.normal([200, 110, 170], 8, (32, 32, 3)) + 9 * in_slide
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(
                folder / f"{number}/{tile}.png"
            )
    shared = {key: value for key, value in CHEAP.items() if not key.startswith("ct.")}
    for name, ending, recipe, settings in (
        ("ct", ".nii", "ct-quick", CHEAP),
        ("slide", "", "slide-msi", shared | {"slide.image_px": 32}),
    ):
        table = pd.DataFrame({"patient_id": range(PATIENTS), "label": labels})
        table["path"] = table["patient_id"].astype(str) + ending
        table.to_csv(folder / f"{name}.csv", index=False)
        table.head(DEVELOPMENT).assign(split="train").to_csv(folder / "first.csv", index=False)
        mmrnet.train(folder / "first.csv", folder / name, recipe=recipe, settings=settings)
    models = [folder / "ct", folder / "slide"]
    return mmrnet.fuse([folder / "ct.csv", folder / "slide.csv"], models, folder / "both")


def test_the_fusion_beats_both_modalities_on_patients_new_to_them(fused):
    cohort = fused.metrics["cohorts"]["cross-validation"]
    areas = {name: one["auc"]["value"] for name, one in cohort["views"]["scores"].items()}
    print(areas)
    assert fused.metrics["exclusions"]["used to make the model"] == DEVELOPMENT
    assert areas["fusion"] > max(areas["ct"], areas["slide"]) + 0.02
    card = (fused.folder / "model/model_card.md").read_text("utf-8")
    assert f"{cohort['auc']['value']:.3f}" in card


def test_one_modality_gets_its_own_answer_and_two_the_fused_one(fused):
    data, model = fused.folder.parent, mmrnet.load_fused(fused.folder)
    assert (
        model.predict(data / "101.nii")
        == mmrnet.load_model(data / "ct").predict(data / "101.nii")[0]
    )
    done = command("predict", data / "101", data / "101.nii", "--model", fused.folder, "--json")
    result = json.loads(done.stdout)
    assert (list(result["views"]), result["model"]) == (["ct", "slide"], model.id)
    with pytest.raises(ModelError, match="fused model"):
        mmrnet.load_model(fused.folder)
