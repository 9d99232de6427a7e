"""The size and shape of a region."""

from functools import cache
from itertools import combinations, product

import numpy as np
from scipy.spatial import ConvexHull
from scipy.spatial.distance import pdist

from mmrnet.ct.radiomics.intensity import ratio

CORNERS = np.array(list(product((0, 1), repeat=3)))


def shape(inside: np.ndarray, voxel_mm: float) -> dict[str, float]:
    """Return the morphological features of a mask of cubic voxels, in millimetres."""
    padded = np.pad(inside, 1).astype(np.uint8)
    cubes: np.ndarray = padded
    for bits in 1, 2, 4:
        cubes = np.moveaxis(cubes[..., :-1] | cubes[..., 1:] << bits, -1, 0)
    kinds, counts = np.unique_counts(cubes)
    volume, area = counts @ [_cube(int(kind)) for kind in kinds] * [voxel_mm**3, voxel_mm**2]

    # The mesh has a vertex halfway between each voxel inside and its neighbour outside.
    vertices = [np.argwhere(np.diff(padded, axis=axis)) + np.eye(3)[axis] / 2 for axis in range(3)]
    hull = ConvexHull(np.vstack(vertices) * voxel_mm)
    centres = np.argwhere(inside) * voxel_mm
    covariance = np.cov(centres.T, ddof=int(len(centres) > 1))
    least, minor, major = 4 * np.sqrt(np.linalg.eigvalsh(covariance).clip(0))
    return {
        "volume": volume,
        "surface_area": area,
        "surface_to_volume": area / volume,
        "sphericity": (36 * np.pi * volume**2) ** (1 / 3) / area,
        "maximum_diameter": pdist(hull.points[hull.vertices]).max(),
        "major_axis": major,
        "minor_axis": minor,
        "least_axis": least,
        "elongation": ratio(minor, major, 1),
        "flatness": ratio(least, major, 1),
        "convex_hull_density": volume / hull.volume,
    }


@cache
def _cube(kind: int) -> tuple[float, float]:
    """Return the volume and the surface that marching cubes finds between eight voxel centres.

    The bits of `kind` say which corners are inside.
    """
    if kind in (0, 255):
        return kind / 255, 0
    inside = kind >> np.arange(8) & 1
    crossings = [
        (CORNERS[a] + CORNERS[b]) / 2
        for a, b in combinations(range(8), 2)
        if (a ^ b).bit_count() == 1 and inside[a] != inside[b]
    ]
    filled = inside.sum() <= 4
    hull = ConvexHull([*CORNERS[inside == filled], *crossings])
    triangles = hull.points[hull.simplices]
    on_a_face = np.isin(triangles.sum(axis=1), (0, 3)).any(axis=1)
    a, b, c = triangles[~on_a_face].transpose(1, 0, 2)
    area = np.linalg.norm(np.cross(b - a, c - a), axis=1).sum() / 2
    return hull.volume if filled else 1 - hull.volume, area
