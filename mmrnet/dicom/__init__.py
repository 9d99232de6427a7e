"""Find CT studies, choose a series of each, and read it as a volume in Hounsfield units."""

from mmrnet.dicom.finding import find_studies, find_study, iter_studies
from mmrnet.dicom.nifti import write_nifti
from mmrnet.dicom.selection import Choice, SelectionRules, choose_series
from mmrnet.dicom.series import Series
from mmrnet.dicom.studies import Study
from mmrnet.dicom.volume import Volume, read_ct

__all__ = [
    "Choice",
    "SelectionRules",
    "Series",
    "Study",
    "Volume",
    "choose_series",
    "find_studies",
    "find_study",
    "iter_studies",
    "read_ct",
    "write_nifti",
]
