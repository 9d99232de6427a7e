"""Keeping the cached volumes and features within a size."""

import fcntl
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mmrnet.errors import RunError
from mmrnet.storage import cache_folder

DEFAULT_LIMIT_GB = 50
REVIEW_FOLDERS = ("review", "review-volumes")


@contextmanager
def cache_in_use() -> Iterator[None]:
    """Surround a run that reads the cache. The last run to end deletes the least recently used."""
    limit_bytes = limit_gb() * 1e9
    with (cache_folder("prepared") / ".lock").open("a+") as lock:
        with suppress(OSError):  # Some network drives have no locks, and are then never pruned.
            fcntl.flock(lock, fcntl.LOCK_SH)
        try:
            yield
        finally:
            with suppress(OSError):  # Another run is still reading.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _prune(limit_bytes)


def limit_gb() -> float:
    """Return the size that the cache is held to."""
    asked = os.environ.get("MMRNET_CACHE_GB") or str(DEFAULT_LIMIT_GB)
    with suppress(ValueError):
        if float(asked) >= 0:
            return float(asked)
    raise RunError(f"MMRNET_CACHE_GB is {asked!r}. Give a number of gigabytes, such as 50.")


def _prune(limit_bytes: float) -> None:
    entries: dict[str, dict[Path, os.stat_result]] = defaultdict(dict)
    for name in ("prepared", "features", *REVIEW_FOLDERS):
        for file in cache_folder(name).glob("[!.]*"):
            entries[file.stem.partition("-")[0]][file] = file.stat()
    newest_first = sorted(entries.values(), key=lambda one: -max(s.st_mtime for s in one.values()))
    for entry in newest_first:
        limit_bytes -= sum(status.st_size for status in entry.values())
        for file in entry if limit_bytes < 0 else ():
            file.unlink()
