"""The audit log: who sent what, and what was sent where. It holds no names or birth dates."""

import json
import logging
import os
from datetime import UTC, datetime
from functools import partial
from logging.handlers import RotatingFileHandler
from pathlib import Path

from filelock import FileLock

AUDIT = "audit.jsonl"
MAX_BYTES = 20 * 2**20
OLD_FILES = 9

_log = logging.getLogger(__name__)


def record(folder: Path, event: str, **fields: object) -> None:
    """Add a line of JSON to the audit log in a folder. Threads and processes may share the log.

    A value that JSON has no form for, such as a date, is written as text. If the line cannot be
    written, a warning is logged and the work goes on, because only that work can free a full disk.
    """
    file = folder / AUDIT
    try:
        with FileLock(folder / ".audit.lock", mode=0o600):
            if file.exists() and file.stat().st_size >= MAX_BYTES:
                RotatingFileHandler(file, backupCount=OLD_FILES, delay=True).doRollover()
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            line = json.dumps({"time": now, "event": event, **fields}, default=str) + "\n"
            with open(file, "a+b", opener=partial(os.open, mode=0o600)) as stream:
                end = stream.tell()
                if end and os.pread(stream.fileno(), 1, end - 1) != b"\n":
                    line = "\n" + line  # A full disk cut the last line short.
                stream.write(line.encode())
                stream.flush()
                os.fsync(stream.fileno())
    except OSError as error:
        _log.warning("The audit log misses an event (%s): %s.", event, error.strerror)
