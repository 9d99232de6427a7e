"""Take matched studies through the inclusion criteria, and keep a record of all that drop out."""

import datetime
from collections import ChainMap, Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import pandas as pd

from mmrnet.model.cases import Listing
from mmrnet.model.modality import CaseFinder
from mmrnet.tables import Patient, SplitConfig
from mmrnet.tables.cohorts.clinical import ClinicalColumns, usual_sex
from mmrnet.tables.cohorts.exclusions import Exclusion, Kind, Rejection
from mmrnet.tables.cohorts.identifiers import StudyIds
from mmrnet.tables.cohorts.inclusion_criteria import Condition, window_rejection
from mmrnet.tables.cohorts.matching import Match, Matcher
from mmrnet.tables.cohorts.rows import MARK_COLUMNS, names_file, site_key
from mmrnet.tables.cohorts.splits import given_parts
from mmrnet.tables.cohorts.spreadsheet import Record, Spreadsheet
from mmrnet.workflows.exports import ExportedStudy


@dataclass(frozen=True, kw_only=True)
class Member:
    """A study that is in the cohort so far. `facts` are its cells, from `site` on.

    `choices` are what the spreadsheet says to read of it, such as `series` and `mask`.
    """

    patient_id: str
    site: str
    date: datetime.date | None
    listing: Listing
    study_ids: StudyIds
    record: Record
    facts: Mapping[str, str]
    is_named: bool
    choices: Mapping[str, str] = field(default_factory=dict)

    @property
    def patient(self) -> tuple[str, str]:
        return self.site, self.patient_id


class Inclusion:
    """Every study is either among `members` or `left_out`.

    `sites` has the site of each row, and `choices` its `series`, `mask` and so on.
    """

    def __init__(
        self,
        sheet: Spreadsheet,
        sites: Mapping[int, str],
        matcher: Matcher,
        choices: Mapping[int, Mapping[str, str]],
    ) -> None:
        self._choices = choices
        self._sheet, self._sites, self._matcher = sheet, sites, matcher
        self._rows: dict[tuple[str, str], list[int]] = defaultdict(list)
        for row, patient_id in matcher.patients.items():
            self._rows[sites[row], patient_id].append(row)
        self.members: list[Member] = []
        self.left_out: list[Exclusion] = []

    def include(
        self,
        found: Sequence[ExportedStudy],
        matches: Sequence[Match],
        clinical: ClinicalColumns,
        finder: CaseFinder,
        kinds: Mapping[str, str],
    ) -> None:
        """Take in each readable study whose patient has a label. `kinds` are the modality's."""
        for study, match in zip(found, matches, strict=True):
            listing = study.listing
            site = (self._sites[match.rows[0]] if match.rows else "") or study.site
            record = match.rejection or self._record(match.rows)
            if isinstance(record, Record):
                own = self._chosen(study.study_ids, listing.date, record.rows)
                listing = finder.relist(listing, ChainMap(*map(dict, own)))
            if listing.problem and (isinstance(record, Record) or not match.patient_id):
                kind = kinds.get(listing.problem.code, Kind.UNREADABLE)
                record = Rejection(kind, listing.problem)
            if isinstance(record, Rejection):
                self._exclude(match.patient_id, site, listing.path, record)
                continue
            date = listing.date or record.scan_date
            facts = {"site": site, "date": str(date or ""), **listing.facts} | {"site": site}
            self.members.append(
                Member(
                    patient_id=match.patient_id,
                    site=site,
                    date=date,
                    listing=listing,
                    study_ids=study.study_ids,
                    record=record,
                    facts=clinical.merged(record.cells, facts),
                    is_named=match.is_named,
                )
            )

    def _record(self, rows: Sequence[int]) -> Record | Rejection:
        patient_id = max(self._matcher.patients[row] for row in rows)
        return self._sheet.record(rows, self._rows[self._sites[rows[0]], patient_id])

    def _chosen(
        self, study: StudyIds, date: datetime.date | None, rows: Sequence[int]
    ) -> list[Mapping[str, str]]:
        """Return the different choices of the rows about a study, or of all where none is."""
        if any(self._choices[row] for row in rows):
            rows = self._sheet.rows_about(study, date, rows) or rows
        own = [self._choices[row] for row in rows if self._choices[row]]
        return [one for place, one in enumerate(own) if one not in own[:place]]

    def exclude_unmatched_rows(self, matches: Sequence[Match]) -> None:
        """List the table's patients for whom no study was found."""
        claimed = {row for match in matches for row in match.rows}
        doubted = {one.patient_id for one in self.left_out if one.kind == Kind.AMBIGUOUS}
        for rows in self._matcher.groups():
            id_ = self._matcher.ids[rows[0]]
            patient_id = self._matcher.patients[rows[0]] or id_
            if rows[0] in claimed or patient_id in doubted:
                continue
            rejection = Rejection(Kind.NO_IMAGES, f"no images match row {rows[0]}")
            if not patient_id:
                rejection = Rejection(Kind.NO_ID, f"row {rows[0]} has no id")
            elif id_ and isinstance(own := self._sheet.record(rows), Rejection):
                rejection = own if own.kind == Kind.FILTERED else rejection
            image_id = id_ if id_ != patient_id else ""
            self._exclude(patient_id, self._sites[rows[0]], None, rejection, image_id)

    def require(self, conditions: Iterable[Condition]) -> None:
        """Apply conditions on the facts of each study."""
        for condition in conditions:
            name = condition.column.casefold()
            if name == "sex":
                spelled = "|".join(map(usual_sex, condition.value.split("|")))
                condition = replace(condition, value=spelled)
            cells = pd.Series([one.facts.get(name, "") for one in self.members], name=name)
            failed = condition.rejections(cells)
            self._drop(map(failed.get, range(len(self.members))))

    def require_window(self, header: str, days: int | None) -> None:
        """Keep the studies from at most `days` before their patient's event."""
        self._drop(
            window_rejection(one.date, one.record.events, header, days) for one in self.members
        )

    def check_patients(self) -> None:
        """Look at each patient's studies together."""
        labels = defaultdict(set)
        for member in self.members:
            labels[member.patient].add(member.record.label)
        named = {member.patient for member in self.members if member.is_named}
        first: dict[object, Member] = {}

        def rejection(member: Member) -> Rejection | None:
            listing = member.listing
            if len(labels[member.patient]) > 1:
                return Rejection(Kind.CONFLICTING, "this patient's studies have different labels")
            if member.patient in named and not member.is_named:
                return Rejection(Kind.OTHER_STUDY, "the table gives another accession number")
            study = listing.study_uid or (listing.path, *listing.options.values())
            original = first.setdefault((member.patient, member.date, study), member)
            if original is not member:
                return Rejection(Kind.DUPLICATE, f"the same study as {original.listing.path}")
            return None

        self._drop(map(rejection, self.members))

    def apply_options(self) -> None:
        """Give each study the choices of its rows. Several series make several members."""
        wanted = [self._chosen(one.study_ids, one.date, one.record.rows) for one in self.members]
        # Two patients may well have their tumours at the same coordinates.
        marks = [
            {
                (one[name], None if names_file(name, one[name]) else member.patient)
                for one in own
                for name in MARK_COLUMNS
                if name in one
            }
            for member, own in zip(self.members, wanted, strict=True)
        ]
        uses = Counter(mark for own in marks for mark in own)

        def rejection(own: Sequence[Mapping[str, str]], own_marks: set) -> Rejection | None:
            if any(uses[mark] > 1 for mark in own_marks):
                return Rejection(
                    Kind.AMBIGUOUS,
                    "the table gives this mask, point or outline to several studies; give each "
                    "study a row with its own accession number, folder name or scan date",
                )
            if len({one.get("series") for one in own}) < len(own):
                names = " or ".join(sorted({name for one in own for name in one} - {"series"}))
                reason = f"the rows of this study differ in {names}; keep one row for each series"
                return Rejection(Kind.AMBIGUOUS, reason)
            return None

        rejections = list(map(rejection, wanted, marks))
        self._drop(rejections)
        kept = [own for own, against in zip(wanted, rejections, strict=True) if not against]
        self.members = [
            replace(member, choices=one)
            for member, own in zip(self.members, kept, strict=True)
            for one in own or [{}]
        ]

    def split(self, config: SplitConfig) -> dict[tuple[str, str], str]:
        """Name the part of each (site, id), if the config gives a date or an external site."""
        if config.test_from:
            external = set(map(site_key, config.external_sites))
            undated = Rejection(Kind.NO_DATE, "the images have no date, which the split needs")
            self._drop(
                None if one.date or site_key(one.site) in external else undated
                for one in self.members
            )
        if not self.members or not (config.test_from or config.external_sites):
            return {}
        latest_first = sorted(self.members, key=lambda one: str(one.date), reverse=True)
        patients = {
            one.patient: Patient(
                id=one.patient_id, site=one.site, label=one.record.label, date=one.date
            )
            for one in latest_first
        }
        parts, _ = given_parts(list(patients.values()), config)
        return dict(zip(patients, parts, strict=True))

    def _drop(self, rejections: Iterable[Rejection | None]) -> None:
        judged = list(zip(self.members, rejections, strict=True))
        self.members = [member for member, rejection in judged if not rejection]
        for member, rejection in judged:
            if rejection:
                self._exclude(member.patient_id, member.site, member.listing.path, rejection)

    def _exclude(
        self, patient_id: str, site: str, path: Path | None, why: Rejection, image_id: str = ""
    ) -> None:
        self.left_out.append(Exclusion(patient_id, site, path, why.reason, str(why.kind), image_id))
