"""Open a DICOM SEG or RTSTRUCT, and read a mask from it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from pydicom import Dataset, dcmread

from mmrnet.dicom.annotations import rtstruct, seg
from mmrnet.dicom.annotations.identity import origin_of
from mmrnet.dicom.annotations.masks import Mask, Segment, choose_segment
from mmrnet.dicom.reading.elements import looks_like_dicom
from mmrnet.dicom.reading.files import Source
from mmrnet.dicom.reading.series import Series
from mmrnet.errors import ImageError

MODALITIES = ("SEG", "RTSTRUCT")


def source_of(path: Path) -> Source:
    """Return the file at a path that may lead into a zip, as `export.zip/RS.dcm` does."""
    archive = next((parent for parent in path.parents if parent.is_file()), None)
    return (
        Source(str(archive), path.relative_to(archive).as_posix()) if archive else Source(str(path))
    )


def open_dicom_mask(source: Source) -> tuple[Dataset, list[Segment]]:
    """Return a SEG or RTSTRUCT with its segments. Any other file is an `ImageError`."""
    with source.open() as stream:
        if not looks_like_dicom(stream.read(1024)):
            raise ImageError("it is not a NIfTI, NRRD, MHA, DICOM SEG or RTSTRUCT file")
        stream.seek(0)
        dataset = dcmread(stream, force=True)
        if dataset.get("Modality") not in MODALITIES:
            raise ImageError(f"its modality is {dataset.get('Modality')}, not SEG or RTSTRUCT")
        return dataset, (seg.segments if dataset.Modality == "SEG" else rtstruct.regions)(dataset)


def read_dicom_mask(
    source: Source, wanted: str | int | None, affine: np.ndarray, series: Sequence[Series]
) -> Mask:
    """Return a segment on the grid of the scan that has this affine."""
    dataset, segments = open_dicom_mask(source)
    number = choose_segment(segments, wanted, str(source)).number
    if dataset.Modality == "SEG":
        images = {frame.sop_uid: frame for one in series for frame in one.frames}
        drawing = seg.read_segment(dataset, number, images)
    else:
        drawing = rtstruct.read_region(dataset, number)
    marked, affine = drawing.on_grid(affine, series)
    return Mask(marked=marked, affine=affine, source=str(source), origin=origin_of(dataset, number))
