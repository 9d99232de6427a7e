"""Find all the studies under a path, or one of them by its key."""

import os
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from weakref import WeakValueDictionary

from mmrnet.dicom.reading.catalogue import Catalogue, Entry
from mmrnet.dicom.reading.studies import Study
from mmrnet.dicom.selection.joining import with_joined
from mmrnet.dicom.volume_files.scans import describe_volume_file
from mmrnet.progress import Progress, silent

_KEPT_CATALOGUES = 16
_MIN_LIFETIME_S = 60
_LIFETIME_FACTOR = 20  # Listing a path again takes at most a twentieth of the time.

_lock = threading.Lock()
_path_locks: "WeakValueDictionary[tuple, threading.Lock]" = WeakValueDictionary()
_recent: dict[tuple, tuple[Catalogue, float]] = {}  # Each with the time at which it expires.


def find_studies(path: Path | str) -> list[Study]:
    """Return the studies in a folder, zip, DICOMDIR, DICOM file, or NIfTI, NRRD or MHA file.

    Pixels are read only to tell whether two images at one position are copies.

    Raises
    ------
    ImageError
        If there is no study at all. A study without CT is returned like any other.
    """
    return list(iter_studies(path))


def iter_studies(path: Path | str, *, progress: Progress | None = None) -> Iterator[Study]:
    """Yield what `find_studies` returns, holding the headers of one study at a time.

    Parameters
    ----------
    progress
        Called with a stage, the count done and the total, which is 0 while files are listed.
    """
    progress = progress or silent
    catalogue = Catalogue(Path(path), progress)
    for done, entry in enumerate(catalogue.entries, 1):
        yield _study(catalogue, entry)
        progress("Reading studies", done, len(catalogue.entries))


def find_study(path: Path | str, key_or_uid: str) -> Study:
    """Return the study under `path` that has this `Study.key` or study UID.

    Calls for one path, from any thread, share one listing. It is made again once a folder or a
    file of the study has changed.

    Raises
    ------
    ImageError
        If there is no such study, or if several have the UID.
    """
    path = Path(path)
    slot = (os.getpid(), path, path.absolute())
    with _lock:
        path_lock = _path_locks.setdefault(slot, threading.Lock())
    with path_lock:
        catalogue, expiry = _recent.get(slot, (None, 0.0))
        started = time.monotonic()
        if catalogue is None or started > expiry or not catalogue.is_current(key_or_uid):
            catalogue = Catalogue(path, silent)
            taken_s = time.monotonic() - started
            _keep(slot, catalogue, max(_MIN_LIFETIME_S, _LIFETIME_FACTOR * taken_s))
    return _study(catalogue, catalogue.entry(key_or_uid))


def _study(catalogue: Catalogue, entry: Entry) -> Study:
    """Return a study with all its series, including those that are joined from several."""
    if file := entry.volume_file:
        series = (describe_volume_file(file),)
        return Study(
            key=entry.key, path=entry.path, member=file.member, files=(entry.path,), series=series
        )
    study = catalogue.study(entry)
    return replace(study, series=with_joined(study.series))


def _keep(slot: tuple, catalogue: Catalogue, seconds: float) -> None:
    now = time.monotonic()
    with _lock:
        _recent.pop(slot, None)
        if len(catalogue.entries) > 1:
            _recent[slot] = catalogue, now + seconds
        for rank, (other, (_, expiry)) in enumerate(reversed(list(_recent.items()))):
            if rank >= _KEPT_CATALOGUES or expiry < now:
                del _recent[other]
