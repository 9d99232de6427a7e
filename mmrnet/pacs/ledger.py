"""The SQLite record of what has been found, scored and delivered."""

import json
import os
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from mmrnet.errors import RunError
from mmrnet.pacs.eligibility import Order
from mmrnet.pacs.folders import LEDGER

FORMAT_VERSION = 1

_SCHEMA = f"""
BEGIN;
CREATE TABLE studies (key TEXT PRIMARY KEY, path BLOB, stamp TEXT, uid TEXT, images TEXT,
    image_count INTEGER, asked TEXT, waiting INTEGER DEFAULT 0, deleted_images INTEGER DEFAULT 0);
CREATE INDEX studies_by_path ON studies (path);
CREATE TABLE results (study TEXT REFERENCES studies ON DELETE CASCADE, model TEXT, stamp TEXT,
    state TEXT, content TEXT, result TEXT, made_at REAL, PRIMARY KEY (study, model));
CREATE TABLE deliveries (id INTEGER PRIMARY KEY, study TEXT REFERENCES studies, model TEXT,
    images TEXT, content TEXT, folder TEXT, attempts INTEGER DEFAULT 0, error TEXT, sent_at REAL);
CREATE INDEX deliveries_by_study ON deliveries (study);
CREATE INDEX undelivered ON deliveries (id) WHERE sent_at IS NULL;
CREATE TABLE finished (path BLOB PRIMARY KEY, model TEXT, stamp TEXT, finished_at REAL);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""
_STUDY = "key, path, studies.stamp, uid, studies.images, image_count, asked"
_UNDER = "(path = :path OR path BETWEEN :first AND :last)"


class Sighting(NamedTuple):
    """A study as it was last found.

    `stamp` changes with any of its files, and `images` only with the set of its CT images.
    `order` is None unless it is DICOM CT, which alone can be answered in DICOM.
    """

    key: str
    path: Path
    stamp: str
    uid: str = ""
    images: str = ""
    image_count: int = 0
    order: Order | None = None


class Verdict(NamedTuple):
    """How one model fared with the files that had `stamp`.

    `state` is a result's status, or `set-aside`. `content` changes with what it tells a reader.
    """

    stamp: str
    state: str
    content: str


class Delivery(NamedTuple):
    """A result written as DICOM, in this folder of the outbox."""

    study: str
    model: str
    images: str
    content: str
    folder: str


class Finish(NamedTuple):
    """Nothing was left for this model to do under a folder, at a time when it had this stamp."""

    model: str
    stamp: str
    at: float


class Ledger:
    """Threads may share it. Each change is on disk when its method returns."""

    def __init__(self, folder: Path, *, create: bool = True) -> None:
        file = folder / LEDGER
        if create:
            file.touch(0o600)
        elif not file.is_file():
            raise RunError(f"{folder} has no {LEDGER}. Give a batch's --out or a node's --spool.")
        self._lock = threading.Lock()
        self._db = sqlite3.connect(file, timeout=60, check_same_thread=False)
        try:
            version = self._rows("PRAGMA user_version")[0][0]
            if version == 0:
                self._db.executescript(_SCHEMA)
            self._db.execute("PRAGMA foreign_keys = ON")
            self._db.execute("PRAGMA synchronous = EXTRA")
        except sqlite3.DatabaseError as error:
            self.close()
            raise RunError(
                f"{file} cannot be used ({error}). Free some space, or restore it from a backup."
            ) from None
        if version > FORMAT_VERSION:
            self.close()
            raise RunError(
                f"{file} has format version {version}, and this mmrnet reads version "
                f"{FORMAT_VERSION}. Upgrade mmrnet."
            )

    @property
    def revision(self) -> int:
        """A number that grows with each change made through this object."""
        return self._db.total_changes

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def note(self, studies: Iterable[Sighting], waiting: set[str]) -> None:
        """Record studies, and the keys of those among them that await a result."""
        rows = [
            (s.key, os.fsencode(s.path), *s[2:6], json.dumps(s.order), s.key in waiting)
            for s in studies
        ]
        columns = "path, stamp, uid, images, image_count, asked, waiting"
        with self._changing() as db:
            db.executemany(
                f"""INSERT INTO studies (key, {columns}) VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8)
                ON CONFLICT (key) DO UPDATE SET ({columns}) = (?2, ?3, ?4, ?5, ?6, ?7, ?8)""",
                rows,
            )

    def follow_corrections(self, studies: Sequence[Sighting]) -> None:
        """Move a study's deliveries to its new key, where its patient id was corrected in place."""
        keys = {study.key for study in studies}
        query = "SELECT key FROM studies WHERE path = ? AND uid = ? AND images = ?"
        for study in studies:
            same = self._rows(query, (os.fsencode(study.path), study.uid, study.images))
            earlier = [key for (key,) in same if key not in keys] if study.uid else []
            for key in earlier:
                self.note([study], {study.key})
                with self._changing() as db:
                    db.execute("UPDATE deliveries SET study = ? WHERE study = ?", (study.key, key))
                    db.execute("DELETE FROM studies WHERE key = ?", (key,))

    def forget(self, folders: Iterable[Path], *, but: set[str]) -> None:
        """Drop what is no longer under these folders, unless it is a study with a result."""
        query = f"""SELECT key, uid != '' AND key IN (SELECT study FROM results)
            OR key IN (SELECT study FROM deliveries) FROM studies WHERE {_UNDER}"""
        with self._changing() as db:
            for folder in folders:
                for key, is_kept in db.execute(query, _span(folder)).fetchall():
                    if key not in but:
                        change = (
                            "UPDATE studies SET waiting = 0" if is_kept else "DELETE FROM studies"
                        )
                        db.execute(f"{change} WHERE key = ?", (key,))

    def study(self, key: str) -> Sighting | None:
        rows = self._rows(f"SELECT {_STUDY} FROM studies WHERE key = ?", (key,))
        return _sighting(*rows[0]) if rows else None

    def waiting(self) -> list[Path]:
        return [_path(path) for (path,) in self._rows("SELECT path FROM studies WHERE waiting")]

    def verdict(self, key: str, model: str) -> Verdict | None:
        query = "SELECT stamp, state, content FROM results WHERE study = ? AND model = ?"
        return next(map(Verdict._make, self._rows(query, (key, model))), None)

    def verdicts(self, model: str) -> Iterator[tuple[Sighting, Verdict]]:
        query = f"""SELECT {_STUDY}, results.stamp, state, content
            FROM studies JOIN results ON study = key WHERE model = ?"""
        for row in self._rows(query, (model,)):
            yield _sighting(*row[:-3]), Verdict(*row[-3:])

    def record(
        self, key: str, model: str, verdict: Verdict, result: str, delivery: Delivery | None
    ) -> None:
        """Keep a result's JSON and queue its DICOM form: both, or neither."""
        with self._changing() as db:
            row = (key, model, *verdict, result, time.time())
            db.execute("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?)", row)
            db.execute("UPDATE studies SET waiting = 0 WHERE key = ?", (key,))
            if delivery:
                columns = ", ".join(Delivery._fields)
                db.execute(f"INSERT INTO deliveries ({columns}) VALUES (?, ?, ?, ?, ?)", delivery)

    def results(self, model: str | None = None) -> list[tuple[str, str, dict[str, Any]]]:
        """Return each study's key, state and result: this model's, or else the latest."""
        query = """SELECT key, state, result FROM studies JOIN results ON study = key
            ORDER BY path, key, model IS ?, made_at"""
        latest = {key: (state, result) for key, state, result in self._rows(query, (model,))}
        return [(key, state, json.loads(result)) for key, (state, result) in latest.items()]

    def last_delivery(self, key: str) -> Delivery | None:
        return next(reversed(self._deliveries("study = ? ORDER BY id", key)), None)

    def undelivered(self) -> list[Delivery]:
        """Return the queue: those that have failed least come first, and then the oldest."""
        return self._deliveries("sent_at IS NULL ORDER BY attempts, id")

    def is_next(self, delivery: Delivery) -> bool:
        """Tell whether every result that this one replaces has been delivered."""
        query = "study = ? AND sent_at IS NULL ORDER BY id"
        return self._deliveries(query, delivery.study)[:1] == [delivery]

    def attempted(self, delivery: Delivery, error: str | None) -> None:
        with self._changing() as db:
            db.execute(
                """UPDATE deliveries SET attempts = attempts + 1, error = ?, sent_at = ?
                WHERE study = ? AND folder = ?""",
                (error, None if error else time.time(), delivery.study, delivery.folder),
            )

    def delivery_states(self) -> dict[str, tuple[bool, str]]:
        """Return, by study, whether its last result was delivered, and any error of the queue."""
        states: dict[str, tuple[bool, str]] = {}
        query = "SELECT study, sent_at IS NOT NULL, error FROM deliveries ORDER BY id"
        for key, is_sent, error in self._rows(query):
            states[key] = bool(is_sent), error or states.get(key, (False, ""))[1]
        return states

    def outbox_folders(self) -> set[str]:
        return {folder for (folder,) in self._rows("SELECT folder FROM deliveries")}

    def finishes(self) -> dict[Path, Finish]:
        return {_path(path): Finish(*rest) for path, *rest in self._rows("SELECT * FROM finished")}

    def finish(self, stamps: dict[Path, str], model: str) -> None:
        rows = [(os.fsencode(path), model, stamp, time.time()) for path, stamp in stamps.items()]
        with self._changing() as db:
            db.executemany("INSERT OR REPLACE INTO finished VALUES (?, ?, ?, ?)", rows)

    def reopen(self, folders: Iterable[Path]) -> None:
        """Have these folders looked at again."""
        with self._changing() as db:
            db.executemany("DELETE FROM finished WHERE path = ?", zip(map(os.fsencode, folders)))

    def retry_set_aside(self) -> None:
        with self._changing() as db:
            db.execute("UPDATE results SET stamp = '' WHERE state = 'set-aside'")

    def last_sent_at(self, folder: Path) -> float | None:
        """Return when a folder's last result went: 0 if none is to go, None if one has yet to."""
        query = f"SELECT sent_at FROM deliveries JOIN studies ON study = key WHERE {_UNDER}"
        times = [time for (time,) in self._rows(query, _span(folder))]
        return None if None in times else max(times, default=0)

    def note_deletion(self, folder: Path) -> None:
        """Remember how many images gave a study its answer, since their files are about to go."""
        change = f"""UPDATE studies SET deleted_images = image_count WHERE {_UNDER} AND EXISTS
            (SELECT 1 FROM results WHERE study = key AND state IN ('ok', 'out-of-domain'))"""
        with self._changing() as db:
            db.execute(change, _span(folder))

    def deleted_images(self, key: str) -> int:
        rows = self._rows("SELECT deleted_images FROM studies WHERE key = ?", (key,))
        return rows[0][0] if rows else 0

    def series_used(self, key: str) -> str | None:
        """Return the UID of the series behind a study's latest result."""
        rows = self._rows("SELECT result FROM results WHERE study = ? ORDER BY made_at", (key,))
        return json.loads(rows[-1][0])["identifiers"].get("series_uid") if rows else None

    def _deliveries(self, condition: str, *values: str) -> list[Delivery]:
        query = f"SELECT {', '.join(Delivery._fields)} FROM deliveries WHERE {condition}"
        return list(map(Delivery._make, self._rows(query, values)))

    def _rows(self, query: str, values: tuple | dict = ()) -> list[Any]:
        with self._lock:
            return self._db.execute(query, values).fetchall()

    @contextmanager
    def _changing(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._db:
                yield self._db
        except sqlite3.OperationalError as error:
            raise OSError(f"The ledger cannot be written: {error}.") from None


def _path(stored: bytes) -> Path:
    return Path(os.fsdecode(stored))


def _span(folder: Path) -> dict[str, bytes]:
    path = os.fsencode(folder)
    return {"path": path, "first": path + b"/", "last": path + b"/\xff"}


def _sighting(key: str, path: bytes, *rest: Any) -> Sighting:
    stamp, uid, images, image_count, asked = rest
    order = json.loads(asked)
    return Sighting(key, _path(path), stamp, uid, images, image_count, order and Order(*order))
