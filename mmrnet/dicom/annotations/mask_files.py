"""Read a mask from a file of any format, and tell a label map from a scan by its voxels."""

import os
from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from mmrnet.dicom.annotations.dicom_masks import read_dicom_mask, source_of
from mmrnet.dicom.annotations.masks import Mask, Segment, choose_segment
from mmrnet.dicom.reading.files import VOLUME_ENDINGS, Source
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.reading.studies import Study
from mmrnet.dicom.volume_files.formats import as_image_error, open_volume_file
from mmrnet.errors import AnnotationError, ImageError

_FEW_LABELS = 16


def read_mask(
    path: str | os.PathLike[str],
    segment: str | int | None,
    affine: np.ndarray,
    series: Sequence[Series] = (),
) -> Mask:
    """Read the only segment of a file, or the one with this number or name.

    A SEG or RTSTRUCT has no grid of voxels, so it is given that of the scan with this `affine`.
    The `series` of the scan's study supply what it does not say of its slices.

    Raises
    ------
    AnnotationError
        If the file is not a mask, has no geometry, or has several segments and none is named.
    """
    source = source_of(Path(path))
    if not Path(source.path).is_file():
        fault = "is a folder" if Path(path).is_dir() else "does not exist"
        raise AnnotationError(
            f"The mask {path} {fault}. Give a NIfTI, NRRD, MHA, DICOM SEG or RTSTRUCT file."
        )
    try:
        with as_image_error():
            if source.name.lower().endswith(VOLUME_ENDINGS):
                return _read_label_map(source, segment)
            return read_dicom_mask(source, segment, affine, series)
    except AnnotationError:
        raise
    except ImageError as error:
        raise AnnotationError(
            f"{path} cannot be used as a mask: {error}. "
            "Export the tumour's outline again, with the scan's geometry."
        ) from error


def _read_label_map(source: Source, segment: str | int | None) -> Mask:
    opened = open_volume_file(source)
    if opened.geometry_fault:
        raise ImageError(opened.geometry_fault)
    values = opened.load(opened.shape[2])
    labels = _labels(values)
    segments = _slicer_segments(opened.fields)
    if any(layer >= opened.layers for layer, _ in segments.values()):
        raise ImageError("it lists segments that it does not hold")
    if not segments and opened.layers > 1:
        raise ImageError("its voxels are colours or vectors, not labels")
    # A program that knows nothing of Slicer's fields may have copied them and changed the labels.
    if opened.layers == 1 and not {*labels} <= {label for _, label in segments.values()}:
        segments = {Segment(round(label)): (0, label) for label in labels}
    layer, label = segments[choose_segment(list(segments), segment, str(source))]
    return Mask(marked=(values[..., layer] == label).T, affine=opened.affine, source=str(source))


def is_mask(study: Study) -> bool:
    """Tell whether a study is really a volume file of labels. A damaged file is not one."""
    if not (study.member or study.path.name).lower().endswith(VOLUME_ENDINGS):
        return False
    try:
        with as_image_error():
            opened = open_volume_file(Source(str(study.path), study.member))
            values = opened.load(1)  # One slice settles it for nearly every scan.
            _labels(values[len(values) // 2 :][:1])
            values = values if len(values) == opened.shape[2] else opened.load(opened.shape[2])
            _labels(values)
            return not (values < 0).any()
    except ImageError:
        return False


def _labels(values: np.ndarray) -> list[float]:
    """Return the labels of voxels [z, y, x, layer], or raise `ImageError` if they are an image.

    The background is 0 or NaN. Around a single label it may also be one negative value.
    """
    levels = np.unique(np.concatenate([np.unique(plane[plane != 0]) for plane in values]))
    labels = levels[levels > 0]
    span = f"its values run from {np.nanmin(values):g} to {np.nanmax(values):g}"
    if (levels < 0).sum() > (len(labels) == 1) or (len(labels) > _FEW_LABELS and _is_noisy(values)):
        raise ImageError(f"{span}, so it is an image")
    if len(labels) > 1 and (np.abs(labels - np.rint(labels)).max() > 0.01 or labels[0] < 0.5):
        raise ImageError(f"{span} in fractions, so it is an image or a map of probabilities")
    return labels.tolist()


def _is_noisy(values: np.ndarray) -> bool:
    """Tell whether neighbouring voxels often differ, as they do not within labelled regions."""
    left, right = values[:, :, :-1], values[:, :, 1:]
    both = (left > 0) & (right > 0)
    return bool(np.count_nonzero(both & (left != right)) > np.count_nonzero(both) / 3)


def _slicer_segments(fields: Mapping[str, str]) -> dict[Segment, tuple[int, float]]:
    """Return the layer and label of each segment that a `.seg.nrrd` header lists.

    Segments that overlap lie in separate layers. Before Slicer 4.11 each had a layer of its own.
    """
    listed = list(takewhile(lambda n: f"Segment{n}_ID" in fields, count()))
    labels = [int(fields.get(f"Segment{n}_LabelValue", 1)) for n in listed]
    numbers = labels if len(set(labels)) == len(labels) else [n + 1 for n in listed]
    return {
        Segment(numbers[n], fields.get(f"Segment{n}_Name", "")): (
            int(fields.get(f"Segment{n}_Layer", n)),
            labels[n],
        )
        for n in listed
    }
