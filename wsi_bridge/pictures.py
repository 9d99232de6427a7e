"""Pictures of a case for the review page. They hold no text, and so no name."""

import math
from collections.abc import Mapping

import cv2
import numpy as np

from mmrnet.model.cases import Case, Preprocessed
from wsi_bridge.case_finder import Specimen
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
    values = next(iter(scores.values()), None)
    colours = None if values is None else _colours(values)
    found = {}
    for index, image in enumerate(case.content.slides[:MAX_SLIDES]):
        with open_slide(image.path, _ANY_MPP, scene=image.scene) as slide:
            thumbnail = slide.thumbnail(THUMBNAIL_PX)
            zoom = thumbnail.shape[1] / slide.size_xy[0]
        own = np.flatnonzero(preprocessed.geometry.files == index) if preprocessed else []
        for tile in own if preprocessed else ():
            corner = zoom * preprocessed.geometry.corners_xy[tile]
            start, stop = (
                np.rint([corner, corner + zoom * preprocessed.geometry.sides_px[tile]])
                .astype(int)
                .tolist()
            )
            colour = _KEPT_RGB if colours is None else colours[tile].tolist()
            cv2.rectangle(thumbnail, start, stop, colour, 3 if colours is None else cv2.FILLED)
        found[f"Slide {index + 1} of {len(case.content.slides)}: {len(own)} kept tiles"] = thumbnail
    if preprocessed and preprocessed.pixels.ndim == 4:  # Features have no picture.
        total = len(preprocessed.pixels)
        count = min(total, MOSAIC_TILES)
        if values is None or colours is None:
            caption, chosen = (
                f"{count} of the {total} kept tiles",
                np.arange(count) * total // count,
            )
        else:
            caption, chosen = (
                f"The {count} highest scores of {total} tiles",
                np.argsort(-values)[:count],
            )
        frames = None if colours is None else colours[chosen]
        found[caption] = _mosaic(preprocessed.pixels[chosen], frames)
    return found


def _colours(scores: np.ndarray) -> np.ndarray:
    """Return RGB from violet for 0 to yellow for 1. No score is mistaken for tissue or glass."""
    return cv2.applyColorMap((255 * scores).astype(np.uint8)[None], cv2.COLORMAP_VIRIDIS)[
        0, :, ::-1
    ]


def _mosaic(tiles: np.ndarray, frames: np.ndarray | None) -> np.ndarray:
    columns, side = math.ceil(math.sqrt(1.5 * len(tiles))), MOSAIC_TILE_PX
    columns = min(columns, len(tiles))
    cells = np.zeros((math.ceil(len(tiles) / columns) * columns, side, side, 3), np.uint8)
    edge = 2 if frames is None else _FRAME_PX
    for number, tile in enumerate(tiles):
        cells[number] = 0 if frames is None else frames[number]
        size = (side - 2 * edge,) * 2
        cells[number, edge:-edge, edge:-edge] = cv2.resize(tile, size, interpolation=cv2.INTER_AREA)
    return np.vstack([np.hstack(row) for row in np.split(cells, len(cells) // columns)])
