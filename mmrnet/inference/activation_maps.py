"""Class activation maps: where in an image the evidence for the positive class lies."""

import math

import numpy as np
import torch

from mmrnet.model.bag_head import BagHead
from mmrnet.model.encoder import Encoder
from mmrnet.model.saved_head import SavedHead, head_logits

MIN_SIDE = 7  # A small image's last stage is coarser than this, and an earlier one is used.
IMAGES_AT_ONCE = 4


def activation_maps(
    encoder: Encoder, heads: list[SavedHead | BagHead], images: np.ndarray
) -> np.ndarray:
    """Return each place's share of the heads' mean logit, as maps (n, height, width).

    A share is a stage's activation times its gradient, summed over channels. At the last stage,
    under a linear head, that is exactly the class activation map. A network that names no stages
    gets even maps, so only the images' own scores show.
    """
    info = getattr(encoder.backbone, "feature_info", None)
    if not info:
        return np.ones((len(images), 1, 1), np.float32)
    stages = [one for one in getattr(info, "info", info) if one["module"]]
    if len({one["reduction"] for one in stages}) == 1:
        stages = stages[:-1] or stages  # A transformer's last block speaks only through one token.
    stage = next(
        (one for one in reversed(stages) if images.shape[1] / one["reduction"] >= MIN_SIDE),
        stages[0],
    )
    seen: list[torch.Tensor] = []

    def cut(module: object, inputs: object, output: torch.Tensor) -> torch.Tensor:
        seen.append(output.detach().requires_grad_())
        return seen[-1].clone()  # What follows may work in place.

    encoder.requires_grad_(False)
    maps = []
    with encoder.backbone.get_submodule(stage["module"]).register_forward_hook(cut):
        for batch in torch.tensor(images).split(IMAGES_AT_ONCE):
            features = encoder(batch.to(encoder.mean.device)).cpu()
            logit = torch.stack([_logits(head, features)[:, 0].sum() for head in heads]).mean()
            activation = seen.pop()
            shares = activation.detach() * torch.autograd.grad(logit, activation)[0]
            maps.append(_as_map(shares, stage["num_chs"]).cpu())
    return torch.cat(maps).numpy()


def _logits(head: SavedHead | BagHead, features: torch.Tensor) -> torch.Tensor:
    if isinstance(head, BagHead):
        return head.logits(features)
    arrays = {name: torch.tensor(one) for name, one in head.arrays.items()}
    return head_logits(torch, head.config, arrays, features)


def _as_map(shares: torch.Tensor, channels: int) -> torch.Tensor:
    if shares.ndim == 3:  # Tokens, of which the first few are not places.
        side = math.isqrt(shares.shape[1])
        return shares[:, -side * side :].sum(dim=2).unflatten(1, (side, side))
    return shares.sum(dim=1 if shares.shape[1] == channels else 3)
