"""A hash of a patient's anatomy that another phase or reconstruction of the study nearly shares.

It is a SimHash of how the fine pattern of fat and soft tissue changes from one slab to the next.
Contrast does not alter that pattern, and the slabs and pixels lie on a grid in the scanner's own
coordinates, so neither the slice thickness nor the field of view matters. The images cannot be
recovered from it. Models store it: a change here needs a new preprocessing version.
"""

import hashlib
from functools import cache
from itertools import pairwise

import cv2
import numpy as np

from mmrnet.ct.slices import spacing_zyx_mm
from mmrnet.ct.steps import Scan
from mmrnet.model.duplicates import HASH_BITS

SLAB_MM = 30
PIXEL_MM = 3
FAT_TO_WATER_HU = (-120, 0)
SMOOTHING_MM = 2
DETAIL_PX = 0.8
MIN_DETAIL_HU = 0.3  # As a root mean square. With less, a slab shows only an outline and noise.
MAX_FIELD_MM = 1000
_PERIOD_PX = 256  # The pattern of random signs repeats after this many pixels.


def anatomy_hash(scan: Scan) -> dict[int, str]:
    """Return hexadecimal hashes of an LPS volume in HU, by the number of their slab."""
    spacing_mm = spacing_zyx_mm(scan.affine)
    if (spacing_mm * scan.voxels.shape)[1:].max() > MAX_FIELD_MM:
        return {}
    stride = np.maximum(1, (SMOOTHING_MM / spacing_mm).astype(int))
    hu, step_mm = scan.voxels[:: stride[0], :: stride[1], :: stride[2]], spacing_mm * stride
    corner_xy_mm = -scan.affine[:2, 3]
    first_xy = np.ceil(corner_xy_mm / PIXEL_MM).astype(int)
    size_xy = (step_mm[:0:-1] * hu.shape[:0:-1] / PIXEL_MM).astype(int).clip(min=1)
    to_scan = np.column_stack([PIXEL_MM * np.eye(2), first_xy * PIXEL_MM - corner_xy_mm])
    to_scan /= step_mm[:0:-1, None]
    levels = (scan.affine[2, 3] + step_mm[0] * np.arange(len(hu))) / SLAB_MM

    def detail(slab: int) -> np.ndarray:
        weights = (1 - 1.5 * np.abs(levels - slab - 0.5)).clip(min=0).astype(np.float32)
        used = weights > 0
        mean = np.tensordot(weights[used] / weights.sum(), hu[used].clip(*FAT_TO_WATER_HU), 1)
        mean = cv2.GaussianBlur(mean, (0, 0), SMOOTHING_MM / step_mm[2])
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        edge = cv2.BORDER_REPLICATE
        plane = cv2.warpAffine(mean, to_scan, size_xy.tolist(), flags=flags, borderMode=edge)
        return plane - cv2.GaussianBlur(plane, (0, 0), DETAIL_PX)

    columns, rows = (
        (np.arange(n) + at) % _PERIOD_PX for at, n in zip(first_xy, size_xy, strict=True)
    )
    bits, signs = (table[np.ix_(rows, columns)].ravel() for table in _projection())
    slabs, hashes = range(int(np.ceil(levels[0])), int(np.floor(levels[-1]))), {}
    for slab, (below, above) in zip(slabs, pairwise(map(detail, slabs)), strict=False):
        change = (above - below).ravel()
        if np.sqrt(np.mean(change**2)) >= MIN_DETAIL_HU:
            sums = np.bincount(bits, signs * change, HASH_BITS)
            hashes[slab] = np.packbits(sums > 0).tobytes().hex()
    return hashes


@cache
def _projection() -> tuple[np.ndarray, np.ndarray]:
    """Return the bit that each pixel adds to, and its sign. NumPy's generators may change."""
    noise = hashlib.shake_128(b"anatomy").digest(2 * _PERIOD_PX**2)
    words = np.frombuffer(noise, "<u2").reshape(_PERIOD_PX, _PERIOD_PX).astype(int)
    return words % HASH_BITS, 1 - 2 * (words >> 15)
