"""Where a case's sampled tiles lie."""

from typing import NamedTuple

import numpy as np


class TileGeometry(NamedTuple):
    """For each tile: its file, its top left corner and side in level-0 pixels, and its weight.

    `files` index `Specimen.slides`, or for ready-cut tiles `Specimen.tiles`, whose corners are 0.
    For `Specimen.features`, corners and sides are in the file's own unit, or 0 if it has none.
    """

    files: np.ndarray
    corners_xy: np.ndarray
    sides_px: np.ndarray
    weights: np.ndarray

    @property
    def slides(self) -> np.ndarray | None:
        """The slide that each corner lies on, unless the tiles have no coordinates."""
        return self.files if self.corners_xy.any() else None
