"""What the barcode in a TCGA file's name says."""

import re
from dataclasses import dataclass

__all__ = ["Barcode", "barcode_in"]

_BARCODE = re.compile(
    r"(?<![A-Z0-9])(?P<patient>TCGA-(?P<site>[A-Z0-9]{2})-[A-Z0-9]{4})(?![A-Z0-9])"
    r"(-(?P<sample>\d\d)[A-Z]?(-\d\d[A-Z]?-(?P<section>[A-Z]{2}))?)?"
)
_FROZEN_SECTIONS = ("TS", "MS", "BS")
_FIRST_NORMAL_SAMPLE = 10
NORMAL = "normal tissue"


@dataclass(frozen=True, kw_only=True)
class Barcode:
    """`unsuitable` says what the slide is, if it is not a diagnostic slide of a tumour."""

    patient_id: str = ""
    site: str = ""
    unsuitable: str = ""


def barcode_in(name: str) -> Barcode:
    """Read the barcode in a name. Without one, every field is empty.

    Examples
    --------
    >>> barcode_in("TCGA-A6-2671-01A-01-TS1.svs")
    Barcode(patient_id='TCGA-A6-2671', site='A6', unsuitable='a frozen section')
    """
    found = _BARCODE.search(name.upper())
    if not found:
        return Barcode()
    unsuitable = "a frozen section" if found["section"] in _FROZEN_SECTIONS else ""
    if int(found["sample"] or 0) >= _FIRST_NORMAL_SAMPLE:
        unsuitable = NORMAL
    return Barcode(patient_id=found["patient"], site=found["site"], unsuitable=unsuitable)
