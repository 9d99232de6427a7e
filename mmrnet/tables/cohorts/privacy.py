"""Which columns could identify a patient, judged by their headers and by their values.

No list of headers covers every language. What gives a name or a number away in any of them is
that hardly two patients share it. In a small table that is also true of stages and locations, so
cells and headers that are plainly clinical are recognised first.
"""

import datetime
import re
import statistics
from collections.abc import Iterable, Sequence
from enum import StrEnum

import pandas as pd

from mmrnet.tables import headers
from mmrnet.tables.columns import words
from mmrnet.tables.values import NUMBER_LIKE, date_readings

NEARLY_UNIQUE = 0.7
"""Different values for each patient, from which a column singles patients out."""
# Given names repeat in a large table, but they still outnumber the levels of any category.
FEW_CATEGORIES = 12
MANY_CATEGORIES = 60
LONG_NUMBER_DIGITS = 5
# Dates are taken for births if they are this much older than today, or than the table's others.
BIRTH_YEARS_AGO = 25
BIRTH_YEARS_BEFORE_EVENTS = 12
FIRST_YEAR_OF_CT = 1975
_DATES_SAMPLED = 50

BLOOD_PRESSURE = r"(1\d|2[0-4]|[89])\d/([4-9]|1[0-3])\d"
_UNIT = r"mm|cm|ml|cc|kg|g|gy|y|yrs?|years?|months?|days?|[a-zμµ]{1,4}/[a-zμµ]{1,3}"
_AMOUNT = rf"{NUMBER_LIKE} ?({_UNIT})?"
_CLINICAL_CELL = re.compile(
    rf"{_AMOUNT}( ?[x×*] ?{_AMOUNT})*|\d\d? ?[/–-] ?\d\d?|{BLOOD_PRESSURE}|[a-z]|\d?[+-]+"
    r"|(stage |stadium |grade |g)?([0-4]|i{1,3}|iv) ?([a-c]\d?)?"
    r"|([yr]?[cp]?(pn|[tnmglvr]) ?([0-4x]|is)[a-d]?(-[0-4])?( ?\(\d\d?/\d\d?\))?[ ,;]*)+"
    r"|[cd]\d\d\.\d|[89]\d{3}/[0-3]|[a-z]\d{2,3}[a-z*]|p\.[a-z]{1,3}\d+[a-z*_]\S*"
    r"|yes|no|true|false|none|other|unknown|n\.?d\.?|not \w+|pos(itive)?|neg(ative)?|equivocal"
    r"|lost|loss|intact|retained|[dp]mmr|ms[is](.?[hl])?|wt|wild.?type|mut(ant|ated)?"
    r"|low|high|moderate|poor|well|present|absent|normal|never|former|current|alive|dead",
    re.IGNORECASE,
)
_INTEGER = re.compile(r"(\d+)(\.0)?|\d[.,]\d{4,}E\+\d\d|\d{1,3}(\.\d{3}){2,}")


class Identifier(StrEnum):
    """Why a column could identify a patient."""

    HEADER = "header"
    BIRTH_DATE = "birth_date"
    NUMBER = "number"
    TEXT = "text"


REASONS = {
    Identifier.HEADER: "its header names personal data",
    Identifier.BIRTH_DATE: "its dates look like dates of birth",
    Identifier.NUMBER: "it holds long numbers that few patients share",
    Identifier.TEXT: "it holds text that few patients share",
}


def identifying_columns(
    table: pd.DataFrame, patients: Iterable[object] | None = None
) -> dict[str, Identifier]:
    """Return the columns that could identify a patient, and why.

    `patients` tells, for each row, whose it is. Without it, each row is another patient's.

    Examples
    --------
    >>> table = pd.DataFrame({"Potilas": ["Aaa B", "Ccc D", "Eee F"], "CEA": ["<0.5", "3", "12"]})
    >>> list(identifying_columns(table))
    ['Potilas']
    """
    owners = list(range(len(table)) if patients is None else patients)
    cells = {
        header: [cell for _, cell in dict.fromkeys(zip(owners, own.tolist(), strict=True)) if cell]
        for header, own in table.items()
    }
    years = {header: year for header in table if (year := _usual_year(header, cells[header]))}
    latest = max(years.values(), default=0)
    found = {}
    for header in table:
        if headers.matches(header, headers.PRIVATE):
            found[header] = Identifier.HEADER
        elif header in years:
            if _are_births(header, years[header], latest):
                found[header] = Identifier.BIRTH_DATE
        elif _are_serial_numbers(header, cells[header]):
            found[header] = Identifier.NUMBER
        elif _is_personal_text(header, cells[header]):
            found[header] = Identifier.TEXT
    return found


def _usual_year(header: str, cells: Sequence[str]) -> int | None:
    """Return the median year of a column of dates, and None for any other column."""
    sample = [cell for cell in dict.fromkeys(cells) if re.search(r"\d", cell)][:_DATES_SAMPLED]
    dates = [next(iter(found.values())) for found in map(date_readings, sample) if found]
    if len(dates) <= 0.8 * len(sample):
        return None
    # A year of two digits, such as 50, is read as one that is still to come.
    this_year = datetime.date.today().year
    year = statistics.median_low(one.year - 100 * (one.year > this_year + 1) for one in dates)
    # 20210304 may as well be the number of a specimen.
    is_number = all(map(str.isdigit, sample)) and not headers.matches(header, headers.EVENT)
    return None if is_number and year > this_year - BIRTH_YEARS_AGO else year


def _are_births(header: str, year: int, latest: int) -> bool:
    if headers.matches(header, headers.EVENT):
        return year < FIRST_YEAR_OF_CT
    long_ago = datetime.date.today().year - BIRTH_YEARS_AGO
    return year <= max(long_ago, latest - BIRTH_YEARS_BEFORE_EVENTS)


def _are_serial_numbers(header: str, cells: Sequence[str]) -> bool:
    numbers = [found[1] or found[0] for found in map(_INTEGER.fullmatch, cells) if found]
    # Counts of cells are given in round hundreds, and numbers that are issued in turn are not.
    is_round = len(numbers) > 2 and all(one.endswith("00") for one in numbers)
    if not numbers or is_round or headers.matches(header, headers.MEASUREMENT):
        return False
    least = 3 if headers.matches(header, headers.NUMBERED) else LONG_NUMBER_DIGITS
    long = [one for one in numbers if len(one) >= least or (len(one) > 2 and one[0] == "0")]
    return 2 * len(set(long)) > len(set(cells)) and _single_out(long)


def _is_personal_text(header: str, cells: Sequence[str]) -> bool:
    clinical = {cell for cell in set(cells) if _is_clinical(header, cell)}
    others = [cell for cell in cells if cell not in clinical]
    distinct = set(others)
    if len(distinct) > MANY_CATEGORIES:
        return True
    if headers.matches(header, headers.CLINICAL) or headers.holds_organs(distinct):
        # Under "Histology" stand words for the tumour, but also a report or its number.
        others = [one for one in others if re.search(r"\d{3}|\d\W\d", one) or len(words(one)) > 6]
        distinct = set(others)
    if len(distinct) < 3:  # One or two plain words are more likely categories than names.
        others = [one for one in others if len(words(one)) > 1 or re.search(r"\d{3}", one)]
        return len(distinct) > len(clinical) and _single_out(others)
    return len(distinct) >= min(len(clinical), FEW_CATEGORIES) and _single_out(others)


def _is_clinical(header: str, cell: str) -> bool:
    if headers.matches(header, headers.MEASUREMENT) and re.match(r"\W*\d", cell):
        return True
    # Digits in several groups, such as 756.1234.5678.97, are no amount.
    return bool(_CLINICAL_CELL.fullmatch(cell)) and cell.count(".") <= 2 + cell.count("x")


def _single_out(cells: Sequence[str]) -> bool:
    distinct = len(set(cells))
    share = 0.25 if distinct > FEW_CATEGORIES else NEARLY_UNIQUE
    return distinct > MANY_CATEGORIES or distinct >= share * len(cells) > 0
