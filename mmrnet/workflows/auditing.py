"""Gathering what a run's audit looks at."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mmrnet.stats.audit import acquisition_audit, clinical_audit
from mmrnet.workflows.preprocessing import COPY, SEEN, PreprocessedCohort

__all__ = ["audit"]

_ACQUISITION = {
    "scanner": "scanner",
    "thickness": "slice thickness",
    "phase": "contrast phase",
    "site": "site",
    "year": "year",
    "scan_length_mm": "scan length",
    "slices": "number of slices",
    "tiles": "number of tiles",
    "mpp": "scan resolution",
}
_SUMMED = ("slices", "tiles")


def audit(
    usable: PreprocessedCohort,
    probabilities: Mapping[tuple[str, str], float | None],
    clinical: Sequence[str],
) -> list[dict[str, Any]]:
    """Return the findings on every usable patient.

    `probabilities` are the test patients', by id and site. `clinical` are the baseline's columns.
    """
    rows = []
    for patient, cases in zip(usable.patients, usable.images, strict=True):
        facts = [case.details.facts for case in cases]
        cells = patient.rows[0].cells
        row: dict[str, Any] = {
            name: cells[name] for name in ("scanner", "thickness") if cells.get(name)
        }
        row.update(facts[0])
        row |= {
            name: sum(float(one.get(name, 0)) for one in facts) for name in _SUMMED if name in row
        }
        row |= {"site": patient.site, **({"year": patient.date.year} if patient.date else {})}
        rows.append({title: _text(row.get(name, "")) for name, title in _ACQUISITION.items()})
    scores = pd.Series(
        [probabilities.get((patient.id, patient.site)) for patient in usable.patients], dtype=float
    )
    labels = pd.Series([patient.label for patient in usable.patients])
    findings = acquisition_audit(labels, pd.DataFrame(rows), scores)
    if clinical:
        columns = pd.DataFrame([dict(patient.facts) for patient in usable.patients])[list(clinical)]
        findings.append(clinical_audit(labels, columns, scores))

    counts = Counter(one.kind for one in usable.excluded)
    copies = f"{counts[COPY]} patient(s) have the same images as another, and were left out."
    none = "No two patients have the same images."
    findings.append(
        {
            "check": "duplicates",
            "flagged": COPY in counts,
            "message": copies if COPY in counts else none,
        }
    )
    if SEEN in counts:
        message = (
            f"The model was made with the images of {counts[SEEN]} patient(s), who were left out."
        )
        findings.append({"check": "overlap with training", "flagged": True, "message": message})
    return findings


def _text(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) else str(value)
