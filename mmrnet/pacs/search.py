"""List a PACS's studies and series in full, though it may cut a reply short without saying so."""

import datetime
import re
from collections.abc import Iterable
from contextlib import suppress
from string import digits
from typing import NamedTuple

from mmrnet.errors import PeerError
from mmrnet.pacs.peers import Destination, RefusedError
from mmrnet.pacs.remote import Archive, Reply, Row, archive_at
from mmrnet.pacs.results.sent import FIRST_SERIES

_STUDY_KEYS = {
    "StudyInstanceUID": "",
    "StudyDate": "",
    "PatientID": "",
    "AccessionNumber": "",
    "NumberOfStudyRelatedSeries": "",
    "NumberOfStudyRelatedInstances": "",
    "ModalitiesInStudy": "CT",
}
_SERIES_KEYS = dict.fromkeys(
    ("SeriesInstanceUID", "Modality", "SeriesNumber", "NumberOfSeriesRelatedInstances"), ""
)
_UID = re.compile(r"[0-9][0-9.]{0,63}")
_DAY_MINUTES = 24 * 60
_DAY, _WEEK = datetime.timedelta(1), datetime.timedelta(7)

Studies = dict[tuple[str, str], Row]
"""By study UID and patient id, since a PACS may hold one study under two patients."""


class _Window(NamedTuple):
    """The days from `first` to `last`, or some minutes of one day."""

    first: datetime.date
    last: datetime.date
    start: int = 0
    end: int = _DAY_MINUTES

    @property
    def is_timed(self) -> bool:
        return self.end - self.start < _DAY_MINUTES

    def keys(self) -> Row:
        keys = {"StudyDate": f"{self.first:%Y%m%d}-{self.last:%Y%m%d}"}
        if self.is_timed:
            # Neighbours share an instant, so that no fraction of a second lies between them.
            start, end = (f"{n // 60:02}{n % 60:02}00" for n in (self.start, self.end))
            keys["StudyTime"] = f"{start}-{'235959.999999' if self.end == _DAY_MINUTES else end}"
        return keys

    def halves(self) -> list["_Window"]:
        if self.first < self.last:
            middle = self.first + datetime.timedelta((self.last - self.first).days // 2)
            return [self._replace(last=middle), self._replace(first=middle + _DAY)]
        minute = (self.start + self.end) // 2
        halves = [self._replace(end=minute), self._replace(start=minute)]
        return halves if minute > self.start else []


def studies_between(archive: Archive, first: datetime.date, last: datetime.date) -> Studies:
    """Return the CT studies of these days, or raise `PeerError` if some may be missing.

    A reply that was cut short in silence is as long as the longest, so each such reply is
    checked by asking for the two halves of its time.
    """
    found: Studies = {}
    found_by_time: Studies = {}
    longest = 2

    def ask(window: _Window) -> tuple[_Window, Reply]:
        nonlocal longest
        reply = archive.find("STUDY", _STUDY_KEYS | window.keys())
        found.update(_studies(reply))
        if window.is_timed:
            found_by_time.update(_studies(reply))
        longest = max(longest, len(reply.rows))
        return window, reply

    pending = [ask(_Window(first, last))]
    unsplit, days = [], []
    while pending:
        window, reply = pending.pop()
        if not reply.cut_short and len(reply.rows) < longest:
            continue
        try:
            parts = [ask(half) for half in window.halves()]
        except RefusedError:  # Study Time need not be searchable.
            parts = []
        # If both halves bring the same again, the PACS does not match on what tells them apart.
        if all(_studies(part).keys() == _studies(reply).keys() for _, part in parts):
            unsplit.append((window, reply))
            continue
        pending += parts
        if parts[0][0].is_timed and not window.is_timed:
            days.append((window, reply))
    # A study without a time is in neither half of its day, and there may be more like it.
    unsplit += [
        (day, reply) for day, reply in days if _studies(reply).keys() - found_by_time.keys()
    ]
    for window, reply in unsplit:
        _check_answered(archive, reply)
        if reply.cut_short or (
            len(reply.rows) == longest and _is_at_limit(archive, window, reply, found)
        ):
            raise PeerError(
                f"{archive.peer} cuts its list of studies short at {len(reply.rows)} results. "
                f"Narrower queries did not help, so some studies of {window.first} may be missing. "
                "Raise the PACS's limit on query results, or pull by accession number."
            )
    span = f"{first:%Y%m%d}", f"{last:%Y%m%d}"
    return {key: row for key, row in found.items() if span[0] <= row["StudyDate"] <= span[1]}


def _is_at_limit(archive: Archive, window: _Window, reply: Reply, found: Studies) -> bool:
    """Tell whether a reply that cannot be split is as long as the PACS lets any reply be."""

    def ask(keys: Row) -> Studies | None:
        with suppress(RefusedError):
            answer = archive.find("STUDY", _STUDY_KEYS | keys)
            if answer.rows or not answer.cut_short:
                return _studies(answer)
        return None

    listed = _studies(reply)
    # More days must bring a longer list, unless the PACS has nothing on them.
    wider = ask(_Window(window.first - _WEEK, window.last + _WEEK).keys())
    if wider and len(wider) > len(listed):
        return False
    if len(found | (wider or {})) > len(listed):
        return True
    before = _Window(window.first - _WEEK, window.first - _DAY)
    after = _Window(window.last + _DAY, window.last + _WEEK)
    others = [before.keys(), after.keys()] if wider else []
    others += [window.keys() | {"PatientID": f"*{digit}"} for digit in digits]
    answers = [ask(keys) for keys in others]
    if any(answer.keys() - listed.keys() for answer in answers if answer):
        return True
    # With nothing else to go by, a round number is more likely a limit than a count.
    ignores_patient = all(answer in (None, listed) for answer in answers[-len(digits) :])
    return ignores_patient and not reply.is_paged and len(listed) % 10 == 0


def studies_of(archive: Archive, accessions: Iterable[str]) -> tuple[Studies, list[str]]:
    """Return the CT studies with exactly these accession numbers, and the numbers without any."""
    found: Studies = {}
    missing = []
    for accession in dict.fromkeys(filter(None, map(str.strip, accessions))):
        reply = archive.find("STUDY", _STUDY_KEYS | {"AccessionNumber": accession})
        _check_whole(archive, reply, "one accession number's studies")
        # To a PACS, * and ? are wild cards, which would bring in other patients.
        own = {
            key: row for key, row in _studies(reply).items() if row["AccessionNumber"] == accession
        }
        found |= own
        if not own:
            missing.append(accession)
    return found, missing


def copies_of(archive: Archive, study: Row) -> list[Row]:
    """Return a row for each patient id under which the PACS has CT images of a listed study.

    Orthanc, for one, shows only one of them to a query that matches on the modality.
    """
    study_uid = study["StudyInstanceUID"]
    rows: list[Row] = []
    if _UID.fullmatch(study_uid):
        keys = _STUDY_KEYS | {"StudyInstanceUID": study_uid, "ModalitiesInStudy": ""}
        with suppress(RefusedError):
            reply = archive.find("STUDY", keys)
            _check_answered(archive, reply)
            rows = [row for key, row in _studies(reply).items() if key[0] == study_uid]
    # Our results may be all that is left under a patient id that was corrected.
    return [row for row in rows if "CT" in (row["ModalitiesInStudy"] or "CT")] or [study]


def ct_series(archive: Archive, study_uid: str, *, at_least: int = 0) -> dict[str, int]:
    """Return the number of images in each CT series by its UID, or 0 where the PACS does not say.

    `at_least` is the number of series, of any modality, that the study is known to have.
    """
    if not _UID.fullmatch(study_uid):  # An empty one would match every study.
        raise RefusedError(f"{archive.peer} gives it no valid UID.")
    reply = archive.find("SERIES", _SERIES_KEYS | {"StudyInstanceUID": study_uid})
    _check_whole(archive, reply, "a study's series")
    if len(reply.rows) < at_least:
        raise RefusedError(f"{archive.peer} lists only {len(reply.rows)} of its {at_least} series.")
    counts: dict[str, int] = {}
    for row in reply.rows:
        series_uid, modality = row["SeriesInstanceUID"], row["Modality"]
        is_ct = modality == "CT" if modality else as_count(row["SeriesNumber"]) < FIRST_SERIES
        if not is_ct or row["StudyInstanceUID"] not in ("", study_uid):
            continue
        if not _UID.fullmatch(series_uid):
            raise RefusedError(f"{archive.peer} gives one of its series no valid UID.")
        count = as_count(row["NumberOfSeriesRelatedInstances"])
        count = count or _count_listed(archive, study_uid, series_uid)
        counts[series_uid] = max(count, counts.get(series_uid, 0))
    return counts


def image_counts(peer: Destination, study_uid: str) -> dict[str, int] | None:
    """Return how many images an archive has of each CT series of a study, by series UID.

    Our own results are not counted, nor is a series whose count the archive does not give. An
    archive that does not know the study gives `{}`, and one that takes no queries or gives no
    counts gives None.

    Raises
    ------
    PeerError
        If the archive cannot be reached, is busy, or does not answer in time.
    """
    if not _UID.fullmatch(study_uid):
        return None
    archive = archive_at(peer)
    with suppress(RefusedError):
        counts = ct_series(archive, study_uid)
        known = {series_uid: count for series_uid, count in counts.items() if count}
        return None if counts and not known else known
    # Some refuse to list the series of a study that they lack. One that has just died ends here.
    with suppress(RefusedError):
        reply = archive.find("STUDY", {"StudyInstanceUID": study_uid})
        _check_answered(archive, reply)
        return None if reply.rows else {}
    return None


def as_count(text: str) -> int:
    """Read a count, which a PACS need not give."""
    return int(text) if text.isdecimal() else 0


def _count_listed(archive: Archive, study_uid: str, series_uid: str) -> int:
    keys = {"StudyInstanceUID": study_uid, "SeriesInstanceUID": series_uid, "SOPInstanceUID": ""}
    try:
        reply = archive.find("IMAGE", keys)
        _check_whole(archive, reply, "a series' images")
    except RefusedError:
        return 0
    own = (row for row in reply.rows if row["SeriesInstanceUID"] in ("", series_uid))
    return len({row["SOPInstanceUID"] for row in own} - {""})


def _studies(reply: Reply) -> Studies:
    return {(row["StudyInstanceUID"], row["PatientID"]): row for row in reply.rows}


def _check_answered(archive: Archive, reply: Reply) -> None:
    if reply.cut_short and not reply.rows:
        raise PeerError(
            f"{archive.peer} did not answer a query ({reply.cut_short}). It may be busy: try "
            "again later, and check that it lets us query."
        )


def _check_whole(archive: Archive, reply: Reply, what: str) -> None:
    _check_answered(archive, reply)
    if reply.cut_short:
        raise RefusedError(
            f"{archive.peer} cuts short the list of {what} ({reply.cut_short}). Raise its limit."
        )
