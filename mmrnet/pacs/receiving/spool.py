"""Received images on disk, in a folder for each study. No name there comes from a peer."""

import errno
import io
import os
import secrets
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

from pydicom import dcmread
from pydicom.datadict import keyword_dict
from pydicom.dataset import Dataset
from pydicom.uid import (
    CTImageStorage,
    EnhancedCTImageStorage,
    LegacyConvertedEnhancedCTImageStorage,
)

from mmrnet.dicom.reading.elements import Elements, Parsed, parse
from mmrnet.pacs.folders import DRAFTS, INCOMING, sync
from mmrnet.pacs.receiving.transfers import Arrival, Transfer, Transfers
from mmrnet.pacs.results.writing import is_own_result
from mmrnet.storage import digest

_IDENTITY = ("PatientID", "StudyInstanceUID")
_KEYWORDS = (*_IDENTITY, "SOPInstanceUID", "SeriesInstanceUID", "ImageType")
_TAGS = frozenset(keyword_dict[name] for name in _KEYWORDS)
_CT_CLASSES = (CTImageStorage, EnhancedCTImageStorage, LegacyConvertedEnhancedCTImageStorage)
_RESERVE_BYTES = 256 * 2**20


class Spool:
    """A folder's time of modification is that of its last image."""

    def __init__(self, folder: Path) -> None:
        self.incoming, self._drafts = folder / INCOMING, folder / DRAFTS
        self._lock = threading.Lock()  # Keeps a new image out of a folder that is being deleted.
        shutil.rmtree(self._drafts, ignore_errors=True)
        for one in (self.incoming, self._drafts):
            one.mkdir(mode=0o700, exist_ok=True)
        self.transfers = Transfers(folder)
        sync(self.incoming, folder)

    def store(self, content: bytes, transfer: Transfer) -> None:
        """Return once a DICOM file is safely on disk, or is known for one of our own results.

        Raises
        ------
        ValueError
            If it does not say which study and image it is.
        OSError
            If it cannot be kept.
        """
        parsed = Parsed(Elements(), Dataset())
        try:
            arrival = _identify(content, parsed)
        except ValueError:
            if parsed.meta.text("MediaStorageSOPClassUID") in _CT_CLASSES:
                file = _file_name(parsed.meta.text("MediaStorageSOPInstanceUID"))
                patient_id = Elements(parsed.dataset).text("PatientID")
                self.transfers.note_stray(transfer, file, patient_id)
            raise
        if not arrival:
            return
        self.transfers.expect(transfer, arrival)
        try:
            self._write(content, self.incoming / arrival.folder, arrival.file)
        except OSError:
            self.transfers.note_lost(transfer, arrival.folder, arrival.file, "not-stored")
            raise
        self.transfers.note_stored(transfer, arrival)

    def note_truncated_image(self, start: bytes, transfer: Transfer) -> None:
        """Remember an image of which only the start came, if that includes its whole header."""
        parsed = Parsed(Elements(), Dataset())
        with suppress(ValueError):
            if (arrival := _identify(start, parsed)) and parsed.pixel_offset:
                self.transfers.expect(transfer, arrival)
                self.transfers.note_lost(transfer, arrival.folder, arrival.file, "cut-short")

    def _write(self, content: bytes, folder: Path, name: str) -> None:
        usage = shutil.disk_usage(self.incoming)
        # Without room for results, nothing would be delivered, and so nothing ever deleted.
        if usage.free - len(content) < min(_RESERVE_BYTES, usage.total // 10):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        descriptor, draft = tempfile.mkstemp(dir=self._drafts)
        try:
            with os.fdopen(descriptor, "wb") as stream:
                stream.write(content)
                stream.flush()
                os.fsync(descriptor)
            with self._lock:
                if not folder.is_dir():
                    folder.mkdir(mode=0o700)
                    sync(self.incoming)
                Path(draft).replace(folder / name)
        except OSError:
            Path(draft).unlink(missing_ok=True)
            raise
        sync(folder)

    def delete(self, folder: Path, arrival_ns: int) -> bool:
        """Delete a study's images, unless another has come since `arrival_ns`."""
        with self._lock:
            if folder.stat().st_mtime_ns != arrival_ns:
                return False
            doomed = folder.replace(self._drafts / secrets.token_hex(8))
            self.transfers.forget(folder.name)
        shutil.rmtree(doomed)
        return True


def _identify(content: bytes, parsed: Parsed) -> Arrival | None:
    """Return an object's place in the spool, or None if it is a result of ours."""
    try:
        parse(io.BytesIO(content), _TAGS, parsed)
        tags = Elements(parsed.dataset)
        is_ct = parsed.meta.text("MediaStorageSOPClassUID") in _CT_CLASSES
        if not is_ct and is_own_result(dcmread(io.BytesIO(content), stop_before_pixels=True)):
            return None
    except Exception:  # pydicom raises errors of many types on damage, and quotes values.
        raise ValueError("its header cannot be read") from None
    if not (tags.text("StudyInstanceUID") and tags.text("SOPInstanceUID")):
        raise ValueError("it lacks a study UID or an instance UID")
    is_slice = is_ct and "LOCALIZER" not in tags.text("ImageType")
    return Arrival(
        folder=digest([tags.text(keyword) for keyword in _IDENTITY])[:32],
        file=_file_name(tags.text("SOPInstanceUID")),
        series=tags.text("SeriesInstanceUID") if is_slice else "",
        patient_id=tags.text("PatientID"),
        study_uid=tags.text("StudyInstanceUID"),
    )


def _file_name(instance_uid: str) -> str:
    return f"{digest(instance_uid)[:32]}.dcm"
