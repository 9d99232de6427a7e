"""Heads that read the images of a bag together, and how they are kept from reading its size."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from scipy.special import expit, logit

from mmrnet.model.cases import PLACE_COLUMNS, Bag, places_of
from mmrnet.model.head import Head
from mmrnet.model.recipe import Recipe

IMAGES_AT_ONCE = 2048
FEWEST_SUB_BAGS = 8
SMOOTHING = 0.1  # Of a percentile, in interquartile ranges of the logit.
_LEVELS = (np.arange(50) + 0.5) / 50
# The sizes at which the logit's dependence on size is measured.
_COUNTS = np.array([*range(1, 12), *(round(2 ** (power / 2)) for power in range(8, 32))])


class BagHead(Head):
    """A head on frozen features, which reads sub-bags of `size` images.

    A larger bag gets the mean over sub-bags of exactly that size, which cannot drift with the
    number of images. A smaller bag is read whole, and its logit is corrected for its size. What is
    averaged is each logit's percentile among held-out sub-bags: logits are skewed, so that a mean
    of few would usually fall to one side of a mean of many.

    A subclass gives `read`, and `logits` for each image alone (images, 1).
    """

    size: torch.Tensor
    quantiles: torch.Tensor

    def __init__(self, recipe: Recipe, width: int) -> None:
        super().__init__(recipe.head, width)
        self.register_buffer("size", torch.tensor(recipe.training.bag_size))
        self.register_buffer("quantiles", torch.tensor(logit(_LEVELS)))
        self.count_bias = torch.zeros(recipe.training.bag_size, dtype=torch.float64)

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
        quantiles = self.quantiles.numpy()
        above = logits[:, None] - self.count_bias[size - 1].item() - quantiles
        low, high = np.quantile(quantiles, [0.25, 0.75])
        return float(expit(above / (SMOOTHING * (high - low) + 1e-9)).mean())

    def limit_size(self, counts: np.ndarray, labels: np.ndarray) -> None:
        """Make sub-bags small enough for three in four training patients of each class to fill one.

        The correction for size is an estimate, so it is kept to few patients and a short range.
        """
        quartiles = [np.quantile(counts[labels == label], 0.25) for label in (0, 1)]
        self.size.clamp_(max=max(2, int(min(quartiles))))

    def fit_scale(self, bags: Iterable[tuple[np.ndarray, np.ndarray]]) -> None:
        """Measure the logit's dependence on size, and its quantiles, on held-out patients.

        Each bag is features and places. Each step in size compares sub-bags that were drawn from
        the same images. No label is used.
        """
        rises, witnesses = np.zeros((2, len(self.count_bias)))
        sizes, samples = [], []
        for features, places in bags:
            order, size = _shuffled(len(features)), min(int(self.size), len(features))
            some, counts = order[: len(rises)], [*_COUNTS[size > _COUNTS], size]
            means = [self._sub_bag_logits(features, places, some, n).mean() for n in counts]
            rises[1:size] += np.diff(np.interp(np.arange(size) + 1, counts, means))
            witnesses[:size] += 1
            logits = self._sub_bag_logits(features, places, order[: FEWEST_SUB_BAGS * size], size)
            sizes.append(size)
            samples.append(np.resize(logits, FEWEST_SUB_BAGS))
        bias = np.cumsum(rises / witnesses.clip(min=1))
        corrected = samples - bias[np.array(sizes) - 1, None]
        self.count_bias.copy_(torch.from_numpy(bias))
        self.quantiles.copy_(torch.from_numpy(np.quantile(corrected, _LEVELS)))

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
