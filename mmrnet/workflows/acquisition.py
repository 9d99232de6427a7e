"""What a report says of a run's images: how they were acquired, and hashes to know them by."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mmrnet.stats.characteristics import in_groups
from mmrnet.stats.subgroups import MAX_NUMBERED_LEVELS, MISSING
from mmrnet.storage import digest
from mmrnet.tables import TRAIN
from mmrnet.workflows.preprocessing import PreprocessedCohort

LEVELS_LISTED = 12
HASH_DIGITS = 12


def acquisition(
    usable: PreprocessedCohort, cohorts: Sequence[str], headings: Mapping[str, str]
) -> dict[str, Any]:
    """Describe the facts named in `headings`, in all cases and in those of each patient's cohort.

    Where the images do not give a fact, the cohort table's column of that name does.
    """
    cases = [
        (cohort, {**row.cells, **case.details.facts})
        for cohort, images, rows in zip(cohorts, usable.images, usable.rows, strict=True)
        for case, row in zip(images, rows, strict=True)
        if cohort
    ]
    groups = pd.Series([cohort for cohort, _ in cases])
    names = sorted(groups.unique(), key=lambda name: name != TRAIN)
    members = [groups != "", *(groups == name for name in names)]
    columns = {
        heading: pd.Series([facts.get(name) or None for _, facts in cases], dtype=object)
        for name, heading in headings.items()
    }
    known = {heading: values for heading, values in columns.items() if values.notna().any()}
    return {
        "cohorts": names,
        "n": [int(own.sum()) for own in members],
        "columns": {name: in_groups(_typed(values), members) for name, values in known.items()},
        "unknown": [heading for heading in columns if heading not in known],
    }


def _typed(values: pd.Series) -> pd.Series:
    """Return many different numbers as they are, and anything else as its commonest levels."""
    numbers = pd.to_numeric(values, errors="coerce")
    if numbers.count() == values.count():
        values = numbers.map(lambda number: f"{float(f'{number:.3g}'):g}", na_action="ignore")
        if values.nunique() > MAX_NUMBERED_LEVELS:
            return numbers
        levels = sorted(values.dropna().unique(), key=float)
    else:
        values = values.map(str, na_action="ignore")
        levels = values.value_counts().index[:LEVELS_LISTED].tolist()
    values = values.where(values.isin(levels) | values.isna(), "(other)").fillna(MISSING)
    return values.astype(pd.CategoricalDtype([*dict.fromkeys([*levels, "(other)", MISSING])]))


def image_hashes(usable: PreprocessedCohort) -> dict[tuple[str, str], str]:
    """Return, by site and id, short hashes of each patient's pixels and study UIDs.

    One that several patients have, such as that of an anonymiser's constant UID, is left out.
    """
    marks = [
        {mark for case in own for mark in (*case.fingerprints, *case.details.signature.uids)}
        for own in usable.images
    ]
    counts = Counter(mark for own in marks for mark in own)
    return {
        patient.key: " ".join(sorted(f"h{digest(m)[:HASH_DIGITS]}" for m in own if counts[m] == 1))
        for patient, own in zip(usable.patients, marks, strict=True)
    }
