"""A table that gives each patient's subtype."""

from pathlib import Path

from mmrnet.tables.cohorts.predictions import id_column
from mmrnet.tables.columns import find_column, level_key
from mmrnet.tables.reading import read_table
from mmrnet.tables.values import parse_ids


def read_subtypes(path: Path | str, column: str) -> dict[str, str]:
    """Return `column` for each id of a table. An id whose rows disagree is left out."""
    table = read_table(path, expect=["patient_id", column])
    ids = parse_ids(table[id_column(table) or find_column(table, "patient_id")])
    levels = table[find_column(table, column)].map(level_key)
    known = (ids != "") & (levels != "")
    by_id = levels[known].groupby(ids[known])
    return by_id.first()[by_id.nunique() == 1].to_dict()
