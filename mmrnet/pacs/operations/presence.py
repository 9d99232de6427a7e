"""Whether a node is listening, told by a lock that ends with its process, however that ends.

It is not the lock that keeps a second run out: a look at that one would turn a starting node away.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmrnet.pacs.folders import INCOMING

__all__ = ["is_present", "present"]


@contextmanager
def present(folder: Path) -> Iterator[None]:
    """Show, for as long as the block lasts, that a node works in this spool."""
    with _locked(folder, fcntl.LOCK_EX):
        yield


def is_present(folder: Path) -> bool | None:
    """Tell whether a spool's node is running. A batch's folder has no node, and gives None."""
    try:
        with _locked(folder, fcntl.LOCK_SH | fcntl.LOCK_NB):
            return False
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return None


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    descriptor = os.open(folder / INCOMING, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
