"""Received images on disk, in a folder for each study. No name there comes from a peer."""

import errno
import io
import os
import secrets
import shutil
import tempfile
import threading
from pathlib import Path

from pydicom import dcmread
from pydicom.datadict import keyword_dict
from pydicom.dataset import Dataset
from pydicom.uid import CTImageStorage

from mmrnet.dicom.elements import Elements, Parsed, parse, skim
from mmrnet.dicom.results import is_own_result
from mmrnet.pacs.folders import DRAFTS, INCOMING, sync
from mmrnet.storage import digest

_IDENTITY = ("PatientID", "StudyInstanceUID")
_TAGS = frozenset(keyword_dict[name] for name in (*_IDENTITY, "SOPInstanceUID"))
_RESERVE_BYTES = 256 * 2**20


class Spool:
    """A folder's time of modification is that of its last image."""

    def __init__(self, folder: Path) -> None:
        self.incoming, self._drafts = folder / INCOMING, folder / DRAFTS
        self._lock = threading.Lock()  # Keeps a new image out of a folder that is being deleted.
        shutil.rmtree(self._drafts, ignore_errors=True)
        for one in (self.incoming, self._drafts):
            one.mkdir(mode=0o700, exist_ok=True)
        sync(self.incoming, folder)

    def store(self, content: bytes) -> None:
        """Return once a DICOM file is safely on disk, or is known for one of our own results.

        Raises
        ------
        ValueError
            If it does not say which study and image it is.
        OSError
            If it cannot be kept.
        """
        if not (names := _names(content)):
            return
        folder = self.incoming / names[0]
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
                Path(draft).replace(folder / names[1])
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
        shutil.rmtree(doomed)
        return True


def _names(content: bytes) -> tuple[str, str] | None:
    """Return the names of an object's folder and file, or None if it is a result of ours."""
    parsed = Parsed(Elements(), Dataset())
    try:
        if not skim(content, _TAGS, parsed):
            parse(io.BytesIO(content), _TAGS, parsed)
        tags = Elements(parsed.dataset)
        is_ct = parsed.meta.text("MediaStorageSOPClassUID") == CTImageStorage
        if not is_ct and is_own_result(dcmread(io.BytesIO(content), stop_before_pixels=True)):
            return None
    except Exception:  # pydicom raises errors of many types on damage, and quotes values.
        raise ValueError("its header cannot be read") from None
    if not (tags.text("StudyInstanceUID") and tags.text("SOPInstanceUID")):
        raise ValueError("it lacks a study UID or an instance UID")
    study = digest([tags.text(keyword) for keyword in _IDENTITY])
    return study[:32], f"{digest(tags.text('SOPInstanceUID'))[:32]}.dcm"
