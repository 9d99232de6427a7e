"""The check that every statistic makes of its labels and scores."""

import numpy as np
from numpy.typing import ArrayLike


def checked(
    labels: ArrayLike, scores: ArrayLike, *, both_classes: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return boolean labels and float64 scores of shape (patients,), or raise `ValueError`."""
    truth, values = np.asarray(labels), np.asarray(scores, dtype=float)
    if truth.ndim != 1 or truth.shape != values.shape:
        raise ValueError(f"need one score for each label, got {values.shape} and {truth.shape}")
    if not np.isin(truth, (0, 1)).all():
        raise ValueError("labels must be 0 or 1")
    if not np.isfinite(values).all():
        raise ValueError("scores must be finite")
    if both_classes and (truth.all() or not truth.any()):
        raise ValueError("need patients of both classes")
    return truth.astype(bool), values
