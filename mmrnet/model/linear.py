"""Logistic regression on a row for each patient: radiomics, clinical facts or mean features."""

from collections.abc import Sequence

import numpy as np
from pydantic import BaseModel

# A value counts for at most this many spreads from the usual, so that one outlier decides nothing.
MAX_SPREADS = 3
_IQR_PER_SD = 1.349


class LinearModel(BaseModel, frozen=True, extra="forbid"):
    """Logistic regression on values less their median (`centre`), divided by their `spread`."""

    centre: tuple[float, ...]
    spread: tuple[float, ...]
    weights: tuple[float, ...]
    bias: float

    def logits(self, rows: np.ndarray) -> np.ndarray:
        """Return the logit of each row (rows, values)."""
        return _standardised(rows, self.centre, self.spread) @ self.weights + self.bias


def linear_score(models: Sequence[LinearModel], rows: np.ndarray) -> np.ndarray:
    """Return each row's score from 0 to 1, as the mean over the models of the folds."""
    return np.mean([(1 + np.tanh(model.logits(rows) / 2)) / 2 for model in models], axis=0)


def fit_linear(
    rows: np.ndarray, labels: np.ndarray, weights: np.ndarray, *, penalty: float, l1_ratio: float
) -> LinearModel:
    """Fit on rows (rows, values) with a weight for each. See `logistic_regression`."""
    low, centre, high = np.quantile(rows, [0.25, 0.5, 0.75], axis=0)
    # A value that most patients share, such as a rare category's 0, has no interquartile range.
    spread = np.where(high > low, (high - low) / _IQR_PER_SD, rows.std(axis=0)) + 1e-9
    slopes, bias = logistic_regression(
        _standardised(rows, centre, spread), labels, weights, penalty=penalty, l1_ratio=l1_ratio
    )
    return LinearModel(
        centre=centre.tolist(), spread=spread.tolist(), weights=slopes.tolist(), bias=bias
    )


def logistic_regression(
    rows: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    *,
    penalty: float,
    l1_ratio: float = 0,
) -> tuple[np.ndarray, float]:
    """Return the slopes and the bias of an elastic net, in which both classes weigh the same.

    The `penalty` is set against the sum of the patients' losses, so it matters less as they grow
    in number. The `weights` of one patient's rows should add up to 1.
    """
    from sklearn.linear_model import LogisticRegression

    balanced = weights * weights.sum() / (2 * np.bincount(labels, weights))[labels]
    model = LogisticRegression(
        C=1 / penalty,
        l1_ratio=l1_ratio,
        solver="saga" if l1_ratio else "lbfgs",
        tol=1e-3 if l1_ratio else 1e-5,
        max_iter=5000,
        random_state=0,
    ).fit(rows, labels, balanced)
    return model.coef_[0], float(model.intercept_[0])


def ridge_across_sites(
    rows: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray,
    sites: np.ndarray,
    *,
    penalty: float,
    site_penalty: float,
) -> tuple[np.ndarray, float]:
    """Return the slopes and the bias of a ridge regression that also avoids telling sites apart.

    A site's offset is how far its patients' logits lie, on average, from the mean of their own
    class. Each patient adds `site_penalty` times half the square of that offset to the loss. So a
    site may have more positive patients than another at no cost, and prediction needs no site.
    """
    if not site_penalty:
        return logistic_regression(rows, labels, weights, penalty=penalty)
    usual = np.array([np.average(rows, 0, weights * (labels == label)) for label in (0, 1)])
    members = (np.unique(sites)[:, None] == sites) * weights
    offsets = members @ (rows - usual[labels]) / np.sqrt(members.sum(axis=1, keepdims=True))
    _, lengths, directions = np.linalg.svd(offsets, full_matrices=False)
    # Shrinking the rows along these directions turns both penalties into one plain ridge.
    removed = 1 - (1 + site_penalty / penalty * lengths**2) ** -0.5

    def shrunk(values: np.ndarray) -> np.ndarray:
        return values - (values @ directions.T * removed) @ directions

    slopes, bias = logistic_regression(shrunk(rows), labels, weights, penalty=penalty)
    return shrunk(slopes), bias


def _standardised(
    rows: np.ndarray, centre: Sequence[float] | np.ndarray, spread: Sequence[float] | np.ndarray
) -> np.ndarray:
    return ((rows - centre) / spread).clip(-MAX_SPREADS, MAX_SPREADS)
