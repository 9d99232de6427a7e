"""Read what a case's options `mask`, `point` and `segment` say about its tumour."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmrnet.dicom.annotations.dicom_masks import source_of
from mmrnet.dicom.annotations.identity import check_origin
from mmrnet.dicom.annotations.markups import is_markups, read_markups
from mmrnet.dicom.annotations.mask_files import read_mask
from mmrnet.dicom.annotations.masks import Mask
from mmrnet.dicom.annotations.points import check_point, read_point
from mmrnet.dicom.reading.studies import Study
from mmrnet.dicom.volume import Volume


@dataclass(frozen=True, kw_only=True, eq=False)
class Annotation:
    """A mask of the tumour, a point [x, y, z] in it, or both."""

    mask: Mask | None = None
    point_ras_mm: np.ndarray | None = None


def read_annotation(options: Mapping[str, str], study: Study, volume: Volume) -> Annotation | None:
    """Return the annotation of the volume that was read from a study, or None if it has none.

    The point is checked against the volume here, and the mask by its `on_scan`.

    Raises
    ------
    AnnotationError
        If it cannot be read, belongs to other images, or leaves the choice of segment open.
    """
    path, text, segment = (options.get(name) for name in ("mask", "point", "segment"))
    if not path and not text:
        return None
    mask = point = None
    if path:
        mask = read_mask(path, segment, volume.affine, study.series)
        check_origin(path, mask.origin, study, volume)
    if text:
        if is_markups(text):
            point = read_markups(Path(text), segment, has_mask=bool(mask))
        else:
            point = read_point(text, study, volume)
        check_point(point, volume, text)
    return Annotation(mask=mask, point_ras_mm=point)


def annotation_files(options: Mapping[str, str]) -> list[Path]:
    """Return the files that `read_annotation` reads, for a cache key."""
    mask, point = options.get("mask", ""), options.get("point", "")
    files = [source_of(Path(mask)).path] if mask else []
    return [Path(file) for file in (*files, *filter(is_markups, [point]))]
