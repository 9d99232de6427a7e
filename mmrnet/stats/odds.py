"""Odds ratios from an unpenalised logistic regression, which may not have a finite one for all."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from mmrnet.stats.proportions import Estimate


@dataclass(frozen=True, kw_only=True)
class OddsRatio(Estimate):
    """An odds ratio with Wald's interval and test, or the `problem` for which there is none."""

    p: float | None = None
    problem: Literal["separation", "collinear"] | None = None


def odds_ratios(labels: Sequence[int] | np.ndarray, values: np.ndarray) -> list[OddsRatio]:
    """Return the odds ratio per 1 of each column of `values` (patients, columns), given the others.

    Where some patients' class follows from their values without exception, the likelihood has no
    maximum. The ratios that stay finite in that limit are those of the remaining patients.
    """
    from statsmodels.genmod.families import Binomial
    from statsmodels.genmod.generalized_linear_model import GLM

    truth = np.asarray(labels)
    design = np.column_stack([values - values.mean(axis=0), np.ones(len(truth))])
    overlap = ~_separated(truth, design)
    is_distinct, is_finite = _determined(design), _determined(design[overlap])
    ratios = [OddsRatio(problem="separation" if one else "collinear") for one in is_distinct[:-1]]
    if is_finite[:-1].any():
        # The columns that are not determined are kept, and their coefficients are not read.
        with warnings.catch_warnings(action="ignore"):
            fit = GLM(truth[overlap], design[overlap], Binomial()).fit(tol=1e-12, wls_method="pinv")
        logs = np.column_stack([fit.params, fit.conf_int()])
        for n in np.flatnonzero(is_finite[:-1]):
            value, low, high = np.exp(logs[n].clip(-700, 700)).tolist()
            ratios[n] = OddsRatio(value=value, low=low, high=high, p=float(fit.pvalues[n]))
    return ratios


def _separated(labels: np.ndarray, design: np.ndarray) -> np.ndarray:
    """Tell which patients a plane puts on their own class's side, with nobody on the wrong one."""
    from scipy import sparse
    from scipy.optimize import linprog

    patients, columns = design.shape
    signed = design * (2 * labels - 1)[:, None]
    # The unknowns are the plane, and each patient's margin from it, which counts up to 1.
    margins = linprog(
        np.repeat([0, -1], [columns, patients]),
        A_ub=sparse.hstack([sparse.csr_array(-signed), sparse.identity(patients)]),
        b_ub=np.zeros(patients),
        bounds=[(None, None)] * columns + [(0, 1)] * patients,
    ).x[columns:]
    return margins > 0.5


def _determined(design: np.ndarray) -> np.ndarray:
    """Tell which columns are no combination of the others."""
    return np.diag(np.linalg.pinv(design, 1e-10) @ design) > 1 - 1e-8
