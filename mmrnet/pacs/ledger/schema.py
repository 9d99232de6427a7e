"""The ledger as a file: its tables, their migration, and the signs that it has been lost."""

import csv
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from mmrnet.errors import RunError
from mmrnet.pacs.folders import LEDGER, OUTBOX, RESULTS, sync
from mmrnet.storage import atomic_write

FORMAT_VERSION = 2

# Each takes the tables from one version to the next. A new ledger goes through them all.
_MIGRATIONS = (
    """
    CREATE TABLE studies (key TEXT PRIMARY KEY, path BLOB, stamp TEXT, uid TEXT, images TEXT,
        image_count INTEGER, asked TEXT, waiting INTEGER DEFAULT 0,
        deleted_images INTEGER DEFAULT 0);
    CREATE INDEX studies_by_path ON studies (path);
    CREATE TABLE results (study TEXT REFERENCES studies ON DELETE CASCADE, model TEXT, stamp TEXT,
        state TEXT, content TEXT, result TEXT, made_at REAL, PRIMARY KEY (study, model));
    CREATE TABLE deliveries (id INTEGER PRIMARY KEY, study TEXT REFERENCES studies, model TEXT,
        images TEXT, content TEXT, folder TEXT, attempts INTEGER DEFAULT 0, error TEXT,
        sent_at REAL);
    CREATE INDEX deliveries_by_study ON deliveries (study);
    CREATE INDEX undelivered ON deliveries (id) WHERE sent_at IS NULL;
    CREATE TABLE finished (path BLOB PRIMARY KEY, model TEXT, stamp TEXT, finished_at REAL)
    """,
    """
    ALTER TABLE studies ADD date TEXT DEFAULT '';
    ALTER TABLE studies ADD changed_ns INTEGER DEFAULT 0;
    ALTER TABLE studies ADD sample TEXT DEFAULT '';
    ALTER TABLE studies ADD basis TEXT;
    ALTER TABLE studies ADD retracted INTEGER DEFAULT 0;
    ALTER TABLE studies ADD misfiled INTEGER DEFAULT 0;
    CREATE INDEX studies_by_uid ON studies (uid);
    CREATE INDEX waiting ON studies (waiting) WHERE waiting > 0;
    UPDATE studies SET waiting = CAST(strftime('%s') AS INTEGER) WHERE waiting;
    ALTER TABLE results ADD facts TEXT DEFAULT '{}';
    ALTER TABLE deliveries ADD pixels TEXT DEFAULT '';
    ALTER TABLE deliveries ADD issued TEXT DEFAULT '';
    ALTER TABLE deliveries ADD grounds TEXT DEFAULT '';
    ALTER TABLE deliveries ADD confirm_by REAL DEFAULT 0;
    ALTER TABLE deliveries ADD queued_at REAL;
    UPDATE deliveries SET queued_at = coalesce(
        (SELECT min(made_at) FROM results WHERE results.study = deliveries.study),
        CAST(strftime('%s') AS REAL));
    CREATE TABLE watches (study TEXT PRIMARY KEY REFERENCES studies ON DELETE CASCADE, reason TEXT,
        since REAL, until REAL, look_at REAL, seen TEXT, kills INTEGER);
    CREATE INDEX watches_by_time ON watches (look_at);
    CREATE TABLE models (id TEXT PRIMARY KEY, baseline TEXT, retracted INTEGER DEFAULT 0);
    CREATE TABLE prunable (folder TEXT PRIMARY KEY);
    CREATE TABLE settings (name TEXT PRIMARY KEY, value TEXT)
    """,
)
_REMEDY = (
    "Nothing has been changed. Restore the ledger and the outbox from a backup and delete "
    "results.csv, or give a new folder, from which every study that comes again is sent again."
)


class LedgerFile:
    """Threads may share it. Each change is on disk when its method, or `transaction`, returns.

    Only the run that has locked the folder may `create` or migrate the file. With `create=False` a
    node may be at work in it, and a file in an earlier format is migrated as a copy in memory.
    """

    def __init__(self, folder: Path, *, create: bool = True) -> None:
        self._file, self._lock = folder / LEDGER, threading.RLock()
        if create and not self._file.exists():
            with atomic_write(self._file) as draft, closing(sqlite3.connect(draft)) as new:
                _migrate(new, None)
            sync(folder)
        self._db = db = checked(folder)
        try:
            if version_of(db) < FORMAT_VERSION:
                if not create:
                    self._db = sqlite3.connect(":memory:")
                    with closing(db):
                        db.backup(self._db)
                _migrate(self._db, folder / OUTBOX if create else None)
            self._db.execute("PRAGMA foreign_keys = ON")
        except sqlite3.DatabaseError as error:
            self._db.close()
            raise unusable(self._file, error) from None

    @property
    def revision(self) -> tuple[int, int]:
        """It differs after each change, made through this object or by another process."""
        return self._db.total_changes, self._run("PRAGMA data_version")[0][0]

    def close(self) -> None:
        with self._lock:
            self._db.close()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Make all the changes of a block or none, and keep other threads and processes out."""
        with self._lock:
            if self._db.in_transaction:
                yield
                return
            self._run("BEGIN IMMEDIATE")
            try:
                yield
                self._run("COMMIT")
            finally:
                self._db.rollback()

    def _change(self, sql: str, values: Sequence | dict = ()) -> None:
        with self.transaction():
            self._run(sql, values)

    def _run(self, sql: str, values: Sequence | dict = ()) -> list[Any]:
        try:
            with self._lock:
                return self._db.execute(sql, values).fetchall()
        except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise
        except sqlite3.DatabaseError as error:
            if _is_passing(error):
                raise OSError(f"The ledger cannot be used: {error}.") from None
            raise unusable(self._file, error) from None


def checked(folder: Path) -> sqlite3.Connection:
    """Open the file as it is, or raise `RunError` if it is absent, emptied, damaged or too new."""
    file = folder / LEDGER
    if not file.is_file():
        raise RunError(f"{folder} has no {LEDGER}. Give a batch's --out or a node's --spool.")
    db = sqlite3.connect(file, timeout=60, check_same_thread=False)
    try:
        db.execute("PRAGMA synchronous = EXTRA")
        version = version_of(db)
        if version > FORMAT_VERSION:
            raise RunError(
                f"{file} has format version {version}, and this mmrnet reads version "
                f"{FORMAT_VERSION}. Upgrade mmrnet."
            )
        if db.execute("PRAGMA quick_check(1)").fetchall() != [("ok",)]:
            raise RunError(f"{file} is damaged. {_REMEDY}")
        if version < 1 or _has_lost_rows(db, folder):
            raise RunError(f"{file} has been emptied, and no longer tells what was sent. {_REMEDY}")
    except BaseException as error:
        db.close()
        if isinstance(error, sqlite3.DatabaseError):
            raise unusable(file, error) from None
        raise
    return db


def version_of(db: sqlite3.Connection) -> int:
    return db.execute("PRAGMA user_version").fetchall()[0][0]


def _is_passing(error: sqlite3.DatabaseError) -> bool:
    """Tell whether an error comes of a busy or full disk, and not of the file's content."""
    kinds = ("BUSY", "LOCKED", "FULL", "IOERR", "CANTOPEN", "READONLY", "NOMEM")
    name = getattr(error, "sqlite_errorname", "")
    return name.removeprefix("SQLITE_").startswith(kinds)


def unusable(file: Path, error: sqlite3.DatabaseError) -> RunError:
    if _is_passing(error):
        return RunError(f"{file} cannot be used ({error}). Check the disk's space and permissions.")
    return RunError(f"{file} is damaged ({error}). {_REMEDY}")


def _has_lost_rows(db: sqlite3.Connection, folder: Path) -> bool:
    # The files are looked at first, since a running node writes the ledger before them.
    has_outbox = any((folder / OUTBOX).glob("*"))
    first = {}
    if (folder / RESULTS).is_file():
        with (folder / RESULTS).open(encoding="utf-8", errors="replace", newline="") as stream:
            rows = csv.DictReader(stream)
            first = next(rows, {})
            if _is_empty(db, "deliveries"):
                sent = ("delivered", "withdrawn")
                if any(row.get("delivery") in sent for part in ([first], rows) for row in part):
                    return _is_empty(db, "deliveries")
    return (has_outbox or bool(first.get("study_uid"))) and _is_empty(db, "studies")


def _is_empty(db: sqlite3.Connection, table: str) -> bool:
    return not db.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchall()


def _migrate(db: sqlite3.Connection, outbox: Path | None) -> None:
    """All of it is one transaction, and no file is pruned before that has been committed."""
    with db:
        db.execute("BEGIN IMMEDIATE")
        for script in _MIGRATIONS[version_of(db) :]:
            for sql in script.split(";"):
                db.execute(sql)
        if outbox:
            from mmrnet.pacs.results.sent import read_sent_result

            for number, name in db.execute("SELECT id, folder FROM deliveries").fetchall():
                if issued := read_sent_result(list((outbox / name).glob("*"))):
                    change = "UPDATE deliveries SET issued = ? WHERE id = ?"
                    db.execute(change, (issued.model_dump_json(), number))
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
