"""Recognise the DICOM results that mmrnet wrote, so that they are not read as images."""

from pydicom.uid import (
    ComprehensiveSRStorage,
    KeyObjectSelectionDocumentStorage,
    SecondaryCaptureImageStorage,
    SegmentationStorage,
)

PRODUCT = "mmrnet"
RESULT_CLASSES = (
    ComprehensiveSRStorage,
    KeyObjectSelectionDocumentStorage,
    SecondaryCaptureImageStorage,
    SegmentationStorage,
)


def marks_own_result(sop_class: str, manufacturer: str) -> bool:
    return sop_class in RESULT_CLASSES and manufacturer == PRODUCT
