"""Find CT studies, choose a series of each, and read it as a volume in Hounsfield units.

`reading` turns DICOM files into series and pixels. `selection` and `volume_files` build on it.
The modules `finding`, `volume` and `writing` put the three together as the public functions.
"""

from mmrnet.dicom.finding import find_studies, find_study, iter_studies
from mmrnet.dicom.reading.series import Series
from mmrnet.dicom.reading.studies import Study
from mmrnet.dicom.selection.choice import Choice, choose_series
from mmrnet.dicom.selection.rules import SelectionRules
from mmrnet.dicom.volume import Volume, read_ct
from mmrnet.dicom.writing import write_nifti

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
