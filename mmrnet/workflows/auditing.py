"""Runs the audit for shortcuts and duplicates on the patients of a run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mmrnet.model.modality import modality_named
from mmrnet.stats.audit import acquisition_audit, clinical_audit, finding
from mmrnet.tables.cohorts.exclusions import Kind
from mmrnet.workflows.preprocessing import PreprocessedCohort


def audit(
    modality: str,
    usable: PreprocessedCohort,
    probabilities: Mapping[tuple[str, str], float | None],
    clinical: Sequence[str],
) -> list[dict[str, Any]]:
    """Return the findings on every usable patient.

    `probabilities` are the test patients', by site and id. `clinical` are the baseline's columns.
    """
    facts, rows = modality_named(modality).acquisition_facts, []
    for patient, cases in zip(usable.patients, usable.images, strict=True):
        own = [case.details.facts for case in cases]
        row = {}
        for name, fact in facts.items():
            value = own[0].get(name, patient.rows[0].cells.get(name, ""))
            if fact.is_summed and name in own[0]:
                value = sum(float(one.get(name, 0)) for one in own)
            row[fact.title] = f"{value:g}" if isinstance(value, float) else str(value)
        rows.append(row | {"site": patient.site, "year": str(patient.date or "")[:4]})
    scores = pd.Series([probabilities.get(one.key) for one in usable.patients], dtype=float)
    labels = pd.Series([patient.label for patient in usable.patients])
    findings = acquisition_audit(labels, pd.DataFrame(rows), scores)
    if clinical:
        columns = pd.DataFrame([dict(patient.facts) for patient in usable.patients])[list(clinical)]
        findings.append(clinical_audit(labels, columns, scores))

    counts = Counter(one.kind for one in usable.excluded)
    copies, seen = counts[Kind.COPY_OF_PATIENT], counts[Kind.USED_FOR_MODEL]
    some = f"{copies} patient(s) have the same images as another, and were left out."
    none = "No two patients have the same images."
    findings.append(finding("duplicates", copies > 0, some if copies else none))
    if seen:
        message = f"The model was made with the images of {seen} patient(s), who were left out."
        findings.append(finding("overlap with training", True, message))
    return findings
