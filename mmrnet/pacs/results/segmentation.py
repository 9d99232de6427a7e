"""Where the tumour was taken to be, as a DICOM Segmentation on the images that were read."""

import copy
from importlib.metadata import version
from typing import Any

import numpy as np
from highdicom import UID, AlgorithmIdentificationSequence, seg
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import CTImageStorage
from pydicom.valuerep import format_number_as_ds

from mmrnet.dicom.annotations.masks import Mask
from mmrnet.dicom.reading.authorship import PRODUCT
from mmrnet.dicom.reading.geometry import LPS_TO_RAS, axes_of
from mmrnet.dicom.reading.header import Frame
from mmrnet.dicom.reading.series import Series
from mmrnet.errors import AnnotationError
from mmrnet.model.cases import Mark
from mmrnet.pacs.results.summary import RESEARCH_NOTICE

_ALGORITHM_TYPES = {"mask": "MANUAL", "point": "SEMIAUTOMATIC", "locator": "AUTOMATIC"}


def segmentation(
    mask: Mask, series: Series, origin: Dataset, *, mark: Mark = "locator", **identity: Any
) -> Dataset:
    """Return a binary SEG with a frame for each image from the first that is marked to the last.

    Parameters
    ----------
    origin
        The patient and study, from `read_study_attributes`.
    mark
        What showed where the tumour is.
    identity
        The UIDs, series number, times and authorship, as for the other objects of a result.

    Raises
    ------
    AnnotationError
        If the mask marks no pixel of the series.
    """
    mask = mask.cropped()
    axes = axes_of(series.frames)
    marked = np.flatnonzero([_on_frame(mask, frame, axes).any() for frame in series.frames])
    if not len(marked):
        raise AnnotationError(f"{mask.source} marks no pixel of {series}.")
    frames = series.frames[marked[0] : marked[-1] + 1]
    # All frames of a SEG have one pixel spacing, which the parts of a joined series may not.
    same_size = [frame._replace(spacing=frames[0].spacing) for frame in frames]
    shared = copy.deepcopy(origin)
    shared.PatientName = None  # highdicom logs a name that it finds odd.
    shared.SOPClassUID, shared.SeriesInstanceUID = CTImageStorage, UID()
    shared.FrameOfReferenceUID = series.frame_of_reference or UID()
    images = [_stand_in(frame, shared, series) for frame in same_size]
    tumour = seg.SegmentDescription(
        segment_number=1,
        segment_label="Tumour (research use only)",
        segmented_property_category=codes.SCT.MorphologicallyAbnormalStructure,
        segmented_property_type=codes.SCT.Neoplasm,
        algorithm_type=_ALGORITHM_TYPES[mark],
        algorithm_identification=AlgorithmIdentificationSequence(
            name=PRODUCT, family=codes.cid7162.ArtificialIntelligence, version=version(PRODUCT)
        )
        if mark != "mask"
        else None,
    )
    dataset = seg.Segmentation(
        source_images=images,
        pixel_array=np.array([_on_frame(mask, frame, axes) for frame in same_size]),
        segmentation_type="BINARY",
        segment_descriptions=[tumour],
        device_serial_number=PRODUCT,
        content_label="TUMOUR",
        omit_empty_frames=False,
        **identity,
    )
    dataset.PatientName = origin.PatientName
    dataset.ImageComments = RESEARCH_NOTICE
    sources = {image.SOPInstanceUID: frame for image, frame in zip(images, frames, strict=True)}
    _refer_to_sources(dataset, sources, series, origin.SOPClassUID)
    return dataset


def _on_frame(mask: Mask, frame: Frame, axes: np.ndarray) -> np.ndarray:
    """Return which pixels [row, column] of an image the mask marks."""
    affine = np.eye(4)
    affine[:3, :3] = axes.T * [*np.flip(frame.spacing or ()), 1]
    affine[:3, 3] = frame.position
    shape = (frame.layout.columns, frame.layout.rows, 1)
    return mask.resampled(shape, LPS_TO_RAS @ affine, nudge=-1)[..., 0].T


def _stand_in(frame: Frame, shared: Dataset, series: Series) -> Dataset:
    """Describe a frame as a file of its own, because highdicom takes one series with all UIDs."""
    image = copy.deepcopy(shared)
    image.SOPInstanceUID = UID()
    image.Rows, image.Columns = frame.layout[:2]
    for keyword, values in {
        "ImagePositionPatient": frame.position,
        "ImageOrientationPatient": series.frames[0].orientation,
        "PixelSpacing": frame.spacing,
        "SliceThickness": [series.thickness_mm or series.step_mm or 1.0],
    }.items():
        setattr(image, keyword, [format_number_as_ds(float(value)) for value in values or ()])
    return image


def _refer_to_sources(
    dataset: Dataset, sources: dict[str, Frame], series: Series, sop_class: str
) -> None:
    """Put the real images in place of their stand-ins. Files without UIDs cannot be referred to."""
    series_of = {
        frame.sop_uid: part.uid for part in series.parts or (series,) for frame in part.frames
    }
    has_uids = all(map(all, series_of.items()))
    first = next(iter(sources.values()))
    for group in dataset.PerFrameFunctionalGroupsSequence:
        item = group.DerivationImageSequence[0].SourceImageSequence[0]
        frame = sources[item.ReferencedSOPInstanceUID]
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class, frame.sop_uid
        item.SpatialLocationsPreserved = "YES" if frame.spacing == first.spacing else "NO"
        if frame.layout.frames > 1:
            item.ReferencedFrameNumber = frame.number + 1
        if not has_uids:
            del group.DerivationImageSequence
    del dataset.SourceImageSequence, dataset.ReferencedSeriesSequence
    used = dict.fromkeys(frame.sop_uid for frame in sources.values() if has_uids)
    for series_uid in dict.fromkeys(map(series_of.get, used)):
        listed = Dataset()
        listed.SeriesInstanceUID, listed.ReferencedInstanceSequence = series_uid, []
        for uid in used:
            if series_of[uid] == series_uid:
                item = Dataset()
                item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class, uid
                listed.ReferencedInstanceSequence.append(item)
        dataset.setdefault("ReferencedSeriesSequence", []).value.append(listed)
