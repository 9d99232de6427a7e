"""Random changes to a whole batch of images at once, on the device that trains on them."""

import math

import torch
from torch.nn import functional

from mmrnet.core.recipe import AugmentConfig

__all__ = ["augmented"]


def augmented(images: torch.Tensor, config: AugmentConfig) -> torch.Tensor:
    """Return square images (n, side, side, channels), 0 to 255, each changed in its own way.

    Nothing is mirrored: which side of the body a tumour is on is part of the evidence.
    """

    def up_to(limit: float) -> torch.Tensor:
        return limit * (2 * torch.rand(len(images), device=images.device) - 1)

    # In half precision the sampling grid would be out by up to a pixel.
    with torch.autocast(images.device.type, enabled=False):
        pixels = images.permute(0, 3, 1, 2).float()
        angle, zoom = up_to(math.radians(config.rotate_deg)), 1 + up_to(config.zoom)
        cos, sin = zoom * angle.cos(), zoom * angle.sin()
        # The grid runs from -1 to 1, so a shift counts double.
        rows = [cos, -sin, up_to(2 * config.shift), sin, cos, up_to(2 * config.shift)]
        grid = functional.affine_grid(
            torch.stack(rows, dim=1).view(-1, 2, 3), list(pixels.shape), align_corners=False
        )
        gain = 1 + up_to(config.contrast).view(-1, 1, 1, 1)
        offset = 255 * up_to(config.brightness).view(-1, 1, 1, 1)
        # Black lies below the displayed range, where a small change would leave it.
        pixels = torch.where(pixels > 0, (pixels - 128) * gain + 128 + offset, 0).clamp(0, 255)
        return functional.grid_sample(pixels, grid, align_corners=False).permute(0, 2, 3, 1)
