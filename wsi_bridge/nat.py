"""The network of "Neighborhood Attention Transformer", in plain torch, registered with timm.

Its parameters have the names and shapes of the authors' checkpoints. Feature maps are
(n, height, width, channels) throughout.
"""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from timm.layers import DropPath, Mlp
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from torch import nn
from torch.nn import functional
from torchvision.ops import Permute

MLP_RATIO = 3
OUT_OF_REACH = -1e4  # A bias that softmax turns into exactly 0, and that float16 can hold.


class NeighbourhoodAttention(nn.Module):
    """Each position attends to the `kernel` x `kernel` positions nearest to it.

    At a border the window slides inwards and keeps its size. Gathering a window for every
    position would copy the keys `kernel` squared times, so queries go in square blocks: a block
    shares the keys that any of its queries can reach, and the bias hides the rest from each.
    """

    def __init__(self, channels: int, heads: int, kernel: int) -> None:
        super().__init__()
        self.heads, self.kernel = heads, kernel
        self.qkv = nn.Linear(channels, 3 * channels)
        self.rpb = nn.Parameter(torch.empty(heads, 2 * kernel - 1, 2 * kernel - 1))
        self.proj = nn.Linear(channels, channels)
        nn.init.trunc_normal_(self.rpb, std=0.02)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        count = maps.shape[0]
        rows, columns, channels = map(int, maps.shape[1:])
        height, width = max(rows, self.kernel), max(columns, self.kernel)
        if (height, width) != (rows, columns):  # As the authors do, where the window cannot fit.
            maps = functional.pad(maps, (0, 0, 0, width - columns, 0, height - rows))
        (query_y, key_y, offset_y), (query_x, key_x, offset_x) = (
            [torch.as_tensor(part, device=maps.device) for part in _blocks(length, self.kernel)]
            for length in (height, width)
        )

        def gathered(values: torch.Tensor, y: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
            """Return (n, heads * blocks, positions in a block, channels of a head)."""
            index = y[:, None, :, None] * width + x[None, :, None, :]
            picked = values.index_select(2, index.flatten())
            return picked.reshape(count, -1, y.shape[1] * x.shape[1], channels // self.heads)

        parts = self.qkv(maps).flatten(1, 2).unflatten(2, (3, self.heads, -1))
        queries, keys, values = parts.permute(2, 0, 3, 1, 4)
        table = functional.pad(self.rpb, (0, 1, 0, 1), value=OUT_OF_REACH)
        bias = table[:, offset_y][..., offset_x].permute(0, 1, 4, 2, 5, 3, 6)
        mixed = functional.scaled_dot_product_attention(
            gathered(queries, query_y, query_x),
            gathered(keys, key_y, key_x),
            gathered(values, key_y, key_x),
            bias.flatten(5, 6).flatten(3, 4).flatten(0, 2)[None].to(queries.dtype),
        )
        down, across, block = len(query_y), len(query_x), self.kernel
        mixed = mixed.reshape(count, self.heads, down, across, block, block, -1)
        mixed = mixed.permute(0, 2, 4, 3, 5, 1, 6).flatten(5, 6).flatten(3, 4).flatten(1, 2)
        return self.proj(mixed[:, :rows, :columns])


def _blocks(length: int, kernel: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Cut one axis into blocks of `kernel` queries, repeating the last position to fill them.

    Returns each block's queries (blocks, kernel) and keys (blocks, span), and for each pair its
    place in the bias table (blocks, kernel, span): one past the end if they are not neighbours.
    """
    reach, span = kernel // 2, min(length, 2 * kernel - 1)
    starts = np.arange(0, length, kernel)[:, None]
    queries = np.minimum(starts + np.arange(kernel), length - 1)
    keys = np.clip(starts - reach, 0, length - span) + np.arange(span)
    query, key = queries[:, :, None], keys[:, None, :]
    first = np.clip(query - reach, 0, length - kernel)
    near = (first <= key) & (key < first + kernel)
    return queries, keys, np.where(near, key - query + kernel - 1, 2 * kernel - 1)


class _Layer(nn.Module):
    def __init__(self, channels: int, heads: int, kernel: int, drop: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(channels)
        self.attn = NeighbourhoodAttention(channels, heads, kernel)
        self.norm2 = nn.LayerNorm(channels)
        self.mlp = Mlp(channels, MLP_RATIO * channels)
        self.drop = DropPath(drop)

    def forward(self, maps: torch.Tensor) -> torch.Tensor:
        maps = maps + self.drop(self.attn(self.norm1(maps)))
        return maps + self.drop(self.mlp(self.norm2(maps)))


def _named(**parts: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(parts))


def _halving(inputs: int, outputs: int, *, bias: bool = True) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride=2, padding=1, bias=bias)


class Nat(nn.Module):
    """Levels of neighbourhood attention, each with half the side and twice the channels."""

    def __init__(
        self,
        *,
        channels: int,
        depths: Sequence[int],
        kernel: int = 7,
        in_chans: int = 3,
        num_classes: int = 1000,
        drop_path_rate: float = 0.2,
    ) -> None:
        super().__init__()
        stem = nn.Sequential(_halving(in_chans, channels // 2), _halving(channels // 2, channels))
        self.patch_embed = _named(
            proj=stem, last=Permute([0, 2, 3, 1]), norm=nn.LayerNorm(channels)
        )
        drops = iter(np.linspace(0, drop_path_rate, sum(depths)).tolist())
        self.levels, self.feature_info = nn.ModuleList(), []
        for number, depth in enumerate(depths):
            width, heads = channels * 2**number, 2 * 2**number
            layers = [_Layer(width, heads, kernel, next(drops)) for _ in range(depth)]
            stage = {"num_chs": width, "reduction": 4 * 2**number}
            self.feature_info.append({**stage, "module": f"levels.{number}.blocks"})
            downsample: nn.Module = nn.Identity()
            if number < len(depths) - 1:
                downsample = _named(
                    first=Permute([0, 3, 1, 2]),
                    reduction=_halving(width, 2 * width, bias=False),
                    last=Permute([0, 2, 3, 1]),
                    norm=nn.LayerNorm(2 * width),
                )
            self.levels.append(_named(blocks=nn.Sequential(*layers), downsample=downsample))
        self.num_features = self.head_hidden_size = width
        self.norm = nn.LayerNorm(width)
        self.reset_classifier(num_classes)
        for part in self.modules():
            if isinstance(part, nn.Linear):
                nn.init.trunc_normal_(part.weight, std=0.02)
                nn.init.zeros_(part.bias)

    def reset_classifier(self, num_classes: int) -> None:
        self.num_classes = num_classes
        self.head = nn.Linear(self.num_features, num_classes) if num_classes else nn.Identity()

    def forward_intermediates(
        self, images: torch.Tensor
    ) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Return the last map, and each level's own as (n, channels, height, width)."""
        maps, levels = self.patch_embed(images), []
        for level in self.levels:
            blocks, downsample = level.children()
            maps = blocks(maps)
            levels.append(maps.permute(0, 3, 1, 2))
            maps = downsample(maps)
        return self.norm(maps), levels

    def forward_head(self, maps: torch.Tensor, pre_logits: bool = False) -> torch.Tensor:
        features = maps.mean(dim=(1, 2))
        return features if pre_logits else self.head(features)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.forward_head(self.forward_intermediates(images)[0])


# timm looks this name up in the module of each network that it registers.
default_cfgs = generate_default_cfgs(
    {
        name: {"first_conv": "patch_embed.proj.0", "classifier": "head", "num_classes": 1000}
        for name in ("nat_mini", "nat_tiny", "nat_test")
    }
)


@register_model
def nat_mini(pretrained: bool = False, **options: Any) -> Nat:
    """Build NAT-Mini, of 20 million parameters."""
    return build_model_with_cfg(
        Nat, "nat_mini", pretrained, channels=64, depths=(3, 4, 6, 5), **options
    )


@register_model
def nat_tiny(pretrained: bool = False, **options: Any) -> Nat:
    """Build NAT-Tiny, of 28 million parameters."""
    return build_model_with_cfg(
        Nat, "nat_tiny", pretrained, channels=64, depths=(3, 4, 18, 5), **options
    )


@register_model
def nat_test(pretrained: bool = False, **options: Any) -> Nat:
    """Build a NAT of two layers, for trying a recipe out."""
    return build_model_with_cfg(
        Nat, "nat_test", pretrained, channels=16, depths=(1, 1), kernel=3, **options
    )
