"""Read one segment of a DICOM Segmentation: binary, fractional or a label map."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from pydicom import Dataset
from pydicom.pixels import pixel_array

from mmrnet.dicom.annotations.drawing import Drawing, Patch
from mmrnet.dicom.annotations.masks import Segment
from mmrnet.dicom.reading.header import Frame
from mmrnet.errors import ImageError


def segments(dataset: Dataset) -> list[Segment]:
    """Return the segments that have frames, or in a label map, pixels."""
    described = dataset.get("SegmentSequence", ())
    names = {one.get("SegmentNumber"): str(one.get("SegmentLabel") or "") for one in described}
    indices = range(int(dataset.get("NumberOfFrames") or 1))
    if _is_label_map(dataset):
        numbers = {int(value) for index in indices for value in np.unique(_pixels(dataset, index))}
        numbers.discard(dataset.get("PixelPaddingValue", 0))
    else:
        numbers = {_segment_of(dataset, index) for index in indices}
    return [Segment(number, names.get(number, "")) for number in sorted(numbers)]


def read_segment(dataset: Dataset, number: int, images: Mapping[str, Frame]) -> Drawing:
    """Return a segment. `images`, by their UIDs, supply the geometry that a frame lacks.

    A fractional segment marks the pixels that have at least half of its greatest value.
    """
    least = 1.0 if dataset.BitsAllocated == 1 else (dataset.get("MaximumFractionalValue") or 1) / 2
    patches, normals = [], []
    for index in range(int(dataset.get("NumberOfFrames") or 1)):
        if _is_label_map(dataset):
            marked = _pixels(dataset, index) == number
        elif _segment_of(dataset, index) == number:
            marked = _pixels(dataset, index) >= least
        else:
            continue
        if marked.any():
            origin, steps = _plane(dataset, index, images)
            rows, columns = (np.flatnonzero(marked.any(axis=axis))[[0, -1]] for axis in (1, 0))
            rim = [(x, y) for x in columns + np.r_[-1, 1] for y in rows + np.r_[-1, 1]]
            covers = partial(_covers, marked, origin, np.linalg.pinv(steps))
            patches.append(Patch(extent=origin + np.array(rim) @ steps, covers=covers))
            normals.append(np.cross(*steps) / np.linalg.norm(np.cross(*steps)))
    if not patches:
        raise ImageError(f"its segment {number} marks nothing")
    if not np.abs(np.array(normals) @ normals[0]).min() > 0.9999:
        raise ImageError("its frames do not lie on parallel planes")
    measure = partial(_value, dataset, 0, "PixelMeasuresSequence")
    step_mm = abs(measure("SpacingBetweenSlices") or measure("SliceThickness") or 0)
    return Drawing(normal=normals[0], patches=patches, step_mm=step_mm or None)


def _is_label_map(dataset: Dataset) -> bool:
    return bool(dataset.get("SegmentationType") == "LABELMAP")


def _value(dataset: Dataset, index: int, macro: str, keyword: str) -> Any:
    """Return an attribute of a frame, from wherever the file holds it, or None."""
    own = (dataset.get("PerFrameFunctionalGroupsSequence") or [])[index : index + 1]
    groups = [*own, *(dataset.get("SharedFunctionalGroupsSequence") or ())]
    items = [item for group in groups for item in group.get(macro) or ()]
    return next((item.get(keyword) for item in items if item.get(keyword)), None)


def _segment_of(dataset: Dataset, index: int) -> int:
    number = _value(dataset, index, "SegmentIdentificationSequence", "ReferencedSegmentNumber")
    described = [one.get("SegmentNumber") for one in dataset.get("SegmentSequence", ())]
    if not number and len(described) > 1:
        raise ImageError(f"its frame {index + 1} does not say which segment it shows")
    return int(number or next(iter(described), None) or 1)


def _pixels(dataset: Dataset, index: int) -> np.ndarray:
    if dataset.BitsAllocated != 1 or dataset["PixelData"].is_undefined_length:
        return pixel_array(dataset, index=index, raw=True)
    size = dataset.Rows * dataset.Columns
    start, bit = divmod(index * size, 8)  # A frame may begin in the middle of a byte.
    packed = np.frombuffer(dataset.PixelData, np.uint8, (bit + size + 7) // 8, start)
    return np.unpackbits(packed, bitorder="little")[bit:][:size].reshape(dataset.Rows, -1)


def _plane(dataset: Dataset, index: int, images: Mapping[str, Frame]) -> tuple[np.ndarray, ...]:
    """Return the place of a frame's first pixel, and the steps along a row and down a column."""
    value = partial(_value, dataset, index)
    position = value("PlanePositionSequence", "ImagePositionPatient")
    orientation = value("PlaneOrientationSequence", "ImageOrientationPatient")
    spacing = value("PixelMeasuresSequence", "PixelSpacing")
    for source in value("DerivationImageSequence", "SourceImageSequence") or ():
        image = images.get(source.get("ReferencedSOPInstanceUID"))
        if image and image.layout[:3] == (dataset.Rows, dataset.Columns, 1):
            position, spacing = position or image.position, spacing or image.spacing
            orientation = orientation or image.orientation
    if not (position and orientation and spacing):
        raise ImageError(f"its frame {index + 1} has no position, orientation or pixel spacing")
    steps = np.array(orientation, float).reshape(2, 3) * np.array(spacing, float)[::-1, None]
    return np.array(position, float), steps


def _covers(
    marked: np.ndarray, origin: np.ndarray, to_pixels: np.ndarray, places: np.ndarray
) -> np.ndarray:
    column, row = np.rint((places - origin) @ to_pixels).astype(int).T
    is_within = (row >= 0) & (row < marked.shape[0]) & (column >= 0) & (column < marked.shape[1])
    return is_within & marked[row * is_within, column * is_within]
