"""Texture in 3D, with the 13 directions merged into one matrix.

Each function takes grey levels from 1 up, with 0 outside the region and all along the border.
"""

from itertools import product

import numpy as np
from scipy import ndimage

from mmrnet.ct.radiomics.intensity import entropy, ratio

DIRECTIONS = np.array([step for step in product((-1, 0, 1), repeat=3) if step > (0, 0, 0)])
# The IBSI's value for a region in which no voxel differs from its neighbours.
MAX_COARSENESS = 1e6


def glcm(levels: np.ndarray) -> dict[str, float]:
    """Return the features of the grey level co-occurrence matrix."""
    flat, size = levels.ravel(), int(levels.max()) + 1
    voxels = np.flatnonzero(flat)
    rows = flat[voxels].astype(int) * size
    pairs = sum(np.bincount(rows + flat[voxels + o], minlength=size**2) for o in _offsets(levels))
    counts = np.reshape(pairs, (size, size))[1:, 1:]
    if not counts.any():  # No two voxels touch, so each is paired with itself.
        counts = np.diag(np.bincount(flat)[1:])
    joint = (counts + counts.T) / (2 * counts.sum())
    marginal = joint.sum(axis=0)
    p, (i, j) = joint.ravel(), np.indices(joint.shape).reshape(2, -1) + 1
    mean, difference = p @ i, abs(i - j)
    variance, cluster = p @ (i - mean) ** 2, i + j - 2 * mean
    information = max(2 * entropy(marginal) - entropy(p), 0)
    return {
        "joint_maximum": p.max(),
        "joint_average": mean,
        "joint_variance": variance,
        "joint_entropy": entropy(p),
        "difference_average": p @ difference,
        "difference_variance": p @ (difference - p @ difference) ** 2,
        "difference_entropy": entropy(np.bincount(difference, p)),
        "sum_entropy": entropy(np.bincount(i + j, p)),
        "angular_second_moment": p @ p,
        "contrast": p @ difference**2,
        "inverse_difference": p @ (1 / (1 + difference)),
        "inverse_difference_moment": p @ (1 / (1 + difference**2)),
        "inverse_variance": p[i != j] @ (1 / difference[i != j] ** 2),
        "correlation": ratio(p @ ((i - mean) * (j - mean)), variance, 1),
        "autocorrelation": p @ (i * j),
        "cluster_tendency": p @ cluster**2,
        "cluster_shade": p @ cluster**3,
        "cluster_prominence": p @ cluster**4,
        "information_correlation_1": ratio(-information, entropy(marginal)),
        "information_correlation_2": np.sqrt(1 - np.exp(-2 * information)),
    }


def glrlm(levels: np.ndarray) -> dict[str, float]:
    """Return the features of the grey level run length matrix."""
    longest = max(levels.shape)
    counts = np.zeros((int(levels.max()) + 1) * longest, int)
    for offset in _offsets(levels):
        # Every line in this direction, end to end. The border keeps them apart.
        lines = np.pad(levels.ravel(), (0, -levels.size % offset)).reshape(-1, offset).T.ravel()
        starts = np.flatnonzero(lines[1:] != lines[:-1]) + 1
        greys = lines[starts[:-1]].astype(int)
        counts += np.bincount((greys * longest + np.diff(starts)) * (greys > 0), None, len(counts))
    cells = np.flatnonzero(counts[1:]) + 1  # The first counts the gaps between runs.
    return _groups(*np.divmod(cells, longest), counts[cells], words=("short", "long", "length"))


def glszm(levels: np.ndarray) -> dict[str, float]:
    """Return the features of the grey level size zone matrix."""
    zones = []
    for grey, box in enumerate(ndimage.find_objects(levels), 1):
        if box:
            alike = levels[box] == grey
            labelled = ndimage.label(alike, np.ones((3, 3, 3)))[0]
            sizes, counts = np.unique_counts(np.bincount(labelled[alike])[1:])
            zones.append([np.full(len(sizes), grey), sizes, counts])
    return _groups(*np.hstack(zones), words=("small", "large", "size"))


def ngtdm(levels: np.ndarray) -> dict[str, float]:
    """Return the features of the neighbourhood grey tone difference matrix."""
    inside = levels > 0
    greys = levels[inside]
    neighbours = _sum_of_neighbours(inside)[inside]
    differences = abs(greys - _sum_of_neighbours(levels)[inside] / np.maximum(neighbours, 1))
    if neighbours.any():
        greys, differences = greys[neighbours > 0], differences[neighbours > 0]
    else:
        differences[:] = 0
    i, counts = np.unique_counts(greys.astype(int))
    p, s = counts / len(greys), np.bincount(greys, differences)[i]
    gaps, both = abs(i - i[:, None]), p + p[:, None]
    return {
        "coarseness": ratio(1, p @ s, MAX_COARSENESS),
        "contrast": ratio(p @ gaps**2 @ p * s.sum(), len(i) * (len(i) - 1) * len(greys)),
        "busyness": ratio(p @ s, abs(i * p - (i * p)[:, None]).sum()),
        "complexity": (gaps * (p * s + (p * s)[:, None]) / both).sum() / len(greys),
        "strength": ratio((both * gaps**2).sum(), s.sum()),
    }


def _offsets(levels: np.ndarray) -> np.ndarray:
    """Return how far the neighbour in each direction lies in the flattened volume."""
    return DIRECTIONS @ [levels[0].size, levels.shape[2], 1]


def _sum_of_neighbours(volume: np.ndarray) -> np.ndarray:
    total = volume.astype(np.int16)
    for axis in range(3):
        total = total + np.roll(total, 1, axis) + np.roll(total, -1, axis)
    return total - volume


def _groups(
    greys: np.ndarray, sizes: np.ndarray, counts: np.ndarray, *, words: tuple[str, str, str]
) -> dict[str, float]:
    """Return the features that runs and zones share, from the filled cells of their matrix."""
    small, large, size = words
    p, i2, j2 = counts / counts.sum(), greys**2.0, sizes**2.0
    return {
        f"{small}_emphasis": p @ (1 / j2),
        f"{large}_emphasis": p @ j2,
        "low_grey_emphasis": p @ (1 / i2),
        "high_grey_emphasis": p @ i2,
        f"{small}_low_grey_emphasis": p @ (1 / (i2 * j2)),
        f"{small}_high_grey_emphasis": p @ (i2 / j2),
        f"{large}_low_grey_emphasis": p @ (j2 / i2),
        f"{large}_high_grey_emphasis": p @ (i2 * j2),
        "normalised_grey_non_uniformity": (np.bincount(greys, p) ** 2).sum(),
        f"normalised_{size}_non_uniformity": (np.bincount(sizes, p) ** 2).sum(),
        "percentage": 1 / (p @ sizes),
        "grey_variance": p @ (greys - p @ greys) ** 2,
        f"{size}_variance": p @ (sizes - p @ sizes) ** 2,
        "entropy": entropy(p),
    }
