"""Measure the default head on real feature files, and the memory that large bags take.

    python benchmarks/feature_files.py cohort FEATURES LIU.xlsx COHORT.csv
    python benchmarks/feature_files.py accuracy COHORT.csv [--seeds N...] [--recipe NAME]
    python benchmarks/feature_files.py gate COHORT.csv
    python benchmarks/feature_files.py memory [--patients N]

`cohort` joins a folder of TCGA feature files to the MSI status in Liu et al.'s table. `accuracy`
cross-validates each tissue, beside ridge regression on each patient's standardised mean features
in the same folds. The ridge gets the penalty that does best on the test patients.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import psutil
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mmrnet
from mmrnet.model.domain_gate import feature_moments, fit_gate
from mmrnet.stats import paired_delong
from wsi_bridge.feature_files import open_features

TISSUES = {"COAD": "colorectal", "READ": "colorectal", "STAD": "gastric"}
PENALTIES = (30, 100, 300, 1000)


def cohort(features: Path, labels: Path, out: Path) -> None:
    liu = pd.read_excel(labels, index_col="TCGA Participant Barcode").dropna(subset="MSI Status")
    table = pd.DataFrame({"path": sorted(features.absolute().glob("TCGA-*"))})
    table["patient_id"] = [path.name[:12] for path in table["path"]]
    table["label"] = table["patient_id"].map(liu["MSI Status"].replace("MSI-L", "MSS"))
    table["tissue"] = table["patient_id"].map(liu["TCGA Project Code"].map(TISSUES))
    table.dropna().to_csv(out, index=False)


def bag_of(paths: pd.Series) -> np.ndarray:
    bags = []
    for path in paths:
        with open_features(Path(path)) as file:
            bags.append(np.array(file.rows[:]))
    return np.concatenate(bags, dtype=float)


def accuracy(table: Path, seeds: list[int], recipe: str | None) -> None:
    print("| Tissue | Seed | mmrnet | Ridge (penalty) | Difference (95% interval) |")
    print("|---|---|---|---|---|")
    for tissue, rows in pd.read_csv(table).groupby("tissue"):
        means = {n: bag_of(paths).mean(axis=0) for n, paths in rows.groupby("patient_id")["path"]}
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                settings = {"seed": seed, "split.outer_folds": 5}
                mmrnet.train(rows, folder, recipe=recipe, settings=settings)
                tested = pd.read_csv(Path(folder) / "predictions.csv").dropna(subset="probability")
            features, labels = np.array([means[n] for n in tested["patient_id"]]), tested["label"]
            folds = PredefinedSplit(tested["fold"])
            models = {n: make_pipeline(StandardScaler(), Ridge(n)) for n in PENALTIES}
            ridges = {n: cross_val_predict(models[n], features, labels, cv=folds) for n in models}
            best = max(ridges, key=lambda penalty: roc_auc_score(labels, ridges[penalty]))
            pair = tested["probability"], ridges[best]
            ours, theirs = (roc_auc_score(labels, scores) for scores in pair)
            gain = paired_delong(labels, *pair)
            print(
                f"| {tissue} ({len(tested)}) | {seed} | {ours:.3f} | {theirs:.3f} ({best}) | "
                f"{gain.value:.3f} ({gain.low:.3f} to {gain.high:.3f}) |",
                flush=True,
            )


def gate(table: Path) -> None:
    """Fit a gate on half of a tissue. Features in a random order stand in for another encoder's."""
    rng, tissues = np.random.default_rng(0), pd.read_csv(table).groupby("tissue")
    moments = {
        tissue: [feature_moments(bag_of(own)) for _, own in rows.groupby("patient_id")["path"]]
        for tissue, rows in tissues
    }
    for tissue, own in moments.items():
        fitted = fit_gate([], [{"tiles": one} for one in own[::2]], {}, precomputed=True)
        shuffled = [rng.permutation(one, axis=1) for one in own[1::2]]
        for name, new in (moments | {tissue: own[1::2], "shuffled": shuffled}).items():
            declined = sum(bool(fitted.rejection_reason([], {"tiles": one}, {})) for one in new)
            print(f"Fitted on {tissue}, it declines {declined} of {len(new)} {name}")


def memory(patients: int, tiles: int = 50_000, width: int = 1024) -> None:
    """Train on files of noise in half precision, and watch the command and its workers."""
    rng = np.random.default_rng(0)
    noise = rng.standard_normal((tiles, width), np.float32).astype(np.float16)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table = pd.DataFrame({"patient_id": range(patients), "label": np.arange(patients) % 2})
        table["path"] = [f"{number}.h5" for number in range(patients)]
        table.to_csv(folder / "cohort.csv", index=False)
        for path in table["path"]:
            with h5py.File(folder / path, "w") as file:
                file["feats"] = noise.take(rng.permutation(width), axis=1)
        command = [sys.executable, "-m", "mmrnet", "train", "cohort.csv", "--out", "run"]
        environment = os.environ | {"MMRNET_CACHE": str(folder / "cache")}
        training, peak = psutil.Popen(command, cwd=folder, env=environment), 0
        while training.poll() is None:
            try:
                family = [training, *training.children(recursive=True)]
                peak = max(peak, sum(one.memory_info().rss for one in family))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.1)
        if training.returncode:
            raise subprocess.CalledProcessError(training.returncode, command)
    print(f"{patients * noise.nbytes / 1e9:.1f} GB of files; peak of {peak / 1e9:.2f} GB resident")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    parsers = {one: commands.add_parser(one.__name__) for one in (cohort, accuracy, gate, memory)}
    for function, own in parsers.items():
        own.set_defaults(function=function)
    for name in ("features", "labels", "out"):
        parsers[cohort].add_argument(name, type=Path)
    parsers[accuracy].add_argument("table", type=Path)
    parsers[accuracy].add_argument("--seeds", type=int, nargs="+", default=[0])
    parsers[accuracy].add_argument("--recipe")
    parsers[gate].add_argument("table", type=Path)
    parsers[memory].add_argument("--patients", type=int, default=40)
    options = vars(parser.parse_args())
    options.pop("function")(**options)


if __name__ == "__main__":
    main()
