"""Time prediction beside the plain stack, on the same study, weights and number of slices.

    python benchmarks/predict.py [--study SERIES_FOLDER] [--model MODEL] [--work DIR]

Without options it writes a 512 × 512 phantom study, and briefly trains three ResNet101s.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np

import mmrnet
from mmrnet.ct.phantom import random_abdomen
from mmrnet.ct.phantom_cohort import SCANNERS, write_phantom_cohort, write_phantom_study

BRIEF_TRAINING = {
    "network.pretrained": False,
    "training.epochs": 2,
    "training.images_per_patient": 8,
    "training.batch_size": 16,
}


def phantom_series(work: Path) -> Path:
    if not (work / "study").exists():
        rng = np.random.default_rng(0)
        abdomen = replace(random_abdomen(rng, blotchy=True), length_mm=272)
        facts = {"patient_id": "P", "date": date(2020, 1, 1), "sex": "F", "age": 60}
        scanner = replace(SCANNERS[0], matrix=512)
        write_phantom_study(work / "study", abdomen, scanner, {**facts, "thickness": 2.5}, rng)
    return work / "study" / "SE3"


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def process(*arguments: object) -> tuple[float, float, str]:
    """Run Python with the arguments. Return its seconds, peak memory in GB and output."""
    start = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE)
    output = child.stdout.read().decode()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9, output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--study", type=Path, help="a folder that holds one DICOM series")
    parser.add_argument("--model", type=Path)
    parser.add_argument("--work", type=Path, default=Path("build/benchmark"))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    study, folder = options.study or phantom_series(options.work), options.model
    if not folder:
        cohort = write_phantom_cohort(options.work, patients=24)
        changes = [f"--set={key}={value}" for key, value in BRIEF_TRAINING.items()]
        process("-m", "mmrnet", "train", cohort, "--out", options.work / "run", *changes)
        folder = options.work / "run" / "model"

    # Whole processes come first: a child's peak memory starts from its parent's.
    command = ["-m", "mmrnet", "predict", study, "--model", folder, "--json"]
    first_s, first_gb, _ = process(*command)
    ours_s, ours_gb, output = process(*command)
    plain_s, plain_gb, _ = process(Path(__file__).with_name("plain_stack.py"), folder, study)
    fast, reference = json.loads(output), json.loads(process(*command, "--runtime=torch")[2])

    from plain_stack import PlainStack

    model, plain = mmrnet.load_model(folder), PlainStack(folder)
    pairs = [
        (seconds(lambda: plain.predict(study)), seconds(lambda: model.predict(study)))
        for _ in range(options.repeats + 1)
    ]
    plain_warm_s, warm_s = map(statistics.median, zip(*pairs[1:], strict=True))
    prepare_s = seconds(lambda: model.modality.prepare(model.modality.find(study, {})[0]))

    print(f"{fast['source']}; {model.recipe.network.name}")
    for name, check in model.manifest.precisions.items():
        print(f"{name}: {check}")
    print("| | Plain stack | mmrnet | Ratio |\n|---|---|---|---|")
    for name, theirs, ours, unit in [
        ("One study, model loaded", plain_warm_s, warm_s, "s"),
        ("Whole process", plain_s, ours_s, "s"),
        ("Peak memory", plain_gb, ours_gb, "GB"),
    ]:
        print(f"| {name} | {theirs:.1f} {unit} | {ours:.1f} {unit} | {theirs / ours:.2f}x |")
    print(f"Reading and preparing take {prepare_s:.2f} s of our time; the networks take the rest.")
    print(f"First process, which converts uncached networks: {first_s:.1f} s, {first_gb:.1f} GB.")
    moved = max(abs(fast["views"][view] - score) for view, score in reference["views"].items())
    print(
        f"Against torch float32 the probability moves by "
        f"{abs(fast['probability'] - reference['probability']):.1e}, a view's score by {moved:.1e}."
    )


if __name__ == "__main__":
    main()
