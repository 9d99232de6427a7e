"""What the usual head computes, written once for NumPy arrays and for torch's tensors.

Training differentiates it with torch, and prediction runs it without importing torch. `xp` is the
module of either.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from mmrnet.model.cases import Bag, weights_of
from mmrnet.model.recipe import HeadConfig

# The bag sizes at which pooling's dependence on size is measured, and the draws at each.
COUNTS = np.unique(np.geomspace(1, 4096, 25).round().astype(int))
_DRAWS = 64

Array = Any


def head_logits(
    xp: ModuleType,
    config: HeadConfig,
    arrays: Mapping[str, Array],
    features: Array,
    dropout: Callable[[Array], Array] = lambda features: features,
) -> Array:
    """Return the logit and the attention logit (..., 2) of features with any leading axes."""

    def layer(name: str, inputs: Array) -> Array:
        return inputs @ arrays[f"{name}.weight"].T + arrays[f"{name}.bias"]

    features = dropout((features - arrays["centre"]) / arrays["spread"])
    if config.is_quadratic:
        features = xp.concatenate([features, features * features], axis=-1)
    for number in range(len(config.hidden)):
        features = dropout(layer(f"hidden.{number}", features).clip(min=0))
    gates = logits = layer("score", features)
    if config.pooling == "attention":
        both = layer("gate.0", features)
        half = both.shape[-1] // 2
        gates = layer("gate.2", both[..., :half] * _sigmoid(xp, both[..., half:]))
    return xp.concatenate([logits, gates], axis=-1)


def pooled(xp: ModuleType, config: HeadConfig, pairs: Array) -> Array:
    """Turn logits (bags, images, 2) into one for each bag (bags, 1), or one for each image."""
    logits, gates = pairs[..., 0], pairs[..., 1]
    if config.pooling == "attention":
        shares = xp.exp(gates - xp.amax(gates, axis=1, keepdims=True))
    elif config.pooling == "top-k":
        # The last image that is kept counts in part, so the score moves smoothly with size.
        ranks = (-logits).argsort(1).argsort(1)
        shares = (config.top_fraction * logits.shape[1] - ranks).clip(0, 1)
    elif config.is_quadratic:
        shares = xp.ones_like(logits)
    else:
        return logits
    return (shares * logits).sum(axis=1, keepdims=True) / shares.sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class SavedHead:
    """A trained head, as the arrays of its file."""

    config: HeadConfig
    arrays: Mapping[str, np.ndarray]

    def scores(self, features: np.ndarray, bags: Sequence[Bag]) -> list[float]:
        """Return the score of a patient's bags followed by that of each image, from 0 to 1."""
        logits = self.image_logits(features)
        return [self.view_score(logits, weights_of(bags)), *_sigmoid(np, logits[:, 0])]

    def image_logits(self, features: np.ndarray) -> np.ndarray:
        """Return each image's logit and attention logit (images, 2), from its features."""
        return head_logits(np, self.config, self.arrays, features).astype(float)

    def view_score(self, logits: np.ndarray, weights: np.ndarray | None = None) -> float:
        """Pool one bag's logits into a score from 0 to 1."""
        bias = np.interp(len(logits), COUNTS, self.arrays["count_bias"])
        scores = _sigmoid(np, pooled(np, self.config, logits[None])[0] - bias)
        is_weighted = self.config.pooling == "weighted"
        return float(np.average(scores, weights=weights if is_weighted else None))


def bag_size_bias(
    config: HeadConfig, bags: Sequence[np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Measure, on held-out patients' logits, how the pooled logit grows over the `COUNTS`.

    The best of many images beats the best of few even in noise, so without this the number of
    images would act as evidence. Each step compares two sizes drawn from the same bags, and uses
    no label.
    """
    if not config.trains_on_bags or len({len(bag) for bag in bags}) == 1:
        return np.zeros(len(COUNTS))
    rises: list[list[float]] = [[] for _ in COUNTS[1:]]
    for bag in bags:
        drawn = bag[rng.permuted(np.tile(np.arange(len(bag)), (_DRAWS, 1)), axis=1)]
        # Taking each draw's own mean away leaves only what the pooling adds.
        gains = [
            pooled(np, config, drawn[:, :count]).mean() - drawn[:, :count, 0].mean()
            for count in COUNTS[len(bag) >= COUNTS]
        ]
        for step, rise in zip(rises, np.diff(gains), strict=False):
            step.append(rise)
    bias = np.cumsum([0, *(np.mean(step or [0]) for step in rises)])
    return bias - np.interp(np.median([len(bag) for bag in bags]), COUNTS, bias)


def _sigmoid(xp: ModuleType, logits: Array) -> Array:
    return (1 + xp.tanh(logits / 2)) / 2
