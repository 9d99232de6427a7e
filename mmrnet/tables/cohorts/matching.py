"""Give each study the rows of its patient, or the reason why that would be a guess."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import pandas as pd

from mmrnet.tables import headers
from mmrnet.tables.cohorts.identifiers import (
    ACCESSION,
    MAX_STUDIES_OF_A_PATIENT,
    PATIENT_ID,
    Clues,
    IdIndex,
    Votes,
    id_key,
    poll,
    read_ids,
    whole_numbers,
)
from mmrnet.tables.cohorts.patients import Patients, joined
from mmrnet.tables.cohorts.roles import ZEROS_REMEDY
from mmrnet.tables.messages import listed

_MAX_IDS_OF_A_PATIENT = 2
_PLACEHOLDER = re.compile(r"anon[a-z]*|unknown|none|patient|0*", re.IGNORECASE)


class Kind(StrEnum):
    """Why a study or a row is left out of a cohort, in words that identify no one."""

    NO_ID = "no id"
    NO_IMAGES = "no images"
    NO_ROW = "no row"
    AMBIGUOUS = "ambiguous match"
    FILTERED = "filtered out"
    NO_LABEL = "no label"
    CONFLICTING = "conflicting labels"
    UNREADABLE = "unreadable"
    NOT_DIAGNOSTIC = "not a diagnostic tumour slide"
    NO_DATE = "no date"
    OUTSIDE_WINDOW = "outside the date window"
    OTHER_STUDY = "another study is named"
    DUPLICATE = "duplicate"


@dataclass(frozen=True)
class Objection:
    """A reason to leave something out."""

    kind: Kind
    reason: str


@dataclass(frozen=True, kw_only=True)
class Match:
    """A study's patient and the numbers of their rows, or else an objection.

    `by` says what matched. `is_named` is true if a row gives this study's accession number.
    """

    patient_id: str
    rows: tuple[int, ...] = ()
    by: str = ""
    is_named: bool = False
    objection: Objection | None = None


class Matcher:
    """A table's rows by id and site. `sites` has each row's site, or "".

    `ids` holds what matches each row to images, and `patients` the id of its patient.
    """

    def __init__(
        self, table: pd.DataFrame, header: str, sites: pd.Series, patients: Patients
    ) -> None:
        self.ids: dict[int, str] = read_ids(table[header]).to_dict()
        self.patients: dict[int, str] = patients.ids.to_dict()
        self._sites: dict[int, str] = sites.to_dict()
        self._names_patients = bool(patients.columns)
        self._table, self._header = table, header
        self._index = IdIndex(self.ids.values())
        self._any_zeros = IdIndex(self.ids.values(), any_zeros=True)
        self._rows: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
        for (row, id_), site in zip(self.ids.items(), sites.tolist(), strict=True):
            self._rows[self._index.whole(id_)][site].append(row)
        self._accessions: dict[str, set[str]] = defaultdict(set)
        for other in headers.saying(table.columns, headers.ACCESSION):
            for accession, id_ in zip(whole_numbers(table[other]), self.ids.values(), strict=True):
                if accession and id_:
                    self._accessions[accession.casefold()].add(self._index.whole(id_))

    def groups(self) -> list[list[int]]:
        """Return the rows of each id at each site, and each row without an id on its own."""
        named = [rows for id_, sites in self._rows.items() if id_ for rows in sites.values()]
        return named + [[row] for rows in self._rows[""].values() for row in rows]

    def match(self, studies: Sequence[Clues]) -> list[Match]:
        """Match every study, in time that is linear in studies and rows."""
        found = poll(self._index, studies)
        common = _common_patient_ids(studies)
        accessions = Counter((clues.export, clues.accession) for clues in studies)
        matches = []
        for clues, votes in zip(studies, found.votes, strict=True):
            owners = self._accessions.get(clues.accession.casefold(), set())
            if len(owners) == 1 and accessions[clues.export, clues.accession] == 1:
                votes = votes | {ACCESSION: min(owners)}
            personal = (clues.export, clues.patient_id) not in common
            tag = self._index.whole(clues.patient_id)
            shared = (clues.export, PATIENT_ID, tag) in found.shared
            checked = personal and not shared and (clues.export, PATIENT_ID) in found.reliable
            objection = self._doubt(clues, votes, check_patient_id=checked, shared=shared)
            matches.append(
                _refused(clues, objection) if objection else self._at_site(clues, votes, personal)
            )
        matches = self._named_studies(self._one_export_each(matches, studies), studies)
        return self._by_patient_id(_one_person_each(matches, studies, common), studies, common)

    def _by_patient_id(
        self, matches: list[Match], studies: Sequence[Clues], common: set[tuple[str, str]]
    ) -> list[Match]:
        """Make one patient of those whose images bear one PatientID."""
        bearers = defaultdict(set)
        for match, clues in zip(matches, studies, strict=True):
            if match.rows and (clues.export, clues.patient_id) not in common:
                site = self._sites[match.rows[0]]
                bearers[clues.export, site, clues.patient_id].add((site, match.patient_id))
        # Against the table's own word, a PatientID that many bear is an anonymiser's.
        most = _MAX_IDS_OF_A_PATIENT if self._names_patients else MAX_STUDIES_OF_A_PATIENT
        marks = [(one, tag) for tag, own in bearers.items() if len(own) <= most for one in own]
        groups = joined((one for one, _ in marks), marks)
        name = {one: group[0][1] for group in groups for one in group}
        return [
            replace(match, patient_id=name[who])
            if match.rows and (who := (self._sites[match.rows[0]], match.patient_id)) in name
            else match
            for match in matches
        ]

    def _one_export_each(self, matches: list[Match], studies: Sequence[Clues]) -> list[Match]:
        """Refuse a patient who is claimed from two sites, since that may be one patient or two."""

        def claimed(match: Match) -> object:
            # Where the table gives a site, it holds for a patient's images wherever they lie.
            is_placed = not match.rows or self._sites[match.rows[0]]
            return match.rows if is_placed else self.patients[match.rows[0]]

        claims = defaultdict(set)
        for match, clues in zip(matches, studies, strict=True):
            claims[claimed(match)].add(clues.site or clues.export)
        checked = []
        for match in matches:
            if match.rows and len(sites := claims[claimed(match)]) > 1:
                reason = (
                    f"this id has images from {listed(sorted(sites))}, and the table does not say "
                    "which it means; add a 'site' column, or give one hospital's folders the same "
                    "SITE="
                )
                objection = Objection(Kind.AMBIGUOUS, reason)
                match = Match(patient_id=match.patient_id, objection=objection)
            checked.append(match)
        return checked

    def _named_studies(self, matches: list[Match], studies: Sequence[Clues]) -> list[Match]:
        """Where the table's accession numbers are those of the images, refuse any other study."""
        if not any(match.is_named for match in matches):
            return matches
        cells = self._table[headers.saying(self._table.columns, headers.ACCESSION)]
        naming = set(cells.index[cells.ne("").any(axis=1)])
        other = Objection(Kind.OTHER_STUDY, "the table gives another accession number")
        return [
            replace(match, objection=other)
            if match.rows
            and set(match.rows) <= naming
            and clues.accession
            and not match.is_named
            and clues.accession.casefold() not in self._accessions
            else match
            for match, clues in zip(matches, studies, strict=True)
        ]

    def _doubt(
        self, clues: Clues, votes: Votes, *, check_patient_id: bool, shared: bool
    ) -> Objection | None:
        if not votes:
            if shared:
                reason = "many patients' images bear this PatientID, and no folder names a row"
                return Objection(Kind.AMBIGUOUS, reason)
            exact = self._index.named_by(clues)
            for source, near in self._any_zeros.named_by(clues).items():
                if source not in exact:
                    reason = f"the table has {near!r}, which differs in its zeros. {ZEROS_REMEDY}"
                    return Objection(Kind.NO_ROW, reason)
            return Objection(Kind.NO_ROW, f"no id in column {self._header!r} matches")
        is_stranger = (
            check_patient_id
            and PATIENT_ID not in votes
            and self._index.resembles(clues.patient_id)
            and self._any_zeros.whole(clues.patient_id) not in votes.values()
        )
        claims = {PATIENT_ID: clues.patient_id, **votes} if is_stranger else votes
        if len(set(claims.values())) > 1:
            said = (f"the {_source_name(source)} says {id_!r}" for source, id_ in claims.items())
            return Objection(Kind.AMBIGUOUS, " but ".join(dict.fromkeys(said)))
        return None

    def _at_site(self, clues: Clues, votes: Votes, personal: bool) -> Match:
        source, id_ = next(iter(votes.items()))
        sites = self._rows[id_]
        if clues.site:
            rows = sites.get(clues.site) or sites.get("")
            objection = Objection(Kind.NO_ROW, f"the table has this id only at {listed(sites)}")
        else:
            rows = next(iter(sites.values())) if len(sites) == 1 else None
            reason = f"the table has this id at {listed(sites)}; give the folder as SITE=FOLDER"
            objection = Objection(Kind.AMBIGUOUS, reason)
        if not rows:
            known = self.patients[next(iter(sites.values()))[0]]
            return Match(patient_id=known or id_, objection=objection)
        owners = sorted({self.patients[row] for row in rows} - {""})
        if len(owners) > 1:
            reason = f"the table gives {id_!r} to several patients: {listed(owners)}"
            return Match(patient_id=owners[0], objection=Objection(Kind.AMBIGUOUS, reason))
        if not owners:
            objection = Objection(Kind.NO_ID, f"row {rows[0]} names no patient")
            return Match(patient_id=id_, rows=tuple(rows), objection=objection)
        # An id that names a study must not make two patients of one.
        by_accession = self._index.whole(clues.accession) == id_ and PATIENT_ID not in votes
        by_tag = by_accession and personal and not self._names_patients
        return Match(
            patient_id=clues.patient_id if by_tag else owners[0],
            rows=tuple(rows),
            by=_source_name(source),
            is_named=ACCESSION in votes,
        )


def _source_name(source: str) -> str:
    return source if source in (PATIENT_ID, ACCESSION) else "folder or file name"


def _refused(clues: Clues, objection: Objection) -> Match:
    return Match(patient_id=clues.patient_id, objection=objection)


def _common_patient_ids(studies: Sequence[Clues]) -> set[tuple[str, str]]:
    """Return the export and text of each PatientID that cannot stand for one patient."""
    sizes = Counter(clues.export for clues in studies)
    counts = Counter((clues.export, clues.patient_id) for clues in studies)
    return {
        (export, id_)
        for (export, id_), count in counts.items()
        if _PLACEHOLDER.fullmatch(id_) or count == sizes[export] or count > MAX_STUDIES_OF_A_PATIENT
    }


def _one_person_each(
    matches: list[Match], studies: Sequence[Clues], common: set[tuple[str, str]]
) -> list[Match]:
    """Refuse a row whose folder gathers images that bear several people's PatientIDs."""
    people = defaultdict(set)
    for match, clues in zip(matches, studies, strict=True):
        if match.by == _source_name("") and (clues.export, clues.patient_id) not in common:
            people[match.rows].add(id_key(clues.patient_id))
    reason = "the images under this name bear several PatientIDs; put each patient in one folder"
    return [
        Match(patient_id=match.patient_id, objection=Objection(Kind.AMBIGUOUS, reason))
        if len(people[match.rows]) > 1
        else match
        for match in matches
    ]
