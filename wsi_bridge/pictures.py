"""Pictures of a case for the review page. They hold no text, and so no name."""

import math
from collections.abc import Mapping

import cv2
import numpy as np

from mmrnet.errors import ImageError
from mmrnet.model.cases import Case, Preprocessed
from wsi_bridge.case_finder import Specimen
from wsi_bridge.geometry import TileGeometry
from wsi_bridge.slide import open_slide

THUMBNAIL_PX = 1400
MAX_SLIDES = 5
MOSAIC_TILES = 24
MOSAIC_TILE_PX = 192
_ANY_MPP = 0.5  # A thumbnail needs no resolution, so a slide that records none still has one.
_KEPT_RGB = (0, 110, 60)
_FRAME_PX = 8


def pictures(
    case: Case[Specimen], preprocessed: Preprocessed | None, scores: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Return each slide with its kept tiles, and then some of those, coloured by any scores."""
    values, slides, found = next(iter(scores.values()), None), case.content.slides, {}
    for index, image in enumerate(slides[:MAX_SLIDES]):
        try:
            with open_slide(image.path, _ANY_MPP, scene=image.scene) as slide:
                thumbnail = slide.thumbnail(THUMBNAIL_PX)
        except ImageError:  # Preprocessing reports it, and the other slides are still shown.
            continue
        zoom = thumbnail.shape[1] / slide.size_xy[0]
        kept = _paint(thumbnail, zoom, preprocessed.geometry, index, values) if preprocessed else 0
        found[f"Slide {index + 1} of {len(slides)}: {kept} kept tiles"] = thumbnail
    if preprocessed and not case.content.features:
        tiles, total = preprocessed.pixels, len(preprocessed.pixels)
        count = min(total, MOSAIC_TILES)
        if values is None:
            even = np.arange(count) * total // count
            found[f"{count} of the {total} kept tiles"] = _mosaic(tiles[even], None)
        else:
            best = np.argsort(-values)[:count]
            mosaic = _mosaic(tiles[best], _colours(values[best]))
            found[f"The {count} highest scores of {total} tiles"] = mosaic
    return found


def _paint(
    thumbnail: np.ndarray, zoom: float, tiles: TileGeometry, slide: int, scores: np.ndarray | None
) -> int:
    """Outline a slide's tiles on its thumbnail, or fill them by their scores. Return how many."""
    own = np.flatnonzero(tiles.files == slide)
    for tile in own:
        corners = zoom * (tiles.corners_xy[tile] + [[0], [tiles.sides_px[tile]]])
        start, stop = np.rint(corners).astype(int).tolist()
        if scores is None:
            cv2.rectangle(thumbnail, start, stop, _KEPT_RGB, 3)
        else:
            cv2.rectangle(thumbnail, start, stop, _colours(scores[[tile]])[0].tolist(), cv2.FILLED)
    return len(own)


def _colours(scores: np.ndarray) -> np.ndarray:
    """Return RGB from violet for 0 to yellow for 1. No score is mistaken for tissue or glass."""
    levels = (255 * scores).astype(np.uint8)[None]
    return cv2.applyColorMap(levels, cv2.COLORMAP_VIRIDIS)[0, :, ::-1]


def _mosaic(tiles: np.ndarray, frames: np.ndarray | None) -> np.ndarray:
    columns, side = math.ceil(math.sqrt(1.5 * len(tiles))), MOSAIC_TILE_PX
    columns = min(columns, len(tiles))
    cells = np.zeros((math.ceil(len(tiles) / columns) * columns, side, side, 3), np.uint8)
    edge = 2 if frames is None else _FRAME_PX
    for number, tile in enumerate(tiles):
        cells[number] = 0 if frames is None else frames[number]
        size = (side - 2 * edge,) * 2
        cells[number, edge:-edge, edge:-edge] = cv2.resize(tile, size, interpolation=cv2.INTER_AREA)
    return np.vstack([np.hstack(list(row)) for row in np.split(cells, len(cells) // columns)])
