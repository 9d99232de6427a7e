"""Recognise a column's ids in the tags of images and in the names of folders and files."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import pandas as pd

from mmrnet.tables.columns import words
from mmrnet.tables.values import parse_ids

PATIENT_ID = "PatientID"
ACCESSION = "accession number"
MAX_STUDIES_OF_A_PATIENT = 30

_MAX_ID_WORDS = 8
_ENDING = re.compile(r"(\.[a-z][a-z0-9]{1,4}){1,2}$", re.IGNORECASE)
_DATE_OR_UID = re.compile(r"\d{1,4}([-._])\d{1,4}\1\d")
_SHORT_NUMBER = re.compile(r"\d{1,4}")

IdHits = dict[str, str]
"""For each source, such as the PatientID or one level of folders, the id that it names."""


@dataclass(frozen=True, kw_only=True)
class StudyIds:
    """What may tell whose images these are.

    `export` is the same for all that came from one site or folder. `site` is spelled as in the
    table, and empty if unknown. `names` are those of folders and files, outermost first.
    """

    export: str = ""
    site: str = ""
    patient_id: str = ""
    accession: str = ""
    names: tuple[str, ...] = ()


def id_key(text: str) -> str:
    """Reduce an id to what its spellings share. Zeros count, and so does a mark between digits.

    Examples
    --------
    >>> id_key("TCGA.CA.6717") == id_key("tcga-ca-6717"), id_key("1-11") == id_key("11-1")
    (True, False)
    """
    return re.sub(r"(?<!\d) | (?!\d)", "", " ".join(words(text)))


def whole_numbers(column: pd.Series) -> pd.Series:
    """Write 12.0 as 12. A column of whole numbers that once had a gap leaves pandas and R so.

    Beside 12.1, it is an id of its own and stays.
    """
    if column.str.fullmatch(r"\d+\.0*[1-9]\d*").any():
        return column
    return column.str.replace(r"^(\d+)\.0+$", r"\1", regex=True)


def read_ids(column: pd.Series) -> pd.Series:
    """Return a column's ids, or raise `TableError` if a spreadsheet has rounded them."""
    return whole_numbers(parse_ids(column))


def without_zeros(key: str) -> str:
    """Drop the leading zeros of every number in a key."""
    return re.sub(r"(?<!\d)0+(?=\d)", "", key)


def mistyped(ids: Sequence[Iterable[str]], names: Sequence[Iterable[str]]) -> list[int | None]:
    """Say which patient's id each study's names miss by one slip of typing, if any.

    `ids` has the ids of each patient, and `names` what each study is called. A patient is paired
    with one spelling at most.

    Examples
    --------
    >>> mistyped([["P1243"], ["77"]], [["ct/P1234.nii"], ["P1234"], ["P1240"], ["0077"]])
    [0, 0, None, 1]
    """

    def typo_variants(key: str) -> set[str]:
        shorter = {key[:place] + key[place + 1 :] for place in range(len(key))}
        return {key, without_zeros(key), *shorter} - {""}

    owners = defaultdict(list)
    for patient, own in enumerate(ids):
        for variant in {variant for id_ in own for variant in typo_variants(id_key(id_))}:
            owners[variant].append(patient)
    spellings: dict[int, str] = {}

    def owner(own: Iterable[str]) -> int | None:
        parts = [_ENDING.sub("", part) for name in own for part in name.split("/")]
        keys = (key for part in parts for key in _keys_within(part))
        for key in (key for key in keys if not key.isalpha()):
            for patient in sorted(
                {one for variant in typo_variants(key) for one in owners.get(variant, ())}
            ):
                if spellings.setdefault(patient, key) == key:
                    return patient
        return None

    return list(map(owner, names))


def is_short_number(text: str) -> bool:
    """Tell whether text could be a count, an age or a year as well as an id."""
    return bool(_SHORT_NUMBER.fullmatch(text))


def _level(level: int) -> str:
    return f"name {level}"


def _shape(text: str) -> str:
    return re.sub(r"\d", "0", id_key(text))


@lru_cache(maxsize=2**16)
def _keys_within(name: str) -> tuple[str, ...]:
    """Return the runs of whole words in a name that could be an id, the likeliest first."""
    parts = words(name)
    one_number = len(re.findall(r"\d+", name)) == 1
    keys = []
    for start in range(len(parts)):
        for stop in range(min(len(parts), start + _MAX_ID_WORDS), start, -1):
            key = id_key(" ".join(parts[start:stop]))
            if start == 0:
                possible = not (is_short_number(key) and _DATE_OR_UID.match(name))
            else:
                possible = any(map(str.isdigit, key)) and (one_number or not is_short_number(key))
            keys += [key] * possible
    return tuple(keys)


class IdIndex:
    """The ids of one column. With `any_zeros`, 007 is 7: that serves to explain, never to match."""

    def __init__(self, ids: Iterable[str], *, any_zeros: bool = False) -> None:
        self._fold = without_zeros if any_zeros else str
        self._spellings: dict[str, dict[str, str]] = defaultdict(dict)
        for text in filter(id_key, ids):
            self._spellings[self._fold(id_key(text))].setdefault(text.casefold(), text)
        self._shapes = set(map(_shape, self._spellings))

    def __len__(self) -> int:
        return len(self._spellings)

    def resembles(self, text: str) -> bool:
        """Tell whether text differs from an id in its digits alone."""
        return _shape(text) in self._shapes

    def whole(self, text: str) -> str:
        """Return the one id that the text spells, or ""."""
        return self._spelled(id_key(text), text)

    def within(self, name: str) -> str:
        """Return the id that a folder or file is named after, or ""."""
        stem = _ENDING.sub("", name)
        # Where ids look like 12-3, a folder 12-4 is another patient and not a part of patient 12.
        if (found := self.whole(name) or self.whole(stem)) or self.resembles(stem):
            return found
        known = (key for key in _keys_within(stem) if self._fold(key) in self._spellings)
        return self._spelled(next(known, ""), stem)

    def _spelled(self, key: str, text: str) -> str:
        spellings = self._spellings.get(self._fold(key), {})
        if len(spellings) == 1:
            return next(iter(spellings.values()))
        return spellings.get(text.casefold(), "")

    def named_by(self, study_ids: StudyIds) -> IdHits:
        """Return every id that a study's tags and names give, by chance or not."""
        found = {
            PATIENT_ID: self.whole(study_ids.patient_id),
            ACCESSION: self.whole(study_ids.accession),
        }
        found |= {_level(level): self.within(name) for level, name in enumerate(study_ids.names)}
        return {source: id_ for source, id_ in found.items() if id_}


def possible_keys(studies: Iterable[StudyIds]) -> set[str]:
    """Return every key that these studies could name, to rule columns out at little cost."""
    keys: set[str] = set()
    for study_ids in studies:
        keys.update(map(id_key, (study_ids.patient_id, study_ids.accession, *study_ids.names)))
        for name in study_ids.names:
            keys.update(_keys_within(_ENDING.sub("", name)))
    return set(map(without_zeros, keys)) - {""}


@dataclass(frozen=True, kw_only=True)
class IdSearch:
    """The ids that each study names.

    Attributes
    ----------
    reliable
        The pairs of export and source that name many different ids.
    shared
        The export, source and id of each value that was set aside because many patients bear it.
    """

    hits: list[IdHits]
    reliable: set[tuple[str, str]]
    shared: set[tuple[str, str, str]]

    @property
    def matched_ids(self) -> int:
        """How many different ids are named."""
        return len({id_ for hits in self.hits for id_ in hits.values()})


def search_ids(index: IdIndex, studies: Sequence[StudyIds]) -> IdSearch:
    """Find the ids that each study names, less those that it names by accident.

    A subfolder `1` is no patient where its level of folders names few ids, or where many folders
    have one. A PatientID is none where an anonymiser gave it to everyone.
    """
    hits = [index.named_by(study_ids) for study_ids in studies]
    bearers: dict[tuple[str, str, str], list[IdHits]] = defaultdict(list)
    parents = defaultdict(set)
    for study_ids, own in zip(studies, hits, strict=True):
        for source, id_ in own.items():
            bearers[study_ids.export, source, id_].append(own)
        for level in range(len(study_ids.names)):
            if is_short_number(id_ := own.get(_level(level), "")):
                parents[study_ids.export, _level(level), id_].add(study_ids.names[:level])
    variety = Counter((export, source) for export, source, _ in bearers)
    most: Counter[str] = Counter()
    for (export, _), count in variety.items():
        most[export] = max(most[export], count)
    reliable = {place for place, count in variety.items() if 2 * count > most[place[0]]}

    def counts(export: str, source: str, id_: str) -> bool:
        return (export, source) in reliable or not is_short_number(id_)

    sizes = Counter(study_ids.export for study_ids in studies)
    shared = set()
    for (export, source, id_), group in bearers.items():
        rest = [
            {v for s, v in own.items() if s != source and counts(export, s, v)} for own in group
        ]
        everyone = len(group) == sizes[export]
        crowd = len(group) > (2 if everyone else MAX_STUDIES_OF_A_PATIENT) and len(index) > 1
        crowd |= len(parents[export, source, id_]) > 2
        contradicted = len(set().union(*rest)) > (1 if everyone else 2)
        if contradicted or (crowd and not all(id_ in others for others in rest)):
            shared.add((export, source, id_))
    kept = [
        {
            source: id_
            for source, id_ in own.items()
            if counts(study_ids.export, source, id_)
            and (study_ids.export, source, id_) not in shared
        }
        for study_ids, own in zip(studies, hits, strict=True)
    ]
    return IdSearch(hits=kept, reliable=reliable, shared=shared)
