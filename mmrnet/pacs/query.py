"""Pull CT studies from a PACS into a folder, each whole or not at all."""

import datetime
import io
import logging
import re
import shutil
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import dcmread

from mmrnet.errors import PeerError, RunError
from mmrnet.pacs.folders import claimed, sync
from mmrnet.pacs.peers import Destination, WebPeer
from mmrnet.pacs.remote import Archive, DimseArchive, Row, WebArchive
from mmrnet.pacs.search import studies_between, studies_of
from mmrnet.storage import digest, whole

__all__ = ["Pulled", "discard_pulled", "pull", "pull_again", "pulled_root"]

_STUDIES, _RECEIPTS, _DRAFTS = "studies", "receipts", "drafts"
_SERIES_KEYS = dict.fromkeys(
    ("SeriesInstanceUID", "Modality", "NumberOfSeriesRelatedInstances"), ""
)
_UID = re.compile(r"[0-9][0-9.]{0,63}")
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Pulled:
    """What a pull did.

    Attributes
    ----------
    fetched, skipped
        The folders of the studies that came now, and of those that had come before.
    failed
        For each study that did not come whole, by its UID: why. The next pull tries again.
    missing
        The accession numbers for which the PACS has no CT study.
    """

    fetched: list[Path] = field(default_factory=list)
    skipped: list[Path] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)


def pull(
    source: Destination,
    folder: Path,
    *,
    dates: tuple[datetime.date, datetime.date] | None = None,
    accessions: Iterable[str] | None = None,
    move_to: tuple[str, int] | None = None,
) -> Pulled:
    """Fetch the CT series of some studies into `pulled_root(folder)`, readable by its owner alone.

    A study is fetched once, and again only if the PACS's list of its CT series or their counts
    have changed. That holds after `discard_pulled` too.

    Parameters
    ----------
    dates, accessions
        Give one: the first and the last study date, or accession numbers.
    move_to
        The host and port of ours to which the PACS sends for our AE title. With it, a DICOM
        node is asked for C-MOVE; without it, for C-GET.

    Raises
    ------
    PeerError
        If the PACS cannot be queried in full.
    RunError
        If another pull is using the folder, or the images cannot be written.
    """
    if (dates is None) == (accessions is None) or isinstance(accessions, str):
        raise ValueError("give either dates or a list of accessions")
    if dates and dates[0] > dates[1]:
        raise ValueError(f"the first date, {dates[0]}, is after the last, {dates[1]}")
    if move_to and (isinstance(source, WebPeer) or source.tls):
        raise ValueError("C-MOVE needs a DICOM node without TLS; use C-GET or DICOMweb")
    archive = WebArchive(source) if isinstance(source, WebPeer) else DimseArchive(source, move_to)
    with claimed(folder, wait_s=0):
        shutil.rmtree(folder / _DRAFTS, ignore_errors=True)
        for name in (_STUDIES, _RECEIPTS, _DRAFTS):
            (folder / name).mkdir(mode=0o700, exist_ok=True)
        if dates:
            studies, missing = studies_between(archive, *dates), list[str]()
        else:
            studies, missing = studies_of(archive, accessions or ())
        pulled = Pulled(missing=missing)
        for study in studies.values():
            try:
                _pull_study(archive, study, folder, pulled)
            except OSError as error:
                raise RunError(f"Cannot write images to {folder} ({error.strerror}).") from None
    counts = map(len, (pulled.fetched, pulled.skipped, pulled.failed, missing))
    _log.info("Pulled %d studies; %d had come before, %d failed, %d were not found.", *counts)
    return pulled


def pulled_root(folder: Path) -> Path:
    """Return the folder that holds a folder for each pulled study: what to give to `batch`."""
    return folder / _STUDIES


def discard_pulled(folder: Path, *, keep_days: float) -> int:
    """Delete the images of studies that were pulled over `keep_days` ago, and return how many."""
    with claimed(folder, wait_s=0):
        limit = time.time() - keep_days * 86_400
        old = [one for one in pulled_root(folder).glob("*") if one.stat().st_mtime <= limit]
        for study in old:
            _remove(study, folder)
    return len(old)


def pull_again(folder: Path, studies: Iterable[Path]) -> None:
    """Have the next pull fetch these discarded studies, although they have come before."""
    for study in studies:
        if study.is_relative_to(pulled_root(folder).absolute()):
            name = study.relative_to(pulled_root(folder).absolute()).parts[0]
            (folder / _RECEIPTS / name).unlink(missing_ok=True)


def _pull_study(archive: Archive, study: Row, folder: Path, pulled: Pulled) -> None:
    study_uid = study["StudyInstanceUID"]
    name = digest(study_uid)[:32]
    target, receipt, draft = (folder / part / name for part in (_STUDIES, _RECEIPTS, _DRAFTS))
    # An empty UID would match every study. A PACS that has gone down ends the pull here.
    keys = _SERIES_KEYS | {"StudyInstanceUID": study_uid}
    reply = archive.find("SERIES", keys) if _UID.fullmatch(study_uid) else None
    try:
        if reply is None:
            raise PeerError(f"{archive.peer} gives it no valid UID.")
        if reply.cut_short or len(reply.rows) < _count(study["NumberOfStudyRelatedSeries"]):
            raise PeerError(f"{archive.peer} cuts the list of its series short. Raise its limit.")
        series = {
            row["SeriesInstanceUID"]: _count(row["NumberOfSeriesRelatedInstances"])
            for row in reply.rows
            if row["Modality"] in ("CT", "")
        }
        if not series:
            return
        if receipt.is_file() and receipt.read_text() == digest(series):
            pulled.skipped.append(target)
            return
        draft.mkdir(mode=0o700)
        for series_uid, count in series.items():
            _pull_series(archive, study_uid, series_uid, count, draft)
        sync(*draft.iterdir(), draft)
        if target.exists():
            _remove(target, folder)
        draft.replace(target)
        sync(target.parent)
        with whole(receipt) as note:
            note.touch(mode=0o600)
            note.write_text(digest(series))
        pulled.fetched.append(target)
    except PeerError as error:
        _log.warning("Study %s was not pulled: %s", name, error)
        pulled.failed[study_uid] = str(error)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _pull_series(
    archive: Archive, study_uid: str, series_uid: str, count: int, draft: Path
) -> None:
    if not _UID.fullmatch(series_uid):
        raise PeerError(f"{archive.peer} gives one of its series no valid UID.")
    files = set()

    def keep(content: bytes) -> None:
        keywords = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"]
        try:
            header = dcmread(io.BytesIO(content), stop_before_pixels=True, specific_tags=keywords)
            *place, instance = (header.get(keyword) for keyword in keywords)
        except Exception:  # pydicom raises errors of many types on damage.
            raise ValueError("its header cannot be read") from None
        if place != [study_uid, series_uid]:
            raise ValueError("it is of another series")
        file = draft / f"{digest([series_uid, instance])[:32]}.dcm"
        file.touch(mode=0o600)
        file.write_bytes(content)
        files.add(file)

    archive.fetch(study_uid, series_uid, keep)
    if len(files) < max(count, 1):
        raise PeerError(f"{archive.peer} sent {len(files)} of the {count} images of a series.")


def _remove(study: Path, folder: Path) -> None:
    """Move it away first, so that an interruption leaves no part of a study to be scored."""
    shutil.rmtree(study.replace(folder / _DRAFTS / f"old-{study.name}"))


def _count(text: str) -> int:
    """A PACS need not give counts."""
    return int(text) if text.isdecimal() else 0
