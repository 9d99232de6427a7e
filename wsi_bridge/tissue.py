"""Where a thumbnail shows H&E tissue and ink, and how sharp a tile is.

Both stains absorb green most. Pens do not: green and blue ones absorb red, red ones absorb blue
as much as green, and black ones absorb all alike.
"""

from dataclasses import dataclass
from typing import Literal

import cv2
import numpy as np

from wsi_bridge.stain import optical_density

# Equation 6 of the endometrial paper. Its third row is zero; the cross product completes it.
_HAEMATOXYLIN, _EOSIN = (0.6442, 0.7166, 0.2668), (0.0928, 0.9541, 0.2831)
_UNMIXING = np.linalg.inv(np.array([_HAEMATOXYLIN, _EOSIN, np.cross(_HAEMATOXYLIN, _EOSIN)]))
EOSIN_RANGE = (0.05, 2.0)
CANNY_THRESHOLDS = (40, 100)

USUAL_GLASS = (240.0, 240.0, 240.0)
MIN_INK_PX = 8
INK_FRINGE_PX = 12
INK_MARGIN_PX = 2


@dataclass(frozen=True, kw_only=True)
class TissueMap:
    """Boolean masks of a thumbnail's size, which never overlap, and the colour of bare glass.

    `ink` has a margin, and takes in whatever else is black: folds and unscanned areas.
    `dark_field` is true of a scan that glows on black, as fluorescence does. It has no tissue.
    """

    tissue: np.ndarray
    ink: np.ndarray
    glass: np.ndarray
    dark_field: bool


def map_tissue(rgb: np.ndarray, foreground: Literal["colour", "eosin"] = "colour") -> TissueMap:
    """Find tissue and ink in an RGB uint8 thumbnail, best at 8 to 32 µm/px."""
    rgb = np.ascontiguousarray(rgb)
    channels = cv2.split(rgb)
    darkest, brightest = np.minimum.reduce(channels), np.maximum.reduce(channels)
    glass = _glass(rgb, darkest, brightest)
    lit = darkest[brightest > 10]
    if np.mean(brightest < 40) > 0.2 and np.sum(lit > 80) <= 0.05 * lit.size:
        nothing = np.zeros(darkest.shape, bool)
        return TissueMap(tissue=nothing, ink=nothing, glass=glass, dark_field=True)

    density = optical_density(rgb, glass)
    red, green, blue = cv2.split(density)
    stained = (green - np.minimum(red, blue) > 0.03) & (green > 0.9 * np.maximum(red, blue))
    ink = _ink(red, green, blue, stained) | _grown(_without_specks(brightest < 45), INK_MARGIN_PX)
    if foreground == "eosin":
        eosin = eosin_amount(density)
        stained = (eosin > EOSIN_RANGE[0]) & (eosin < EOSIN_RANGE[1])
    mask = cv2.morphologyEx((stained & ~ink).view(np.uint8), cv2.MORPH_CLOSE, _disc(1))
    tissue = cv2.morphologyEx(mask, cv2.MORPH_OPEN, _disc(1)).view(bool)
    return TissueMap(tissue=tissue & ~ink, ink=ink, glass=glass, dark_field=False)


def eosin_amount(density: np.ndarray) -> np.ndarray:
    """Return the eosin channel of optical densities (..., 3), by colour deconvolution."""
    return density @ _UNMIXING[:, 1].astype(np.float32)


def edge_fraction(tile: np.ndarray) -> float:
    """Return the share of an RGB tile's pixels that Canny's detector marks as edges."""
    edges = cv2.Canny(cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY), *CANNY_THRESHOLDS)
    return cv2.countNonZero(edges) / edges.size


def _glass(rgb: np.ndarray, darkest: np.ndarray, brightest: np.ndarray) -> np.ndarray:
    clear = (darkest > 180) & (brightest - darkest < 16)
    # Pure white is more often filling than glass.
    for pixels in (clear & (darkest < 254), clear):
        if pixels.mean() > 0.02:
            return np.median(rgb.reshape(-1, 3)[np.flatnonzero(pixels)[::7]], axis=0)
    return np.array(USUAL_GLASS)


def _ink(red: np.ndarray, green: np.ndarray, blue: np.ndarray, stained: np.ndarray) -> np.ndarray:
    """Find what is surely ink, and follow it out through the colours where it thins."""
    # Some laboratories' eosin is nearly red, some haematoxylin nearly blue, some sections dark.
    sample = np.flatnonzero(stained & (green > 0.2))[::11]
    r, g, b = (channel.ravel()[sample] for channel in (red, green, blue))
    redness, blueness, depth = np.median([b / g, r / g, g], axis=1).tolist() if len(g) else [0] * 3
    least, most = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    warmth, coolness, spread = green - red, red - blue, most - least
    red_bar = float(np.clip(redness + 0.2, 0.85, 0.97))
    blue_bar = float(np.clip(blueness + 0.2, 0.95, 1.15))
    # In order: green, blue, red on glass, red on tissue, dark red, vivid red, black, any dark.
    sure = (
        (red > 1.2 * green + 0.1)
        | ((red > blue_bar * green) & (coolness > 0.7))
        | ((blue > red_bar * green) & (warmth > 0.5))
        | ((blue > (red_bar - 0.12) * green) & (warmth > 0.9))
        | ((blue > 0.73 * green) & (green > 1.5))
        | ((blue > 0.55 * green) & (warmth > 1.7))
        | ((least > 0.6) & (spread < 0.2 * most))
        | (green > max(2.0, 2 * depth))
    )
    likely = (
        (red > blue_bar * green + 0.02)
        | ((blue > min(red_bar - 0.17, 0.73) * green) & (green > 0.15))
        | ((least > 0.3) & (spread < 0.3 * most))
    )
    ink = _without_specks(sure)
    if not ink.any():
        return ink
    for _ in range(INK_FRINGE_PX):
        ink |= cv2.dilate(ink.view(np.uint8), np.ones((3, 3), np.uint8)).view(bool) & likely
    return _grown(ink, INK_MARGIN_PX)


def _without_specks(mask: np.ndarray) -> np.ndarray:
    if not mask.any():
        return mask
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return mask & (stats[:, cv2.CC_STAT_AREA] >= MIN_INK_PX)[np.asarray(labels, np.int32)]


def _grown(mask: np.ndarray, radius_px: int) -> np.ndarray:
    return cv2.dilate(mask.view(np.uint8), _disc(radius_px)).view(bool)


def _disc(radius_px: int) -> np.ndarray:
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius_px + 1,) * 2)
