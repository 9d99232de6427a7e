"""Top-ranked tiles and a recurrent network.

From Campanella et al., "Clinical-grade computational pathology using weakly supervised deep
learning on whole slide images".
"""

import torch
from torch import nn

from mmrnet.model.bag_head import BagHead
from mmrnet.model.recipe import Recipe

TOP_TILES = 10


class ClassicMil(BagHead):
    """A tile classifier learns from each bag's top tile, and a recurrent network from its top ten.

    The outputs are the recurrent network's logit and a smooth maximum of the tiles' logits. The
    loss is taken on both. Under a hard maximum, a classifier that starts by ranking the telling
    tiles last never learns from them.
    """

    def __init__(self, recipe: Recipe, width: int) -> None:
        super().__init__(recipe, width)
        self.tile_score = nn.Linear(width, 1)
        nn.init.normal_(self.tile_score.weight, std=1e-4)  # So that learning soon sets the ranking.
        self.recurrence = nn.Linear(self.score.in_features, self.score.in_features)
        nn.init.eye_(self.recurrence.weight)  # Or the first tile is forgotten by the tenth.

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        return self.tile_score(self.standardised(features))

    def read(
        self, features: torch.Tensor, places: torch.Tensor, present: torch.Tensor
    ) -> torch.Tensor:
        logits = self.tile_score(features)[..., 0].masked_fill(~present, -torch.inf)
        top = logits.topk(min(TOP_TILES, logits.shape[1]))
        tiles = features.take_along_dim(top.indices[..., None], dim=1)
        inputs = self.hidden[-1](self.embedded(tiles, self.hidden[:-1]))
        state = torch.zeros_like(inputs[:, 0])
        for rank in range(inputs.shape[1]):
            following = (inputs[:, rank] + self.recurrence(state)).relu()
            state = torch.where(present[:, rank, None], following, state)
        highest = logits.float().logsumexp(dim=1) - present.sum(dim=1).log()
        return torch.cat([self.score(state), highest[:, None]], dim=1)
