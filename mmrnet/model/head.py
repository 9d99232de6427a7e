"""The small network that scores each image's features and pools the scores of a bag."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mmrnet.model.linear import ridge_across_sites
from mmrnet.model.recipe import HeadConfig
from mmrnet.model.saved_head import COUNTS, SavedHead, bag_size_bias, head_logits, pooled

ATTENTION_WIDTH = 64
USUAL_WIDTH = 1000


class Head(nn.Module):
    """Takes features (bags, images, features), and gives the logits that the loss is taken on.

    Under mean and weighted pooling each image answers for its patient's label alone, so there is a
    logit for each: (bags, images). Top-k and attention give one for the bag: (bags, 1).
    """

    centre: torch.Tensor
    spread: torch.Tensor
    count_bias: torch.Tensor

    def __init__(self, config: HeadConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.register_buffer("count_bias", torch.zeros(len(COUNTS), dtype=torch.float64))
        widths = (width, *config.hidden)
        self.hidden = nn.ModuleList(nn.Linear(*pair) for pair in pairwise(widths))
        self.score = nn.Linear(widths[-1], 1)
        nn.init.zeros_(self.score.bias)
        if config.pooling == "attention":
            self.gate = nn.Sequential(
                nn.Linear(widths[-1], 2 * ATTENTION_WIDTH), nn.GLU(), nn.Linear(ATTENTION_WIDTH, 1)
            )

    def standardise(self, features: np.ndarray) -> None:
        """Adapt to a frozen encoder, from a sample (images, features) of the training patients."""
        spread = features.std(axis=0)
        self.centre.copy_(torch.from_numpy(features.mean(axis=0)))
        # The floor keeps a feature that is almost never active from being blown up.
        spread += 0.1 * np.median(spread) + 1e-6 * spread.max() + 1e-12
        # With this, one learning rate suits encoders of any width.
        self.spread.copy_(torch.from_numpy(spread * math.sqrt(len(spread) / USUAL_WIDTH)))
        nn.init.zeros_(self.score.weight)

    def summary(self, features: np.ndarray) -> np.ndarray:
        """Return what `solve` needs of one patient's features (images, features)."""
        return features.mean(axis=0)

    def solve(
        self, features: np.ndarray, labels: np.ndarray, weights: np.ndarray, sites: np.ndarray
    ) -> None:
        """Fit a linear head on each patient's mean features (patients, features)."""
        self.standardise(features)
        rows = (features - self.centre.numpy()) / self.spread.numpy()
        penalty = USUAL_WIDTH * (self.config.penalty or 1)
        slopes, bias = ridge_across_sites(
            rows.astype(float),
            labels,
            weights,
            sites,
            penalty=penalty,
            site_penalty=self.config.site_penalty,
        )
        self.score.load_state_dict(
            {"weight": torch.tensor(slopes)[None], "bias": torch.tensor([bias])}
        )

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return pooled(torch, self.config, self.logits(features))

    def losses(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return the loss terms (bags, terms) of what `forward` gave."""
        labels = labels[:, None].expand_as(outputs)
        return functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")

    def saved(self) -> SavedHead:
        """Return the head as prediction runs it."""
        arrays = {name: one.numpy().copy() for name, one in self.state_dict().items()}
        return SavedHead(self.config, arrays)

    def fit_bag_size_correction(self, bags: Sequence[np.ndarray], rng: np.random.Generator) -> None:
        """Keep the number of images from acting as evidence, given held-out patients' logits."""
        self.count_bias.copy_(torch.from_numpy(bag_size_bias(self.config, bags, rng)))

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        """Return the two logits of features with any leading axes, keeping their gradients."""
        arrays = dict([*self.named_parameters(), *self.named_buffers()])
        return head_logits(torch, self.config, arrays, features, self._dropout).float()

    def standardised(self, features: torch.Tensor) -> torch.Tensor:
        """Return features on the scale that `standardise` measured."""
        return (features - self.centre) / self.spread

    def embedded(self, features: torch.Tensor, layers: Iterable[nn.Module]) -> torch.Tensor:
        """Pass standardised features through hidden layers."""
        for layer in layers:
            features = self._dropout(layer(features).relu())
        return features

    def _dropout(self, features: torch.Tensor) -> torch.Tensor:
        return functional.dropout(features, self.config.dropout, self.training)
