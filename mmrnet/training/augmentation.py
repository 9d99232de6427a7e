"""Random changes to a whole batch of images at once, on the device that trains on them."""

import math
from collections.abc import Callable
from zlib import crc32

import numpy as np
import torch
from torch.nn import functional

from mmrnet.model.recipe import AugmentConfig
from mmrnet.training.device import seeded

_UpTo = Callable[[float], torch.Tensor]

# A column of optical density (red, green, blue) for haematoxylin, eosin and what neither explains.
_STAINS = torch.tensor([[0.56, 0.22, 0.08], [0.72, 0.80, -0.23], [0.41, 0.56, 0.30]])
_COLOUR_PER_AMOUNT = 0.2  # A stain's colour varies this much less than its amount.
_IMAGES_AT_ONCE = 16


def augmented(images: torch.Tensor, config: AugmentConfig) -> torch.Tensor:
    """Return square images (n, side, side, channels), 0 to 255, each changed in its own way."""

    def up_to(limit: float) -> torch.Tensor:
        return limit * (2 * torch.rand(len(images), 1, 1, 1, device=images.device) - 1)

    # In half precision the sampling grid would be out by up to a pixel.
    with torch.autocast(images.device.type, enabled=False):
        pixels = _recoloured(images.permute(0, 3, 1, 2).float(), config, up_to)
        if config.rotate_deg or config.shift or config.zoom or config.flip:
            pixels = _moved(pixels, config, up_to)
        if config.blur_px:
            pixels = _blurred(pixels, config.blur_px, up_to)
        return pixels.permute(0, 2, 3, 1)


def augmented_copy(images: np.ndarray, config: AugmentConfig) -> np.ndarray:
    """Augment uint8 images once. The same images always change alike, so this can be cached."""
    with seeded(crc32(images[0].tobytes())):
        batches = torch.tensor(images).split(_IMAGES_AT_ONCE)
        return torch.cat([augmented(batch, config).round().byte() for batch in batches]).numpy()


def _recoloured(pixels: torch.Tensor, config: AugmentConfig, up_to: _UpTo) -> torch.Tensor:
    changed = pixels
    if pixels.shape[1] == 3 and config.stain:
        changed = _restained(pixels, config.stain)
    if pixels.shape[1] == 3 and (config.saturation or config.hue):
        # Hue turns the colour about the grey axis, and saturation scales its distance from it.
        grey, turn = changed.mean(dim=1, keepdim=True), up_to(2 * math.pi * config.hue)
        across = (changed.roll(1, dims=1) - changed.roll(-1, dims=1)) / math.sqrt(3)
        colour = (changed - grey) * turn.cos() + across * turn.sin()
        changed = grey + colour * (1 + up_to(config.saturation))
    changed = (changed - 128) * (1 + up_to(config.contrast)) + 128 + 255 * up_to(config.brightness)
    # Black is masked, or lies below the displayed range, where a small change would leave it.
    return torch.where(pixels > 0, changed, 0).clamp(0, 255)


def _restained(pixels: torch.Tensor, limit: float) -> torch.Tensor:
    """Unmix the stains of H&E, change the amount and the colour of each, and mix them again.

    After Tellez et al., "Quantifying the effects of data augmentation and stain color
    normalization in convolutional neural networks for computational pathology".
    """
    changes = limit * (2 * torch.rand(len(pixels), 4, 3) - 1)
    stains = (_STAINS + _COLOUR_PER_AMOUNT * changes[:, 1:]) * changes[:, :1].exp()
    mixing = (stains @ _STAINS.inverse()).to(pixels.device)
    density = -(pixels.clamp(min=1) / 255).log()
    return 255 * torch.einsum("nij,njyx->niyx", mixing, density).neg().exp()


def _moved(pixels: torch.Tensor, config: AugmentConfig, up_to: _UpTo) -> torch.Tensor:
    angle, zoom = up_to(math.radians(config.rotate_deg)), 1 + up_to(config.zoom)
    cos, sin = zoom * angle.cos(), zoom * angle.sin()
    x, y = (torch.where(up_to(config.flip) < 0, -1, 1) for _ in range(2))
    # The grid runs from -1 to 1, so a shift counts double.
    rows = [x * cos, -y * sin, up_to(2 * config.shift), x * sin, y * cos, up_to(2 * config.shift)]
    grid = functional.affine_grid(
        torch.cat(rows, dim=1).view(-1, 2, 3), list(pixels.shape), align_corners=False
    )
    # An image that may be mirrored has no edge of its own, so its corners are filled that way.
    padding = "reflection" if config.flip else "zeros"
    return functional.grid_sample(pixels, grid, padding_mode=padding, align_corners=False)


def _blurred(pixels: torch.Tensor, most_px: float, up_to: _UpTo) -> torch.Tensor:
    """Blur by a Gaussian whose two widths are drawn apart: round as defocus, or long as motion."""
    reach = math.ceil(2 * most_px)
    steps = torch.arange(-reach, reach + 1, device=pixels.device)
    angle = up_to(math.pi)
    along = steps * angle.cos() + steps[:, None] * angle.sin()
    across = steps[:, None] * angle.cos() - steps * angle.sin()
    widths = [up_to(most_px).clamp(min=0.1) for _ in range(2)]
    kernels = torch.exp(-((along / widths[0]) ** 2 + (across / widths[1]) ** 2) / 2)
    kernels = kernels / kernels.sum(dim=(2, 3), keepdim=True)
    padded = functional.pad(pixels.transpose(0, 1), [reach] * 4, mode="reflect")
    return functional.conv2d(padded, kernels, groups=len(pixels)).transpose(0, 1)
