"""Gated attention over the tiles' embeddings, from two papers by Lu et al.

CLAM is from "Data-efficient and weakly supervised computational pathology on whole-slide images",
and TOAD from "AI-based pathology predicts origins for cancers of unknown primary".
"""

import torch
from torch import nn
from torch.nn import functional

from mmrnet.model.bag_head import BagHead
from mmrnet.model.recipe import Recipe

CLUSTERED_TILES = 8
BAG_LOSS_SHARE = 0.7


class Toad(BagHead):
    """Classifies the attention-weighted mean of the tiles' embeddings."""

    attention_width = 384

    def __init__(self, recipe: Recipe, width: int) -> None:
        super().__init__(recipe, width)
        self.branches = nn.Linear(self.score.in_features, 2 * self.attention_width)
        self.attention = nn.Linear(self.attention_width, 1)

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        return self.score(self.embedded(self.standardised(features), self.hidden))

    def read(
        self, features: torch.Tensor, places: torch.Tensor, present: torch.Tensor
    ) -> torch.Tensor:
        return self._attended(self.embedded(features, self.hidden), present)[0]

    def _attended(
        self, tiles: torch.Tensor, present: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the bags' logits (bags, 1), and the tiles' attention logits (bags, tiles)."""
        content, gate = self.branches(tiles).chunk(2, dim=-1)
        gated = functional.dropout(
            content.tanh() * gate.sigmoid(), self.config.dropout, self.training
        )
        attention = self.attention(gated)[..., 0].float().masked_fill(~present, -torch.inf)
        return self.score(attention.softmax(dim=1)[:, None] @ tiles)[:, 0], attention


class Clam(Toad):
    """Also learns, for each class, to tell a bag's most attended tiles from its least attended.

    The outputs are the bag's logit, and its clustering loss if it is negative and if positive.
    """

    attention_width = 256

    def __init__(self, recipe: Recipe, width: int) -> None:
        super().__init__(recipe, width)
        self.clusters = nn.Linear(self.score.in_features, 2)

    def read(
        self, features: torch.Tensor, places: torch.Tensor, present: torch.Tensor
    ) -> torch.Tensor:
        tiles = self.embedded(features, self.hidden)
        logits, attention = self._attended(tiles, present)
        ranks = attention.argsort(dim=1, descending=True).argsort(dim=1)
        counts = present.sum(dim=1, keepdim=True)
        taken = (counts // 2).clamp(max=CLUSTERED_TILES)
        sides = (ranks < taken).float() - (present & (ranks >= counts - taken)).float()
        # With two clusters, the smooth top-1 SVM loss (margin 1, temperature 1) is this softplus.
        losses = functional.softplus(1 - sides[..., None] * self.clusters(tiles))
        clustering = (sides[..., None].abs() * losses).sum(dim=1) / (2 * taken).clamp(min=1)
        return torch.cat([logits, clustering], dim=1)

    def losses(self, outputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        clustering = outputs[:, 1:].gather(1, labels.long()[:, None])
        bag = super().losses(outputs[:, :1], labels)
        return BAG_LOSS_SHARE * bag + (1 - BAG_LOSS_SHARE) * clustering
