"""Read one region of an RT Structure Set."""

from functools import partial

import numpy as np
from pydicom import Dataset

from mmrnet.dicom.annotations.drawing import Drawing, Patch, same_slices
from mmrnet.dicom.annotations.masks import Segment
from mmrnet.errors import ImageError

_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_ON_LINE_MM = 0.02
_FLAT_MM = 0.5


def regions(dataset: Dataset) -> list[Segment]:
    """Return the regions that have closed contours, and so leave out reference points."""
    named = dataset.get("StructureSetROISequence", ())
    names = {int(one.ROINumber): str(one.get("ROIName") or "") for one in named}
    drawn = [one for one in dataset.get("ROIContourSequence", ()) if _closed_contours(one)]
    numbers = sorted({int(one.ReferencedROINumber) for one in drawn})
    return [Segment(number, names.get(number, "")) for number in numbers]


def read_region(dataset: Dataset, number: int) -> Drawing:
    """Return a region, in which a contour within another is a hole."""
    distinct = {
        tuple(item.ContourData)
        for region in dataset.ROIContourSequence
        if region.ReferencedROINumber == number
        for item in _closed_contours(region)
    }
    contours = [np.array(values, float).reshape(-1, 3) for values in sorted(distinct)]
    centred = np.concatenate([one - one.mean(axis=0) for one in contours])
    axes = np.linalg.eigh(centred.T @ centred)[1].T  # The normal comes first.
    if np.abs(centred @ axes[0]).max() > _FLAT_MM:
        raise ImageError("its contours do not lie on parallel planes")
    depths = np.array([one.mean(axis=0) @ axes[0] for one in contours])
    on_slices = [[contours[index] for index in group] for group in same_slices(depths)]
    patches = [
        Patch(extent=np.concatenate(own), covers=partial(_enclosed, own, axes[1:]))
        for own in on_slices
    ]
    return Drawing(normal=axes[0], patches=patches)


def _closed_contours(region: Dataset) -> list[Dataset]:
    contours = region.get("ContourSequence") or ()
    return [
        one
        for one in contours
        if one.get("ContourGeometricType") in _CLOSED and "ContourData" in one
    ]


def _enclosed(contours: list[np.ndarray], axes: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Tell which places lie within an odd number of contours, or on one.

    Some programs draw a contour through the centres of the outermost pixels, so those count.
    """
    points = places @ axes.T
    starts = np.concatenate(contours) @ axes.T
    ends = np.concatenate([np.roll(one, -1, axis=0) for one in contours]) @ axes.T
    # Each edge is paired with only the points at its own height.
    order = points[:, 1].argsort()
    low, high = np.sort([starts[:, 1], ends[:, 1]], axis=0)
    first, last = np.searchsorted(points[order, 1], [low - _ON_LINE_MM, high + _ON_LINE_MM])
    edge = np.repeat(np.arange(len(starts)), last - first)
    point = order[np.arange(len(edge)) - (np.cumsum(last - first) - last)[edge]]
    along, offset = (ends - starts)[edge], points[point] - starts[edge]
    is_level = (low[edge] <= points[point, 1]) & (points[point, 1] < high[edge])
    side = (along[:, 0] * offset[:, 1] - along[:, 1] * offset[:, 0]) * along[:, 1]
    inside = np.bincount(point[is_level & (side > 0)], minlength=len(points)) % 2 == 1
    share = ((offset * along).sum(axis=1) / (along**2).sum(axis=1).clip(1e-12)).clip(0, 1)
    inside[point[np.linalg.norm(offset - share[:, None] * along, axis=1) < _ON_LINE_MM]] = True
    return inside
