"""What the domain gate measures of a case's tiles."""

import numpy as np
from numpy.typing import ArrayLike

from mmrnet.model.cases import Measure
from wsi_bridge.stain import REFERENCE_LIGHT, green_excess_percent
from wsi_bridge.tissue import edge_fraction

MEASURES = {
    "green_excess_percent": Measure("the excess of green absorption over red and blue", 8, "%"),
    # A large cohort holds a few blurred cases, and they must not let in all the others.
    "sharp_tiles_percent": Measure(
        "the share of tiles in focus", 50, "%", widens=False, bounds=(0, 100)
    ),
}


def tile_measures(
    tiles: np.ndarray, min_edge_fraction: float, light: ArrayLike = REFERENCE_LIGHT
) -> dict[str, float]:
    """Return the `MEASURES` of uint8 tiles (n, px, px, 3), before we normalise or mask them."""
    sharp = sum(not min_edge_fraction or edge_fraction(tile) >= min_edge_fraction for tile in tiles)
    return {
        "green_excess_percent": green_excess_percent(tiles, light),
        "sharp_tiles_percent": 100 * sharp / len(tiles),
    }
