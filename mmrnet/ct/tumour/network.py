"""The locator: a network that gives each voxel of a survey its probability of being tumour."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from monai.networks.nets import SegResNet
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

# The network works on cells of this many voxels a side, which makes it 27 times as cheap.
CELL = 3
GREY_BINS, ROUGHNESS_BINS = 16, 8
WIDTH = 16
BLOCKS = (1, 1, 2)
UNKNOWN = -1  # The target near a click, where the tumour's edge could be anywhere.
_TUMOUR_LOGIT_AT_FIRST = -4
_EMPTY_DICE_VOXELS = 300
_CROSS_ENTROPY_WEIGHT = 10


class Locator(nn.Module):
    """MONAI's SegResNet on cells. Takes uint8 (n, z, y, x), and gives a logit for each voxel.

    A cell is described by its voxels, by their histogram, and by the histogram of their differences
    from their neighbours. A network that must learn such histograms for itself takes far longer.
    """

    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Linear(CELL**3 + GREY_BINS + ROUGHNESS_BINS, WIDTH)
        self.body = SegResNet(
            init_filters=WIDTH,
            in_channels=WIDTH,
            out_channels=CELL**3,
            norm="batch",
            blocks_down=BLOCKS,
            blocks_up=(1,) * (len(BLOCKS) - 1),
        )
        nn.init.constant_(self.body.conv_final[-1].conv.bias, _TUMOUR_LOGIT_AT_FIRST)
        self.to(memory_format=torch.channels_last_3d)

    def forward(self, grey: torch.Tensor) -> torch.Tensor:
        return _voxels(self.cell_logits(_described(grey)))

    def cell_logits(self, cells: torch.Tensor) -> torch.Tensor:
        return self.body(self.embedding(cells).permute(0, 4, 1, 2, 3)).permute(0, 2, 3, 4, 1)


class Ensemble(nn.Module):
    """The mean logits of some saved locators."""

    def __init__(self, weights: Sequence[Path]) -> None:
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            self.locators: Any = nn.ModuleList(Locator() for _ in weights)
        for locator, file in zip(self.locators, weights, strict=True):
            locator.load_state_dict(load_file(file))
        self.eval()

    def forward(self, grey: torch.Tensor) -> torch.Tensor:
        cells = _described(grey)
        first, *others = (locator.cell_logits(cells) for locator in self.locators)
        return _voxels(sum(others, first) / len(self.locators))


def _described(grey: torch.Tensor) -> torch.Tensor:
    """Return each cell's voxels and its two histograms."""
    wide = grey.short()
    steps = [(wide - wide.roll(1, axis)).abs() for axis in (1, 2, 3)]
    roughness = (1.0 + sum(steps[1:], steps[0])).log2_().clamp_(max=ROUGHNESS_BINS - 1).byte()
    cells = _cells(grey)
    ones = torch.ones((), device=grey.device).expand(cells.shape)
    counts = torch.zeros(*cells.shape[:-1], GREY_BINS + ROUGHNESS_BINS, device=grey.device)
    counts.scatter_add_(-1, (cells // (256 // GREY_BINS)).long(), ones)
    counts.scatter_add_(-1, (GREY_BINS + _cells(roughness)).long(), ones)
    return torch.cat([cells / 64 - 2, counts.sqrt_()], dim=-1)


def _voxels(cells: torch.Tensor) -> torch.Tensor:
    """Undo `_cells`."""
    count, *sides, _ = cells.shape
    blocks = cells.unflatten(-1, (CELL, CELL, CELL)).permute(0, 1, 4, 2, 5, 3, 6)
    return blocks.reshape(count, *(side * CELL for side in sides)).float()


def _cells(voxels: torch.Tensor) -> torch.Tensor:
    """Return voxels (n, z, y, x) as (n, z / CELL, y / CELL, x / CELL, CELL³)."""
    count, *sides = voxels.shape
    blocks = voxels.reshape(count, *(part for side in sides for part in (side // CELL, CELL)))
    return blocks.permute(0, 1, 3, 5, 2, 4, 6).flatten(4)


def dice_and_cross_entropy(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the loss. Dice is taken for each patch, so that small tumours count too."""
    known, targets = (targets != UNKNOWN).flatten(1), targets.flatten(1).clamp(min=0)
    logits = logits.flatten(1).where(known, -30)
    found = logits.sigmoid()
    overlap, sizes = (found * targets).sum(dim=1), (found.square() + targets.square()).sum(dim=1)
    dice = (2 * overlap + _EMPTY_DICE_VOXELS) / (sizes + _EMPTY_DICE_VOXELS)
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, targets)
    return 1 - dice.mean() + _CROSS_ENTROPY_WEIGHT * cross_entropy
