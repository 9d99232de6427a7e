"""List a PACS's studies in full, though it may cut any reply short without saying so."""

import datetime
from collections.abc import Iterable
from typing import NamedTuple

from mmrnet.errors import PeerError
from mmrnet.pacs.remote import Archive, Row

_KEYS = dict.fromkeys(
    ("StudyInstanceUID", "StudyDate", "AccessionNumber", "NumberOfStudyRelatedSeries"), ""
) | {"ModalitiesInStudy": "CT"}
_DAY_MINUTES = 24 * 60

Studies = dict[str, Row]


class _Window(NamedTuple):
    """The days from `first` to `last`, or some minutes of one day."""

    first: datetime.date
    last: datetime.date
    start: int = 0
    end: int = _DAY_MINUTES

    def keys(self) -> Row:
        keys = {"StudyDate": f"{self.first:%Y%m%d}-{self.last:%Y%m%d}"}
        if self.end - self.start < _DAY_MINUTES:
            # Neighbours share an instant, so that no fraction of a second lies between them.
            start, end = (f"{n // 60:02}{n % 60:02}00" for n in (self.start, self.end))
            keys["StudyTime"] = f"{start}-{'235959.999999' if self.end == _DAY_MINUTES else end}"
        return keys

    def halves(self) -> list["_Window"]:
        if self.first < self.last:
            middle = self.first + datetime.timedelta((self.last - self.first).days // 2)
            return [self._replace(last=middle), self._replace(first=middle + datetime.timedelta(1))]
        minute = (self.start + self.end) // 2
        return (
            [self._replace(end=minute), self._replace(start=minute)] if minute > self.start else []
        )


def studies_between(archive: Archive, first: datetime.date, last: datetime.date) -> Studies:
    """Return the CT studies of these days by UID.

    A reply that was cut short in silence is as long as the longest, so each such reply is
    checked by asking for the two halves of its time.
    """
    found: Studies = {}
    longest = 2

    def ask(window: _Window) -> tuple[_Window, Studies, bool]:
        nonlocal longest
        reply = archive.find("STUDY", _KEYS | window.keys())
        studies = {row["StudyInstanceUID"]: row for row in reply.rows}
        found.update(studies)
        longest = max(longest, len(studies))
        return window, studies, reply.cut_short

    pending = [ask(_Window(first, last))]
    while pending:
        window, studies, cut_short = pending.pop()
        if not cut_short and len(studies) < longest:
            continue
        parts = [ask(half) for half in window.halves()]
        # If both halves bring the same again, the PACS does not match on what tells them apart.
        if any(part.keys() != studies.keys() for _, part, _ in parts):
            pending += parts
        elif cut_short:
            raise PeerError(
                f"{archive.peer} cuts its list of studies short, however narrow the query. "
                "Raise its limit, or pull by accession number."
            )
    days = f"{first:%Y%m%d}", f"{last:%Y%m%d}"
    return {uid: row for uid, row in found.items() if days[0] <= row["StudyDate"] <= days[1]}


def studies_of(archive: Archive, accessions: Iterable[str]) -> tuple[Studies, list[str]]:
    """Return the CT studies with exactly these accession numbers, and the numbers without any."""
    found: Studies = {}
    missing = []
    for accession in dict.fromkeys(filter(None, map(str.strip, accessions))):
        reply = archive.find("STUDY", _KEYS | {"AccessionNumber": accession})
        # To a PACS, * and ? are wild cards, which would bring in other patients.
        rows = [row for row in reply.rows if row["AccessionNumber"] == accession]
        if rows and reply.cut_short:
            raise PeerError(
                f"{archive.peer} cuts short the list of one accession number's studies."
            )
        found |= {row["StudyInstanceUID"]: row for row in rows}
        if not rows:
            missing.append(accession)
    return found, missing
