"""How often the intervals of a repeated cross-validation and of a pooled AUC hold the truth.

    python benchmarks/intervals.py

Each simulated study draws new patients, divides them as `train` does, and fits a ridge regression
in every outer fold. The features are normal, so the true AUC of any fitted model is known exactly.
Coverage is given for the model that is fitted on all of a study's patients, and for the average
fold's model over all studies. It takes under a minute on one core.
"""

import numpy as np
from scipy.special import expit, logit
from scipy.stats import norm

from mmrnet.stats import CohortAuc, auc, cross_validated_auc, pool_aucs
from mmrnet.tables import Patient, SplitConfig, plan_splits

STUDIES = 1000
PENALTY = 100
# Patients, the positives among them, features, the AUC of the best possible model, and repeats.
CROSS_VALIDATIONS = [
    (100, 30, 30, 0.5, 5),
    (100, 30, 30, 0.75, 5),
    (100, 30, 30, 0.75, 1),
    (60, 18, 5, 0.7, 10),
    (60, 18, 10, 0.97, 3),
    (200, 30, 50, 0.85, 5),
    (100, 30, 400, 0.95, 3),
    (400, 200, 5, 0.8, 2),
]


def ridge(features: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the slopes and the bias of a class-balanced ridge regression."""
    weights = len(labels) / (2 * np.bincount(labels))[labels]
    centre = np.average(features, axis=0, weights=weights)
    rows, targets = (features - centre) * weights[:, None] ** 0.5, (labels - 0.5) * weights**0.5
    if rows.shape[1] > len(rows):
        slopes = rows.T @ np.linalg.solve(rows @ rows.T + PENALTY * np.eye(len(rows)), targets)
    else:
        slopes = np.linalg.solve(rows.T @ rows + PENALTY * np.eye(rows.shape[1]), rows.T @ targets)
    return slopes, -centre @ slopes


def cross_validation(
    patients: int, positives: int, width: int, best_auc: float, repeats: int, studies: int = STUDIES
) -> dict[str, float]:
    """Return the coverages of five-fold cross-validation, and its interval's mean width."""
    labels = (np.arange(patients) < positives).astype(int)
    people = [Patient(id=str(number), label=label) for number, label in enumerate(labels)]
    plan = plan_splits(people, SplitConfig(outer_folds=5, repeats=repeats), seed=0)
    shift = (np.arange(width) < 5) * norm.ppf(best_auc) * np.sqrt(2 / 5)

    def true_auc(slopes: np.ndarray) -> float:
        return norm.cdf(slopes @ shift / np.sqrt(2 * slopes @ slopes))

    rng, finals, of_folds, ours, plain = np.random.default_rng(0), [], [], [], []
    for _ in range(studies):
        features = rng.normal(size=(patients, width)) + labels[:, None] * shift
        scores = np.empty((repeats, patients))
        for own, fits in zip(scores, (plan.outer, *plan.repeats), strict=True):
            for fit in fits:
                slopes, bias = ridge(features[fit.development], labels[fit.development])
                (tested,) = fit.test.values()
                own[tested] = features[tested] @ slopes + bias
                of_folds.append(true_auc(slopes))
        finals.append(true_auc(ridge(features, labels)[0]))
        ours.append(cross_validated_auc(labels, list(scores)))
        plain.append(auc(labels, scores[0]))
    return {
        "final model": coverage(ours, finals),
        "average model": coverage(ours, np.mean(of_folds)),
        "DeLong alone": coverage(plain, finals),
        "width": float(np.mean([one.high - one.low for one in ours])),
    }


def pooling(hospitals: int, tau: float, studies: int = STUDIES) -> dict[str, float]:
    """Return the coverages for hospitals of 80 to 400 patients, whose AUCs lie around 0.8."""
    rng, found = np.random.default_rng(0), []
    for _ in range(studies):
        cohorts = []
        for area in expit(logit(0.8) + tau * rng.normal(size=hospitals)):
            positives = int(rng.integers(16, 81))
            labels = np.arange(5 * positives) < positives
            own = auc(labels, rng.normal(size=len(labels)) + labels * norm.ppf(area) * np.sqrt(2))
            cohorts.append(CohortAuc(own.value, own.variance, positives, 4 * positives))
        found.append(pool_aucs(cohorts))
    return {
        "Hartung-Knapp": coverage([one.auc for one in found], 0.8),
        "normal": coverage([one.normal for one in found], 0.8),
    }


def coverage(intervals: list, truth: list[float] | float) -> float:
    low, high = np.array([(one.low, one.high) for one in intervals]).T
    return float(np.mean((low <= truth) & (truth <= high)))


if __name__ == "__main__":
    for design in CROSS_VALIDATIONS:
        print("cross-validation", design, cross_validation(*design), flush=True)
    for hospitals in (2, 3, 5, 10):
        print(hospitals, "hospitals", pooling(hospitals, tau=0.4), flush=True)
