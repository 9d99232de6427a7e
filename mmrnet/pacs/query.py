"""Pull CT studies from a PACS into a folder, each whole or not at all."""

import datetime
import io
import logging
import shutil
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import dcmread

from mmrnet.errors import PeerError, RunError
from mmrnet.pacs.folders import claimed, sync
from mmrnet.pacs.peers import Destination, RefusedError, WebPeer
from mmrnet.pacs.remote import Archive, Row, archive_at
from mmrnet.pacs.search import as_count, ct_series, studies_between, studies_of
from mmrnet.storage import digest, whole

__all__ = ["Pulled", "discard_pulled", "pull", "pull_again", "pulled_root"]

_STUDIES, _RECEIPTS, _DRAFTS = "studies", "receipts", "drafts"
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

    A study is fetched once, and again only if the PACS's list of its CT series, their counts, its
    patient id or its accession number have changed. That holds after `discard_pulled` too.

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
    archive = archive_at(source, move_to)
    with claimed(folder, wait_s=0):
        shutil.rmtree(folder / _DRAFTS, ignore_errors=True)
        for name in (_STUDIES, _RECEIPTS, _DRAFTS):
            (folder / name).mkdir(mode=0o700, exist_ok=True)
        if dates:
            studies, missing = studies_between(archive, *dates), list[str]()
        else:
            studies, missing = studies_of(archive, accessions or ())
        pulled = Pulled(missing=missing)
        listings = defaultdict(list)
        for (study_uid, _), study in studies.items():
            # Our results may be all that is left under a patient id that was corrected.
            if "CT" in (study["ModalitiesInStudy"] or "CT"):
                listings[study_uid].append(study)
        for listing in listings.values():
            try:
                _pull_study(archive, listing, folder, pulled)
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


def _pull_study(archive: Archive, listing: list[Row], folder: Path, pulled: Pulled) -> None:
    study = listing[0]
    study_uid = study["StudyInstanceUID"]
    name = digest(study_uid)[:32]
    target, receipt, draft = (folder / part / name for part in (_STUDIES, _RECEIPTS, _DRAFTS))
    old_state, _, old_patient = (receipt.read_text() if receipt.is_file() else "").partition(" ")
    patient = digest([study_uid, study["PatientID"]])
    try:
        at_least = max(as_count(study["NumberOfStudyRelatedSeries"]), 1)
        series = ct_series(archive, study_uid, at_least=at_least)
        total = "" if all(series.values()) else study["NumberOfStudyRelatedInstances"]
        state = digest(
            [series, total, study["AccessionNumber"], [one["PatientID"] for one in listing]]
        )
        if state == old_state:
            pulled.skipped.append(target)
            return
        # What came before is now known to be a part, or another patient's, whatever happens next.
        if old_state:
            _write_receipt(receipt, "", old_patient)
        if target.exists():
            _remove(target, folder)
        if not series:
            return
        if len(listing) > 1:
            raise PeerError(
                f"{archive.peer} holds its images under {len(listing)} patient ids. Delete the "
                "wrong copy there."
            )
        draft.mkdir(mode=0o700)
        patients = set()
        for series_uid, count in series.items():
            patients |= _pull_series(archive, study_uid, series_uid, count, draft)
        if old_patient != patient and old_patient in patients:
            raise PeerError(
                f"{archive.peer} lists it under a new patient id, but sends images with the old "
                "one. Correct the images too, or withdraw its result with `mmrnet retract`."
            )
        if ct_series(archive, study_uid) != series:
            raise PeerError(f"{archive.peer} is still receiving it. The next pull tries again.")
        sync(*draft.iterdir(), draft)
        draft.replace(target)
        sync(target.parent)
        _write_receipt(receipt, state, patient)
        pulled.fetched.append(target)
    except PeerError as error:
        _log.warning("Study %s was not pulled: %s", name, error)
        pulled.failed[study_uid] = str(error)
        if not isinstance(error, RefusedError):  # A PACS that has gone down ends the pull here.
            archive.find("STUDY", {"StudyInstanceUID": study_uid})
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _pull_series(
    archive: Archive, study_uid: str, series_uid: str, count: int, draft: Path
) -> set[str]:
    """Return a digest of each patient id in its images."""
    files, patients = set(), set()

    def keep(content: bytes) -> None:
        keywords = ["StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID", "PatientID"]
        try:
            header = dcmread(io.BytesIO(content), stop_before_pixels=True, specific_tags=keywords)
            *place, instance, patient_id = (str(header.get(one, "")).strip() for one in keywords)
        except Exception:  # pydicom raises errors of many types on damage.
            raise ValueError("its header cannot be read") from None
        if place != [study_uid, series_uid]:
            raise ValueError("it is of another series")
        file = draft / f"{digest([series_uid, instance])[:32]}.dcm"
        file.touch(mode=0o600)
        file.write_bytes(content)
        files.add(file)
        patients.add(digest([study_uid, patient_id]))

    archive.fetch(study_uid, series_uid, keep)
    if len(files) < max(count, 1):
        raise PeerError(f"{archive.peer} sent {len(files)} of the {count} images of a series.")
    return patients


def _write_receipt(receipt: Path, state: str, patient: str) -> None:
    with whole(receipt) as note:
        note.touch(mode=0o600)
        note.write_text(f"{state} {patient}")


def _remove(study: Path, folder: Path) -> None:
    """Move it away first, so that an interruption leaves no part of a study to be scored."""
    shutil.rmtree(study.replace(folder / _DRAFTS / f"old-{study.name}"))
