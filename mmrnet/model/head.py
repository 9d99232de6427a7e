"""The small network that scores each image's features and pools the scores of a bag."""

import math
from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mmrnet.model.cases import Bag, weights_of
from mmrnet.model.linear import ridge_across_sites
from mmrnet.model.recipe import HeadConfig

ATTENTION_WIDTH = 64
USUAL_WIDTH = 1000
# The bag sizes at which pooling's dependence on size is measured, and the draws at each.
_COUNTS = np.unique(np.geomspace(1, 4096, 25).round().astype(int))
_DRAWS = 64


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
        self.register_buffer("count_bias", torch.zeros(len(_COUNTS), dtype=torch.float64))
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
        return self._pooled(self.logits(features))

    def losses(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Return the loss terms (bags, terms) of what `forward` gave."""
        labels = labels[:, None].expand_as(outputs)
        return functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")

    def scores(self, features: np.ndarray, bags: Sequence[Bag]) -> list[float]:
        """Return the score of a patient's bags followed by that of each image, from 0 to 1."""
        logits = self.image_logits(features)
        return [self.view_score(logits, weights_of(bags)), *(1 + np.tanh(logits[:, 0] / 2)) / 2]

    def image_logits(self, features: np.ndarray) -> np.ndarray:
        """Return each image's logit and attention logit (images, 2), from its features."""
        with torch.inference_mode():
            return self.eval().logits(torch.tensor(features)).double().numpy()

    def view_score(self, logits: np.ndarray, weights: np.ndarray | None = None) -> float:
        """Pool one bag's logits into a score from 0 to 1."""
        bias = np.interp(len(logits), _COUNTS, self.count_bias.numpy())
        scores = (self._pooled(torch.tensor(logits)[None])[0] - bias).sigmoid().numpy()
        return float(
            np.average(scores, weights=weights if self.config.pooling == "weighted" else None)
        )

    def fit_bag_size_correction(self, bags: Sequence[np.ndarray], rng: np.random.Generator) -> None:
        """Measure, on held-out patients' logits, how the pooled logit grows with the bag's size.

        The best of many images beats the best of few even in noise, so without this the number of
        images would act as evidence. Each step compares two sizes drawn from the same bags, and
        uses no label.
        """
        if not self.config.trains_on_bags or len({len(bag) for bag in bags}) == 1:
            return
        rises: list[list[float]] = [[] for _ in _COUNTS[1:]]
        for bag in bags:
            orders = rng.permuted(np.tile(np.arange(len(bag)), (_DRAWS, 1)), axis=1)
            drawn = torch.tensor(bag)[orders]
            # Taking each draw's own mean away leaves only what the pooling adds.
            gains = [
                (self._pooled(drawn[:, :count]).mean() - drawn[:, :count, 0].mean()).item()
                for count in _COUNTS[len(bag) >= _COUNTS]
            ]
            for step, rise in zip(rises, np.diff(gains), strict=False):
                step.append(rise)
        bias = np.cumsum([0, *(np.mean(step or [0]) for step in rises)])
        usual = np.interp(np.median([len(bag) for bag in bags]), _COUNTS, bias)
        self.count_bias.copy_(torch.from_numpy(bias - usual))

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        """Return the two logits of features with any leading axes, keeping their gradients."""
        features = self.standardised(features)
        features = functional.dropout(features, self.config.dropout, self.training)
        features = self.embedded(features, self.hidden)
        logits = self.score(features)
        gates = self.gate(features) if self.config.pooling == "attention" else logits
        return torch.cat([logits, gates], dim=-1).float()

    def standardised(self, features: torch.Tensor) -> torch.Tensor:
        """Return features on the scale that `standardise` measured."""
        return (features - self.centre) / self.spread

    def embedded(self, features: torch.Tensor, layers: Iterable[nn.Module]) -> torch.Tensor:
        """Pass standardised features through hidden layers."""
        for layer in layers:
            features = functional.dropout(
                layer(features).relu(), self.config.dropout, self.training
            )
        return features

    def _pooled(self, pairs: torch.Tensor) -> torch.Tensor:
        logits, gates = pairs.unbind(dim=-1)
        if self.config.pooling == "attention":
            return (gates.softmax(dim=1) * logits).sum(dim=1, keepdim=True)
        if self.config.pooling == "top-k":
            # The last image that is kept counts in part, so the score moves smoothly with size.
            kept = self.config.top_fraction * logits.shape[1]
            top = logits.topk(math.ceil(kept)).values
            shares = (kept - torch.arange(top.shape[1], device=top.device)).clamp(max=1) / kept
            return (top * shares).sum(dim=1, keepdim=True)
        return logits
