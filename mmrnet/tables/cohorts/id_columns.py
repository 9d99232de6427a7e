"""Find the columns of a hospital's spreadsheet that match the images and name the site."""

import re
from collections.abc import Collection, Sequence

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.tables import headers
from mmrnet.tables.cohorts.identifiers import (
    IdIndex,
    IdSearch,
    StudyIds,
    id_key,
    is_short_number,
    possible_keys,
    read_ids,
    search_ids,
    whole_numbers,
    without_zeros,
)
from mmrnet.tables.cohorts.patients import patient_columns
from mmrnet.tables.cohorts.rows import site_key
from mmrnet.tables.columns import words
from mmrnet.tables.headers import holds_places, matches, matching
from mmrnet.tables.messages import cell_error, listed, source_of

FEW_SITES = 5
ZEROS_REMEDY = (
    "Excel strips leading zeros, and 007 is not 7: format the column as text and restore them."
)


def site_column(table: pd.DataFrame, names: Collection[str]) -> str | None:
    """Return the column that says which hospital a row is from, given the exports' names."""
    wanted = set(map(site_key, names))

    def known(header: str) -> int:
        return len(wanted.intersection(map(site_key, table[header].unique())))

    people = patient_columns(table)
    named = [one for one in matching(table.columns, headers.SITE) if holds_places(table[one])]
    # A shell's `slides/*` gives a folder for each patient, and their column names no sites.
    if 1 < len(wanted) <= max(FEW_SITES, len(table) // 4) and not any(map(known, named)):
        repeating = [
            one for one in table if one not in people and table[one].nunique() < len(table)
        ]
        named = [header for header in repeating if known(header) == len(wanted)] or named
    return max(named, key=known, default=None)


def site_among(name: str, sites: Collection[str]) -> str:
    """Return the one site that a name spells or is a part of, as "Bern" of "CHU Bern", or ""."""
    same = [site for site in sites if site_key(site) == site_key(name)]
    found = same or [site for site in sites if set(words(name)) <= set(words(site))]
    return found[0] if len(found) == 1 else ""


def id_column(
    table: pd.DataFrame, studies: Sequence[StudyIds], *, skip: Collection[str | None]
) -> str:
    """Return the column that matches the most studies, of those that are not in `skip`.

    Raises
    ------
    TableError
        If none matches, or if chance could explain the match, or if two match in different ways.
    """
    keys = possible_keys(studies)
    cells = {one: whole_numbers(table[one]).tolist() for one in table.columns if one not in skip}
    titled = [*matching(cells, headers.ID), *patient_columns(table[list(cells)])]
    candidates = [
        header
        for header, column in cells.items()
        if header in titled or (_is_varied(column) and not matches(header, headers.DATE))
        if any(without_zeros(id_key(cell)) in keys for cell in set(column))
    ]
    searches = {header: search_ids(IdIndex(cells[header]), studies) for header in candidates}
    matched_ids = {header: found.matched_ids for header, found in searches.items()}

    def is_credible(header: str) -> bool:
        """Row numbers, ages and the like match numbered folders by chance."""
        if header in titled:
            return matched_ids[header] > 0
        if not all(map(is_short_number, filter(None, cells[header]))):
            return 4 * matched_ids[header] >= min(len(studies), len(set(cells[header])))
        return not titled and 2 * sum(map(bool, searches[header].hits)) > len(studies)

    credible = list(filter(is_credible, candidates))
    if not credible:
        raise no_match(table, studies, sorted(candidates, key=lambda one: one not in titled))
    most = max(matched_ids[header] for header in credible)
    best, *rivals = sorted(
        (header for header in credible if 2 * matched_ids[header] >= most),
        key=lambda one: (
            -matched_ids[one],
            _is_counter(cells[one]),
            not matches(one, headers.PATIENT),
            one not in titled,
        ),
    )
    rivals = [
        one for one in rivals if _disagree(cells[best], searches[best], cells[one], searches[one])
    ]
    # A row number has no gaps, so among numbered folders it can match more than the true id.
    is_row_number = _is_counter(cells[best]) and not matches(best, headers.PATIENT)
    if is_row_number and len(rivals) == 1 and rivals[0] in titled:
        best, rivals = rivals[0], [best]
    for rival in rivals:
        is_weaker = (
            best in titled and rival not in titled and matched_ids[rival] < matched_ids[best]
        )
        is_decoy = (is_weaker or _is_counter(cells[rival])) and not _is_counter(cells[best])
        if not is_decoy:
            raise TableError(
                f"{source_of(table)}: the columns {best!r} and {rival!r} both match the images, "
                "but to different rows. Name the right one with --id COLUMN."
            )
    return best


def no_match(
    table: pd.DataFrame, studies: Sequence[StudyIds], columns: Sequence[str]
) -> TableError:
    """Explain why none of these columns can be taken to match the images."""
    for header in table.columns:
        if rounded := _rounded_rows(table[header], studies):
            return cell_error(
                table[header],
                rounded[0],
                "is an id that Excel has rounded, losing its last digits. Format the column as "
                "text and enter the ids again from their source.",
            )
    for header in columns:
        ids = read_ids(table[header]).tolist()
        found = search_ids(IdIndex(ids), studies)
        loose = search_ids(IdIndex(ids, any_zeros=True), studies)
        where = f"{source_of(table)}, column {header!r}"
        if found.shared and not found.matched_ids:
            return TableError(
                f"{where}: all the images have the id {listed(one[2] for one in found.shared)}, as "
                "after anonymisation. Name each patient's folder after their id."
            )
        if loose.matched_ids > found.matched_ids:
            example = next(id_ for hits in loose.hits for id_ in hits.values())
            return TableError(
                f"{where}: ids such as {example!r} match the images only if leading zeros are "
                f"ignored. {ZEROS_REMEDY}"
            )
        if found.matched_ids:
            return TableError(
                f"{where} matches some images, but could do so by chance. "
                "Name the column that identifies the images with --id COLUMN."
            )
    first = studies[0]
    examples = filter(None, (first.patient_id, first.accession, *first.names[1:]))
    return TableError(
        f"No id in {source_of(table)} matches the images. For example, one study could be "
        f"matched by {listed(examples)}. Add a column of PatientIDs, accession numbers, or folder "
        "or file names. If the table has such a column, name it with --id. Its columns are "
        f"{listed(table.columns, limit=20)}."
    )


def _rounded_rows(column: pd.Series, studies: Sequence[StudyIds]) -> list[int]:
    """Find cells such as 2.02103E+11 or 202103000000, where the images bear 202103040011."""
    texts = {text for one in studies for text in (one.patient_id, one.accession, *one.names)}
    numbers = {int(run) for text in texts for run in re.findall(r"\d{9,30}", text)}
    cells = column[column.str.fullmatch(r"(?i)\d([.,]\d+)?E\+?\d\d?|[1-9]\d{5,}000(\.0+)?")]
    rounded = {
        float(f"{number:.{digits}e}") for number in numbers if number % 1000 for digits in range(15)
    }
    return list(cells.index[[float(text.replace(",", ".")) in rounded for text in cells]])


def _is_varied(column: list[str]) -> bool:
    filled = list(filter(None, column))
    return 3 * len(set(filled)) > len(filled)


def _is_counter(column: list[str]) -> bool:
    filled = list(filter(None, column))
    return any(filled == [str(start + n) for n in range(len(filled))] for start in (0, 1, 2))


def _disagree(
    first: list[str], first_search: IdSearch, second: list[str], second_search: IdSearch
) -> bool:
    """Tell whether two columns send most of the studies that both match to different rows."""
    rows = set(zip(first, second, strict=True))
    agreed = [
        any((one, other) in rows for one in ones.values() for other in others.values())
        for ones, others in zip(first_search.hits, second_search.hits, strict=True)
        if ones and others
    ]
    return 2 * sum(agreed) <= len(agreed) > 0
