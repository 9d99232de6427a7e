"""One AUC from those of several cohorts that share no patient: a random-effects meta-analysis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mmrnet.stats.proportions import Z_95, Estimate
from mmrnet.stats.roc import modelled_variance


class CohortAuc(NamedTuple):
    """A cohort's AUC, its variance if it has one, and the patients of each class."""

    value: float
    variance: float | None
    positives: int
    negatives: int


@dataclass(frozen=True, kw_only=True)
class Pooled:
    """The pooled AUC and its heterogeneity. `tau2` is on the logit scale; `i2` is from 0 to 1.

    `auc` has the interval of Hartung and Knapp, and `normal` the usual one, which is too narrow
    with few cohorts. `prediction` is where a further cohort's AUC may lie, and needs three cohorts.
    """

    auc: Estimate
    normal: Estimate
    prediction: Estimate | None
    tau2: float
    i2: float
    q: float
    df: int
    p: float
    weights: list[float]


def pool_aucs(cohorts: Sequence[CohortAuc]) -> Pooled:
    """Pool the logits of at least two AUCs, with Paule and Mandel's variance between cohorts."""
    from scipy import stats
    from scipy.optimize import brentq
    from scipy.special import expit

    if len(cohorts) < 2:
        raise ValueError("need at least two cohorts")
    logits, variances = np.array([_on_logit_scale(one) for one in cohorts]).T
    df = len(cohorts) - 1

    def q_at(tau2: float) -> float:
        weights = 1 / (variances + tau2)
        return float(weights @ (logits - np.average(logits, weights=weights)) ** 2)

    q = q_at(0)
    tau2 = brentq(lambda one: q_at(one) - df, 0, logits.var(ddof=1)) if q > df else 0.0
    weights = 1 / (variances + tau2)
    # Hartung and Knapp multiply this variance by `q_at(tau2) / df`. That is 1 wherever tau² is
    # above 0, and is kept at 1 elsewhere, so that agreement by chance does not narrow the interval.
    mean, variance = np.average(logits, weights=weights), 1 / weights.sum()

    def interval(quantile: float, of_variance: float) -> Estimate:
        low, value, high = expit(mean + quantile * np.sqrt(of_variance) * np.arange(-1, 2)).tolist()
        return Estimate(value=value, low=low, high=high)

    return Pooled(
        auc=interval(stats.t.ppf(0.975, df), variance),
        normal=interval(Z_95, variance),
        prediction=interval(stats.t.ppf(0.975, df - 1), variance + tau2) if df > 1 else None,
        tau2=tau2,
        i2=1 - df / q if q > df else 0.0,
        q=q,
        df=df,
        p=float(stats.chi2.sf(q, df)),
        weights=(weights / weights.sum()).tolist(),
    )


def _on_logit_scale(cohort: CohortAuc) -> tuple[float, float]:
    """An AUC of 0 or 1 has no logit, and is moved by half of one pair of patients."""
    half_a_pair = 0.5 / (cohort.positives * cohort.negatives)
    area = min(max(cohort.value, half_a_pair), 1 - half_a_pair)
    variance = cohort.variance or modelled_variance(area, cohort.positives, cohort.negatives)
    return np.log(area / (1 - area)), variance / (area * (1 - area)) ** 2
