"""Joining the views' scores into one, which never falls when a view's score rises."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from mmrnet.model.recipe import FusionConfig

# With fewer held-out patients than this, the process does worse than a plain mean in simulation.
MIN_PATIENTS = 80
MIN_OF_EACH_CLASS = 20
# The cost of the exact process is cubic. The linear mean is still fitted on everyone.
MAX_PROCESS_PATIENTS = 2000
GRID_POINTS = 17
CROSS_FIT_FOLDS = 5
# The pull of the linear mean towards equal weights, as the number of patients that it is worth.
EQUAL_WEIGHTS_PRIOR = 10


class Fusion(BaseModel, frozen=True, extra="forbid"):
    """The mean of the views, or a Gaussian process tabulated on a grid.

    The grid spans `low` to `high`, the range of each view's held-out scores. A table is what can
    be made monotone, and it spares the model folder from holding any patient's scores. Beyond the
    grid the fused score goes on along the process's linear mean, whose `weights` are never
    negative.
    """

    method: Literal["gp", "mean"]
    note: str
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    weights: tuple[float, ...] = ()
    mean: tuple[float, ...] = ()
    variance: tuple[float, ...] = ()

    def __call__(self, scores: np.ndarray) -> np.ndarray:
        """Fuse scores (patients, views)."""
        if self.method == "mean":
            return scores.mean(axis=1)
        beyond = scores - np.clip(scores, self.low, self.high)
        tie_break = 1e-6 * scores.mean(axis=1)
        return self._look_up(self.mean, scores) + beyond @ self.weights + tie_break

    def variance_at(self, scores: np.ndarray) -> np.ndarray:
        """Return the process's posterior variance for each patient; NaN for a plain mean."""
        if self.method == "mean":
            return np.full(len(scores), np.nan)
        return self._look_up(self.variance, scores)

    def _look_up(self, table: tuple[float, ...], scores: np.ndarray) -> np.ndarray:
        from scipy.ndimage import map_coordinates

        views = scores.shape[1]
        grid = np.reshape(table, [round(len(table) ** (1 / views))] * views)
        places = (scores - self.low) / np.subtract(self.high, self.low) * (len(grid) - 1)
        return map_coordinates(grid, places.T, order=1, mode="nearest")


def fit_fusion(
    scores: np.ndarray, labels: np.ndarray, config: FusionConfig, *, seed: int
) -> tuple[Fusion, np.ndarray]:
    """Fit on held-out scores (patients, views) from 0 to 1, and labels 0 or 1.

    Returns the fusion, and each patient's cross-fitted output: that of a fusion fitted without
    them, which is what calibration and cut-offs must be fitted on.
    """
    if note := _why_a_plain_mean(scores, labels, config):
        fusion = Fusion(method="mean", note=note)
        return fusion, fusion(scores)

    from sklearn.model_selection import StratifiedKFold

    from mmrnet.model.gaussian_process import fit_kernel, posterior

    views = scores.shape[1]
    low = scores.min(axis=0)
    span = np.maximum(scores.max(axis=0) - low, 1e-9)
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, GRID_POINTS)] * views, indexing="ij"), axis=-1)
    queries = grid.reshape(-1, views)

    def residuals(patients: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
        weights, bias = _linear_mean(scores[patients], labels[patients])
        kept = np.random.default_rng(seed).permutation(patients)[:MAX_PROCESS_PATIENTS]
        left = labels[kept] - scores[kept] @ weights - bias
        return (scores[kept] - low) / span, left, weights, bias

    everyone = np.arange(len(labels))
    length_scale = None if config.length_scale == "learned" else config.length_scale
    kernel = fit_kernel(*residuals(everyone)[:2], length_scale=length_scale, name=config.kernel)

    def tabulated(patients: np.ndarray, *, variance: bool) -> Fusion:
        x, y, weights, bias = residuals(patients)
        bends, variances = posterior(x, y, kernel, queries, variance=variance)
        means = (low + queries * span) @ weights + bias + bends
        return Fusion(
            method="gp",
            note=f"The views are fused by a Gaussian process ({kernel.name} kernel, length "
            f"scale {kernel.length_scale:.3g}) fitted on {len(patients)} held-out patients.",
            low=low.tolist(),
            high=(low + span).tolist(),
            weights=weights.tolist(),
            mean=_monotone(means.reshape(grid.shape[:-1])).ravel().tolist(),
            variance=variances.tolist(),
        )

    # Stratified folds, because leaving one patient out moves the fit against that patient's label.
    cross_fitted = np.empty(len(labels))
    folds = StratifiedKFold(CROSS_FIT_FOLDS, shuffle=True, random_state=seed)
    for fitted_on, left_out in folds.split(scores, labels):
        cross_fitted[left_out] = tabulated(fitted_on, variance=False)(scores[left_out])
    return tabulated(everyone, variance=True), cross_fitted


def _why_a_plain_mean(scores: np.ndarray, labels: np.ndarray, config: FusionConfig) -> str | None:
    if scores.shape[1] == 1:
        return "There is one view, so nothing is fused."
    if config.method == "mean":
        return "The views are fused by their mean, as the recipe asks."
    rarer = int(np.bincount(labels, minlength=2).min())
    if len(labels) < MIN_PATIENTS or rarer < MIN_OF_EACH_CLASS:
        return (
            f"The views are fused by their mean: a Gaussian process needs {MIN_PATIENTS} held-out "
            f"patients with {MIN_OF_EACH_CLASS} of each class, and there are {len(labels)} with "
            f"{rarer} of the rarer class."
        )
    return None


def _linear_mean(scores: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, float]:
    """Return least-squares weights that are not negative and lean towards equal, and a bias."""
    from scipy.optimize import nnls

    views = scores.shape[1]
    centred = scores - scores.mean(axis=0)
    unequal = np.sqrt(EQUAL_WEIGHTS_PRIOR * centred.var()) * (np.eye(views) - 1 / views)
    targets = np.concatenate([labels - labels.mean(), np.zeros(views)])
    weights = nnls(np.vstack([centred, unequal]), targets)[0]
    return weights, float(labels.mean() - scores.mean(axis=0) @ weights)


def _monotone(table: np.ndarray) -> np.ndarray:
    """Return the midpoint of the nearest monotone tables above and below. A monotone one stays."""
    above, below = table, np.flip(table)
    for axis in range(table.ndim):
        above = np.maximum.accumulate(above, axis=axis)
        below = np.minimum.accumulate(below, axis=axis)
    return (above + np.flip(below)) / 2
