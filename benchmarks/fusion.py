"""How well the fusion of more than three views does on simulated scores.

    python benchmarks/fusion.py [--repeats 30]

Each figure is a mean over cohorts in which 30% of the patients are positive. The AUCs are those
on 10,000 new patients, except for that of the held-out patients' own cross-fitted output.
"""

import argparse
import time

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from mmrnet.model.fusion import fit_fusion
from mmrnet.model.recipe import FusionConfig

# Each view's AUC, and the correlation of any two within a class. A weaker view adds nothing to a
# stronger one if their correlation is the ratio of their effect sizes.
NOTHING_ADDED = norm.ppf(0.8) / norm.ppf(0.9)
REGIMES = {
    "1 strong, 3 that add nothing": ([0.9] + [0.8] * 3, NOTHING_ADDED),
    "1 strong, 11 that add nothing": ([0.9] + [0.8] * 11, NOTHING_ADDED),
    "4 weak": ([0.65, 0.66, 0.67, 0.68], 0.3),
    "2 useful, 4 of noise": ([0.75, 0.72] + [0.5] * 4, 0.2),
    "12 of noise": ([0.5] * 12, 0.3),
}


def simulate(rng: np.random.Generator, patients: int, regime: str) -> tuple[np.ndarray, np.ndarray]:
    """Return scores whose spread is narrower in weaker views, as from a logistic model."""
    areas, correlation = REGIMES[regime]
    effects = np.sqrt(2) * norm.ppf(areas)
    labels = (rng.permutation(patients) < 0.3 * patients).astype(int)
    shared, own = rng.normal(size=(patients, 1)), rng.normal(size=(patients, len(areas)))
    noise = np.sqrt(correlation) * shared + np.sqrt(1 - correlation) * own
    return expit(np.maximum(effects, 0.3) * (noise + np.outer(labels - 0.5, effects))), labels


def trial(regime: str, patients: int, seed: int) -> dict[str, float]:
    rng = np.random.default_rng(seed)
    held_out, (scores, labels) = simulate(rng, patients, regime), simulate(rng, 10_000, regime)
    started = time.process_time()
    fusion, cross_fitted = fit_fusion(*held_out, FusionConfig(), seed=seed)
    return {
        "CPU seconds": time.process_time() - started,
        "best view": roc_auc_score(labels, scores[:, np.argmax(REGIMES[regime][0])]),
        "plain mean": roc_auc_score(labels, scores.mean(axis=1)),
        "fusion": roc_auc_score(labels, fusion(scores)),
        "cross-fitted": roc_auc_score(held_out[1], cross_fitted),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=30, help="a tenth of it for 1,500 patients")
    repeats = parser.parse_args().repeats
    trial("4 weak", 100, 0)  # The first fit imports torch.
    rows = {
        (regime, patients): pd.DataFrame(trial(regime, patients, s) for s in range(count)).mean()
        for regime in REGIMES
        for patients, count in {100: repeats, 300: repeats, 1500: max(repeats // 10, 1)}.items()
    }
    print(pd.DataFrame(rows).T.round(3).to_string())
