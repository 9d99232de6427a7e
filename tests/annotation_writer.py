"""Write a mask [x, y, z] on generated slices as a DICOM SEG or RTSTRUCT, as other programs do."""

import cv2
import highdicom
import numpy as np
from dicom_writer import decimals, encode
from pydicom import Dataset, uid
from pydicom.sr.codedict import codes

# What highdicom needs of source images, beyond what `make_slices` gives.
STUDY_TAGS = {
    "FrameOfReferenceUID": "1.2.3.4",
    **dict.fromkeys(["PatientSex", "StudyID", "StudyTime", "AccessionNumber"], ""),
}


def item(**values):
    dataset = Dataset()
    dataset.update(values)
    return dataset


def seg(slices, masks, kind="BINARY", **options):
    """Return a SEG with a segment for each named mask."""
    described = [
        highdicom.seg.SegmentDescription(number, name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, name in enumerate(masks, 1)
    ]
    pixels = np.stack([mask.T for mask in masks.values()], axis=-1)
    identity = (uid.generate_uid(), 300, uid.generate_uid(), 1, "Example", "Viewer", "1", "1")
    return highdicom.seg.Segmentation(slices, pixels, kind, described, *identity, **options)


def rtstruct(slices, masks, *, through_centres=False):
    """Return contours along the edges of the marked pixels, or through the outermost of them."""
    first, zoom = slices[0], 1 if through_centres else 8
    steps = np.reshape(first.ImageOrientationPatient, (2, 3)) * np.c_[first.PixelSpacing[::-1]]

    def contours(mask):
        for one, plane in zip(slices, mask.T, strict=True):
            fine = np.kron(plane, np.ones((zoom, zoom))).astype(np.uint8)
            for line in cv2.findContours(fine, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)[0]:
                places = ((line[:, 0] + 0.5) / zoom - 0.5) @ steps + one.ImagePositionPatient
                values = decimals(places.round(2).ravel())
                yield item(ContourGeometricType="CLOSED_PLANAR", ContourData=values)

    series = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=first.SeriesInstanceUID)])
    space = item(FrameOfReferenceUID=first.FrameOfReferenceUID, RTReferencedStudySequence=[series])
    return item(
        SOPClassUID=uid.RTStructureSetStorage,
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        Modality="RTSTRUCT",
        PatientID=first.PatientID,
        StudyInstanceUID=first.StudyInstanceUID,
        ReferencedFrameOfReferenceSequence=[space],
        StructureSetROISequence=[
            item(ROINumber=n, ROIName=name) for n, name in enumerate(masks, 1)
        ],
        ROIContourSequence=[
            item(ReferencedROINumber=n, ContourSequence=list(contours(mask)))
            for n, mask in enumerate(masks.values(), 1)
        ],
    )


def written(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    if dataset.Modality == "SEG":
        dataset.save_as(path)
    else:
        path.write_bytes(encode(dataset))
    return str(path)
