"""Give each study the rows of its patient, or the reason why that would be a guess."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pandas as pd

from mmrnet.tables import headers
from mmrnet.tables.cohorts.exclusions import Kind, Rejection
from mmrnet.tables.cohorts.id_columns import ZEROS_REMEDY
from mmrnet.tables.cohorts.identifiers import (
    ACCESSION,
    MAX_STUDIES_OF_A_PATIENT,
    PATIENT_ID,
    IdHits,
    IdIndex,
    StudyIds,
    id_key,
    read_ids,
    search_ids,
    whole_numbers,
)
from mmrnet.tables.cohorts.patients import Patients, joined
from mmrnet.tables.messages import listed

_HEADER_SOURCES = (PATIENT_ID, ACCESSION)
_MAX_IDS_OF_A_PATIENT = 2
_PLACEHOLDER = re.compile(r"anon[a-z]*|unknown|none|patient|0*", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Match:
    """A study's patient and the numbers of their rows, or else a rejection.

    `source` is the key of `IdHits` that matched. `is_named` is true if a row gives this study's
    accession number. `lacks_zeros` is true if it would match a row but for leading zeros.
    """

    patient_id: str
    rows: tuple[int, ...] = ()
    source: str = ""
    is_named: bool = False
    lacks_zeros: bool = False
    rejection: Rejection | None = None

    @property
    def is_by_path(self) -> bool:
        """Whether a folder or file name matched, and not an id in the images' headers."""
        return bool(self.source) and self.source not in _HEADER_SOURCES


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
        for other in headers.matching(table.columns, headers.ACCESSION):
            for accession, id_ in zip(whole_numbers(table[other]), self.ids.values(), strict=True):
                if accession and id_:
                    self._accessions[accession.casefold()].add(self._index.whole(id_))

    def groups(self) -> list[list[int]]:
        """Return the rows of each id at each site, and each row without an id on its own."""
        named = [rows for id_, sites in self._rows.items() if id_ for rows in sites.values()]
        return named + [[row] for rows in self._rows[""].values() for row in rows]

    def match(self, studies: Sequence[StudyIds]) -> list[Match]:
        """Match every study, in time that is linear in studies and rows."""
        found = search_ids(self._index, studies)
        common = _common_patient_ids(studies)
        accessions = Counter((study_ids.export, study_ids.accession) for study_ids in studies)
        matches = []
        for study_ids, hits in zip(studies, found.hits, strict=True):
            owners = self._accessions.get(study_ids.accession.casefold(), set())
            if len(owners) == 1 and accessions[study_ids.export, study_ids.accession] == 1:
                hits = hits | {ACCESSION: min(owners)}
            personal = (study_ids.export, study_ids.patient_id) not in common
            tag = self._index.whole(study_ids.patient_id)
            shared = (study_ids.export, PATIENT_ID, tag) in found.shared
            checked = personal and not shared and (study_ids.export, PATIENT_ID) in found.reliable
            if not hits:
                matches.append(self._unmatched(study_ids, shared=shared))
            elif reason := self._contradiction(study_ids, hits, check_patient_id=checked):
                matches.append(_ambiguous(study_ids.patient_id, reason))
            else:
                matches.append(self._at_site(study_ids, hits, personal))
        matches = self._named_studies(self._one_export_each(matches, studies), studies)
        return self._by_patient_id(_one_person_each(matches, studies, common), studies, common)

    def _by_patient_id(
        self, matches: list[Match], studies: Sequence[StudyIds], common: set[tuple[str, str]]
    ) -> list[Match]:
        """Make one patient of those whose images bear one PatientID."""
        bearers = defaultdict(set)
        for match, study_ids in zip(matches, studies, strict=True):
            if match.rows and (study_ids.export, study_ids.patient_id) not in common:
                site = self._sites[match.rows[0]]
                bearers[study_ids.export, site, study_ids.patient_id].add((site, match.patient_id))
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

    def _one_export_each(self, matches: list[Match], studies: Sequence[StudyIds]) -> list[Match]:
        """Refuse a patient who is claimed from two sites, since that may be one patient or two."""

        def claimed(match: Match) -> object:
            # Where the table gives a site, it holds for a patient's images wherever they lie.
            is_placed = not match.rows or self._sites[match.rows[0]]
            return match.rows if is_placed else self.patients[match.rows[0]]

        claims = defaultdict(set)
        for match, study_ids in zip(matches, studies, strict=True):
            claims[claimed(match)].add(study_ids.site or study_ids.export)
        reason = (
            "this id has images from {}, and the table does not say which it means; add a 'site' "
            "column, or give one hospital's folders the same SITE="
        )
        return [
            _ambiguous(match.patient_id, reason.format(listed(sorted(sites))))
            if match.rows and len(sites := claims[claimed(match)]) > 1
            else match
            for match in matches
        ]

    def _named_studies(self, matches: list[Match], studies: Sequence[StudyIds]) -> list[Match]:
        """Where the table's accession numbers are those of the images, refuse any other study."""
        if not any(match.is_named for match in matches):
            return matches
        cells = self._table[headers.matching(self._table.columns, headers.ACCESSION)]
        naming = set(cells.index[cells.ne("").any(axis=1)])
        other = Rejection(Kind.OTHER_STUDY, "the table gives another accession number")
        return [
            replace(match, rejection=other)
            if match.rows
            and set(match.rows) <= naming
            and study_ids.accession
            and not match.is_named
            and study_ids.accession.casefold() not in self._accessions
            else match
            for match, study_ids in zip(matches, studies, strict=True)
        ]

    def _unmatched(self, study_ids: StudyIds, *, shared: bool) -> Match:
        exact, loose = self._index.named_by(study_ids), self._any_zeros.named_by(study_ids)
        near = [id_ for source, id_ in loose.items() if source not in exact and not shared]
        reason = f"no id in column {self._header!r} matches"
        if shared:
            reason = "many patients' images have this PatientID, and no folder name matches a row"
        elif near:
            reason = f"the table has {near[0]!r}, which differs in its zeros. {ZEROS_REMEDY}"
        rejection = Rejection(Kind.AMBIGUOUS if shared else Kind.NO_ROW, reason)
        return Match(patient_id=study_ids.patient_id, lacks_zeros=bool(near), rejection=rejection)

    def _contradiction(self, study_ids: StudyIds, hits: IdHits, check_patient_id: bool) -> str:
        is_stranger = (
            check_patient_id
            and PATIENT_ID not in hits
            and self._index.resembles(study_ids.patient_id)
            and self._any_zeros.whole(study_ids.patient_id) not in hits.values()
        )
        claims = {PATIENT_ID: study_ids.patient_id, **hits} if is_stranger else hits
        said = (f"the {source_name(source)} says {id_!r}" for source, id_ in claims.items())
        return " but ".join(dict.fromkeys(said)) if len(set(claims.values())) > 1 else ""

    def _at_site(self, study_ids: StudyIds, hits: IdHits, personal: bool) -> Match:
        source, id_ = next(iter(hits.items()))
        sites = self._rows[id_]
        if study_ids.site:
            rows = sites.get(study_ids.site) or sites.get("")
            rejection = Rejection(Kind.NO_ROW, f"the table has this id only at {listed(sites)}")
        else:
            rows = next(iter(sites.values())) if len(sites) == 1 else None
            reason = f"the table has this id at {listed(sites)}; give the folder as SITE=FOLDER"
            rejection = Rejection(Kind.AMBIGUOUS, reason)
        if not rows:
            known = self.patients[next(iter(sites.values()))[0]]
            return Match(patient_id=known or id_, rejection=rejection)
        owners = sorted({self.patients[row] for row in rows} - {""})
        if len(owners) > 1:
            reason = f"the table gives {id_!r} to several patients: {listed(owners)}"
            return _ambiguous(owners[0], reason)
        if not owners:
            rejection = Rejection(Kind.NO_ID, f"row {rows[0]} names no patient")
            return Match(patient_id=id_, rows=tuple(rows), rejection=rejection)
        # An id that names a study must not make two patients of one.
        by_accession = self._index.whole(study_ids.accession) == id_ and PATIENT_ID not in hits
        by_tag = by_accession and personal and not self._names_patients
        return Match(
            patient_id=study_ids.patient_id if by_tag else owners[0],
            rows=tuple(rows),
            source=source,
            is_named=ACCESSION in hits,
        )


def _ambiguous(patient_id: str, reason: str) -> Match:
    return Match(patient_id=patient_id, rejection=Rejection(Kind.AMBIGUOUS, reason))


def source_name(source: str) -> str:
    """Return what a message calls the place where an id was found."""
    return source if source in _HEADER_SOURCES else "folder or file name"


def _common_patient_ids(studies: Sequence[StudyIds]) -> set[tuple[str, str]]:
    """Return the export and text of each PatientID that cannot stand for one patient."""
    sizes = Counter(study_ids.export for study_ids in studies)
    counts = Counter((study_ids.export, study_ids.patient_id) for study_ids in studies)
    return {
        (export, id_)
        for (export, id_), count in counts.items()
        if _PLACEHOLDER.fullmatch(id_) or count == sizes[export] or count > MAX_STUDIES_OF_A_PATIENT
    }


def _one_person_each(
    matches: list[Match], studies: Sequence[StudyIds], common: set[tuple[str, str]]
) -> list[Match]:
    """Refuse a row whose folder gathers images that bear several people's PatientIDs."""
    people = defaultdict(set)
    for match, study_ids in zip(matches, studies, strict=True):
        if match.is_by_path and (study_ids.export, study_ids.patient_id) not in common:
            people[match.rows].add(id_key(study_ids.patient_id))
    reason = "the images under this name have several PatientIDs; put each patient in one folder"
    return [
        _ambiguous(match.patient_id, reason) if len(people[match.rows]) > 1 else match
        for match in matches
    ]
