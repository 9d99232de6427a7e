"""Find the column that holds the label, or the four that it is derived from."""

import re
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.tables import headers
from mmrnet.tables.cohorts.ihc import PROTEINS, ihc_columns, is_panel, mmr_status, proteins_in
from mmrnet.tables.cohorts.labels import Classes, MappedLabels, is_msi_low, map_labels, value_key
from mmrnet.tables.columns import find_column, key
from mmrnet.tables.messages import listed, source_of

_MAX_LABEL_SPELLINGS = 20


def named_label_columns(table: pd.DataFrame, names: Sequence[str]) -> list[str]:
    """Return the headers that the user named: none, one, or those of the four stains."""
    found = list(dict.fromkeys(find_column(table, name) for name in names))
    if len(found) > 1 and not is_panel(found):
        raise TableError(
            f"{source_of(table)}: --label names {listed(found)}. Give it one column, or the four "
            f"columns of the stains for {', '.join(PROTEINS)}."
        )
    return found


def usual_label_columns(table: pd.DataFrame) -> list[str]:
    """Return the one column whose header names a label, or else those of the four stains.

    Values can only rule a column out.
    """

    def could_be(header: str) -> bool:
        values = set(table[header].tolist()) - {""}
        numbers = sum(bool(re.fullmatch(r"[\d.,<>-]+", value)) for value in values)
        # An eGFR of 85 is the kidneys' filtration rate.
        is_rate = numbers == len(values) and any(len(value.split(".")[0]) > 1 for value in values)
        return 0 < len(values) <= _MAX_LABEL_SPELLINGS and numbers <= 4 and not is_rate

    stains = ihc_columns(table.columns)
    rest = [header for header in table.columns if not proteins_in(header)]
    for meaning in headers.LABELS:
        named = headers.matching(rest, meaning)
        found = list(filter(could_be, named))
        if stains and not found:
            continue
        found = found or [one for one in named if not any(table[one])]
        if len(found) == 1:
            return found
        if named:
            raise TableError(
                f"{source_of(table)}: it is not clear that the label is in "
                f"{listed(found or named)}. Name one column with --label COLUMN."
            )
    if not stains:
        raise TableError(
            f"{source_of(table)} has no header that names a label, such as 'label', 'MMR' or "
            f"'MSI', nor one column for each of {', '.join(PROTEINS)}. "
            f"Give --label one of {listed(table.columns, limit=20)}."
        )
    return stains


def read_labels(
    cells: pd.DataFrame,
    positive: str | None,
    classes: Classes | None = None,
    *,
    exclude: Sequence[str] = (),
    target: str = "",
) -> MappedLabels:
    """Map one column of labels, or the MMR status that four columns of stains give.

    The labels in `exclude` count as none. The other arguments are those of `map_labels`.
    """
    texts, notes = cells.iloc[:, 0], tuple[str, ...]()
    if len(cells.columns) > 1:
        loss = None if key(positive or "") in ("dmmr", "pmmr") else positive
        texts, notes = mmr_status(cells, loss)
        positive = None if loss else positive
    unwanted, without_msi_low = set(map(value_key, exclude)), any(map(is_msi_low, exclude))
    is_excluded = texts.map(
        lambda text: value_key(text) in unwanted or (without_msi_low and is_msi_low(text))
    ).astype(bool)
    texts, header = texts.mask(is_excluded, ""), str(texts.name)
    mapped = map_labels(texts, header=header, positive=positive, classes=classes, target=target)
    return replace(mapped, notes=notes + mapped.notes, excluded=frozenset(texts.index[is_excluded]))
