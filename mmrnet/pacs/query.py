"""Pull CT studies from a PACS into a folder, each whole or not at all."""

import datetime
import io
import logging
import os
import shutil
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path

from pydicom import dcmread

from mmrnet.errors import PeerError, RunError
from mmrnet.pacs.audit import record
from mmrnet.pacs.folders import locked, sync
from mmrnet.pacs.peers import Destination, WebPeer
from mmrnet.pacs.remote import Archive, Row, archive_at
from mmrnet.pacs.search import as_count, copies_of, ct_series, studies_between, studies_of
from mmrnet.storage import atomic_write, digest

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
    audit_folder: Path | None = None,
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
    audit_folder
        The folder of the audit log, if that is not `folder`.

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
    with locked(folder, wait_s=0):
        shutil.rmtree(folder / _DRAFTS, ignore_errors=True)
        for name in (_STUDIES, _RECEIPTS, _DRAFTS):
            (folder / name).mkdir(mode=0o700, exist_ok=True)
        if dates:
            studies, missing = studies_between(archive, *dates), list[str]()
        else:
            studies, missing = studies_of(archive, accessions or ())
        pulled = Pulled(missing=missing)
        for study in {study_uid: row for (study_uid, _), row in studies.items()}.values():
            copies = copies_of(archive, study)  # A PACS that has gone down ends the pull here.
            try:
                _pull_study(archive, copies, folder, pulled, audit_folder or folder)
            except OSError as error:
                raise RunError(f"Cannot write images to {folder} ({error.strerror}).") from None
    counts = map(len, (pulled.fetched, pulled.skipped, pulled.failed, missing))
    _log.info("Pulled %d studies; %d had come before, %d failed, %d were not found.", *counts)
    return pulled


def pulled_root(folder: Path) -> Path:
    """Return the folder that holds a folder for each pulled study: what to give to `batch`."""
    return folder / _STUDIES


def discard_pulled(folder: Path, *, keep_days: float, but: Collection[Path] = ()) -> int:
    """Delete the images of studies that were pulled over `keep_days` ago, and return how many.

    The studies at or above the paths in `but` are kept.
    """
    with locked(folder, wait_s=0):
        limit = time.time() - keep_days * 86_400
        old = [
            one
            for one in pulled_root(folder).glob("*")
            if one.stat().st_mtime <= limit
            and not any(path.is_relative_to(os.path.abspath(one)) for path in but)  # noqa: PTH100
        ]
        for study in old:
            _remove(study, folder)
    return len(old)


def pull_again(folder: Path, studies: Iterable[Path]) -> None:
    """Have the next pull fetch these discarded studies, although they have come before."""
    for study in studies:
        if study.is_relative_to(pulled_root(folder).absolute()):
            name = study.relative_to(pulled_root(folder).absolute()).parts[0]
            (folder / _RECEIPTS / name).unlink(missing_ok=True)


def _pull_study(
    archive: Archive, copies: list[Row], folder: Path, pulled: Pulled, audit_folder: Path
) -> None:
    study = copies[0]
    study_uid = study["StudyInstanceUID"]
    name = digest(study_uid)[:32]
    target, receipt, draft = (folder / part / name for part in (_STUDIES, _RECEIPTS, _DRAFTS))
    old_state, _, old_patient = (receipt.read_text() if receipt.is_file() else "").partition(" ")
    patient = digest([study_uid, study["PatientID"]])
    facts = {
        "peer": str(archive.peer),
        "study_uid": study_uid,
        "patient_id": study["PatientID"],
        "accession": study["AccessionNumber"],
    }
    try:
        at_least = max(as_count(study["NumberOfStudyRelatedSeries"]), 1)
        series = ct_series(archive, study_uid, at_least=at_least)
        total = "" if all(series.values()) else study["NumberOfStudyRelatedInstances"]
        state = digest([series, total, study["AccessionNumber"], patient, len(copies)])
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
        if len(copies) > 1:
            raise PeerError(
                f"{archive.peer} holds its images under {len(copies)} patient ids. Delete the "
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
        images = len(list(target.iterdir()))
        record(audit_folder, "pulled", **facts, series=len(series), images=images)
    except PeerError as error:
        _log.warning("Study %s was not pulled: %s", name, error)
        pulled.failed[study_uid] = str(error)
        record(audit_folder, "pull-failed", **facts, reason=str(error))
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
    with atomic_write(receipt) as note:
        note.write_text(f"{state} {patient}")


def _remove(study: Path, folder: Path) -> None:
    """Move it away first, so that an interruption leaves no part of a study to be scored."""
    shutil.rmtree(study.replace(folder / _DRAFTS / f"old-{study.name}"))
