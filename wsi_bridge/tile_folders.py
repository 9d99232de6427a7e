"""Reading tiles that were extracted elsewhere, and checking that they match a model's tiles.

A case's facts say how its tiles were made: `input` (`slide` or `tiles`), `tile_px`, and, where
they are known, `tile_mpp` and `stain`.
"""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from mmrnet.codes import Caution, Message
from mmrnet.errors import ImageError, RecipeError
from mmrnet.model.cases import Facts, Preprocessed
from mmrnet.storage import digest
from wsi_bridge.finding import MAX_TILE_PX
from wsi_bridge.geometry import TileGeometry
from wsi_bridge.measures import tile_measures
from wsi_bridge.pyramids import on_white
from wsi_bridge.recipe import SlideConfig
from wsi_bridge.slide import resized

SCALE_TOLERANCE = 0.12
_SETTINGS_TO_GIVE = (
    "--set slide.ready_cut.mpp=MICRONS --set slide.ready_cut.stain=macenko (or none)"
)


def slide_facts(config: SlideConfig) -> dict[str, str | float]:
    """Return the facts of tiles that are cut from a whole slide with these settings."""
    facts = {"tile_px": config.tile_px, "tile_mpp": config.mpp}
    return {"input": "slide", "stain": config.stain, **facts}


def read_tile_files(
    folder: Path, files: Sequence[Path], config: SlideConfig, mpp: float | None
) -> Preprocessed:
    """Read up to `max_tiles` of the files, resized and otherwise as they are."""
    # Order by hash, because the first names of a sorted folder lie in one corner of the slide.
    order = sorted(range(len(files)), key=lambda i: digest(files[i].name))
    tiles: dict[int, np.ndarray] = {}
    sides, skipped = {}, 0
    for index in order:
        if len(tiles) == config.max_tiles:
            break
        if (tile := _read(files[index])) is None:
            skipped += 1
        else:
            tiles[index], sides[index] = resized(tile, config.image_px, config.image_px), len(tile)
    if not tiles:
        raise ImageError(
            f"{folder}: none of {len(files)} image(s) is a readable square tile of at most "
            f"{MAX_TILE_PX} px that shows anything. Give such tiles, or the slide itself."
        )
    kept = sorted(tiles)
    known = {"tile_mpp": mpp or config.ready_cut.mpp, "stain": config.ready_cut.stain}
    pixels = np.stack([tiles[index] for index in kept])
    note = f"Skipped {skipped} unreadable, blank or oblong image(s)."
    return Preprocessed(
        pixels=pixels,
        measures=tile_measures(pixels, config.min_edge_fraction),
        geometry=TileGeometry(
            np.array(kept),
            np.zeros((len(kept), 2)),
            np.array([sides[n] for n in kept]),
            np.ones(len(kept)),
        ),
        source=f"{len(kept)} ready-cut tiles",
        warnings=(Message(Caution.IMAGES_SKIPPED, note),) if skipped else (),
        facts={
            "input": "tiles",
            "tiles": len(kept),
            "tile_px": Counter(sides.values()).most_common(1)[0][0],
            **{name: value for name, value in known.items() if value},
        },
    )


def config_for_cohort(config: SlideConfig, facts: Sequence[Facts]) -> SlideConfig:
    """Record whether training had ready-cut tiles, and cut slides like them if it is known how.

    Raises
    ------
    RecipeError
        If the cohort mixes tiles of different, or unknown, scales or normalisations.
    """
    ready = [one for one in facts if one["input"] == "tiles"]
    changes: dict[str, object] = {}
    stated = config.ready_cut.model_copy(update={"used": bool(ready)})
    if ready and len(ready) == len(facts):
        made = Counter((one["tile_px"], one.get("tile_mpp")) for one in ready)
        tile_px, mpp = made.most_common(1)[0][0]
        stated = stated.model_copy(update={"mpp": mpp})
        changes = {"tile_px": tile_px, "mpp": mpp or config.mpp}
        changes["stain"] = stated.stain or config.stain
    fitted = config.model_copy(update={**changes, "ready_cut": stated})
    for one in facts:
        if reason := mismatch(one, fitted):
            raise RecipeError(f"The cohort mixes unlike tiles. {reason}")
    return fitted


def mismatch(facts: Facts, config: SlideConfig) -> str | None:
    """Say why a model with this configuration cannot take such tiles, or return None."""
    stated = config.ready_cut
    if stated.used is None:
        return None
    if stated.used and facts["input"] == "slide" and not (stated.mpp and stated.stain):
        return (
            "The model learns from ready-cut tiles of unknown scale or normalisation, so a whole "
            f"slide cannot be cut to match. Give such tiles, or train with {_SETTINGS_TO_GIVE}."
        )
    if stated.used and not stated.mpp:
        return None
    if "tile_mpp" not in facts:
        return (
            "The scale of the ready-cut tiles is unknown. Give their µm/px in the cohort's 'mpp' "
            "column or with --mpp, or give the slide itself."
        )
    tile_um = float(facts["tile_mpp"]) * float(facts["tile_px"])
    if not math.isclose(tile_um, config.tile_um, rel_tol=SCALE_TOLERANCE):
        return (
            f"Tiles of {tile_um:.0f} µm do not match the model's tiles of {config.tile_um:.0f} µm. "
            "Cut them at the same size. For slides, that size is slide.mpp × slide.tile_px."
        )
    if facts.get("stain", config.stain) != config.stain:
        return (
            f"Tiles with the normalisation {facts['stain']!r} do not match the model's, with "
            f"{config.stain!r}. Make slide.stain and slide.ready_cut.stain agree."
        )
    return None


def _read(file: Path) -> np.ndarray | None:
    try:
        with Image.open(file) as image:
            if image.width != image.height or image.width > MAX_TILE_PX:
                return None
            tile = on_white(image)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    return tile if (tile != tile[0, 0]).any() else None
