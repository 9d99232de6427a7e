"""What the barcode in a TCGA file's name says."""

import re
from dataclasses import dataclass
from enum import StrEnum

_BARCODE = re.compile(
    r"(?<![A-Z0-9])(?P<patient>TCGA-(?P<site>[A-Z0-9]{2})-[A-Z0-9]{4})(?![A-Z0-9])"
    r"(-(?P<sample>\d\d)[A-Z]?(-\d\d[A-Z]?-(?P<section>[A-Z]{2}))?)?"
)
_FROZEN_SECTIONS = ("TS", "MS", "BS")
_FIRST_NORMAL_SAMPLE = 10


class NonDiagnostic(StrEnum):
    """What a slide is, if it is not a diagnostic slide of a tumour."""

    FROZEN = "a frozen section"
    NORMAL = "normal tissue"


@dataclass(frozen=True, kw_only=True)
class Barcode:
    """The patient, the tissue source site and the kind of sample."""

    patient_id: str = ""
    site: str = ""
    non_diagnostic: NonDiagnostic | None = None


def barcode_in(name: str) -> Barcode:
    """Read the barcode in a name. Without one, every field is empty.

    Examples
    --------
    >>> barcode_in("TCGA-A6-2671-01A-01-TS1.svs").non_diagnostic.name
    'FROZEN'
    """
    found = _BARCODE.search(name.upper())
    if not found:
        return Barcode()
    non_diagnostic = NonDiagnostic.FROZEN if found["section"] in _FROZEN_SECTIONS else None
    if int(found["sample"] or 0) >= _FIRST_NORMAL_SAMPLE:
        non_diagnostic = NonDiagnostic.NORMAL
    return Barcode(patient_id=found["patient"], site=found["site"], non_diagnostic=non_diagnostic)
