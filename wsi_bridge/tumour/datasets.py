"""The three layouts of labelled data that a finder learns from, and their tiles."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from mmrnet.codes import Reason
from mmrnet.errors import ImageError, RecipeError
from wsi_bridge.barcodes import barcode_in
from wsi_bridge.finding import find_sources
from wsi_bridge.hashes import exported_from, name_hashes, pixel_hash
from wsi_bridge.pyramids import on_white
from wsi_bridge.recipe import SlideConfig
from wsi_bridge.slide import MAX_SCAN_MPP, MIN_SCAN_MPP, open_slide, resized
from wsi_bridge.stain import Macenko, fit_macenko
from wsi_bridge.tiling import tile_grid
from wsi_bridge.tumour.card import tumour_classes
from wsi_bridge.tumour.finder import windows
from wsi_bridge.tumour.outlines import read_outlines
from wsi_bridge.whole_slides import PHANTOM_MARK

log = logging.getLogger("mmrnet.slides")

IMAGE_SUFFIXES = {".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp"}
USUAL_TILE_UM = 256.0
MIN_TISSUE = 0.05
TILES_PER_SLIDE = 400
STAIN_SAMPLE = 32


@dataclass(frozen=True, kw_only=True)
class LabelledImage:
    """An image or a slide, with its labels: a class folder, a mask or outlines.

    `slide` names the slide or patient that it comes from, and is empty if that is unknown.
    """

    image: Path
    labels: Path
    slide: str
    scene: int | None = None


@dataclass(frozen=True, kw_only=True)
class Dataset:
    """A folder of labelled data. `classes` are the class folders, or the values in the masks."""

    layout: Literal["classes", "masks", "slides"]
    items: tuple[LabelledImage, ...]
    mpp: float | None
    tile_um: float
    classes: tuple[str, ...] = ()
    tumour: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class LabelledTiles:
    """The tiles (n, px, px, 3) of one item and, except for class folders, their tumour masks."""

    item: LabelledImage
    tiles: np.ndarray
    masks: np.ndarray | None
    phantom: bool = False


def find_dataset(
    folder: Path, *, mpp: float | None, tile_um: float | None, tumour: Sequence[str]
) -> Dataset:
    """Tell which layout a folder has, and list it."""
    if not folder.is_dir():
        raise ImageError(f"There is no folder {folder}.", Reason.NOT_FOUND)
    if mpp is not None and not MIN_SCAN_MPP <= mpp <= MAX_SCAN_MPP:
        raise ImageError(
            f"--mpp is {mpp:g}; expected {MIN_SCAN_MPP} to {MAX_SCAN_MPP} µm/px.", Reason.RESOLUTION
        )
    if _files(folder, {".geojson"}):
        if tumour:
            raise RecipeError("Outlines name their own tumour class. Leave --tumour out.")
        items = _slides_with_outlines(folder)
        return Dataset(layout="slides", items=items, mpp=mpp, tile_um=tile_um or USUAL_TILE_UM)

    masked = (folder / "images").is_dir() and (folder / "masks").is_dir()
    items = _images_with_masks(folder) if masked else _class_folders(folder)
    if mpp is None:
        raise ImageError(
            f"Images do not record their scale. Give the µm/px of those in {folder} with --mpp.",
            Reason.RESOLUTION,
        )
    smallest_um = mpp * min(min(_opened(item.image).size) for item in items)
    if tile_um and tile_um > smallest_um + 1e-6:
        raise ImageError(
            f"The smallest image spans {smallest_um:g} µm. Lower --tile-um to that.",
            Reason.RESOLUTION,
        )
    if masked:
        values = set[int]().union(*(np.unique(_mask(item)).tolist() for item in items))
        classes = tuple(map(str, sorted(values)))
        if not tumour and values in ({0, 1}, {0, 255}):
            tumour = classes[1:]
    else:
        classes = tuple(sorted({item.labels.name for item in items}))
    return Dataset(
        layout="masks" if masked else "classes",
        items=tuple(sorted(items, key=lambda item: item.slide)),
        mpp=mpp,
        tile_um=tile_um or (min(smallest_um, USUAL_TILE_UM) if masked else smallest_um),
        classes=classes,
        tumour=tumour_classes(classes, tumour),
    )


def extract_tiles(
    dataset: Dataset, px: int, *, normalise: bool, rng: np.random.Generator
) -> Iterator[LabelledTiles]:
    """Yield each item's tiles. Stains are fitted once for a slide, as they are at prediction."""
    if dataset.layout == "slides":
        for item in dataset.items:
            yield _tiles_of_slide(dataset, item, px, normalise=normalise, rng=rng)
        return
    for _, group in groupby(dataset.items, lambda item: item.slide or item.image):
        items, stains = list(group), None
        if normalise:
            sample = items[:: 1 + len(items) // STAIN_SAMPLE]
            stains = fit_macenko(
                np.concatenate([_tiles_of_image(dataset, i, px).tiles for i in sample])
            )
        for item in items:
            yield _tiles_of_image(dataset, item, px, stains)


def training_hashes(dataset: Dataset) -> set[str]:
    """Return hashes of a dataset's slides and patients.

    A slide is known by its pixels and its TCGA patient. Tiles are known by their slide's name.
    """
    hashes, names = set(), set()
    for item in dataset.items:
        # Without a barcode, a slide's `slide` is only its path.
        names.add(item.slide if item.slide != str(item.image) else "")
        if dataset.layout != "classes":  # An image beside a mask may be a whole slide.
            with (
                suppress(ImageError),
                open_slide(item.image, dataset.mpp, scene=item.scene) as slide,
            ):
                hashes.add(pixel_hash(slide))
    return hashes | name_hashes(names)


def _tiles_of_image(
    dataset: Dataset, item: LabelledImage, px: int, stains: Macenko | None = None
) -> LabelledTiles:
    pixels = on_white(_opened(item.image, load=True))
    scale = (dataset.mpp or 0) * px / dataset.tile_um
    height, width = (max(px, round(side * scale)) for side in pixels.shape[:2])
    scaled, parts = resized(pixels, width, height), windows((height, width), px, cover=False)
    tiles, masks = np.stack([scaled[part] for part in parts]), None
    if dataset.layout == "masks":
        tumour = np.isin(_mask(item), [int(value) for value in dataset.tumour])
        if tumour.shape != pixels.shape[:2]:
            raise ImageError(
                f"{item.labels} is not the size of its image. Export it at that size.",
                Reason.ANNOTATION,
            )
        tumour = resized(tumour.astype(np.float32), width, height) > 0.5
        masks = np.stack([tumour[part] for part in parts])
    return LabelledTiles(item=item, tiles=stains(tiles) if stains else tiles, masks=masks)


def _tiles_of_slide(
    dataset: Dataset, item: LabelledImage, px: int, *, normalise: bool, rng: np.random.Generator
) -> LabelledTiles:
    outlines = read_outlines(item.labels)
    with open_slide(item.image, dataset.mpp, scene=item.scene) as slide:
        config = SlideConfig(mpp=dataset.tile_um / px, tile_px=px, min_tissue_fraction=MIN_TISSUE)
        grid = tile_grid(slide, config)
        corners, side = rng.permutation(grid.corners(grid.cells)), grid.side
        # A small tumour in a large section would otherwise be all but missed.
        touched = np.array([outlines.mask(corner, side, 8).any() for corner in corners])
        if not touched.any():
            raise ImageError(
                f"{item.labels.name} outlines none of the tissue of {item.image.name}. Check that "
                "it was drawn on this slide, at full resolution.",
                Reason.ANNOTATION,
            )
        half = TILES_PER_SLIDE // 2
        chosen = np.concatenate([corners[touched][:half], corners[~touched][:half]])
        tiles = slide.read_tiles(chosen, side, px)
        if normalise:
            sample = slide.read_tiles(corners[:STAIN_SAMPLE], side, px)
            tiles = fit_macenko(sample, grid.glass)(tiles)
        masks = np.stack([outlines.mask(corner, side, px) for corner in chosen])
        return LabelledTiles(
            item=item, tiles=tiles, masks=masks, phantom=PHANTOM_MARK in slide.description
        )


def _files(folder: Path, suffixes: set[str]) -> list[Path]:
    return sorted(
        file
        for file in folder.rglob("*")
        if file.suffix.lower() in suffixes
        and not any(part.startswith((".", "__")) for part in file.relative_to(folder).parts)
    )


def _slide_of(relative: Path) -> str:
    """Return the TCGA patient, the subfolder or the slide of a QuPath tile, if there is one."""
    if patient := barcode_in(str(relative)).patient_id:
        return patient
    if len(relative.parts) > 1:
        return relative.parts[0]
    return exported_from(relative.name)


def _class_folders(folder: Path) -> tuple[LabelledImage, ...]:
    items = tuple(
        LabelledImage(image=file, labels=named, slide=_slide_of(file.relative_to(named)))
        for file in _files(folder, IMAGE_SUFFIXES)
        if (named := folder / file.relative_to(folder).parts[0]) != file
    )
    if len({item.labels for item in items}) < 2:
        raise ImageError(
            f"{folder} must hold a folder of tiles for each class, or the folders 'images' and "
            "'masks', or slides that each have a .geojson file of the same name.",
            Reason.NOT_FOUND,
        )
    return items


def _images_with_masks(folder: Path) -> tuple[LabelledImage, ...]:
    images, masks = (
        {file.relative_to(part).with_suffix(""): file for file in _files(part, IMAGE_SUFFIXES)}
        for part in (folder / "images", folder / "masks")
    )
    if not images:
        raise ImageError(
            f"{folder / 'images'} holds no PNG, JPEG, TIFF or BMP file.", Reason.NOT_FOUND
        )
    if lone := sorted(images.keys() - masks.keys()):
        raise ImageError(
            f"{len(lone)} of the images have no mask of the same name, such as {images[lone[0]]}.",
            Reason.ANNOTATION,
        )
    return tuple(
        LabelledImage(image=images[key], labels=masks[key], slide=_slide_of(key)) for key in images
    )


def _slides_with_outlines(folder: Path) -> tuple[LabelledImage, ...]:
    slides = [found for found in find_sources(folder) if not found.is_tiles]
    items = [
        LabelledImage(
            image=one.path,
            labels=outlines,
            slide=one.barcode.patient_id or str(one.path),
            scene=scene,
        )
        for one in slides
        for scene, outlines in one.scenes().items()
        if outlines
    ]
    if not items:
        raise ImageError(
            f"No slide in {folder} has a .geojson file of the same name beside it.",
            Reason.ANNOTATION,
        )
    if lacking := len(slides) - len({item.image for item in items}):
        log.warning("Slides left out for lack of outlines: %d.", lacking)
    return tuple(items)


def _opened(file: Path, *, load: bool = False) -> Image.Image:
    try:
        with Image.open(file) as image:
            if load:
                image.load()
            return image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ImageError(f"{file} cannot be read as an image. Replace or remove it.") from error


def _mask(item: LabelledImage) -> np.ndarray:
    """Return a mask's whole numbers: for one with a palette, the indices."""
    values = np.atleast_3d(np.asarray(_opened(item.labels, load=True), np.int32))[..., :3]
    if (values != values[..., :1]).any() or item.labels.suffix.lower() in (".jpg", ".jpeg"):
        raise ImageError(
            f"{item.labels} must hold one number for each class: a grey or indexed PNG.",
            Reason.ANNOTATION,
        )
    return values[..., 0]
