"""The network that turns each image into features."""

import json
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

from mmrnet.errors import ModelError, RecipeError
from mmrnet.model.recipe import NetworkConfig
from mmrnet.storage import atomic_write

STAGES = 4  # Of a transformer, whose every block counts as one, this many are taken.

Stages = bool | Literal["spreads"]


class Encoder(nn.Module):
    """A timm backbone with its input normalisation, which is saved with the weights.

    Takes images (n, height, width, 1 or 3) with values from 0 to 255, and gives (n, features).
    `stages` adds the mean and the spread of each stage's channels, or only their `"spreads"`.
    """

    mean: torch.Tensor
    std: torch.Tensor

    def __init__(
        self, architecture: str, arguments: dict[str, Any], stages: Stages = False, **loading: Any
    ) -> None:
        super().__init__()
        import timm.data

        _register(architecture)
        self.blueprint = {"architecture": architecture, "arguments": arguments, "stages": stages}
        self.backbone: Any = timm.create_model(
            architecture, **{**arguments, "num_classes": 0}, **loading
        )
        statistics = timm.data.resolve_model_data_config(self.backbone)
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(statistics[name]).view(1, -1, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # Broadcasting turns a grey image into the three channels that the backbone expects.
        pixels = (images.permute(0, 3, 1, 2).to(self.mean.dtype) - self.mean) / self.std
        pixels = pixels.contiguous(memory_format=torch.channels_last)
        if not self.blueprint["stages"]:
            return self.backbone(pixels)
        last, maps = self.backbone.forward_intermediates(pixels)
        features = [self.backbone.forward_head(last, pre_logits=True)]
        for stage in maps[:: -max(1, len(maps) // STAGES)]:
            mean = stage.mean(dim=(2, 3), keepdim=True)
            spread = ((stage - mean).square().mean(dim=(2, 3)) + 1e-8).sqrt()
            features += (
                [spread] if self.blueprint["stages"] == "spreads" else [mean.flatten(1), spread]
            )
        return torch.cat(features, dim=1)

    def width(self, image_shape: tuple[int, int, int]) -> int:
        """Return the number of features, by trying an image."""
        with torch.no_grad():
            return self.eval()(torch.zeros(1, *image_shape, device=self.mean.device)).shape[1]


def new_encoder(config: NetworkConfig, image_shape: tuple[int, int, int]) -> Encoder:
    """Build an encoder to start from: with the named file's weights, the hub's, or random ones."""
    loading: dict[str, Any] = {"pretrained": config.pretrained}
    if config.weights:
        if not config.weights.is_file():
            raise RecipeError(f"network.weights: there is no file {config.weights}.")
        overlay = {"file": str(config.weights), "custom_load": False}
        loading = {"pretrained": True, "pretrained_cfg_overlay": overlay}
    try:
        architecture, arguments, known = _resolved(config.name)
        if known.get("fixed_input_size"):
            arguments["img_size"] = image_shape[0]
        arguments |= {name: _typed(text) for name, text in config.arguments.items()}
        stages: Stages = "spreads" if config.features == "spreads" else config.features == "stages"
        encoder = Encoder(architecture, arguments, stages, pretrained_cfg=known or None, **loading)
    except RecipeError:
        raise
    except Exception as error:  # timm passes on whatever the hub, the file or torch raised.
        remedy = (
            " Give the weights of this network as a file with --set network.weights=FILE, or "
            "start from random ones with --set network.pretrained=false."
        )
        raise RecipeError(
            f"{config.name} could not be loaded ({_first_line(error)})."
            + (remedy if loading["pretrained"] else "")
        ) from error
    try:
        encoder.width(image_shape)
    except AttributeError as error:
        raise RecipeError(f"{config.name} has no stages. Set network.features=output.") from error
    except (RuntimeError, AssertionError) as error:
        raise RecipeError(
            f"{config.name} cannot take images of {image_shape[0]} px ({_first_line(error)}). "
            "Choose a larger image size or another network."
        ) from error
    weights = list(encoder.parameters())
    for weight in weights[: int((1 - config.trainable_share) * len(weights))]:
        weight.requires_grad = False
    return encoder


def load_encoder(weights: Path) -> Encoder:
    """Load a saved encoder for prediction. Its file says how to build it: nothing is downloaded."""
    with safe_open(weights, "pt") as file:
        blueprint = json.loads(file.metadata()["blueprint"])
    try:
        with torch.random.fork_rng(devices=[]):
            encoder = Encoder(**blueprint)
        encoder.load_state_dict(load_file(weights))
    except (RuntimeError, TypeError) as error:
        raise ModelError(
            f"{weights} does not fit the installed timm ({_first_line(error)}). Upgrade timm."
        ) from error
    return encoder.eval()


def save_weights(module: nn.Module, target: Path) -> None:
    """Write a module's weights as safetensors."""
    weights = {
        name: value.cpu().contiguous().clone() for name, value in module.state_dict().items()
    }
    about = {"blueprint": json.dumps(module.blueprint)} if isinstance(module, Encoder) else None
    with atomic_write(target) as draft:
        save_file(weights, draft, about)


def _resolved(name: str) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return the architecture behind a timm name, its arguments, and where its weights are."""
    import timm
    from timm.models import _hub

    source, name = timm.models.parse_model_name(name)
    if source:
        read = (
            _hub.load_model_config_from_hf
            if source == "hf-hub"
            else _hub.load_model_config_from_path
        )
        known, architecture, arguments = read(name)
        return architecture, dict(arguments or {}), known
    _register(name)
    if not timm.is_model(name):
        raise RecipeError(
            f"network.name: timm has no network {name!r}. Try resnet101, resnet18 or vgg19."
        )
    tagged = timm.models.get_pretrained_cfg(name)
    return name.partition(".")[0], {}, tagged.to_dict() if tagged else {}


def _register(name: str) -> None:
    """Import the packages that add networks to timm, if it does not know this one."""
    import timm

    if not timm.is_model(name):
        for package in entry_points(group="mmrnet.networks"):
            package.load()


def _typed(text: str) -> object:
    """Return the number, truth value or list that a recipe's text spells, or else the text."""
    try:
        return json.loads(text.lower())
    except ValueError:
        return text


def _first_line(error: Exception) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0][:160]
