"""An encoder in 8 bits, as plain arrays that any version of any runtime can rebuild it from.

Five things keep it accurate. The sum that runs through a residual network stays in float32. The
ranges of a layer's input channels are evened out. Each weight's rounding error is made up for by
the weights not yet rounded, as in Frantar and others' "GPTQ". The first layer and depthwise
ones, which cost little, are left alone. And so can be the layers whose rounding does the most harm.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mmrnet.model.encoder import Encoder

__all__ = ["by_harm", "quantise", "quantised", "sparing"]

# How far channels' ranges are evened out; what the activations gain, the weights lose.
EQUALISATION = 0.5
HEADROOM = 1.1  # For patients who light a channel more than the sample did.
DAMPING = 0.01
MAX_FAN_IN = 5000  # The covariance of a wider layer's inputs would not fit in memory.
PLACES_IN_AN_IMAGE = 100
IMAGES_AT_ONCE = 8
COLUMNS_AT_ONCE = 64
IMAGES_FOR_HARM = 24


@torch.no_grad()
def quantise(encoder: Encoder, images: np.ndarray) -> dict[str, torch.Tensor]:
    """Return each layer's integer weights and scales, fitted on a sample of the cohort's images."""
    layers = {name: layer for name, layer in encoder.named_modules() if _is_worth_it(layer)}
    reaches: dict[str, torch.Tensor] = {}
    moments: dict[str, torch.Tensor] = {}
    signed = set()
    rng = torch.Generator().manual_seed(0)

    def record(name: str, layer: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        channels_last = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        rows = channels_last.reshape(-1, channels_last.shape[-1])
        reach = rows.abs().amax(dim=0)
        reaches[name] = reach.maximum(reaches.get(name, reach))
        if rows.min() < 0:
            signed.add(name)
        if isinstance(layer, nn.Conv2d) and layer.kernel_size != (1, 1):
            shape = (layer.kernel_size, layer.dilation, layer.padding, layer.stride)
            rows = functional.unfold(inputs[0], *shape).transpose(1, 2).flatten(0, 1)  # type: ignore[arg-type]
        rows = rows[torch.randperm(len(rows), generator=rng)[: PLACES_IN_AN_IMAGE * len(inputs[0])]]
        moments[name] = moments.get(name, 0) + rows.T @ rows

    hooks = [
        layer.register_forward_pre_hook(partial(record, name)) for name, layer in layers.items()
    ]
    for batch in torch.tensor(images, device=encoder.mean.device).split(IMAGES_AT_ONCE):
        encoder(batch)
    for hook in hooks:
        hook.remove()

    arrays: dict[str, torch.Tensor] = {}
    for name, reach in reaches.items():
        weight = layers[name].get_parameter("weight")
        evening = (reach / reach.max().clamp(min=1e-12)).clamp(min=1e-2) ** EQUALISATION
        by_column = evening.repeat_interleave(weight[0, 0].numel())
        columns = weight.flatten(1) * by_column
        steps = columns.abs().amax(dim=1).clamp(min=1e-20) / 127
        whole = _rounded(columns / steps[:, None], moments.pop(name) / by_column.outer(by_column))
        top = HEADROOM * (reach / evening).max().clamp(min=1e-12)
        arrays |= {
            f"{name}:weight": whole.view(weight.shape).to(torch.int8),
            f"{name}:steps": steps,
            f"{name}:gain": 1 / evening,
            f"{name}:range": torch.stack([-top if name in signed else 0 * top, top]),
        }
    return {name: array.cpu().contiguous() for name, array in arrays.items()}


def quantised(encoder: Encoder, arrays: Mapping[str, torch.Tensor]) -> Encoder:
    """Make the encoder's layers round as `quantise` found, in the form that OpenVINO reads."""
    for name, rounding in _roundings(encoder, arrays).items():
        encoder.set_submodule(name, rounding)
    return encoder


def by_harm(
    encoder: Encoder, arrays: Mapping[str, torch.Tensor], images: np.ndarray
) -> dict[str, float]:
    """Return each layer's share of the arithmetic, starting with the most harm for its share.

    The harm is how far its rounding alone moves the features, to first order: a gradient gives that
    for every layer at once. It runs on the CPU.
    """
    roundings = _roundings(encoder.cpu().requires_grad_(False), arrays)
    batches = torch.tensor(images[:IMAGES_FOR_HARM]).split(2)
    spread = torch.cat([encoder(batch) for batch in batches]).std(dim=0)
    spread += 0.1 * spread.median() + 1e-12
    dials = torch.zeros(len(roundings), requires_grad=True)
    harms, products = torch.zeros(len(roundings)), torch.zeros(len(roundings))
    rng = torch.Generator().manual_seed(0)

    def add_error(
        index: int, rounding: nn.Module, layer: Any, inputs: tuple, exact: torch.Tensor
    ) -> torch.Tensor:
        products[index] += exact.numel() * layer.weight[0].numel()
        return exact + dials[index] * (rounding(inputs[0].detach()) - exact).detach()

    with ExitStack() as hooks:
        for index, (name, rounding) in enumerate(roundings.items()):
            hook = partial(add_error, index, rounding)
            hooks.enter_context(encoder.get_submodule(name).register_forward_hook(hook))
        for batch in batches if roundings else ():
            features = encoder(batch) / spread
            along = (features * torch.randn(features.shape, generator=rng)).sum()
            harms += torch.autograd.grad(along, dials)[0].square()
    names, shares = list(roundings), (products / products.sum()).tolist()
    return {names[i]: shares[i] for i in (harms / products).argsort(descending=True).tolist()}


def sparing(
    arrays: Mapping[str, torch.Tensor], harmful: Mapping[str, float], share: float
) -> dict[str, torch.Tensor]:
    """Leave the first layers of `by_harm` in float32, up to a share of the arithmetic."""
    sums = accumulate(harmful.values())
    spared = {name for name, total in zip(harmful, sums, strict=True) if total <= share}
    return {key: array for key, array in arrays.items() if key.partition(":")[0] not in spared}


def _roundings(encoder: Encoder, arrays: Mapping[str, torch.Tensor]) -> dict[str, nn.Module]:
    return {
        name: _Rounding(
            encoder.get_submodule(name),
            {part: arrays[f"{name}:{part}"] for part in ("weight", "steps", "gain", "range")},
        )
        for name in sorted({key.partition(":")[0] for key in arrays})
    }


def _is_worth_it(layer: nn.Module) -> bool:
    if type(layer) is nn.Conv2d:
        is_plain = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        wide = layer.groups == 1 and layer.in_channels > 3
        return is_plain and wide and layer.weight[0].numel() <= MAX_FAN_IN
    return type(layer) is nn.Linear and layer.in_features <= MAX_FAN_IN


def _rounded(weights: torch.Tensor, moments: torch.Tensor) -> torch.Tensor:
    """Round column by column, moving each error to the columns whose inputs can stand in for it."""
    size = len(moments)
    damped = moments / moments.diagonal().mean().clamp(min=1e-30)
    damped.diagonal().add_(DAMPING)
    # The upper Cholesky factor of the inverse, from one factorisation of the reversed matrix.
    factor = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
    identity = torch.eye(size, device=moments.device)
    carry = torch.linalg.solve_triangular(factor, identity, upper=True)
    carry = carry / carry.diagonal()[:, None]
    left = weights.T.clone(memory_format=torch.contiguous_format)
    for start in range(0, size, COLUMNS_AT_ONCE):
        stop = min(start + COLUMNS_AT_ONCE, size)
        errors = torch.empty_like(left[start:stop])
        for index in range(start, stop):
            whole = left[index].round().clamp_(-127, 127)
            errors[index - start] = left[index] - whole
            left[index] = whole
            left[index + 1 : stop].addr_(
                carry[index, index + 1 : stop], errors[index - start], alpha=-1
            )
        left[stop:] -= carry[start:stop, stop:].T @ errors
    return left.T.contiguous()


class _Rounding(nn.Module):
    def __init__(self, layer: nn.Module, arrays: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.layer, self.steps = layer, arrays["steps"]
        trailing = (1,) * (arrays["weight"].ndim - 2)
        self.weight = arrays["weight"] * self.steps.view(-1, 1, *trailing)
        self.gain = arrays["gain"].view(-1, *trailing)
        self.zeros = torch.zeros(len(self.steps), dtype=torch.int32)
        low, high = arrays["range"].tolist()
        self.levels = (0, 255) if low == 0 else (-128, 127)
        self.step = high / self.levels[1]

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        inputs = torch.fake_quantize_per_tensor_affine(
            inputs * self.gain, self.step, 0, *self.levels
        )
        weight = torch.fake_quantize_per_channel_affine(
            self.weight, self.steps, self.zeros, 0, -127, 127
        )
        if isinstance(self.layer, nn.Conv2d):
            return self.layer._conv_forward(inputs, weight, self.layer.bias)
        return functional.linear(inputs, weight, self.layer.bias)  # type: ignore[arg-type]
