"""The study, the cohort and the model that the speed benchmarks run on. Each is made once."""

import re
import subprocess
import sys
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np

from mmrnet.ct.phantom import random_abdomen
from mmrnet.ct.phantom_cohort import SCANNERS, write_phantom_cohort, write_phantom_study

PATIENTS = 64
# Enough for the last third of each ResNet101 to learn the phantoms' lesion on a CPU.
SHORT_TRAINING = {
    "network.trainable_share": 0.3,
    "training.optimizer": "adamw",
    "training.learning_rate": 0.003,
    "training.epochs": 2,
    "training.images_per_patient": 16,
    "training.images_per_bag": 2,
    "training.batch_size": 16,
    "split.test_fraction": 0.15,
    "split.held_out_fraction": 0.35,
}
START = "resnet101-start.safetensors"
ADDED_BLOCK_GAIN = 0.2


def phantom_series(work: Path, number: int = 0, *, thickness_mm: float = 2.5) -> Path:
    """Return the folder of a venous series of 512 × 512 px that covers 272 mm."""
    folder = work / f"full-size-{thickness_mm:g}mm" / f"P{number}"
    if not folder.exists():
        rng = np.random.default_rng(number)
        abdomen = replace(random_abdomen(rng, blotchy=number % 2 == 0), length_mm=272)
        facts = {"patient_id": f"P{number}", "date": date(2020, 1, 1), "sex": "F", "age": 60}
        scanner = replace(SCANNERS[0], matrix=512)
        write_phantom_study(folder, abdomen, scanner, {**facts, "thickness": thickness_mm}, rng)
    return folder / "SE3"


def write_deepened_resnet50(target: Path) -> None:
    """Write weights for a ResNet101: ImageNet's ResNet50, with its third stage's blocks repeated.

    This starts from learned filters on any machine that can fetch the smaller network.
    """
    import timm
    from safetensors.torch import save_file

    weights = timm.create_model("resnet50.a1_in1k", pretrained=True).state_dict()
    for name, value in list(weights.items()):
        if found := re.fullmatch(r"layer3\.([1-5])\.(.*)", name):
            gain = ADDED_BLOCK_GAIN if found[2] in ("bn3.weight", "bn3.bias") else 1
            for block in range(int(found[1]) + 5, 23, 5):
                weights[f"layer3.{block}.{found[2]}"] = value * gain
    target.parent.mkdir(parents=True, exist_ok=True)
    save_file(weights, target)


def phantom_cohort(work: Path) -> Path:
    table = work / "cohort.csv"
    return table if table.exists() else write_phantom_cohort(work, patients=PATIENTS)


def phantom_model(work: Path) -> Path:
    """Return the folder of three ResNet101s that were trained on phantoms."""
    if not (work / "run" / "run.json").exists():
        settings = {**SHORT_TRAINING, "network.weights": work / START}
        subprocess.run([sys.executable, __file__, work], check=True)
        line = [
            sys.executable,
            "-m",
            "mmrnet",
            "train",
            phantom_cohort(work),
            "--out",
            work / "run",
        ]
        subprocess.run([*line, *(f"--set={k}={v}" for k, v in settings.items())], check=True)
    return work / "run" / "model"


if __name__ == "__main__":  # In a process of its own, so that the one that measures stays small.
    write_deepened_resnet50(Path(sys.argv[1]) / START)
