"""How often the intervals of cross-validations, their differences and pooled AUCs hold the truth.

    python benchmarks/intervals.py

Each simulated study draws new patients, divides them as `train` does, and fits a ridge regression
in every outer fold. The features are normal, so the true AUC of any fitted model is known exactly.
Coverage is given for the model that is fitted on all of a study's patients, and for the average
fold's model over all studies. It takes about a minute on one core.
"""

import numpy as np
from scipy.special import expit, logit, ndtr
from scipy.stats import norm

from mmrnet.stats import CohortAuc, auc, cross_validated_auc, pool_aucs
from mmrnet.stats.cross_validation import cross_validated_difference
from mmrnet.stats.roc import paired_delong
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
# The same for each of two equally good models, and then the correlation between their features.
COMPARISONS = [
    (100, 30, 30, 0.5, 1, 0),
    (100, 30, 30, 0.75, 1, 0),
    (100, 30, 30, 0.75, 3, 0.9),
    (60, 18, 5, 0.7, 1, 0.5),
    (200, 30, 50, 0.85, 1, 0.5),
    (400, 200, 5, 0.8, 1, 0.5),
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


class Design:
    """The patients of a simulated study, and their five outer folds in each repeat."""

    def __init__(self, patients: int, positives: int, width: int, best_auc: float, repeats: int):
        self.labels = (np.arange(patients) < positives).astype(int)
        people = [Patient(id=str(number), label=label) for number, label in enumerate(self.labels)]
        self.plan = plan_splits(people, SplitConfig(outer_folds=5, repeats=repeats), seed=0)
        self.shift = (np.arange(width) < 5) * norm.ppf(best_auc) * np.sqrt(2 / 5)

    def study(self, noise: np.ndarray) -> tuple[list[np.ndarray], float, float]:
        """Return each repeat's scores, and the true AUCs of the final and the average model."""
        features, repeats, of_folds = noise + self.labels[:, None] * self.shift, [], []
        for fits in (self.plan.outer, *self.plan.repeats):
            repeats.append(np.empty(len(features)))
            for fit in fits:
                slopes, bias = ridge(features[fit.development], self.labels[fit.development])
                (tested,) = fit.test.values()
                repeats[-1][tested] = features[tested] @ slopes + bias
                of_folds.append(self._true_auc(slopes))
        return repeats, self._true_auc(ridge(features, self.labels)[0]), float(np.mean(of_folds))

    def _true_auc(self, slopes: np.ndarray) -> float:
        return ndtr(slopes @ self.shift / np.sqrt(2 * slopes @ slopes))


def cross_validation(
    patients: int, positives: int, width: int, best_auc: float, repeats: int, studies: int = STUDIES
) -> dict[str, float]:
    """Return the coverages of five-fold cross-validation, and its interval's mean width."""
    design, rng = Design(patients, positives, width, best_auc, repeats), np.random.default_rng(0)
    found = [design.study(rng.normal(size=(patients, width))) for _ in range(studies)]
    scores, finals, of_folds = map(list, zip(*found, strict=True))
    ours = [cross_validated_auc(design.labels, own) for own in scores]
    return {
        "final model": coverage(ours, finals),
        "average model": coverage(ours, np.mean(of_folds)),
        "DeLong alone": coverage([auc(design.labels, own[0]) for own in scores], finals),
        "width": float(np.mean([one.high - one.low for one in ours])),
    }


def comparison(
    patients: int,
    positives: int,
    width: int,
    best_auc: float,
    repeats: int,
    correlation: float,
    studies: int = STUDIES,
) -> dict[str, float]:
    """Return how often the paired tests tell apart two models that are equally good."""
    design, rng = Design(patients, positives, width, best_auc, repeats), np.random.default_rng(0)
    ours, plain, finals = [], [], []
    for _ in range(studies):
        noise, more = rng.normal(size=(2, patients, width))
        first, final, _ = design.study(noise)
        second, other, _ = design.study(correlation * noise + np.sqrt(1 - correlation**2) * more)
        pairs = zip(first, second, strict=True)
        ours.append(cross_validated_difference((design.labels, *pair) for pair in pairs))
        plain.append(paired_delong(design.labels, first[0], second[0]))
        finals.append(final - other)
    return {
        "false differences": 1 - coverage(ours, 0),
        "with DeLong alone": 1 - coverage(plain, 0),
        "final models": coverage(ours, finals),
        "DeLong alone": coverage(plain, finals),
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
    for pair in COMPARISONS:
        print("comparison", pair, comparison(*pair), flush=True)
    for hospitals in (2, 3, 5, 10):
        print(hospitals, "hospitals", pooling(hospitals, tau=0.4), flush=True)
