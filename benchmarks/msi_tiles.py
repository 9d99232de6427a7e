"""Cross-validate `slide-msi` on a cohort of ready-cut tiles, beside a plain probe.

    python benchmarks/msi_tiles.py COHORT.csv [--seeds N...]

The probe is logistic regression on frozen EfficientNet-B0 features, averaged over each patient's
tiles, on the same outer folds.
"""

import argparse
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import timm
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mmrnet
from mmrnet.stats import paired_delong


def probe_features(folders: list[str]) -> dict[str, np.ndarray]:
    network = timm.create_model("efficientnet_b0.ra_in1k", pretrained=True, num_classes=0).eval()
    mean, std = (torch.tensor(network.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
    features = {}
    for folder in folders:
        tiles = np.stack([cv2.imread(str(file))[..., ::-1] for file in Path(folder).iterdir()])
        with torch.inference_mode():
            pixels = torch.from_numpy(tiles).permute(0, 3, 1, 2) / 255
            features[folder] = network((pixels - mean) / std).numpy()
    return features


def probe(tested: pd.DataFrame, features: dict[str, np.ndarray]) -> pd.Series:
    scores = pd.Series(np.nan, tested.index)
    for _, own in tested.groupby("fold"):
        fit = tested.drop(own.index)
        bags = [features[path] for path in fit["path"]]
        regression = LogisticRegression(class_weight="balanced", max_iter=1000)
        model = make_pipeline(StandardScaler(), regression)
        model.fit(np.concatenate(bags), np.repeat(fit["label"], [len(bag) for bag in bags]))
        scores[own.index] = [model.predict_proba(features[p])[:, 1].mean() for p in own["path"]]
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = parser.parse_args()
    features = None
    print("| Folds | Seed | slide-msi | Probe | Difference (95% interval) | Seconds |")
    print("|---|---|---|---|---|---|")
    runs = [(by_site, seed) for by_site in (True, False) for seed in options.seeds]
    for by_site, seed in runs:
        settings = {"seed": seed, "split.outer_folds": 5, "split.group_by_site": by_site}
        settings["precision"] = "float32"  # The outer folds are scored in float32 either way.
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            mmrnet.train(options.cohort, folder, recipe="slide-msi", settings=settings)
            seconds = time.perf_counter() - start
            tested = pd.read_csv(Path(folder) / "predictions.csv").dropna(subset="probability")
        features = features or probe_features(tested["path"].tolist())
        pair = tested["probability"], probe(tested, features)
        ours, theirs = (roc_auc_score(tested["label"], scores) for scores in pair)
        gain = paired_delong(tested["label"], *pair)
        print(
            f"| {'By site' if by_site else 'Stratified'} | {seed} | {ours:.3f} | {theirs:.3f} | "
            f"{gain.value:.3f} ({gain.low:.3f} to {gain.high:.3f}) | {seconds:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
