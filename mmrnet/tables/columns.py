"""Find columns by their headers, however those are spelled."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.tables.messages import listed, source_of

_POSITION = re.compile(r" \(column \d+\)$")
_UNIT = re.compile(r"\(.*\)|\[.*\]")
# The site, then the six subgroups of the CT paper.
_SUBGROUP = re.compile(
    r"site"
    r"|(ct)?(slice|section|layer|image)?thickness(ofct)?(images?)?(mm)?"
    r"|(ajcc)?(c|p|yp|clinical|pathologic|pathological)?(stage[tn]|[tn](stage|staging|category)?)"
    r"|(patients?)?(sex|gender)"
    r"|(tumou?r)?(longest|largest|max|maximum|maximal)?(tumou?r)?diameter(oftumou?r)?(mm|cm)?"
    r"|tumou?rsize(mm|cm)?"
    r"|(primary)?((tumou?r)?location(oftumou?r)?|tumou?rsite)"
)


def words(text: str) -> list[str]:
    """Split text into lower-case runs of letters and digits."""
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).casefold())


def key(text: str) -> str:
    """Reduce a name to what its spellings share.

    Examples
    --------
    >>> key(" Patient ID") == key("patient_id") == key("PatientID")
    True
    """
    return "".join(words(text)) or text.strip()


def level_key(text: str) -> str:
    """Reduce a category to what its spellings share. Signs count: `HER2+` is not `HER2-`."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def distinct_headers(headers: Sequence[str]) -> list[str]:
    """Tidy the headers, and tell blank and repeated ones apart by their position."""
    names = [" ".join(header.split()) for header in headers]
    counts = Counter(names)
    return [
        name if name and counts[name] == 1 else f"{name or 'unnamed'} (column {position})"
        for position, name in enumerate(names, start=1)
    ]


def plain_header(header: str) -> str:
    """Return a header without the position that `distinct_headers` may have added."""
    return _POSITION.sub("", header)


def optional_column(table: pd.DataFrame, name: str) -> str | None:
    """Return the header that spells `name`, ignoring case, spaces and punctuation, or None.

    Raises
    ------
    TableError
        If several columns spell it and their cells differ.
    """
    found = [
        header for header in table.columns if key(name) in (key(header), key(plain_header(header)))
    ]
    if any(not table[header].equals(table[found[0]]) for header in found[1:]):
        raise TableError(
            f"{source_of(table)} has several columns for {name!r}: {listed(found)}. "
            "Rename or delete all but one."
        )
    return found[0] if found else None


def find_column(table: pd.DataFrame, name: str) -> str:
    """Return the header that spells `name`, as `optional_column` does; none is a `TableError`."""
    header = optional_column(table, name)
    if header is None:
        raise TableError(
            f"{source_of(table)} has no column {name!r}; its headers are "
            f"{listed(table.columns, limit=20)}. Add the column or rename one of these."
        )
    return header


def cells_of(table: pd.DataFrame, header: str | None) -> pd.Series:
    """Return a column, or blank cells if there is no header."""
    return table[header] if header else pd.Series("", table.index, dtype=str)


def default_subgroups(columns: Iterable[str]) -> list[str]:
    """Pick the columns for site, slice thickness, T and N stage, sex, diameter and location.

    Examples
    --------
    >>> default_subgroups(["Name", "cT stage", "Gender", "age", "Longest diameter (cm)"])
    ['cT stage', 'Gender', 'Longest diameter (cm)']
    """
    return [column for column in columns if _SUBGROUP.fullmatch(key(_UNIT.sub("", column)))]
