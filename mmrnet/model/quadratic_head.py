"""A head that sees how a bag's features vary as well as their mean, and is solved exactly."""

import math

import numpy as np
import torch
from torch import nn

from mmrnet.model.head import Head
from mmrnet.model.recipe import HeadConfig


class QuadraticHead(Head):
    """Ridge regression on a bag's mean features and their mean squared distance from the usual.

    Both are the same on average in bags of any size, which a standard deviation or a maximum is
    not. They also make the bag's logit the mean of its images' logits.
    """

    def __init__(self, config: HeadConfig, width: int) -> None:
        super().__init__(config, width)
        self.score = nn.Linear(2 * width, 1)

    def summary(self, features: np.ndarray) -> np.ndarray:
        return np.stack([features.mean(axis=0, dtype=float), features.var(axis=0, dtype=float)])

    def solve(
        self, features: np.ndarray, labels: np.ndarray, weights: np.ndarray, sites: np.ndarray
    ) -> None:
        from sklearn.linear_model import Ridge

        means, variances = features.swapaxes(0, 1)
        self.standardise(means)
        spread = self.spread.numpy()
        linear = (means - self.centre.numpy()) / spread
        parts = linear, linear**2 + variances / spread**2
        shares = 1 - self.config.quadratic_share, self.config.quadratic_share
        scales = np.concatenate(list(map(_scales, parts, shares)))
        ridge = Ridge(self.config.penalty).fit(np.hstack(parts) * scales, labels, weights)
        # Near the prevalence, this turns a change in probability into a change in the logit.
        prevalence = np.average(labels, weights=weights)
        gain = 1 / (prevalence * (1 - prevalence))
        slopes, bias = gain * scales * ridge.coef_, gain * (ridge.intercept_ - prevalence)
        self.score.load_state_dict(
            {"weight": torch.tensor(slopes)[None], "bias": torch.tensor([bias])}
        )


def _scales(rows: np.ndarray, share: float) -> np.ndarray:
    """Return the factors that give the columns equal variances, which add up to about `share`."""
    spread = rows.std(axis=0)
    # The floor keeps a column that hardly varies from being blown up.
    return math.sqrt(share / len(spread)) / np.maximum(spread, 0.1 * np.median(spread) + 1e-6)
