"""How often a model makes calls, when its scores are noise and when they have an AUC of 0.75.

    python benchmarks/noise.py

Each simulation fits the default fusion, calibration and cut-offs on three correlated views of
held-out patients, 30% of whom are positive. It takes a few minutes on one core.
"""

import numpy as np
from scipy.special import expit
from scipy.stats import norm

from mmrnet.model.decision import fit_decision
from mmrnet.model.recipe import Recipe

SIMULATIONS = 200


def makes_calls(patients: int, true_auc: float, seed: int) -> bool:
    """`true_auc` is that of the mean of the views' logits."""
    rng = np.random.default_rng(seed)
    labels = (rng.permutation(patients) < 0.3 * patients).astype(int)
    noise = 0.6 * rng.normal(size=(patients, 1)) + 0.8 * rng.normal(size=(patients, 3))
    shift = norm.ppf(true_auc) * np.sqrt(2 * (0.6**2 + 0.8**2 / 3))
    scores = expit(noise + shift * (labels[:, None] - 0.5))
    return fit_decision(scores, labels, Recipe()).calibration.informative


if __name__ == "__main__":
    for patients, true_auc in (40, 0.5), (400, 0.5), (200, 0.75):
        share = np.mean([makes_calls(patients, true_auc, seed) for seed in range(SIMULATIONS)])
        print(f"{patients} held-out patients, true AUC {true_auc}: {share:.1%} make calls")
