"""What a person corrected in a cohort, kept as one row for each action beside its table.

A row of a cohort has a `name`, under which `Corrections` stores actions and gives them back::

    corrections = Corrections("cohort.csv")
    row = read_cohort("cohort.csv", corrected=False).patients[0].rows[0]
    corrections.add(row.name, Action.POINT, "-41.5 12 -230", who="A. Reader")
    cells = corrections.of(row.name).applied_to(row.cells)
"""

import datetime
import logging
import os
import re
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from mmrnet.errors import TableError
from mmrnet.storage import digest
from mmrnet.tables.cohorts.exclusions import Kind, Rejection
from mmrnet.tables.cohorts.identifiers import id_key
from mmrnet.tables.journal import Journal
from mmrnet.tables.messages import listed

log = logging.getLogger(__name__)

SUFFIX = ".corrections.csv"
REASONS = (
    "no tumour visible",
    "tumour outside the scan",
    "several tumours",
    "after treatment",
    "wrong body region",
    "wrong contrast phase",
    "poor image quality",
    "wrong patient",
)
"""The reasons to exclude a study that a report names. Other text may identify someone."""
MAX_VALUE_LENGTH = 500

_COLUMNS = (
    *("number", "patient_id", "site", "action", "value", "who", "scores_seen_in"),
    *("table_mark", "path", "full_path", "key", "time"),
)
_POINT = re.compile(r"-?\d+(\.\d+)?( -?\d+(\.\d+)?){2}")
# Without it, a spreadsheet would make a number or a date of a series' id.
_SERIES_PREFIX = "series "


class Action(StrEnum):
    """What a person can do to a study. The first four take a value."""

    SERIES = "series"
    """Read this series, as the column `series` would name it. It withdraws an earlier click."""
    POINT = "point"
    """The tumour is at `x y z`, in LPS mm. This replaces the table's mask and point."""
    PROPOSAL = "proposal"
    """As `POINT`, for a place that a model proposed and the person accepted."""
    EXCLUDE = "exclude"
    """Leave the study out, for a reason that may start with one of `REASONS`."""
    CHECKED = "checked"
    """The study was looked at. This changes nothing that is read."""
    UNDO = "undo"
    """Take back the study's last action that still stands."""


class StudyName(NamedTuple):
    """Which row of a cohort table is meant, whatever its place in the table.

    `path` is absolute. `key` stands for the row's patient id, `study` and `series` in a form that
    no spreadsheet alters. `mark` names the row's own mask and point.
    """

    patient_id: str = ""
    site: str = ""
    path: Path = Path()
    key: str = ""
    mark: str = ""


def name_study(patient_id: str, site: str, path: Path, cells: Mapping[str, str]) -> StudyName:
    """Return the name of a row, from its cells before any correction."""
    key = digest([id_key(patient_id), cells.get("study", ""), cells.get("series", "")])
    marks = [f"{name} {Path(cells[name]).name}" for name in ("mask", "point") if cells.get(name)]
    return StudyName(patient_id, site, path, f"k{key[:12]}", " and ".join(marks))


class Correction(NamedTuple):
    """One action. `scores_seen_in` names the run whose score of the patient was on show, if any."""

    number: int
    patient_id: str
    action: Action
    value: str
    who: str
    time: datetime.datetime
    scores_seen_in: str
    table_mark: str


@dataclass(frozen=True, kw_only=True)
class Review:
    """What a study's corrections come to. Text is empty where there is none of that kind.

    Attributes
    ----------
    series, point, exclusion
        The chosen series, the tumour's place, and the reason why the study is left out.
    is_proposal
        Whether `point` is a model's proposal that the person accepted.
    is_outdated
        Whether a click was set aside, because the table has gained another mask or point since.
    standing
        The actions that are not undone, oldest first. Undo takes back the last.
    history
        Every action, oldest first.
    """

    series: str = ""
    point: str = ""
    exclusion: str = ""
    is_proposal: bool = False
    is_outdated: bool = False
    standing: tuple[Correction, ...] = ()
    history: tuple[Correction, ...] = ()

    @property
    def is_checked(self) -> bool:
        """Whether the person has finished with the study. Choosing a series does not finish it."""
        return bool(self.exclusion or (self.standing and self.standing[-1].action != Action.SERIES))

    @property
    def rejection(self) -> Rejection:
        """The exclusion, with a kind that identifies no one."""
        known = (one for one in REASONS if self.exclusion.casefold().startswith(one))
        kind = f"{Kind.REVIEW}: {next(known, 'another reason')}"
        return Rejection(kind, f"Excluded in review: {self.exclusion}")

    def applied_to(self, cells: Mapping[str, str]) -> dict[str, str]:
        """Return a row's cells with the chosen series and point."""
        changes = {"series": self.series} if self.series else {}
        if self.series and "thickness" in cells:  # It was that of another series.
            changes["thickness"] = ""
        if self.point:
            changes |= {"point": self.point, "mask": "", "segment": ""}
        return {**cells, **changes}


def review_of(study: StudyName, history: Sequence[Correction]) -> Review:
    """Return what these actions on a study come to."""
    standing: list[Correction] = []
    for one in history:
        standing = standing[:-1] if one.action == Action.UNDO else [*standing, one]
    review = Review(standing=tuple(standing), history=tuple(history))
    for one in standing:
        if one.action == Action.EXCLUDE:
            review = replace(review, exclusion=one.value or "no reason given")
        elif one.action == Action.SERIES:
            # The bowel moves between series, and the patient may have been turned over.
            review = replace(review, series=one.value, point="", is_proposal=False)
        elif one.action in (Action.POINT, Action.PROPOSAL):
            is_outdated = study.mark not in ("", one.table_mark)
            review = replace(
                review,
                point="" if is_outdated else one.value,
                is_proposal=one.action == Action.PROPOSAL and not is_outdated,
                is_outdated=is_outdated,
            )
    return review


class Corrections:
    """The corrections of a cohort table: `cohort.corrections.csv` for `cohort.csv`.

    Threads may share one object, and processes one file. Each call sees all that was saved before
    it, and reads the file only if someone else has changed it. Any call raises `TableError` if the
    file was edited so that it cannot be understood.
    """

    def __init__(self, cohort: Path | str) -> None:
        self.path = Path(cohort).with_suffix(SUFFIX)
        self._folder = self.path.absolute().parent.resolve()
        self._journal = Journal(self.path, _COLUMNS)
        self._lock = threading.RLock()
        self._by_key: dict[str, list[tuple[set[str], Correction]]] = defaultdict(list)
        self._last_number = 0

    def of(self, study: StudyName) -> Review:
        """Return what the corrections of one study come to."""
        return self.of_each([study])[0]

    def of_each(self, studies: Iterable[StudyName]) -> list[Review]:
        """Return the same for many studies, with one look at the file."""
        with self._lock:
            self._refresh()
            return [review_of(study, self._history(study)) for study in studies]

    def unmatched(self, studies: Iterable[StudyName]) -> list[Correction]:
        """Return the actions that are about none of these studies, oldest first."""
        with self._lock:
            self._refresh()
            matched = {one for study in studies for one in self._history(study)}
            return sorted({one for own in self._by_key.values() for _, one in own} - matched)

    def warn_of_unmatched(self, studies: Iterable[StudyName]) -> int:
        """Log the corrections that are about none of these studies, and return their number."""
        lost = [one for one in self.unmatched(studies) if one.action != Action.CHECKED]
        if lost:
            log.warning(
                "%d row(s) of %s match no row of the cohort table, and are not applied. They are "
                "about %s. If those images have moved, put their new place in the column 'path'.",
                *(len(lost), self.path, listed(dict.fromkeys(one.patient_id for one in lost))),
            )
        return len(lost)

    def add(
        self,
        study: StudyName,
        action: Action | str,
        value: str = "",
        *,
        who: str,
        scores_seen_in: Path | str = "",
    ) -> Review:
        """Save an action, and return the study's new state once it is on the disk.

        `value` is the series, `x y z` or the reason. The caller checks that the study has that
        series or point. Give the run folder as `scores_seen_in` whenever the person could see that
        run's score of this patient. An undo with nothing to take back saves nothing.

        Raises
        ------
        ValueError
            If the action is unknown, or its value is missing, malformed or too long.
        TableError
            If the file cannot be written.
        """
        action, value = Action(action), " ".join(value.split())
        if problem := _problem(action, value, needs_reason=True):
            raise ValueError(problem)
        with self._lock, self._journal.locked():
            review = self.of(study)
            if action == Action.UNDO and not review.standing:
                return review
            run = self._relative(Path(scores_seen_in).resolve()) if scores_seen_in else ""
            cells = {
                "number": str(self._last_number + 1),
                "patient_id": study.patient_id,
                "site": study.site,
                "action": str(action),
                "value": _SERIES_PREFIX * (action == Action.SERIES) + value,
                "who": who,
                "scores_seen_in": run,
                "table_mark": study.mark,
                "path": self._relative(study.path),
                "full_path": str(study.path),
                "key": study.key,
            }
            self._take(self._journal.append(cells), "the new row")
            return self.of(study)

    def _relative(self, path: Path) -> str:
        return f"./{os.path.relpath(path, self._folder)}"

    def _history(self, study: StudyName) -> list[Correction]:
        own = self._by_key.get(study.key, ())
        return sorted(one for paths, one in own if str(study.path) in paths)

    def _refresh(self) -> None:
        with self._journal.changed_rows() as rows:
            if rows is not None:
                self._by_key.clear()
                self._last_number = 0
                for row, cells in rows.items():
                    self._take(cells, f"row {row}")

    def _take(self, cells: Mapping[str, str], where: str) -> None:
        value = cells["value"]
        try:
            if cells["action"] not in list(Action):
                raise ValueError(f"the action must be one of {listed(map(str, Action), limit=6)}")
            action = Action(cells["action"])
            value = value.removeprefix(_SERIES_PREFIX) if action == Action.SERIES else value
            if problem := _problem(action, value, needs_reason=False):
                raise ValueError(problem)
            if not cells["number"].isdecimal():
                raise ValueError("'number' must be a whole number")
            time = datetime.datetime.fromisoformat(cells["time"]).astimezone(datetime.UTC)
        except ValueError as error:
            raise TableError(f"{self.path}, {where}: {error}. Mend or delete that row.") from None
        correction = Correction(
            *(int(cells["number"]), cells["patient_id"], action, value, cells["who"], time),
            *(cells["scores_seen_in"], cells["table_mark"]),
        )
        # The first holds when the table moves with its images, the second when it moves alone.
        paths = {os.path.normpath(self._folder / cells["path"]), cells["full_path"]}
        self._by_key[cells["key"]].append((paths, correction))
        self._last_number = max(self._last_number, correction.number)


def _problem(action: Action, value: str, *, needs_reason: bool) -> str:
    if len(value) > MAX_VALUE_LENGTH:
        return f"a value may have at most {MAX_VALUE_LENGTH} characters"
    if action in (Action.POINT, Action.PROPOSAL) and not _POINT.fullmatch(value):
        return f"a point is three numbers such as '-41.5 12 -230', not {value!r}"
    if not value and (action == Action.SERIES or (action == Action.EXCLUDE and needs_reason)):
        return "name the series" if action == Action.SERIES else "give a reason for the exclusion"
    return ""
