"""Turning a published timm tile classifier into a finder, without training."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import timm

import wsi_bridge.nat  # noqa: F401 (registers its networks)
from mmrnet.errors import RecipeError
from mmrnet.model.encoder import new_encoder
from mmrnet.model.recipe import NetworkConfig
from mmrnet.training.device import seeded
from wsi_bridge.recipe import Stain
from wsi_bridge.tumour.card import Card, tumour_classes
from wsi_bridge.tumour.finder import Finder, load_finder
from wsi_bridge.tumour.network import TumourNetwork, check_target, save_finder


def import_tumour(
    network: str,
    out: Path | str,
    *,
    mpp: float,
    weights: Path | None = None,
    tumour: Sequence[str] = (),
    stain: Stain = "none",
    tile_px: int | None = None,
    overwrite: bool = False,
) -> Finder:
    """Write a published tile classifier as a finder.

    Parameters
    ----------
    network, weights
        A timm name, `hf-hub:OWNER/NAME` or `local-dir:FOLDER`; and a file to use in place of the
        weights that go with the name.
    mpp, tile_px, stain
        The µm/px, side and normalisation of the network's input in training. The side defaults
        to the one in its configuration.
    tumour
        The outputs that are tumour: by the names in its configuration or, if it has none, by
        their numbers from 0.
    """
    out = Path(out)
    check_target(out, overwrite=overwrite)
    with seeded(0):
        try:
            published = timm.create_model(network, pretrained=weights is None)
            state = timm.models.load_state_dict(str(weights)) if weights else published.state_dict()
        except Exception as error:  # timm passes on whatever the hub, the file or torch raised.
            raise RecipeError(
                f"{weights or network} could not be loaded ({type(error).__name__}). Give a timm "
                "name with a file in --weights, hf-hub:OWNER/NAME or local-dir:FOLDER."
            ) from error
        known: Any = published.pretrained_cfg
        misfit = RecipeError(
            f"{weights or 'That'} is not a whole timm {network} with its classifier."
        )
        count = len(state.get(f"{known.get('classifier')}.weight", ()))
        if count < 2:
            raise misfit
        names = known.get("label_names") or ()
        if isinstance(names, dict):
            names = [names[number] for number in sorted(names, key=int)]
        classes = tuple(map(str, names if len(names) == count else range(count)))
        tile_px = tile_px or int(known["input_size"][-1])
        encoder = new_encoder(NetworkConfig(name=network, pretrained=False), (tile_px, tile_px, 3))
        card = Card(
            kind="classifier",
            blueprint=encoder.blueprint,
            classes=classes,
            tumour=tumour_classes(classes, tumour),
            mpp=mpp,
            tile_px=tile_px,
            stain=stain,
        )
        module = TumourNetwork(card)
    module.encoder.mean, module.encoder.std = encoder.mean, encoder.std
    try:
        module.encoder.backbone.load_state_dict(state)
    except RuntimeError as error:
        raise misfit from error
    save_finder(module, card, out)
    return load_finder(out)
