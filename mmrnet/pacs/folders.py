"""The folder that a batch or a node works in: private, locked, and safe against a power cut."""

import fcntl
import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from mmrnet.errors import RunError

LEDGER = "ledger.sqlite"
RESULTS = "results.csv"
INCOMING = "incoming"
OUTBOX = "outbox"
DRAFTS = "drafts"

_POLL_S = 0.2
_log = logging.getLogger(__name__)


@contextmanager
def locked(
    folder: Path, stop: threading.Event | None = None, *, wait_s: float, own: Iterable[str] = ()
) -> Iterator[None]:
    """Make a folder its owner's alone, and keep other runs out for as long as the block lasts.

    `own` are the names that the caller will manage there. Without a ledger they are someone else's.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    names = {one.name for one in folder.iterdir()}
    if LEDGER not in names and (taken := names & set(own)):
        raise RunError(
            f"{folder} holds {min(taken)} but no {LEDGER}. If the ledger has been lost, restore it "
            "from a backup. If mmrnet did not make these files, give a new folder."
        )
    if not names:  # A folder that others use keeps its mode. What we put in it is private anyway.
        folder.chmod(0o700)
    lock = FileLock(folder / ".lock", mode=0o600)
    stop = stop or threading.Event()
    for attempt in count():
        with suppress(Timeout):
            lock.acquire(timeout=0)
            break
        if attempt * _POLL_S >= wait_s or stop.wait(_POLL_S):
            raise RunError(f"Another mmrnet is at work in {folder}. Let it finish.")
        if not attempt:
            _log.info("Another run is at work in this folder; waiting for it.")
    try:
        yield
    finally:
        lock.release()


@contextmanager
def liveness_lock(folder: Path, how: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Show that a node works in this spool, by a lock that ends with the block or the process.

    It is not the lock of `locked`: a look at that one would turn a starting node away.
    """
    descriptor = os.open(folder / INCOMING, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def is_node_running(folder: Path) -> bool | None:
    """Tell whether a spool's node is running. A batch's folder has no node, and gives None."""
    try:
        with liveness_lock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return None


def sync(*paths: Path) -> None:
    """Return once these files' contents, or these folders' lists of names, are on disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def arrivals(incoming: Path) -> dict[Path, int]:
    """Return each study's folder in a spool, with the time of its last image in nanoseconds."""
    times = {}
    for folder in incoming.glob("*/"):
        with suppress(FileNotFoundError):
            times[folder] = folder.stat().st_mtime_ns
    return times
