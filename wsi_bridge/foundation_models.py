"""Pathology foundation models as their model cards build them, registered with timm.

The recipe of each one gives the scale of its tiles.
"""

from typing import Any

import torch
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import SwiGLUPacked
from timm.models import build_model_with_cfg, generate_default_cfgs, register_model
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import nn

from mmrnet.errors import RecipeError

_REPOSITORIES = {
    "uni": "MahmoodLab/UNI",
    "virchow2": "paige-ai/Virchow2",
    "h_optimus_0": "bioptimus/H-optimus-0",
    "prov_gigapath": "prov-gigapath/prov-gigapath",
}
_IMAGENET_COLOURS = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
_OWN_COLOURS = {
    "h_optimus_0": {"mean": (0.707223, 0.578729, 0.703617), "std": (0.211883, 0.230117, 0.177517)}
}
_SWIGLU = {"mlp_layer": SwiGLUPacked, "act_layer": nn.SiLU}
_GIANT = {"embed_dim": 1536, "depth": 40, "num_heads": 24, "mlp_ratio": 5.33334, **_SWIGLU}

# timm looks this name up in the module of each network that it registers.
default_cfgs = generate_default_cfgs(
    {
        name: {"hf_hub_id": repository, "num_classes": 0, "fixed_input_size": True}
        | _OWN_COLOURS.get(name, _IMAGENET_COLOURS)
        for name, repository in _REPOSITORIES.items()
    }
)


class _ClassAndMeanTokens(VisionTransformer):
    """Gives the class token and the mean patch token side by side. Register tokens are left out."""

    def pool(self, x: torch.Tensor, pool_type: str | None = None) -> torch.Tensor:
        return torch.cat([x[:, 0], x[:, self.num_prefix_tokens :].mean(dim=1)], dim=-1)


@register_model
def uni(pretrained: bool = False, **options: Any) -> VisionTransformer:
    """Build UNI, a ViT-L/16 whose features are its class token."""
    shape = {"patch_size": 16, "embed_dim": 1024, "depth": 24, "num_heads": 16}
    return _build("uni", pretrained, shape | options)


@register_model
def virchow2(pretrained: bool = False, **options: Any) -> VisionTransformer:
    """Build Virchow2, a ViT-H/14 whose features are its class token and mean patch token."""
    shape = {"patch_size": 14, "embed_dim": 1280, "depth": 32, "num_heads": 16, "reg_tokens": 4}
    mlp = {"mlp_ratio": 5.3375, **_SWIGLU}
    return _build("virchow2", pretrained, {**shape, **mlp, **options}, _ClassAndMeanTokens)


@register_model
def h_optimus_0(pretrained: bool = False, **options: Any) -> VisionTransformer:
    """Build H-optimus-0, a ViT-g/14 whose features are its class token."""
    shape = {"patch_size": 14, "reg_tokens": 4, "no_embed_class": True, **_GIANT}
    return _build("h_optimus_0", pretrained, shape | options)


@register_model
def prov_gigapath(pretrained: bool = False, **options: Any) -> VisionTransformer:
    """Build the tile encoder of Prov-GigaPath, a ViT-g/16 whose features are its class token."""
    return _build("prov_gigapath", pretrained, {"patch_size": 16, **_GIANT} | options)


def _build(
    name: str,
    pretrained: bool,
    options: dict[str, Any],
    kind: type[VisionTransformer] = VisionTransformer,
) -> VisionTransformer:
    options = {"init_values": 1e-5, "pretrained_filter_fn": checkpoint_filter_fn, **options}
    try:
        return build_model_with_cfg(kind, name, pretrained, **options)
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        raise RecipeError(
            f"The weights of {name} could not be downloaded. Its makers give them out on request: "
            f"ask for access to {_REPOSITORIES[name]} on Hugging Face, and then run 'hf auth "
            "login' or set HF_TOKEN. On a machine without the internet, give their file with "
            "--set network.weights=FILE."
        ) from error
