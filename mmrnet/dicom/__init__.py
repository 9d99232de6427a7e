"""Find CT studies, choose a series of each, and read it as a volume in Hounsfield units."""

from mmrnet.dicom.reading.finding import find_studies, find_study, iter_studies
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.reading.studies import Study
from mmrnet.dicom.selection.choice import Choice, SelectionRules, choose_series
from mmrnet.dicom.volume import Volume, read_ct
from mmrnet.dicom.volume_files.writing import write_nifti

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
