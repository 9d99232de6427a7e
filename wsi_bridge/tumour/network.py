"""The networks of finders: a timm classifier, or a timm backbone under a torchvision head."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional

from mmrnet.errors import ModelError, RecipeError, RunError
from mmrnet.model.encoder import Encoder
from mmrnet.storage import atomic_write
from wsi_bridge.tumour.card import METADATA_KEY, Card, read_card

# These are from "Rethinking Atrous Convolution for Semantic Image Segmentation".
OUTPUT_STRIDE, ATROUS_RATES = 16, (6, 12, 18)


class TumourNetwork(nn.Module):
    """Turns tiles (n, px, px, 3), 0 to 255, into logits (n, classes) or (n, classes, px, px)."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.head: nn.Module | None = None
        if card.kind == "classifier":
            self.encoder = Encoder(**card.blueprint)
            self.encoder.backbone.reset_classifier(len(card.classes))
            return
        from torchvision.models.segmentation.deeplabv3 import DeepLabHead
        from torchvision.models.segmentation.fcn import FCNHead

        self.encoder, channels = _map_encoder(card)
        if card.kind == "fcn":
            self.head = FCNHead(channels, len(card.classes))
        else:
            self.head = DeepLabHead(channels, len(card.classes), ATROUS_RATES)

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        if self.head is None:
            return self.encoder(tiles)
        logits = self.head(self.encoder(tiles)).float()
        return functional.interpolate(logits, tiles.shape[1:3], mode="bilinear")


class _Scorer(nn.Module):
    """Gives each tile a flat row of values, as a runtime expects.

    For a classifier these are its logits. For a segmenter they say by how much tumour leads the
    next class at each pixel.
    """

    def __init__(self, network: TumourNetwork, card: Card) -> None:
        super().__init__()
        self.network = network
        self.tumour = [index for index, tumour in enumerate(card.is_tumour) if tumour]
        self.others = [index for index, tumour in enumerate(card.is_tumour) if not tumour]

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        logits = self.network(tiles)
        if self.network.head is None:
            return logits
        return (logits[:, self.tumour].amax(1) - logits[:, self.others].amax(1)).flatten(1)


def load_scorer(path: Path) -> nn.Module:
    """Build a finder's network as its file says, downloading nothing."""
    card = read_card(path)
    try:
        with torch.random.fork_rng(devices=[]):
            network = TumourNetwork(card)
        network.load_state_dict(load_file(path))
    except (RuntimeError, TypeError) as error:
        raise ModelError(f"{path} does not fit the installed timm. Upgrade timm.") from error
    return _Scorer(network, card).eval()


def check_target(target: Path, *, overwrite: bool) -> None:
    """Raise `RunError` if a finder may not be written there."""
    if target.suffix != ".safetensors" or target.is_dir():
        raise RunError(f"A finder is one file, such as finder.safetensors; {target} cannot be one.")
    if target.exists() and not overwrite:
        raise RunError(f"{target} exists. Choose another name, or add --overwrite.")


def save_finder(network: TumourNetwork, card: Card, target: Path) -> None:
    """Write weights and card as one safetensors file."""
    weights = {name: value.contiguous().clone() for name, value in network.state_dict().items()}
    with atomic_write(target) as draft:
        save_file(weights, draft, {METADATA_KEY: card.model_dump_json()})


def _map_encoder(card: Card) -> tuple[Encoder, int]:
    """Return the backbone without its pooling, and the number of channels in its feature map."""
    name, arguments = card.blueprint["architecture"], card.blueprint["arguments"]
    # Not every backbone can be dilated.
    for dilation in ({"output_stride": OUTPUT_STRIDE}, {}):
        try:
            encoder = Encoder(name, {**arguments, **dilation, "global_pool": ""})
            with torch.no_grad():
                shape = encoder.eval()(torch.zeros(1, card.tile_px, card.tile_px, 3)).shape
        except (AssertionError, TypeError, ValueError, RuntimeError):
            continue
        # VGG and Inception trim their maps, which then no longer lie over the tile.
        if len(shape) == 4 and card.tile_px // 32 <= shape[2] == shape[3]:
            return encoder, shape[1]
    raise RecipeError(
        f"{name} gives no map of features that covers a tile of {card.tile_px} px. For a "
        "segmenter, choose a ResNet, an EfficientNet or a ConvNeXt."
    )
