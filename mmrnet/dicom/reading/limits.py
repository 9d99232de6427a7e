"""The largest inputs that are read. Each lies well above anything that a scanner makes."""

import math
from collections.abc import Sequence

MAX_SIDE_PX = 8192
MAX_FRAMES = 65_536  # In one file.
MAX_VOXELS = 2**32  # In one volume: 4,096 slices of 1024 × 1024.
MAX_FILES = 5_000_000  # Under one path.
MAX_ZIP_BYTES = 64 * 2**30  # Unpacked.
MAX_INFLATED_BYTES = 2 * 2**30  # One file in the deflated transfer syntax.
MIN_SPACING_MM, MAX_SPACING_MM = 0.01, 50.0


def size_problem(shape: Sequence[int]) -> str | None:
    """Say why a volume of this shape is too large, or return None."""
    if math.prod(map(int, shape)) <= MAX_VOXELS:
        return None
    return f"its {' × '.join(map(str, shape))} voxels pass the limit of {MAX_VOXELS:,}"
