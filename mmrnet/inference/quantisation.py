"""Post-training quantisation of an encoder to 8 bits, stored as arrays that any runtime can use.

Five things keep it accurate. Residual sums stay in float32. The ranges of a layer's input channels
are equalised. Each weight's rounding error is compensated by the weights not yet rounded, as in
Frantar and others' "GPTQ". The first layer and depthwise layers, which cost little, stay in
float32. The layers that are most sensitive to rounding can stay in float32 too.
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

# How far the channels' ranges are equalised. It moves error from the activations to the weights.
EQUALISATION = 0.5
HEADROOM = 1.1  # For patients who activate a channel more than the calibration images did.
DAMPING = 0.01
MAX_FAN_IN = 5000  # The covariance of a wider layer's inputs would not fit in memory.
POSITIONS_PER_IMAGE = 100
BATCH_SIZE = 8
BLOCK_COLUMNS = 64
SENSITIVITY_IMAGES = 24


@torch.no_grad()
def quantise(encoder: Encoder, images: np.ndarray) -> dict[str, torch.Tensor]:
    """Return each layer's integer weights and scales, fitted on a sample of the cohort's images."""
    layers = {name: layer for name, layer in encoder.named_modules() if _is_quantisable(layer)}
    maxima: dict[str, torch.Tensor] = {}
    moments: dict[str, torch.Tensor] = {}
    signed = set()
    rng = torch.Generator().manual_seed(0)

    def record(name: str, layer: nn.Module, inputs: tuple[torch.Tensor]) -> None:
        channels_last = inputs[0].movedim(1, -1) if isinstance(layer, nn.Conv2d) else inputs[0]
        rows = channels_last.reshape(-1, channels_last.shape[-1])
        maximum = rows.abs().amax(dim=0)
        maxima[name] = maximum.maximum(maxima.get(name, maximum))
        if rows.min() < 0:
            signed.add(name)
        if isinstance(layer, nn.Conv2d) and layer.kernel_size != (1, 1):
            shape = (layer.kernel_size, layer.dilation, layer.padding, layer.stride)
            rows = functional.unfold(inputs[0], *shape).transpose(1, 2).flatten(0, 1)  # type: ignore[arg-type]
        rows = rows[
            torch.randperm(len(rows), generator=rng)[: POSITIONS_PER_IMAGE * len(inputs[0])]
        ]
        moments[name] = moments.get(name, 0) + rows.T @ rows

    hooks = [
        layer.register_forward_pre_hook(partial(record, name)) for name, layer in layers.items()
    ]
    for batch in torch.tensor(images, device=encoder.mean.device).split(BATCH_SIZE):
        encoder(batch)
    for hook in hooks:
        hook.remove()

    arrays: dict[str, torch.Tensor] = {}
    for name, maximum in maxima.items():
        weight = layers[name].get_parameter("weight")
        equaliser = (maximum / maximum.max().clamp(min=1e-12)).clamp(min=1e-2) ** EQUALISATION
        by_column = equaliser.repeat_interleave(weight[0, 0].numel())
        columns = weight.flatten(1) * by_column
        steps = columns.abs().amax(dim=1).clamp(min=1e-20) / 127
        integers = _gptq_round(
            columns / steps[:, None], moments.pop(name) / by_column.outer(by_column)
        )
        top = HEADROOM * (maximum / equaliser).max().clamp(min=1e-12)
        arrays |= {
            f"{name}:weight": integers.view(weight.shape).to(torch.int8),
            f"{name}:steps": steps,
            f"{name}:gain": 1 / equaliser,
            f"{name}:range": torch.stack([-top if name in signed else 0 * top, top]),
        }
    return {name: array.cpu().contiguous() for name, array in arrays.items()}


def quantised(encoder: Encoder, arrays: Mapping[str, torch.Tensor]) -> Encoder:
    """Replace the encoder's layers with fake-quantised ones, which OpenVINO runs in 8 bits."""
    for name, rounding in _fake_quantised_layers(encoder, arrays).items():
        encoder.set_submodule(name, rounding)
    return encoder


def rank_layers(
    encoder: Encoder, arrays: Mapping[str, torch.Tensor], images: np.ndarray
) -> dict[str, float]:
    """Return each layer's share of the arithmetic, starting with the most sensitive for its share.

    Sensitivity is how far rounding that layer alone moves the features, to first order. One
    gradient gives it for every layer at once. This runs on the CPU.
    """
    roundings = _fake_quantised_layers(encoder.cpu().requires_grad_(False), arrays)
    batches = torch.tensor(images[:SENSITIVITY_IMAGES]).split(2)
    spread = torch.cat([encoder(batch) for batch in batches]).std(dim=0)
    spread += 0.1 * spread.median() + 1e-12
    error_gains = torch.zeros(len(roundings), requires_grad=True)
    sensitivity, products = torch.zeros(len(roundings)), torch.zeros(len(roundings))
    rng = torch.Generator().manual_seed(0)

    def add_error(
        index: int, rounding: nn.Module, layer: Any, inputs: tuple, exact: torch.Tensor
    ) -> torch.Tensor:
        products[index] += exact.numel() * layer.weight[0].numel()
        return exact + error_gains[index] * (rounding(inputs[0].detach()) - exact).detach()

    with ExitStack() as hooks:
        for index, (name, rounding) in enumerate(roundings.items()):
            hook = partial(add_error, index, rounding)
            hooks.enter_context(encoder.get_submodule(name).register_forward_hook(hook))
        for batch in batches if roundings else ():
            features = encoder(batch) / spread
            along = (features * torch.randn(features.shape, generator=rng)).sum()
            sensitivity += torch.autograd.grad(along, error_gains)[0].square()
    names, shares = list(roundings), (products / products.sum()).tolist()
    return {names[i]: shares[i] for i in (sensitivity / products).argsort(descending=True).tolist()}


def without_sensitive_layers(
    arrays: Mapping[str, torch.Tensor], ranking: Mapping[str, float], share: float
) -> dict[str, torch.Tensor]:
    """Leave the most sensitive layers in float32, up to a share of the arithmetic."""
    sums = accumulate(ranking.values())
    in_float32 = {name for name, total in zip(ranking, sums, strict=True) if total <= share}
    return {key: array for key, array in arrays.items() if key.partition(":")[0] not in in_float32}


def _fake_quantised_layers(
    encoder: Encoder, arrays: Mapping[str, torch.Tensor]
) -> dict[str, nn.Module]:
    return {
        name: _FakeQuantised(
            encoder.get_submodule(name),
            {part: arrays[f"{name}:{part}"] for part in ("weight", "steps", "gain", "range")},
        )
        for name in sorted({key.partition(":")[0] for key in arrays})
    }


def _is_quantisable(layer: nn.Module) -> bool:
    if type(layer) is nn.Conv2d:
        is_plain = layer.padding_mode == "zeros" and not isinstance(layer.padding, str)
        wide = layer.groups == 1 and layer.in_channels > 3
        return is_plain and wide and layer.weight[0].numel() <= MAX_FAN_IN
    return type(layer) is nn.Linear and layer.in_features <= MAX_FAN_IN


def _gptq_round(weights: torch.Tensor, moments: torch.Tensor) -> torch.Tensor:
    """Round column by column, moving each error to the columns with correlated inputs."""
    size = len(moments)
    damped = moments / moments.diagonal().mean().clamp(min=1e-30)
    damped.diagonal().add_(DAMPING)
    # The upper Cholesky factor of the inverse, from one factorisation of the reversed matrix.
    factor = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1)
    identity = torch.eye(size, device=moments.device)
    carry = torch.linalg.solve_triangular(factor, identity, upper=True)
    carry = carry / carry.diagonal()[:, None]
    left = weights.T.clone(memory_format=torch.contiguous_format)
    for start in range(0, size, BLOCK_COLUMNS):
        stop = min(start + BLOCK_COLUMNS, size)
        errors = torch.empty_like(left[start:stop])
        for index in range(start, stop):
            integers = left[index].round().clamp_(-127, 127)
            errors[index - start] = left[index] - integers
            left[index] = integers
            left[index + 1 : stop].addr_(
                carry[index, index + 1 : stop], errors[index - start], alpha=-1
            )
        left[stop:] -= carry[start:stop, stop:].T @ errors
    return left.T.contiguous()


class _FakeQuantised(nn.Module):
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
