"""The small network that scores each image's features and pools the scores of a bag."""

import math
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

from mmrnet.core.recipe import HeadConfig

__all__ = ["Head", "load_head"]

ATTENTION_WIDTH = 64


class Head(nn.Module):
    """Takes features (bags, images, features), and gives the logits that the loss is taken on.

    Under mean pooling each image answers for its patient's label alone, so there is a logit for
    each: (bags, images). The other poolings give one for the bag: (bags, 1).
    """

    centre: torch.Tensor
    spread: torch.Tensor

    def __init__(self, config: HeadConfig, width: int) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("centre", torch.zeros(width))
        self.register_buffer("spread", torch.ones(width))
        self.score = nn.Linear(width, 1)
        nn.init.zeros_(self.score.bias)
        if config.pooling == "attention":
            self.gate = nn.Sequential(
                nn.Linear(width, 2 * ATTENTION_WIDTH), nn.GLU(), nn.Linear(ATTENTION_WIDTH, 1)
            )

    def standardise(self, features: np.ndarray) -> None:
        """Adapt to a frozen encoder, from a sample (images, features) of the training patients."""
        spread = features.std(axis=0)
        self.centre.copy_(torch.from_numpy(features.mean(axis=0)))
        # The floor keeps a feature that is almost never active from being blown up.
        self.spread.copy_(torch.from_numpy(spread + 0.1 * spread.mean() + 1e-12))
        nn.init.zeros_(self.score.weight)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        features = (features - self.centre) / self.spread
        features = functional.dropout(features, self.config.dropout, self.training)
        logits = self.score(features).squeeze(-1).float()
        if self.config.pooling == "mean":
            return logits
        if self.config.pooling == "top-k":
            count = math.ceil(self.config.top_fraction * logits.shape[1])
            return logits.topk(count).values.mean(dim=1, keepdim=True)
        attention = self.gate(features).squeeze(-1).float().softmax(dim=1)
        return (attention * logits).sum(dim=1, keepdim=True)

    def view_score(self, features: np.ndarray) -> float:
        """Return the score, from 0 to 1, of one bag's features (images, features)."""
        with torch.inference_mode():
            logits = self.eval()(torch.tensor(features)[None])
        return logits.double().sigmoid().mean().item()


def load_head(config: HeadConfig, weights: Path) -> Head:
    """Load a saved head."""
    state = load_file(weights)
    with torch.device("meta"):
        head = Head(config, len(state["centre"]))
    head.load_state_dict(state, assign=True)
    return head.eval()
