"""Where a person marked the tumour: a mask, a point, or both."""

from mmrnet.dicom.annotations.annotation import Annotation, annotation_files, read_annotation
from mmrnet.dicom.annotations.masks import Mask

__all__ = ["Annotation", "Mask", "annotation_files", "read_annotation"]
