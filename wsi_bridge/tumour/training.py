"""Training a tumour finder with mmrnet's training loop.

The defaults are those of the tumour classifier in "Multi-cancer analysis of histopathologic MSI
screening based on digital histology image", except that every layer is trained and colours vary.
"""

import logging
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from mmrnet.errors import RecipeError
from mmrnet.gpus import best_device
from mmrnet.inference.runtime import torch_runtime
from mmrnet.model.encoder import new_encoder
from mmrnet.model.recipe import AugmentConfig, NetworkConfig, TrainingConfig
from mmrnet.progress import Progress, silent
from mmrnet.storage import cache_folder, digest
from mmrnet.training.augmentation import augmented
from mmrnet.training.device import seeded
from mmrnet.training.trainer import fit
from wsi_bridge.recipe import Stain
from wsi_bridge.slide import MAX_SCAN_MPP, MIN_SCAN_MPP
from wsi_bridge.tumour.card import Card, Kind
from wsi_bridge.tumour.datasets import find_dataset, training_hashes
from wsi_bridge.tumour.examples import Examples, TileBatches, store_examples
from wsi_bridge.tumour.finder import Finder, load_finder
from wsi_bridge.tumour.network import TumourNetwork, check_target, save_finder

log = logging.getLogger("mmrnet.slides")

# A segmenter's tiles move only together with their masks, in `TileBatches`.
RECOLOUR = AugmentConfig(rotate_deg=0, shift=0, zoom=0, saturation=0.2, hue=0.04)
RECOLOUR_AND_MOVE = RECOLOUR.model_copy(update={"rotate_deg": 25, "flip": True})


def train_tumour(
    data: Path | str,
    out: Path | str,
    *,
    kind: Kind | None = None,
    mpp: float | None = None,
    tumour: Sequence[str] = (),
    stain: Stain = "none",
    normalised: bool = False,
    tile_um: float | None = None,
    tile_px: int = 224,
    network: str = "resnet50",
    pretrained: bool = True,
    weights: Path | None = None,
    epochs: int = 50,
    batch_size: int = 32,
    learning_rate: float = 1e-4,
    seed: int = 0,
    overwrite: bool = False,
    progress: Progress = silent,
) -> Finder:
    """Train a tumour finder, measure it on held-out slides, and write it as one file.

    The same call resumes a run that was stopped.

    Parameters
    ----------
    data
        A folder with a folder of tiles for each class; or with `images/` and `masks/`; or with
        slides, each beside a GeoJSON file of the same name.
    kind
        By default a classifier from class folders, and otherwise an FCN.
    mpp
        The µm/px of the images, which must be given. For slides, it overrides what they record.
    tumour
        The class folders or mask values that are tumour, where that is not plain.
    stain, normalised
        The normalisation that the finder works on; and whether the images have had Macenko's
        already, in which case they are left alone and the finder asks for it.
    tile_um, tile_px
        The side of what the network sees, in microns and in pixels. By default a whole tile of a
        class folder, and otherwise 256 µm.
    network, pretrained, weights
        The timm network to start from, as in a recipe.

    Returns
    -------
    Finder
        Its `card.held_out` has the measures.
    """
    out = Path(out)
    check_target(out, overwrite=overwrite)
    dataset = find_dataset(Path(data), mpp=mpp, tile_um=tile_um, tumour=tumour)
    if not MIN_SCAN_MPP <= dataset.tile_um / tile_px <= MAX_SCAN_MPP:
        raise RecipeError(
            f"Tiles of {dataset.tile_um:g} µm and {tile_px} px are outside {MIN_SCAN_MPP} to "
            f"{MAX_SCAN_MPP} µm/px. Change --tile-um or --tile-px."
        )
    kind = kind or ("classifier" if dataset.layout == "classes" else "fcn")
    segments = kind != "classifier"
    if segments and dataset.layout == "classes":
        raise RecipeError(f"Class folders train a classifier; {kind} needs masks or outlines.")
    start = NetworkConfig(name=network, pretrained=pretrained, weights=weights)
    config = TrainingConfig(
        epochs=epochs,
        batch_size=batch_size,
        optimizer="adam",
        learning_rate=learning_rate,
        weight_decay=0,
        augment=RECOLOUR if segments else RECOLOUR_AND_MOVE,
    )
    with seeded(seed):
        encoder = new_encoder(start, (tile_px, tile_px, 3))

    files = [file for item in dataset.items for file in (item.image, item.labels)]
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in [*files, weights] if file]
    settings = [dataset, stamps, kind, stain, normalised, tile_px, start, config, seed]
    # A folder for each output, so that a stopped run with other settings leaves nothing behind.
    work = cache_folder("tumour") / digest(out.resolve()) / digest(settings)
    for stale in set(work.parent.glob("*")) - {work}:
        shutil.rmtree(stale)
    examples = store_examples(
        dataset,
        work / "examples",
        px=tile_px,
        segments=segments,
        normalise=stain == "macenko" and not normalised,
        seed=seed,
        progress=progress,
    )
    fitted, held_out = examples.split(seed)
    if not examples.slides_known:
        log.warning(
            "The images do not say which slide they come from, so the held-out measures may be "
            "too high. Put each slide's images in a subfolder of their own."
        )
    card = Card(
        kind=kind,
        blueprint=encoder.blueprint,
        classes=examples.classes,
        tumour=examples.tumour,
        mpp=dataset.tile_um / tile_px,
        tile_px=tile_px,
        stain="macenko" if normalised else stain,
        phantom=examples.phantom,
        seen=tuple(sorted(training_hashes(dataset))),
        all_slides_known=examples.slides_known,
    )
    with seeded(seed):
        module = TumourNetwork(card)
    module.encoder.load_state_dict(encoder.state_dict(), strict=False)  # All but the new head.
    batches = TileBatches(examples, fitted, batch_size, seed)
    fit(
        _Augmenting(module, config.augment),
        batches,
        functional.cross_entropy,
        config,
        held_out=TileBatches(examples, held_out, min(batch_size, len(held_out)), seed),
        seed=seed,
        checkpoint=work / "checkpoint",
        device=best_device(),
        on_step=lambda step: progress("Training the finder", step, epochs * len(batches)),
    )
    draft = work / "finder.safetensors"
    save_finder(module, card, draft)
    trained = load_finder(draft, runtime=torch_runtime())
    measures = _measures(trained, examples, held_out)
    save_finder(module, card.model_copy(update={"held_out": measures}), out)
    shutil.rmtree(work.parent)
    return load_finder(out)


class _Augmenting(nn.Module):
    def __init__(self, network: TumourNetwork, augment: AugmentConfig) -> None:
        super().__init__()
        self.network, self.augment = network.to(memory_format=torch.channels_last), augment

    def forward(self, tiles: torch.Tensor) -> torch.Tensor:
        return self.network(augmented(tiles, self.augment) if self.training else tiles).float()


def _measures(finder: Finder, examples: Examples, rows: np.ndarray) -> dict[str, float | int | str]:
    """Compare tumour with everything else: by tile for a classifier, by pixel for a segmenter."""
    counts = np.zeros(4, np.int64)
    for part in np.array_split(rows, 1 + len(rows) // 64):
        tiles, targets = examples.read(part)
        found = finder(tiles, finder.mpp).ravel() >= 0.5
        counts += np.bincount(2 * examples.is_tumour(targets).ravel() + found, minlength=4)
    cleared, false_alarms, missed, hits = counts.tolist()
    shares = {
        "dice": (2 * hits, 2 * hits + false_alarms + missed),
        "accuracy": (hits + cleared, int(counts.sum())),
        "sensitivity": (hits, hits + missed),
        "specificity": (cleared, cleared + false_alarms),
    }
    return {
        "split_by": "slide" if examples.slides_known else "image",
        "groups": len({examples.slides[row] for row in rows}),
        "tiles": len(rows),
        **{name: part / total for name, (part, total) in shares.items() if total},
    }
