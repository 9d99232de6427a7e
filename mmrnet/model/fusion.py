"""Joining the views' scores into one, which never falls when a view's score rises."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from mmrnet.model.recipe import FusionConfig
from mmrnet.model.view_weights import averaged_weights, least_squares_weights

# With fewer held-out patients than this, the process does worse than a plain mean in simulation.
MIN_PATIENTS = 80
MIN_OF_EACH_CLASS = 20
# The cost of the exact process is cubic. The linear mean is still fitted on everyone.
MAX_PROCESS_PATIENTS = 2000
GRID_POINTS = 17
CROSS_FIT_FOLDS = 5
# With more views than this, the grid has a single axis: their weighted sum.
MAX_GRID_VIEWS = 3


class Fusion(BaseModel, frozen=True, extra="forbid"):
    """The mean of the views, or a Gaussian process tabulated on a grid.

    The grid has an axis for each of up to three views. For more it has one, their sum under
    `weights`. It spans `low` to `high`, the range of the held-out patients. A table is what can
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
        inputs, slopes = _on_axes(scores, np.array(self.weights))
        beyond = inputs - np.clip(inputs, self.low, self.high)
        tie_break = 1e-6 * inputs.mean(axis=1)
        return self._look_up(self.mean, inputs) + beyond @ slopes + tie_break

    def variance_at(self, scores: np.ndarray) -> np.ndarray:
        """Return the process's posterior variance for each patient; NaN for a plain mean."""
        if self.method == "mean":
            return np.full(len(scores), np.nan)
        return self._look_up(self.variance, _on_axes(scores, np.array(self.weights))[0])

    def _look_up(self, table: tuple[float, ...], inputs: np.ndarray) -> np.ndarray:
        from scipy.ndimage import map_coordinates

        axes = inputs.shape[1]
        grid = np.reshape(table, [round(len(table) ** (1 / axes))] * axes)
        places = (inputs - self.low) / np.subtract(self.high, self.low) * (len(grid) - 1)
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

    from mmrnet.model.gaussian_process import Kernel, fit_kernel, posterior

    views = scores.shape[1]
    summed = views > MAX_GRID_VIEWS
    axes, linear_mean = (1, averaged_weights) if summed else (views, least_squares_weights)
    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, GRID_POINTS)] * axes, indexing="ij"), axis=-1)
    queries = grid.reshape(-1, axes)
    length_scale = None if config.length_scale == "learned" else config.length_scale

    def tabulated(patients: np.ndarray, known: Kernel | None = None) -> tuple[Fusion, Kernel]:
        """Fit on these patients. With a `known` kernel, skip its fit and the variance."""
        weights, bias = linear_mean(scores[patients], labels[patients])
        inputs, slopes = _on_axes(scores, weights)
        low = inputs.min(axis=0)
        span = np.maximum(inputs.max(axis=0) - low, 1e-9)
        kept = np.random.default_rng(seed).permutation(patients)[:MAX_PROCESS_PATIENTS]
        x, y = (inputs[kept] - low) / span, labels[kept] - scores[kept] @ weights - bias
        kernel = known or fit_kernel(x, y, length_scale=length_scale, name=config.kernel)
        bends, variances = posterior(x, y, kernel, queries, variance=known is None)
        means = (low + queries * span) @ slopes + bias + bends
        over = " over their weighted sum" if summed else ""
        fusion = Fusion(
            method="gp",
            note=f"The views are fused by a Gaussian process{over} ({kernel.name} kernel, length "
            f"scale {kernel.length_scale:.3g}) fitted on {len(patients)} held-out patients.",
            low=low.tolist(),
            high=(low + span).tolist(),
            weights=weights.tolist(),
            mean=_monotone(means.reshape(grid.shape[:-1])).ravel().tolist(),
            variance=variances.tolist(),
        )
        return fusion, kernel

    fusion, kernel = tabulated(np.arange(len(labels)))
    # Stratified folds, because leaving one patient out moves the fit against that patient's label.
    cross_fitted = np.empty(len(labels))
    folds = StratifiedKFold(CROSS_FIT_FOLDS, shuffle=True, random_state=seed)
    for fitted_on, left_out in folds.split(scores, labels):
        cross_fitted[left_out] = tabulated(fitted_on, kernel)[0](scores[left_out])
    return fusion, cross_fitted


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


def _on_axes(scores: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the patients' places on the grid's axes, and the linear mean's slope along each."""
    if scores.shape[1] > MAX_GRID_VIEWS:
        return scores @ weights[:, None], np.ones(1)
    return scores, weights


def _monotone(table: np.ndarray) -> np.ndarray:
    """Return the midpoint of the nearest monotone tables above and below. A monotone one stays."""
    above, below = table, np.flip(table)
    for axis in range(table.ndim):
        above = np.maximum.accumulate(above, axis=axis)
        below = np.minimum.accumulate(below, axis=axis)
    return (above + np.flip(below)) / 2
