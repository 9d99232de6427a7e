"""Whether probabilities can be taken at face value, and whether acting on them would help."""

import warnings
from dataclasses import asdict
from typing import Any

import numpy as np

from mmrnet.stats.proportions import Estimate, wilson

MAX_BINS = 10
PATIENTS_IN_A_BIN = 20
LOGIT_LIMIT = 1e-6  # A probability of exactly 0 or 1 is moved this far in.
DECISION_THRESHOLDS = np.arange(1, 100) / 100


def reliability(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, Any]:
    """Return the Brier score, the calibration slope, intercept and curve, and the net benefit.

    The slope is that of a logistic regression on the logit, and the intercept is that of one whose
    slope is held at 1. Labels are 0 or 1, with both present.
    """
    inside = probabilities.clip(LOGIT_LIMIT, 1 - LOGIT_LIMIT)
    logits, ones = np.log(inside / (1 - inside)), np.ones((len(labels), 1))
    positive, negative = logits[labels == 1], logits[labels == 0]
    # Without overlap between the classes, the likelihood rises for ever with the slope.
    overlap = positive.min() < negative.max() and negative.min() < positive.max()
    slope = _last_coefficient(labels, np.column_stack([ones, logits])) if overlap else Estimate()
    prevalence = labels.mean()
    return {
        "brier": float(np.mean((probabilities - labels) ** 2)),
        "brier_of_prevalence": float(prevalence * (1 - prevalence)),
        "slope": asdict(slope),
        "intercept": asdict(_last_coefficient(labels, ones, offset=logits)),
        "curve": _curve(labels, probabilities),
        "net_benefit": _net_benefit(labels, probabilities),
    }


def _last_coefficient(
    labels: np.ndarray, design: np.ndarray, offset: np.ndarray | None = None
) -> Estimate:
    from statsmodels.discrete.discrete_model import Logit

    with warnings.catch_warnings(action="ignore"):
        try:
            model = Logit(labels, design, offset=offset)
            # Newton's steps overshoot from a poor start, and are exact from a good one.
            fit = model.fit(model.fit(method="bfgs", disp=False).params, disp=False)
            figures = [fit.params[-1], *fit.conf_int()[-1]]
        except (np.linalg.LinAlgError, ValueError):
            return Estimate()
    if not (fit.mle_retvals["converged"] and np.isfinite(figures).all()):
        return Estimate()
    return Estimate(**dict(zip(("value", "low", "high"), map(float, figures), strict=True)))


def _curve(labels: np.ndarray, probabilities: np.ndarray) -> list[dict[str, Any]]:
    """Return bins of about equal size. Equal probabilities stay in one bin."""
    count = np.clip(len(labels) // PATIENTS_IN_A_BIN, 3, MAX_BINS)
    edges = np.quantile(probabilities, np.arange(1, count) / count)
    bins = np.searchsorted(edges, probabilities)
    return [
        {
            "n": int(own.sum()),
            "predicted": float(probabilities[own].mean()),
            "observed": asdict(wilson(int(labels[own].sum()), int(own.sum()))),
        }
        for own in (bins == number for number in np.unique(bins))
    ]


def _net_benefit(labels: np.ndarray, probabilities: np.ndarray) -> dict[str, list[float]]:
    """Return Vickers and Elkin's net benefit of acting on the model, and of acting on everyone."""
    odds = DECISION_THRESHOLDS / (1 - DECISION_THRESHOLDS)
    fp, tp = (
        len(own) - np.sort(own).searchsorted(DECISION_THRESHOLDS)
        for own in (probabilities[labels == 0], probabilities[labels == 1])
    )
    return {
        "threshold": DECISION_THRESHOLDS.tolist(),
        "model": ((tp - fp * odds) / len(labels)).tolist(),
        "all": (labels.mean() - (1 - labels.mean()) * odds).tolist(),
    }
