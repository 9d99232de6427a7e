"""Work out which rows of a table are one patient's, so that no split can part them."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.tables import headers
from mmrnet.tables.cohorts.identifiers import (
    MAX_STUDIES_OF_A_PATIENT,
    id_key,
    read_ids,
    whole_numbers,
)
from mmrnet.tables.cohorts.labels import is_open, yes_or_no
from mmrnet.tables.cohorts.privacy import BLOOD_PRESSURE, identifying_columns
from mmrnet.tables.columns import default_subgroups, key, plain_header
from mmrnet.tables.messages import listed, source_of

_NUMBER = (
    "(id|ids|identifier|identifiant|identificador|no|nr|n|num|number|nummer|numero|número|numéro"
    "|numer|code|codice|código|codigo|kod|kodu|key|barcode|uid|uuid|pseudonym|pseudo|anon|anonymous"
    "|study|submitter|bcr|du|de|del|do|di|номер|код|编号|編號|番号|号|號|번호)"
)
_PATIENT = re.compile(
    rf"{_NUMBER}*(pati[eë]nt(en|in|innen|e|s)?|pa[czs][ij]ent[aeiu]?|potilas|hasta|beteg|subject"
    rf"|sujet|sujeto|proband(en)?|participant|person|donor|individual|ipp|nhc|пациента?|患者|病人"
    rf"|환자){_NUMBER}*"
)
_CASE = re.compile(rf"{_NUMBER}*(cases?|fall|cas|caso|casus|dossier|病例|症例|住院){_NUMBER}*")
_RECORD = re.compile("mrn|nhs|record|hospital|ipp|nhc|住院")
_IMAGE = re.compile(
    r"slide|scan(?!ner)|image|img|series|exam|accession|file|folder|path|specimen|sample|block"
    r"|section|wsi|^ct|schnitt|präparat|objektträger|untersuchung|bild|lame|lámina|vetrino|影像|切片"
)
_EQUIPMENT = re.compile("scanner|batch|protocol|site|cent(er|re)|hospital|fold$|split|cohort")
_NO_ONE = re.compile(r"anon[a-z]*|none|patient|controls?|cases?|(in|out)patient", re.IGNORECASE)
_PLACEHOLDER = r"^(0+|9{3,}|-1)$"
_TCGA_PATIENT = re.compile(r"TCGA[-._]\w\w[-._][A-Z0-9]{4}(?=[-._]|$)", re.IGNORECASE)
_CODE = re.compile(r"0\d+|(?!(19|20)\d\d$)\d{4,}|(?=.*\d)(?=.*[^\d.,<>%+ ])\S+( \S+)?")
_STAGE = re.compile(
    r"([cpy]{0,2}[TNMGRLV][0-4xX][a-d]? ?)+|[CD]\d\d\.\d|[IV]+[A-C]?|[GQV]\d{2,3}[A-Z]"
)
_MEASURE = re.compile(
    r"[<>-]?\d+[.,]\d+|\d{1,4}([-./])\d\d?\1\d{2,4}( .*)?|(19|20)\d\d(0\d|1[0-2])[0-3]\d"
    rf"|\d{{4}}[年년].*|\d\d?/\d\d?|{BLOOD_PRESSURE}|[\d.,x×* ]+(mm|cm|ml|kg)"
)
_MAX_YEARS_BETWEEN_IMAGES = 10
_MIN_PATIENTS = 6
_WHY_IT_MATTERS = "A patient's images must not be used for both training and testing."
"""Fewer different values than this, if they do not look like ids, are a category."""


@dataclass(frozen=True, kw_only=True)
class Patients:
    """Each row's patient id, or "" if it has none, and the columns that tell who is who."""

    ids: pd.Series
    columns: tuple[str, ...]


def names_patients(header: str) -> bool:
    """Tell whether a header says that its column identifies patients."""
    return headers.matches(header, headers.PATIENT) or bool(_PATIENT.fullmatch(_key(header)))


def names_images(header: str) -> bool:
    """Tell whether a header says that its column identifies slides, scans or files."""
    is_image = _IMAGE.search(_key(header)) or headers.matches(header, headers.ACCESSION)
    return bool(is_image) and not names_patients(header)


def patient_columns(table: pd.DataFrame) -> list[str]:
    """Return the columns that are titled as a patient's id, and after them those of a case."""
    titled = [
        *filter(names_patients, table.columns),
        *(header for header in table.columns if _CASE.fullmatch(_key(header))),
    ]
    sizes = {header: Counter(filter(_is_id, table[header])) for header in titled}
    return [
        header
        for header, size in sizes.items()
        if size and size.total() <= MAX_STUDIES_OF_A_PATIENT * len(size)
        if any(yes_or_no(text) is None for text in size) or size.total() <= 2
        # A few words that keep recurring, such as "living" and "deceased", are a category.
        if len(size) >= min(_MIN_PATIENTS, size.total() / 2) or re.search(r"\d", "".join(size))
    ]


def find_patients(
    table: pd.DataFrame,
    id_column: str,
    *,
    sites: pd.Series,
    labels: pd.Series,
    patient_column: str | None = None,
    skip: Collection[str | None] = (),
) -> Patients:
    """Give the rows of one patient one id.

    Rows at one site are one patient's if they share `id_column`, a column that is titled as the
    patient's or the case's id, or the start of a TCGA barcode.

    Parameters
    ----------
    sites, labels
        Each row's site or "", and its label or None.
    patient_column
        The user's word on which column names the patient. No other is then looked at.
    skip
        Columns that have another role.
    """
    own = read_ids(table[id_column])
    titled = [one for one in patient_columns(table) if one not in skip]
    if not names_images(id_column):
        titled = [
            one
            for one in titled
            if not _is_shared_by_different_patients(table[one], own, table, sites, labels)
        ]
    is_trusted = id_column in titled[:1] or names_patients(id_column)
    main = patient_column or (id_column if is_trusted else next(iter(titled), id_column))
    cells = own
    if main != id_column:
        cells = read_ids(_ids_only(table[main]))
        cells = cells.where(cells != "", _barcodes(own))
    links = {id_column: own, main: cells}
    for header in [] if patient_column else titled:
        # An id that a spreadsheet has rounded says nothing, and is not needed here.
        with suppress(TableError):
            other = read_ids(_ids_only(table[header])).replace(_PLACEHOLDER, "", regex=True)
            is_plain = names_patients(header) and other[other != ""].nunique() > 1
            if header not in links and (is_plain or _may_group(other, cells, labels, is_code=True)):
                links[header] = other
    barcodes = _barcodes(cells)
    is_of_images = main != id_column and (bool(patient_column) or names_images(id_column))
    # Slides numbered 1 and 2 for each patient do not make one patient of all who have a slide 1.
    joining = [column for header, column in links.items() if header == main or not is_of_images]
    groups = joined(
        table.index,
        (
            (row, (position, site, id_key(text) or text))
            for position, column in enumerate([*joining, barcodes, _barcodes(own)])
            for (row, text), site in zip(column.items(), sites, strict=True)
            if text
        ),
    )
    own_of = own.to_dict()
    is_regrouped = any(own_of[row] != own_of[rows[0]] for rows in groups for row in rows)
    is_record_number = main != id_column and not is_of_images and _RECORD.search(_key(main))
    # A record number or a name tells who is who, but does not take the place of a pseudonym.
    if is_record_number or _holds_names(main, cells) or not (is_regrouped or is_of_images):
        names = own
    else:
        names = barcodes.where(barcodes != "", cells) if is_regrouped else cells
    if not is_record_number:
        # Some tables name the patient on their first row only, so a blank is no new patient.
        names = names.where(cells != "", "")
    name_of, ids = names.to_dict(), dict[int, str]()
    for rows in groups:
        ids |= dict.fromkeys(rows, min(filter(None, map(name_of.get, rows)), default=""))
    is_told = patient_column or main in titled or is_trusted
    columns = dict.fromkeys([main, *(one for one in links if one != id_column)] if is_told else [])
    return Patients(ids=pd.Series(ids, table.index, dtype=str), columns=tuple(columns))


def joined(items: Iterable[Hashable], marks: Iterable[tuple[Hashable, Hashable]]) -> list[list]:
    """Group the items that bear one mark, directly or by way of other items."""
    from scipy.cluster.hierarchy import DisjointSet  # Here, so that a review starts sooner.

    groups, first = DisjointSet(items), dict[Hashable, Hashable]()
    for item, mark in marks:
        groups.merge(item, first.setdefault(mark, item))
    return [sorted(group) for group in groups.subsets()]


def refuse_unclear_patients(
    table: pd.DataFrame,
    id_column: str,
    patients: Patients,
    *,
    labels: pd.Series,
    folders: Mapping[int, str],
    skip: Collection[str | None] = (),
) -> None:
    """Raise `TableError` if rows that count as different patients look like one patient's.

    `folders` gives the folder that each row's images lie in, where they lie in one.
    """
    are_barcodes = all(map(_TCGA_PATIENT.match, filter(None, patients.ids)))
    if are_barcodes or any(map(names_patients, patients.columns)):
        return
    ids, is_of_images = patients.ids, not patients.columns and names_images(id_column)
    used = next(iter(patients.columns), id_column)
    other_answer = f"If each {used!r} is a different patient, give --patient {used!r}."
    facts = default_subgroups(table.columns)
    for meaning in (headers.AGE, headers.MEASUREMENT):
        facts += headers.matching(table.columns, meaning)
    suspects, personal = {}, identifying_columns(table)
    for header in table.columns:
        if header in (*skip, *facts, *patients.columns):
            continue
        cells = whole_numbers(_ids_only(table[header]))
        values = set(cells) - {""}
        is_measure = 2 * sum(bool(_MEASURE.fullmatch(text)) for text in values) > len(values)
        if is_measure or all(map(_STAGE.fullmatch, values)):
            continue
        # "Hospital" has a few values, and "Hospital ref" has one for every patient.
        is_few = len(values) < max(_MIN_PATIENTS, 0.4 * len(table))
        if (is_few and _EQUIPMENT.search(_key(header))) or _repeats_by_chance(table, cells):
            continue
        is_code = headers.matches(header, headers.ID) or all(map(_CODE.fullmatch, values))
        numbers = [int(text) for text in values if text.isdecimal()]
        # Unlike ages and weights, the numbers that patients are given leave few gaps.
        is_likely = max(numbers) - min(numbers) < 1.2 * len(numbers) if numbers else is_of_images
        is_likely |= header in personal and _holds_names(header, cells)
        if shared := _may_group(cells, ids, labels, is_code=is_code, is_likely=is_likely):
            suspects[len(values), is_code or is_likely, header] = shared
    if suspects:
        # A patient's age repeats with their id, but other patients share it too.
        (*_, header), shared = max(suspects.items())
        raise TableError(
            f"{source_of(table)}: {listed(shared, limit=3)} share a value in the column "
            f"{header!r}, and may be one patient. {_WHY_IT_MATTERS} If that column "
            f"identifies the patient, give --patient {header!r}. {other_answer}"
        )
    pieces = ids.map(lambda text: re.findall(r"\d+|[^\W\d_]+", text))
    signs = [("lie in one folder", pd.Series(folders, table.index, dtype=str).fillna(""), True)]
    for count in range(1, max(map(len, pieces), default=0)):
        # The images of each patient are numbered afresh, but a year's specimens are not.
        ends = Counter(" ".join(own[count:]) for own in pieces[~ids.duplicated()] if own)
        starts = pieces.str[:count].str.join(" ")
        signs.append(("have ids that start alike", starts, max(ends.values()) > 1))
    for sign, cells, is_likely in signs:
        is_code = is_likely and all(text[-1].isdigit() for text in set(cells) - {""})
        if shared := _may_group(cells, ids, labels, is_code=is_code, is_likely=is_likely):
            raise TableError(
                f"{source_of(table)}: {listed(shared, limit=3)} {sign}, and may be one patient. "
                f"{_WHY_IT_MATTERS} If they are one patient, add a column 'patient_id'. "
                f"{other_answer}"
            )


def _is_shared_by_different_patients(
    column: pd.Series, ids: pd.Series, table: pd.DataFrame, sites: pd.Series, labels: pd.Series
) -> bool:
    """Tell whether different people at one site share a column's values, as they share initials.

    Long numbers are never shared by chance. Labels that disagree do not overrule the only column
    that numbers the patients.
    """
    texts = _ids_only(column)
    cells = (sites + " " + texts).where(texts != "", "")
    groups = _groups(cells, ids, labels)
    if texts.str.contains(r"\d{4}").any() or all(len(group) == 1 for group in groups):
        return False
    is_numbering = len(groups) >= _MIN_PATIENTS and texts.str.contains(r"\d").any()
    conflicts, by_chance = _conflicts(groups, labels)
    may_overrule = names_patients(str(ids.name)) or not is_numbering
    is_random = may_overrule and conflicts >= max(3, 0.7 * by_chance)
    return is_random or _repeats_by_chance(table, cells)


def _repeats_by_chance(table: pd.DataFrame, cells: pd.Series) -> bool:
    """Tell whether most of the cells that repeat do so among people of another sex or age."""
    shared = cells[(cells != "") & cells.duplicated(keep=False)]
    differs = pd.Series(False, shared.unique())
    for header in headers.matching(table.columns, headers.SEX):
        initials = table[header].str[:1].str.lower()
        differs |= initials.where(initials != "").groupby(shared).nunique() > 1
    for header in headers.matching(table.columns, headers.AGE):
        ages = pd.to_numeric(table[header], errors="coerce").loc[lambda age: age < 120]
        spans = ages.groupby(shared).max() - ages.groupby(shared).min()
        differs |= spans > _MAX_YEARS_BETWEEN_IMAGES
    return 2 * differs.sum() > len(differs)


def _may_group(
    cells: pd.Series, ids: pd.Series, labels: pd.Series, *, is_code: bool, is_likely: bool = False
) -> list[str]:
    """Return some ids that share a cell, if the cells could be what names their patients.

    A patient has few images and one label. Ages and blood counts repeat too, but among people whose
    labels agree only by chance. The less the cells look like ids, the more evidence it takes.
    """
    groups = _groups(cells, ids, labels)
    sizes = list(map(len, groups))
    shared = [group for group in groups if len(group) > 1]
    if not shared or len(groups) < 2 or max(sizes) > MAX_STUDIES_OF_A_PATIENT:
        return []
    conflicts, by_chance = _conflicts(shared, labels)
    if is_code:
        is_nearly_unique = len(groups) >= max(_MIN_PATIENTS, sum(sizes) / 2)
        could = is_nearly_unique or conflicts <= by_chance / 2 + 1e-9
    else:
        is_telling = is_likely or by_chance >= 3
        could = is_telling and len(groups) >= _MIN_PATIENTS and conflicts <= by_chance / 5 + 1e-9
    return list(shared[0]) if could and sum(sizes) <= 10 * len(groups) else []


def _groups(cells: pd.Series, ids: pd.Series, labels: pd.Series) -> list[dict[str, object]]:
    """Return, for each different cell, the ids that have it and their labels."""
    groups: dict[str, dict[str, object]] = defaultdict(dict)
    for cell, id_, label in zip(cells, ids, labels, strict=True):
        if cell and id_:
            groups[cell][id_] = groups[cell].get(id_) if label is None else label
    return list(groups.values())


def _conflicts(groups: Iterable[Mapping[str, object]], labels: pd.Series) -> tuple[int, float]:
    """Return how many groups hold both labels, and how many would if they were strangers."""
    known = [[one for one in group.values() if one is not None] for group in groups]
    counts = Counter(labels.dropna())
    shares = [count / counts.total() for count in counts.values()]
    by_chance = sum(1 - sum(share ** len(one) for share in shares) for one in known if one)
    return sum(len(set(one)) > 1 for one in known), by_chance


def _barcodes(ids: pd.Series) -> pd.Series:
    return ids.map(lambda text: found[0] if (found := _TCGA_PATIENT.match(text)) else "")


def _key(header: str) -> str:
    return key(plain_header(header))


def _is_id(text: str) -> bool:
    is_wordy = not any(map(str.isdigit, text)) and len(text) > 3
    return bool(text) and not (is_wordy and (_NO_ONE.fullmatch(text) or is_open(text)))


def _ids_only(column: pd.Series) -> pd.Series:
    return column.where(column.isin(list(filter(_is_id, column.unique()))), "")


def _holds_names(header: str, cells: pd.Series) -> bool:
    named = [not re.search(r"\d|^[A-Za-z]{1,2}$", text) for text in cells if text]
    return headers.matches(header, headers.PERSON) or 2 * sum(named) > len(named)
