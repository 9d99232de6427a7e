"""Rows that are no patient's: the second row of a header, and a closing row of totals."""

import re
from collections import Counter
from itertools import zip_longest

from mmrnet.tables.columns import key
from mmrnet.tables.headers import ID, LABELS, matches
from mmrnet.tables.workbook import Rows

_TOTAL = re.compile(r"(grand)?total[se]?|totaal|(ins)?gesamt|summe|合计|总计|合計|итого")
_TOTAL_OR_NAME = re.compile(r"sum|suma|summa|somme")
_COUNT = re.compile(r"(n ?= ?)?[\d(].*", re.IGNORECASE)
_FIGURE = re.compile(r"[\W\d]*\d[\W\d]*")
# Lower headers that say nothing without the one above them.
_DEPENDENT = re.compile(
    r"status|result|method|value|date|type|score|id|no\.?|number|name|[(\[].*|\w+/\w+|[mc]m|years",
    re.IGNORECASE,
)
_PROTEIN = re.compile(r"mlh.?1|pms.?2|msh.?[26]", re.IGNORECASE)


def two_row_header(rows: Rows, top: int) -> tuple[int, list[str]] | None:
    """Return the lower row and the joined headers, if a header at or above `top` has two rows.

    A cell merged across columns has blanks to its right. One merged down has itself below it in
    a workbook, and a blank in a CSV file that was saved from one.
    """
    for number in rows:
        if number > top:
            break
        if number + 1 in rows and rows[number] != rows[number + 1]:
            pairs = list(zip_longest(rows[number], rows[number + 1], fillvalue=""))
            if _is_one_header(pairs, upper_is_spare=number + 1 == top):
                return number + 1, _joined(pairs)
    return None


def _is_one_header(pairs: list[tuple[str, str]], *, upper_is_spare: bool) -> bool:
    if any(_FIGURE.fullmatch(lower) for _, lower in pairs) or any(
        matches(upper, ID) and lower != upper and re.search(r"\d", lower) for upper, lower in pairs
    ):
        return False
    # Two filled cells, and to their right a lower cell with nothing above it.
    spans = [
        all(pair) and pair[0] != pair[1] and not right[0] and bool(right[1])
        for pair, right in zip(pairs, [*pairs[1:], ("", "")], strict=True)
    ]
    tall = [(upper, lower) for upper, lower in pairs if upper and lower in ("", upper)]
    if any(matches(upper, ID) and (lower or any(spans)) for upper, lower in tall):
        return True
    if any(spans) and tall and sum(spans) + len(tall) == sum(bool(upper) for upper, _ in pairs):
        return True
    return upper_is_spare and any(
        _names_label(upper) and _DEPENDENT.fullmatch(lower) for upper, lower in pairs[1:]
    )


def _joined(pairs: list[tuple[str, str]]) -> list[str]:
    counts = Counter(lower for _, lower in pairs)
    headers, above = [], ""
    for upper, lower in pairs:
        if not lower or lower == upper:
            headers.append(upper)
            above = ""
            continue
        above = upper or above
        is_detail = _names_label(above) and not (_PROTEIN.search(lower) or _names_label(lower))
        depends = is_detail or counts[lower] > 1 or _DEPENDENT.fullmatch(lower)
        headers.append(f"{above} {lower}".strip() if depends else lower)
    return headers


def _names_label(header: str) -> bool:
    return any(matches(header, meaning) for meaning in LABELS)


def is_total(headers: list[str], body: list[list[str]]) -> bool:
    """Tell whether the last row adds up the others. A patient may be called Sum."""
    *above, last = body
    (_, name), *others = [(column, cell) for column, cell in enumerate(last) if cell]
    if _TOTAL.fullmatch(key(name)):
        return all(_COUNT.fullmatch(cell) or not _recurs(cell, at, above) for at, cell in others)
    return bool(_TOTAL_OR_NAME.fullmatch(key(name))) and not any(
        not _COUNT.fullmatch(cell)
        or _recurs(cell, at, above)
        or any(matches(header, ID) for header in headers[at : at + 1])
        for at, cell in others
    )


def _recurs(cell: str, column: int, rows: list[list[str]]) -> bool:
    return any(row[column : column + 1] == [cell] for row in rows)
