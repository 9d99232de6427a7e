"""Whether each slide baseline finds a planted signal, and ignores the number of tiles.

    python benchmarks/baselines.py [--folds 1] [--seed 0] [--recipes slide-clam ...]

Each cohort is h5 files of Gaussian noise: 100 development and 200 test patients, half of them
positive. With a signal, a tenth of each positive patient's tiles are moved in one direction.
Without one, the positive patients have more tiles. It takes about four minutes on one core.
"""

import argparse
import os
from pathlib import Path
from tempfile import TemporaryDirectory

import h5py
import numpy as np
import pandas as pd

import mmrnet

RECIPES = ["slide-classic-mil", "slide-clam", "slide-toad", "slide-kat"]
DEVELOPMENT, TEST = 100, 200
# The features' width, the tiles of a negative and a positive patient, and the signal's length.
COHORTS = [
    (768, (30, 100), (30, 100), 6),
    (768, (3, 10), (10, 40), 0),
    (768, (50, 200), (300, 2000), 0),
]


def write_cohort(folder: Path, width: int, sizes: list, shift: float, seed: int) -> Path:
    """The tiles fill rows of 40, so that the tissue's shape follows their number too."""
    rng = np.random.default_rng([seed, width, *sizes[1]])
    direction, rows = rng.normal(size=width), []
    for patient in range(DEVELOPMENT + TEST):
        label = patient % 2
        count = rng.integers(*sizes[label], endpoint=True)
        features = rng.standard_normal((count, width), np.float32)
        planted = rng.choice(count, round(label * count / 10), replace=False)
        features[planted] += shift * direction / np.linalg.norm(direction)
        with h5py.File(folder / f"{patient}.h5", "w") as file:
            file["features"] = features.astype(np.float16)
            file["coords"] = 256 * np.column_stack(np.divmod(np.arange(count), 40))
        split = "train" if patient < DEVELOPMENT else "test"
        rows.append((patient, f"{patient}.h5", ("MSS", "MSI-H")[label], split))
    table = pd.DataFrame(rows, columns=["patient_id", "path", "label", "split"])
    table.to_csv(folder / "cohort.csv", index=False)
    return folder / "cohort.csv"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folds", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    given = parser.parse_args()
    for width, *sizes, shift in COHORTS:
        with TemporaryDirectory() as name:
            os.environ["MMRNET_CACHE"] = f"{name}/cache"
            cohort = write_cohort(Path(name), width, sizes, shift, given.seed)
            for recipe in given.recipes:
                settings = {"split.folds": given.folds, "seed": given.seed}
                run = mmrnet.train(cohort, Path(name, recipe), recipe=recipe, settings=settings)
                area = run.metrics["cohorts"]["test"]["auc"]
                print(
                    f"{width} features, {sizes[0]} against {sizes[1]} tiles, signal {shift}, "
                    f"{recipe}: AUC {area['value']:.2f} ({area['low']:.2f} to {area['high']:.2f})",
                    flush=True,
                )
