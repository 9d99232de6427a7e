"""Which of a spreadsheet's columns go into a cohort table, and under what names."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import pandas as pd

from mmrnet.tables import headers
from mmrnet.tables.cohorts.privacy import REASONS, Identifier, identifying_columns
from mmrnet.tables.cohorts.rows import RESERVED
from mmrnet.tables.columns import find_column, key, plain_header

_MAX_AGE_YEARS = 120
_FACTS = {
    "sex": headers.SEX,
    "age": headers.AGE,
    "thickness": headers.THICKNESS,
    "scanner": headers.SCANNER,
}
_SEXES = {
    **dict.fromkeys(("m", "male", "man", "männlich", "男"), "M"),
    **dict.fromkeys(("f", "female", "woman", "w", "weiblich", "女"), "F"),
}


def usual_sex(text: str) -> str:
    """Return M or F for a word that means one of them, and other text as it is."""
    return _SEXES.get(text.strip().casefold(), text)


@dataclass(frozen=True, kw_only=True)
class ClinicalColumns:
    """`names` maps each header that is kept to its name in the cohort table.

    `coded` are facts, such as sex as 1/2, whose gaps the images cannot fill in the same terms.
    `dropped` are the columns that could identify a patient, each with the code of its reason.
    """

    names: Mapping[str, str]
    coded: frozenset[str]
    dropped: Mapping[str, Identifier]
    notes: tuple[str, ...]

    def merged(self, cells: Mapping[str, str], facts: Mapping[str, str]) -> dict[str, str]:
        """Join a row's cells to what the images say. The table knows the patient best."""
        own = {name: cells[header] for header, name in self.names.items()}
        if "sex" in own:
            own["sex"] = usual_sex(own["sex"])
        joined = {**facts, **own}
        for name in facts.keys() & own.keys() - self.coded:
            first, second = (own, facts) if name in ("sex", "age") else (facts, own)
            joined[name] = first[name] or second[name]
        return joined


def clinical_columns(
    table: pd.DataFrame,
    *,
    used: Collection[str | None],
    taken: Collection[str],
    patients: Iterable[object] | None = None,
    keep: Collection[str] = (),
) -> ClinicalColumns:
    """Keep all but the `used` columns and those that identify. None gets a name in `taken`.

    `patients` tells whose each row is. The columns in `keep` are kept whatever they hold.
    """
    kept = {find_column(table, name) for name in keep}
    dropped = {
        header: why
        for header, why in identifying_columns(table, patients).items()
        if header not in used and header not in kept
    }
    rest = [one for one in table.columns if one in kept or not (one in used or one in dropped)]
    names = {}
    for name, meaning in _FACTS.items():
        found = [one for one in headers.matching(rest, meaning) if _can_be(name, table[one])]
        if found:
            names[min(found, key=lambda header: key(header) != name)] = name
        # "Age at relapse" is another fact, but "gender" beside "sex" is not.
        rest = [one for one in rest if one in names or one not in found or name == "age"]
    reserved = {key(name) for name in (*RESERVED, *_FACTS, *taken)}
    clashing = [one for one in rest if one not in names and key(plain_header(one)) in reserved]
    for header in rest:
        name = header
        while header in clashing and name in table.columns:
            name = f"table_{name}"
        names.setdefault(header, name)

    notes = []
    if dropped:
        each = ", ".join(f"{header!r} ({REASONS[why]})" for header, why in dropped.items())
        notes.append(
            f"Not copied, because they may identify a patient: {each}. "
            "To copy one all the same, add --keep COLUMN."
        )
    if renamed := [one for one in names if key(one) != key(names[one])]:
        notes.append(f"Renamed: {', '.join(f'{one!r} to {names[one]!r}' for one in renamed)}.")
    sex = [cell for header in names if names[header] == "sex" for cell in table[header]]
    is_coded = any(sex) and not any(cell.casefold() in _SEXES for cell in sex)
    return ClinicalColumns(
        names=names, coded=frozenset(["sex"] * is_coded), dropped=dropped, notes=tuple(notes)
    )


def _can_be(name: str, column: pd.Series) -> bool:
    """TCGA gives `age_at_diagnosis` in days."""
    return name != "age" or not pd.to_numeric(column, errors="coerce").median() > _MAX_AGE_YEARS
