"""Which tiles stand for a slide, and what each weighs. Equations are the endometrial paper's.

A sampler is given `cells`, the (column, row) of each candidate, and a function that scores some
of them: from 0 to 1, or NaN for a tile that is rejected. Scoring reads pixels, so a sampler asks
for no more than it needs.
"""

from collections.abc import Callable, Iterator
from itertools import islice

import numpy as np
from scipy.spatial import KDTree

BATCH = 32
_GOLDEN = (5**0.5 - 1) / 2

Scorer = Callable[[np.ndarray], np.ndarray]


def spread_order(cells: np.ndarray) -> np.ndarray:
    """Order cells so that any number of the first are spread evenly over them all."""
    # Golden-ratio steps along a Z-order curve.
    curve = np.zeros(len(cells), np.int64)
    for bit in range(16):
        curve |= ((cells >> bit) & 1) @ np.array([1, 2]) << 2 * bit
    return np.argsort(curve)[np.argsort((np.arange(len(cells)) * _GOLDEN + 0.5) % 1)]


def sample_spread(cells: np.ndarray, score: Scorer, count: int) -> np.ndarray:
    """Return the indices of up to `count` accepted cells, spread evenly."""
    waiting: Iterator[int] = iter(spread_order(cells))
    chosen: list[int] = []
    while (batch := np.fromiter(islice(waiting, min(BATCH, count - len(chosen))), int)).size:
        chosen.extend(batch[~np.isnan(score(batch))])
    return np.array(chosen, int)


def sample_iteratively(
    cells: np.ndarray, score: Scorer, count: int, min_distance: float
) -> np.ndarray:
    """Take the best cell at least `min_distance` cells from all that are taken, until none is left.

    This is equation 12, stopped at `count`. Ties go by `spread_order`.
    """
    tree, order = KDTree(cells), spread_order(cells)
    free = np.ones(len(cells), bool)
    scores = np.full(len(cells), np.nan)
    chosen: list[int] = []

    def take(indices: np.ndarray) -> None:
        for index in indices:
            if free[index] and len(chosen) < count:
                chosen.append(index)
                free[tree.query_ball_point(cells[index], min_distance - 1e-9)] = False

    # Nothing beats a score of 1, so such a cell is taken at once and its neighbours go unread.
    waiting = (index for index in order if free[index])
    while (batch := np.fromiter(islice(waiting, min(BATCH, count - len(chosen))), int)).size:
        scores[batch] = score(batch)
        take(batch[scores[batch] == 1])
    scored = order[~np.isnan(scores[order])]
    take(scored[np.argsort(-scores[scored], kind="stable")])
    return np.array(chosen, int)


def decision_weights(scores: np.ndarray) -> np.ndarray:
    """Return e^ω of equations 13 and 15 for tumour scores from 0 to 1.

    Examples
    --------
    >>> np.log(decision_weights(np.array([0.3, 0.62, 0.7, 1.0]))).round(2).tolist()
    [0.01, 0.65, 0.7, 0.95]
    """
    tenths = np.round(np.asarray(scores, float) * 10, 5)  # 0.7 in float32 is 0.69999999.
    middle = (np.floor(tenths) + np.ceil(tenths)) / 20
    return np.exp(np.select([tenths < 5, tenths == 10], [0.01, 0.95], middle))
