"""Batches of bags, drawn afresh for each step."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch.utils.data import Dataset

from mmrnet.model.bag_head import rows_at
from mmrnet.model.recipe import TrainingConfig

Draw = Callable[[int, int, np.random.Generator], np.ndarray]
"""Given a patient's index, a count and a generator, returns that many images or feature rows."""


class BagBatches(Dataset):
    """Item `i` is the batch of step `i`: bags (bags, images, ...) and their labels.

    It depends on the seed and `i` alone, so a resumed run and any number of loading processes see
    the same data. An epoch takes the same number of bags from every patient, however many images
    each has, or with `shares` that many times the usual number. Its last batch is filled up from
    its first.
    """

    def __init__(
        self,
        draw: Draw,
        patients: np.ndarray,
        labels: np.ndarray,
        config: TrainingConfig,
        *,
        seed: int,
        shares: np.ndarray | None = None,
    ) -> None:
        self.draw, self.labels, self.seed = draw, labels, seed
        self.images_per_bag = config.bag_size
        self.patients = patients
        each = math.ceil(config.images_per_patient / self.images_per_bag)
        self.edges = np.cumsum(each * (np.ones(len(patients)) if shares is None else shares))
        self.bag_count = round(self.edges[-1])
        self._epoch = lru_cache(maxsize=2)(self._order)
        self.bags_per_batch = min(config.batch_size // self.images_per_bag, self.bag_count)

    def __len__(self) -> int:
        """Return the steps of one epoch. Later steps are valid items too."""
        return math.ceil(self.bag_count / self.bags_per_batch)

    def __getitem__(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        epoch, place = divmod(step, len(self))
        places = place * self.bags_per_batch + np.arange(self.bags_per_batch)
        patients = self._epoch(epoch).take(places, mode="wrap")
        rng = np.random.default_rng([self.seed, 1, step])
        bags = np.stack([self.draw(patient, self.images_per_bag, rng) for patient in patients])
        return torch.from_numpy(bags), torch.from_numpy(self.labels[patients]).float()

    def _order(self, epoch: int) -> np.ndarray:
        rng = np.random.default_rng([self.seed, 0, epoch])
        # Evenly spaced marks with a random start round each share up or down without bias.
        marks = np.arange(self.bag_count) + rng.random()
        return rng.permutation(self.patients.take(self.edges.searchsorted(marks), mode="clip"))


def size_matched(
    bag_of: Callable[[int], tuple[np.ndarray, np.ndarray]],
    patients: np.ndarray,
    labels: np.ndarray,
    limit: int,
) -> Draw:
    """Draw padded sub-bags of up to `limit` images, from each patient's features and places.

    A sub-bag is no larger than the bag of a random patient of the other class. Both classes then
    have the same sizes, so size tells the head nothing, however it follows the label in the cohort.
    """
    sizes = np.array([len(bag_of(patient)[0]) for patient in patients])

    def draw(patient: int, count: int, rng: np.random.Generator) -> np.ndarray:
        features, places = bag_of(patient)
        others = sizes[labels[patients] != labels[patient]]
        size = min(limit, len(features), rng.choice(others))
        rows = rows_at(features, places, rng.choice(len(features), size, replace=False))
        return np.pad(rows, ((0, count - size), (0, 0)))

    return draw
