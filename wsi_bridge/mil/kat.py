"""The kernel attention transformer.

From Zheng et al., "Kernel Attention Transformer for Histopathology Whole Slide Image Analysis and
Assistant Cancer Diagnosis".
"""

import math

import torch
from torch import nn
from torch.nn import functional

from mmrnet.model.bag_head import BagHead
from mmrnet.model.cases import PLACE_COLUMNS
from mmrnet.model.recipe import Recipe

BLOCKS = 4
ATTENTION_HEADS = 8
TILES_PER_ANCHOR = 16
K_MEANS_STEPS = 10
_BETWEEN_SLIDES_PX = 1e7
_NUDGE_PX = 1e-3


class Kat(BagHead):
    """Tiles exchange information only with kernels, each of which sits at an anchor on the slide.

    A Gaussian mask keeps that exchange near the anchor, and its variance doubles with each block.
    A class token reads the kernels.
    """

    def __init__(self, recipe: Recipe, width: int) -> None:
        super().__init__(recipe, width)
        inner = self.score.in_features
        self.kernel_token = nn.Parameter(torch.randn(inner))
        self.class_token = nn.Parameter(torch.randn(inner))
        self.blocks = nn.ModuleList(_Block(inner, self.config.dropout) for _ in range(BLOCKS))
        self.norm = nn.LayerNorm(inner)

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        places = torch.ones(len(features), 1, PLACE_COLUMNS)
        return self.read(self.standardised(features)[:, None], places, places[..., -1] > 0)

    def read(
        self, features: torch.Tensor, places: torch.Tensor, present: torch.Tensor
    ) -> torch.Tensor:
        ranks, anchored = anchor_ranks(places, present)
        tiles = self.hidden[-1](self.embedded(features, self.hidden[:-1]))
        kernels = self.kernel_token.expand(*anchored.shape, -1)
        summary = self.class_token.expand(len(tiles), 1, -1)
        real_tiles, real_kernels = present[:, None].float().log(), anchored[:, None].float().log()
        for depth, block in enumerate(self.blocks):
            # On a full grid, the tile of rank r lies sqrt(r / π) tile widths from the anchor.
            log_mask = -ranks / math.pi / (2 * TILES_PER_ANCHOR * 2**depth)
            summary, before = block(summary, kernels, real_kernels), kernels
            # The later updates of kernels and tiles could not reach the class token.
            if depth < BLOCKS - 1:
                kernels = block(kernels, tiles, log_mask + real_tiles)
            if depth < BLOCKS - 2:
                tiles = block(tiles, before, log_mask.mT + real_kernels)
        return self.score(self.norm(summary[:, 0]))


def anchor_ranks(places: torch.Tensor, present: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Place anchors by k-means, and rank the tiles by their distance from each, starting at 0.

    Returns the ranks (bags, anchors, tiles), and which anchors each bag has (bags, anchors).
    Distances themselves would show how large the tissue is, and so how many tiles it gave.
    """
    points = places.double() * torch.tensor([1, 1, _BETWEEN_SLIDES_PX])
    # The nudge settles ties, and scatters tiles that have no coordinates evenly over a square.
    steps = torch.arange(points.shape[1], dtype=torch.float64)[:, None]
    points += _NUDGE_PX * (steps * torch.tensor([2, 3, 0]).double().sqrt()).frac()
    counts = (present.sum(dim=1, keepdim=True) / TILES_PER_ANCHOR).ceil()
    anchored = torch.arange(int(counts.max())) < counts

    def distances(anchors: torch.Tensor) -> torch.Tensor:
        squares = (anchors[:, :, None] - points[:, None]).square().sum(dim=-1)
        real = anchored[:, : anchors.shape[1], None] & present[:, None]
        return squares.masked_fill(~real, torch.inf)

    anchors = points[:, :1]
    for _ in range(1, anchored.shape[1]):  # Each starts at the tile farthest from all the others.
        farthest = distances(anchors).amin(dim=1).masked_fill(~present, -1).argmax(dim=1)
        anchors = torch.cat([anchors, points.take_along_dim(farthest[:, None, None], dim=1)], dim=1)
    for _ in range(K_MEANS_STEPS):
        nearest = functional.one_hot(distances(anchors).argmin(dim=1), anchored.shape[1])
        members = (nearest * present[..., None]).mT.double()
        sizes = members.sum(dim=2, keepdim=True)
        anchors = torch.where(sizes > 0, members @ points / sizes, anchors)
    anchors = points.take_along_dim(distances(anchors).argmin(dim=2)[..., None], dim=1)
    return distances(anchors).argsort(dim=2).argsort(dim=2).float(), anchored


class _Block(nn.Module):
    """Cross-attention and a feed-forward layer, with the same weights for every kind of token."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        inner = ATTENTION_HEADS * math.ceil(width / ATTENTION_HEADS)
        self.norm = nn.LayerNorm(width)
        self.query = nn.Linear(width, inner, bias=False)
        self.key_value = nn.Linear(width, 2 * inner, bias=False)
        self.output = nn.Sequential(nn.Linear(inner, width), nn.Dropout(dropout))
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
            nn.Dropout(dropout),
        )

    def forward(
        self, tokens: torch.Tensor, sources: torch.Tensor, log_mask: torch.Tensor
    ) -> torch.Tensor:
        parts = self.query(self.norm(tokens)), *self.key_value(self.norm(sources)).chunk(2, dim=-1)
        query, key, value = (
            part.unflatten(-1, (ATTENTION_HEADS, -1)).transpose(1, 2) for part in parts
        )
        gathered = functional.scaled_dot_product_attention(query, key, value, log_mask[:, None])
        tokens = tokens + self.output(gathered.transpose(1, 2).flatten(2))
        return tokens + self.feed_forward(tokens)
