"""Read the record of every file under a path: in memory if they are few, else through SQLite.

A large input is copied into a private temporary database, so that nothing another process does
can change it. The cache only fills that database faster, so an error in the cache is not fatal.
"""

import hashlib
import json
import logging
import sqlite3
import threading
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

from mmrnet.dicom.reading.files import Skipped, Source
from mmrnet.dicom.reading.records import Record, decode, encode_files, read_record, record_version
from mmrnet.execution import HEADERS, Pool
from mmrnet.progress import Progress
from mmrnet.storage import cache_folder, digest

MANY_FILES = 4000  # Fewer are read in less time than the database would take.
_BATCH_FILES = 250
_FILES_AT_ONCE = 16_000
_KEPT_DAYS, _KEPT_INDEXES = 30, 64
_log = logging.getLogger(__name__)


def read_records(
    files: Iterator[Source | Skipped], root: Path, progress: Progress
) -> "list[Record] | Index":
    """Return the records of the files under `root`, in their order."""
    first = list(islice(files, MANY_FILES))
    if len(first) == MANY_FILES:
        return Index(chain(first, files), root, progress)
    records = []
    for file in first:
        records.append(read_record(file))
        if len(records) % _BATCH_FILES == 0 or len(records) == len(first):
            progress("Reading headers", len(records), len(first))
    return records


class Index:
    """Records by row number, kept on disk. Threads may share it."""

    def __init__(self, files: Iterable[Source | Skipped], root: Path, progress: Progress) -> None:
        self._lock = threading.Lock()
        self._cache: Path | None = None
        self._db = sqlite3.connect("", timeout=30, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._db.create_function("checksum", 1, zlib.crc32, deterministic=True)
        self._db.executescript("""
            PRAGMA journal_mode = OFF;
            CREATE TABLE files (row INTEGER PRIMARY KEY, source, key);
            CREATE TABLE records (row INTEGER PRIMARY KEY, record);
        """)
        self._count = self._list(files, root, progress)
        self._load_cached(root)
        self._read_the_rest(progress)
        self._db.commit()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, row: int) -> Record:
        query = "SELECT source, record FROM files JOIN records USING (row) WHERE row = ?"
        with self._lock:
            source, record = self._db.execute(query, (row,)).fetchone()
        return decode(Source(*json.loads(source)), record)

    def delete_cache(self) -> None:
        """Remove the records of this path from the cache."""
        if self._cache:
            with suppress(OSError):
                self._cache.unlink()

    def _list(self, files: Iterable[Source | Skipped], root: Path, progress: Progress) -> int:
        version, count = record_version(), 0
        for count, file in enumerate(files, 1):
            source = file.source if isinstance(file, Skipped) else file
            # The cache holds no path, since folders are often named after patients.
            name = ascii((version, source.path.removeprefix(str(root)), *source[1:]))
            key = hashlib.blake2b(name.encode(), digest_size=16).digest()
            self._db.execute(
                "INSERT INTO files VALUES (?,?,?)", (count - 1, json.dumps(source), key)
            )
            if isinstance(file, Skipped):
                self._db.execute(
                    "INSERT INTO records VALUES (?,?)", (count - 1, *encode_files([file]))
                )
            if count % _BATCH_FILES == 0:
                progress("Listing files", count, 0)
        self._db.commit()
        return count

    def _load_cached(self, root: Path) -> None:
        """Copy the cached records, and delete those of files that have changed or gone."""
        with self._ignoring_cache_errors():
            folder = cache_folder("index")
            self._cache = folder / f"{digest(root.resolve())[:32]}.sqlite"
            self._cache.touch(0o600)
            _remove_unused(folder)
            self._db.execute("ATTACH ? AS cache", (str(self._cache),))
            self._db.executescript("""
                PRAGMA cache.synchronous = OFF;
                PRAGMA cache.secure_delete = ON;
                CREATE TABLE IF NOT EXISTS cache.known (key UNIQUE, record, checksum);
                DELETE FROM known WHERE key NOT IN (SELECT key FROM files);
                INSERT OR IGNORE INTO records SELECT row, record FROM files CROSS JOIN known
                    USING (key) WHERE checksum = checksum(record);
            """)

    def _read_the_rest(self, progress: Progress) -> None:
        total = self._count - self._db.execute("SELECT count(*) FROM records").fetchone()[0]
        progress("Reading headers", 0, total)
        query = """SELECT row, source FROM files WHERE row > ?
            AND NOT EXISTS (SELECT 1 FROM records WHERE records.row = files.row) LIMIT ?"""
        done, last = 0, -1
        with Pool() as pool:
            while found := self._db.execute(query, (last, _FILES_AT_ONCE)).fetchall():
                rows = [row for row, _ in found]
                sources = [Source(*json.loads(source)) for _, source in found]
                batches = [
                    sources[at : at + _BATCH_FILES] for at in range(0, len(rows), _BATCH_FILES)
                ]
                records = chain.from_iterable(pool.map(encode_files, batches, HEADERS))
                with self._db:
                    self._db.executemany(
                        "INSERT INTO records VALUES (?,?)", zip(rows, records, strict=True)
                    )
                self._store_cached(rows)
                done, last = done + len(rows), rows[-1]
                progress("Reading headers", done, total)

    def _store_cached(self, rows: list[int]) -> None:
        """Cache the headers of these rows. A damaged file is tried again: the fault may pass."""
        if self._cache:
            with self._ignoring_cache_errors(), self._db:
                self._db.executemany(
                    """INSERT OR REPLACE INTO known SELECT key, record, checksum(record)
                    FROM files JOIN records USING (row)
                    WHERE row = ? AND CAST(record AS TEXT) NOT LIKE '{"damage%'""",
                    zip(rows),
                )

    @contextmanager
    def _ignoring_cache_errors(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            _log.warning("The cache of headers cannot be used (%s); continuing without it.", error)
            if getattr(error, "sqlite_errorname", "") != "SQLITE_BUSY":
                self.delete_cache()
            self._cache = None


def _remove_unused(folder: Path) -> None:
    with suppress(OSError):  # Another process may be doing the same.
        used = sorted(((f.stat().st_mtime, f) for f in folder.glob("*.sqlite")), reverse=True)
        for rank, (moment, file) in enumerate(used):
            if rank >= _KEPT_INDEXES or time.time() - moment > _KEPT_DAYS * 86_400:
                file.unlink()
