"""Optical density, and Macenko's normalisation of haematoxylin and eosin.

After Macenko et al., "A method for normalizing histology slides for quantitative analysis".
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import ArrayLike

# The customary target: a column for each stain, the 99th percentile of its amount, and the light.
REFERENCE_STAINS = np.array([[0.5626, 0.2159], [0.7201, 0.8012], [0.4062, 0.5581]])
REFERENCE_AMOUNTS = np.array([1.9705, 1.0308])
REFERENCE_LIGHT = 240.0

MIN_DENSITY = 0.25
EXTREME_PERCENT = 1
FITTED_PIXELS = 100_000
MIN_STAINED_PIXELS = 100
# Beyond these the fit would stretch noise into colour.
MIN_ANGLE_DEG = 5
MAX_GAIN = 4.0
# Above this excess of green, H&E slides differ only as laboratories do.
MAX_GREEN_EXCESS_PERCENT = 15


def optical_density(rgb: np.ndarray, light: ArrayLike = REFERENCE_LIGHT) -> np.ndarray:
    """Return −ln(I / light) as float32, for a uint8 image (height, width, 3)."""
    levels = np.maximum(np.arange(256), 1).reshape(256, 1, 1)
    table = -np.log(levels / np.broadcast_to(np.asarray(light), 3))
    return cv2.LUT(rgb, table.astype(np.float32))


@dataclass(frozen=True, kw_only=True)
class Macenko:
    """One slide's stains. Call it on uint8 tiles (n, height, width, 3) to normalise them.

    `stains` has a unit column of optical density for haematoxylin and one for eosin, `amounts`
    the 99th percentile of each, and `light` the colour of bare glass.
    """

    stains: np.ndarray
    amounts: np.ndarray
    light: np.ndarray

    def __call__(self, tiles: np.ndarray) -> np.ndarray:
        gains = np.minimum(REFERENCE_AMOUNTS / self.amounts, MAX_GAIN)
        mixing = (REFERENCE_STAINS * gains) @ np.linalg.pinv(self.stains)
        # Unmixing, scaling and mixing again are one affine map from density to log intensity.
        affine = np.column_stack([-mixing, np.full(3, np.log(REFERENCE_LIGHT))])
        out = np.empty_like(tiles)
        for index, tile in enumerate(tiles):
            logs = cv2.transform(optical_density(tile, self.light), affine)
            out[index] = cv2.convertScaleAbs(cv2.exp(np.minimum(logs, np.log(255), out=logs)))
        return out


def fit_macenko(tiles: np.ndarray, light: ArrayLike = REFERENCE_LIGHT) -> Macenko:
    """Fit the stains of uint8 tiles (n, height, width, 3) that come from one slide.

    Where they show too little stain, or only one, the reference's colours stand in.
    """
    light = np.broadcast_to(np.asarray(light, float), 3)
    reference = Macenko(stains=REFERENCE_STAINS, amounts=REFERENCE_AMOUNTS, light=light)
    if not tiles.size:
        return reference
    pixels = tiles.reshape(-1, 3)
    pixels = pixels[:: (len(pixels) // FITTED_PIXELS) | 1]  # An odd step visits every column.
    density = optical_density(np.ascontiguousarray(pixels)[None], light)[0].astype(float)
    # In any one channel: asking it of all three would lose pure eosin, which lets red through.
    density = density[density.max(axis=1) > MIN_DENSITY]
    if len(density) < MIN_STAINED_PIXELS:
        return reference
    stains = _extreme_colours(density)
    amounts = np.percentile(density @ np.linalg.pinv(stains).T, 100 - EXTREME_PERCENT, axis=0)
    return Macenko(stains=stains, amounts=np.maximum(amounts, 1e-3), light=light)


def green_excess_percent(tiles: np.ndarray, light: ArrayLike) -> float:
    """Return green's share of the light that tiles absorb, less the larger of red's and blue's.

    H&E absorbs green most. Brown, blue and grey stains do not, and normalising would hide that.
    """
    pixels = np.ascontiguousarray(tiles[:, ::8, ::8]).reshape(1, -1, 3)
    absorbed = optical_density(pixels, light)[0].clip(0, 2).mean(axis=0, dtype=float) + 1e-9
    red, green, blue = 100 * absorbed / absorbed.sum()
    return float(min(green - max(red, blue), MAX_GREEN_EXCESS_PERCENT))


def _extreme_colours(density: np.ndarray) -> np.ndarray:
    # About the origin, so that the first axis lies among the pixels and no angle wraps round.
    plane = np.linalg.eigh(density.T @ density)[1][:, [2, 1]]
    plane *= np.sign(plane[:, 0].sum())
    along, across = (density @ plane).T
    angles = np.percentile(np.arctan2(across, along), [EXTREME_PERCENT, 100 - EXTREME_PERCENT])
    if np.degrees(np.ptp(angles)) < MIN_ANGLE_DEG:
        return REFERENCE_STAINS
    stains = plane @ np.array([np.cos(angles), np.sin(angles)])
    return stains[:, np.argsort(-stains[0])]  # Haematoxylin absorbs more red.
