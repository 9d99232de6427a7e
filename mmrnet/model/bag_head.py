"""Heads that read the images of a bag together, and how they are kept from reading its size."""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from scipy.special import logit

from mmrnet.model.cases import PLACE_COLUMNS, Bag, places_of
from mmrnet.model.head import Head
from mmrnet.model.recipe import Recipe

IMAGES_AT_ONCE = 2048
FEWEST_SUB_BAGS = 8
MOST_REFERENCE_SUB_BAGS = 128
_LEVELS = (np.arange(50) + 0.5) / 50
_TAIL = 100  # In logits. Scores beyond the held-out patients' keep their order this far.
# The sizes at which the logit's quantiles are measured.
_COUNTS = np.array([*range(1, 12), *(round(2 ** (power / 2)) for power in range(8, 32))])


class BagHead(Head):
    """A head on frozen features, which reads sub-bags of `size` images.

    A larger bag gets the mean over sub-bags of exactly that size, and a smaller bag is read whole.
    What is averaged is each logit's percentile among held-out sub-bags of the same size. Size can
    change the logits' spread and shape as well as their mean, and where they are skewed a mean of
    few usually falls to one side of a mean of many. Percentiles are uniform at every size.

    A subclass gives `read`, and `logits` for each image alone (images, 1).
    """

    size: torch.Tensor
    quantiles: torch.Tensor

    def __init__(self, recipe: Recipe, width: int) -> None:
        super().__init__(recipe.head, width)
        self.register_buffer("size", torch.tensor(recipe.training.bag_size))
        quantiles = torch.tensor(logit(_LEVELS)).repeat(recipe.training.bag_size, 1)
        self.register_buffer("quantiles", quantiles)

    def read(
        self, features: torch.Tensor, places: torch.Tensor, present: torch.Tensor
    ) -> torch.Tensor:
        """Return each bag's logit, followed by whatever else `losses` needs: (bags, outputs).

        `features` are standardised. `present` (bags, images) is false for the padding at the end.
        """
        raise NotImplementedError

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """Read bags whose rows are an image's features and then its place. Zeros are padding."""
        rows = rows[:, rows[..., -1].any(dim=0)]
        features, places = rows[..., :-PLACE_COLUMNS], rows[..., -PLACE_COLUMNS:]
        return self.read(self.standardised(features), places, places[..., -1] > 0).float()

    def scores(self, features: np.ndarray, bags: Sequence[Bag]) -> list[float]:
        with torch.inference_mode():
            alone = [
                self.eval().logits(torch.tensor(features[start : start + IMAGES_AT_ONCE]).float())
                for start in range(0, len(features), IMAGES_AT_ONCE)
            ]
        score = self.bag_score(features, places_of(bags))
        return [score, *torch.cat(alone)[:, 0].sigmoid().tolist()]

    def bag_score(self, features: np.ndarray, places: np.ndarray) -> float:
        """Return a bag's score from 0 to 1."""
        size = min(int(self.size), len(features))
        logits = self._sub_bag_logits(features, places, _shuffled(len(features)), size)
        known = self.quantiles[size - 1].numpy()
        knots = [known[0] - _TAIL, *known, known[-1] + _TAIL]
        return float(np.interp(logits, knots, [0, *_LEVELS, 1]).mean())

    def limit_size(self, counts: np.ndarray, labels: np.ndarray) -> None:
        """Make sub-bags small enough for three in four training patients of each class to fill one.

        The quantiles at other sizes are further estimates, so few patients should depend on them.
        """
        quartiles = [np.quantile(counts[labels == label], 0.25) for label in (0, 1)]
        self.size.clamp_(max=max(2, int(min(quartiles))))

    def fit_scale(self, bags: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """Measure the logit's quantiles at each size, on held-out patients' features and places.

        Every size is measured on the same patients, those who can fill a sub-bag, and no label is
        used. If under half of them can, sub-bags become smaller.
        """
        counts = np.append(_COUNTS[int(self.size) > _COUNTS], int(self.size))
        samples = []
        for features, places in bags:
            order, own = _shuffled(len(features)), []
            for count in counts[counts <= len(features)]:
                some = order[: max(FEWEST_SUB_BAGS * count, MOST_REFERENCE_SUB_BAGS)]
                logits = self._sub_bag_logits(features, places, some, count)
                own.append(np.resize(logits, MOST_REFERENCE_SUB_BAGS))  # Patients weigh the same.
            samples.append(own)
        counts = counts[: statistics.median_high(map(len, samples))]
        pooled = np.hstack([own[: len(counts)] for own in samples if len(own) >= len(counts)])
        sizes = np.arange(len(self.quantiles)) + 1
        levels = [np.interp(sizes, counts, one) for one in np.quantile(pooled, _LEVELS, axis=1)]
        self.quantiles.copy_(torch.from_numpy(np.column_stack(levels)))
        self.size.fill_(counts[-1])

    def _sub_bag_logits(
        self, features: np.ndarray, places: np.ndarray, order: np.ndarray, size: int
    ) -> np.ndarray:
        """Read sub-bags that cover `order` evenly, as windows on a ring."""
        count = max(math.ceil(len(order) / size), FEWEST_SUB_BAGS) if size < len(order) else 1
        starts = np.arange(count) * len(order) // count
        windows = order.take(starts[:, None] + np.arange(size), mode="wrap")
        with torch.inference_mode():
            logits = [
                self.eval()(torch.from_numpy(rows_at(features, places, some)))[:, 0]
                for some in np.array_split(windows, min(count, windows.size // IMAGES_AT_ONCE + 1))
            ]
        return torch.cat(logits).double().numpy()


def rows_at(features: np.ndarray, places: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return the rows that a `BagHead` reads, for some of a bag's images."""
    return np.concatenate([features[indices], places[indices]], axis=-1, dtype=np.float32)


def _shuffled(count: int) -> np.ndarray:
    # NumPy promises the same numbers in every version from RandomState alone.
    return np.random.RandomState(0).permutation(count)
