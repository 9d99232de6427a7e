"""The SQLite record of what has been found, scored and delivered."""

import json
import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from mmrnet.pacs.eligibility import Order
from mmrnet.pacs.folders import LEDGER
from mmrnet.pacs.ledger_file import connect, is_passing, unusable
from mmrnet.pacs.rows import Basis, Delivery, Entry, Finish, Hold, Sighting, Verdict, Watch

_STUDY = "key, path, stamp, uid, images, image_count, date, changed_ns, sample, asked"
_UNDER = "(path = :path OR path BETWEEN :first AND :last)"
_PAGE = 256


class Ledger:
    """Threads may share it. Each change is on disk when its method, or `transaction`, returns.

    With `create=False` the file is neither made nor migrated, so a node may be at work in it.
    """

    def __init__(self, folder: Path, *, create: bool = True) -> None:
        self._file, self._lock = folder / LEDGER, threading.RLock()
        self._db = connect(folder, is_owner=create)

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

    # Studies

    def note(self, studies: Iterable[Sighting], waiting: set[str]) -> None:
        """Record studies, and the keys of those among them that await a result."""
        values = ", ".join(f"?{number}" for number in range(1, 11))
        change = f"""INSERT INTO studies ({_STUDY}, waiting) VALUES ({values}, ?11)
            ON CONFLICT (key) DO UPDATE SET ({_STUDY.removeprefix("key, ")}) =
            ({values.removeprefix("?1, ")}), waiting = iif(waiting AND ?11, waiting, ?11)"""
        with self.transaction():
            for one in studies:
                since = int(time.time()) * (one.key in waiting)
                row = (one.key, os.fsencode(one.path), *one[2:-1], json.dumps(one.order), since)
                self._run(change, row)

    def forget(self, folders: Iterable[Path], *, but: set[str]) -> None:
        """Drop what is no longer under these folders, unless it is a study with a result."""
        query = f"""SELECT key, uid != '' AND EXISTS (SELECT 1 FROM results WHERE study = key)
            OR EXISTS (SELECT 1 FROM deliveries WHERE study = key) FROM studies WHERE {_UNDER}"""
        with self.transaction():
            for folder in folders:
                for key, is_kept in self._run(query, _span(folder)):
                    if key not in but:
                        change = (
                            "UPDATE studies SET waiting = 0" if is_kept else "DELETE FROM studies"
                        )
                        self._run(f"{change} WHERE key = ?", (key,))

    def study(self, key: str) -> Sighting | None:
        return next(iter(self._studies("key = ?", (key,))), None)

    def studies(self, under: Iterable[Path] | None = None) -> Iterator[Sighting]:
        """Yield the studies under some folders, or all of them, in order of their paths."""
        for folder in under or ():
            yield from self._studies(_UNDER, _span(folder))
        after = (b"", "")
        page = f"(path, key) > (?, ?) ORDER BY path, key LIMIT {_PAGE}"
        while under is None and (studies := self._studies(page, after)):
            yield from studies
            after = os.fsencode(studies[-1].path), studies[-1].key

    def namesakes(self, study: Sighting) -> list[Sighting]:
        """Return the studies that have this one's UID and are filed under other patient ids."""
        condition = "uid = ? AND key != ? AND NOT misfiled"
        return self._studies(condition, (study.uid, study.key)) if study.uid else []

    def is_misfiled(self, key: str) -> bool:
        return bool(self._run("SELECT 1 FROM studies WHERE key = ? AND misfiled", (key,)))

    def correct(self, *, wrong: str, right: str) -> None:
        """Record that one study's images belong to the other's patient, and withdraw its result."""
        with self.transaction():
            self._run("UPDATE studies SET misfiled = 0 WHERE key = ?", (right,))
            self._run("UPDATE studies SET misfiled = 1, waiting = 0 WHERE key = ?", (wrong,))
            self.unwatch(wrong)
            self.withdraw(wrong, "wrong-patient")

    def waiting(self) -> list[Path]:
        return [_path(path) for (path,) in self._run("SELECT path FROM studies WHERE waiting > 0")]

    def waiting_since(self) -> dict[Path, float]:
        query = "SELECT path, waiting FROM studies WHERE waiting > 0 ORDER BY waiting DESC"
        return {_path(path): since for path, since in self._run(query)}

    def basis(self, key: str) -> Basis | None:
        rows = self._run("SELECT basis FROM studies WHERE key = ? AND basis NOT NULL", (key,))
        return Basis(**json.loads(rows[0][0])) if rows else None

    def set_basis(self, key: str, basis: Basis | None) -> None:
        stored = basis and json.dumps(basis._asdict())
        self._change("UPDATE studies SET basis = ? WHERE key = ?", (stored, key))

    # Results

    def verdict(self, key: str, model: str) -> Verdict | None:
        query = "SELECT stamp, state, content FROM results WHERE study = ? AND model = ?"
        return next(map(Verdict._make, self._run(query, (key, model))), None)

    def record(
        self, key: str, model: str, verdict: Verdict, result: str, facts: Mapping[str, object]
    ) -> None:
        """Keep a result's JSON, and the facts of how its images were acquired."""
        row = (key, model, *verdict, result, time.time(), json.dumps(facts))
        with self.transaction():
            self._run("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
            self._run("UPDATE studies SET waiting = 0 WHERE key = ?", (key,))

    def let_stand(self, study: Sighting) -> None:
        """Let a study's results answer for its present files too."""
        with self.transaction():
            self._run("UPDATE results SET stamp = ? WHERE study = ?", (study.stamp, study.key))
            self._run("UPDATE studies SET waiting = 0 WHERE key = ?", (study.key,))

    def drop_results(self, key: str) -> None:
        self._change("DELETE FROM results WHERE study = ?", (key,))

    def requeue(self, key: str) -> None:
        """Have a study scored again, although its files are as they were."""
        with self.transaction():
            self._run("UPDATE results SET stamp = '' WHERE study = ?", (key,))
            change = "UPDATE studies SET waiting = ? WHERE key = ? AND NOT waiting"
            self._run(change, (int(time.time()), key))

    def retry_set_aside(self) -> None:
        self._change("UPDATE results SET stamp = '' WHERE state = 'set-aside'")

    def entries(self, model: str | None = None, *, every_model: bool = False) -> Iterator[Entry]:
        """Yield each study's result: this model's, or else the latest. Misfiled ones have none."""
        for study in self.studies():
            own = self.entries_of(study.key, model)
            yield from own if every_model else own[-1:]

    def entries_of(self, key: str, model: str | None = None) -> list[Entry]:
        query = """SELECT model, state, result, made_at, facts, date, content,
            studies.retracted OR coalesce(models.retracted, 0)
            FROM results JOIN studies ON study = key LEFT JOIN models ON model = id
            WHERE key = ? AND NOT misfiled ORDER BY model IS ?, made_at"""
        last = """SELECT content, grounds, sent_at NOT NULL FROM deliveries WHERE study = ?
            ORDER BY id DESC LIMIT 1"""
        with self._lock:
            rows, deliveries = self._run(query, (key, model)), self._run(last, (key,))
        entries = []
        for maker, state, result, made_at, facts, date, content, is_retracted in rows:
            delivery = _delivery_text(content, *deliveries[0]) if deliveries else ""
            stored = json.loads(result), made_at, json.loads(facts), date
            entries.append(Entry(key, maker, state, *stored, bool(is_retracted), delivery))
        return entries

    def results(self, model: str | None = None) -> list[tuple[str, str, dict[str, Any]]]:
        """Return each study's key, state and result: this model's, or else the latest."""
        return [(entry.key, *entry.as_shown()) for entry in self.entries(model)]

    # Models and retraction

    def note_model(self, model: str, baseline: str) -> None:
        change = """INSERT INTO models (id, baseline) VALUES (?1, ?2)
            ON CONFLICT (id) DO UPDATE SET baseline = ?2"""
        self._change(change, (model, baseline))

    def baselines(self) -> dict[str, str]:
        return dict(self._run("SELECT id, baseline FROM models WHERE baseline NOT NULL"))

    def is_retracted(self, *, model: str, key: str = "") -> bool:
        query = """SELECT 1 FROM models WHERE id = ? AND retracted
            UNION SELECT 1 FROM studies WHERE key = ? AND retracted"""
        return bool(self._run(query, (model, key)))

    def retract_study(self, key: str) -> None:
        with self.transaction():
            self._run("UPDATE studies SET retracted = 1 WHERE key = ?", (key,))
            self.withdraw(key, "retracted")

    def retract_model(self, model: str) -> set[str]:
        """Withdraw a model's results, and return the keys of the studies that have one."""
        query = """SELECT study FROM deliveries WHERE model = ?1 UNION SELECT study FROM results
            WHERE model = ?1 AND state IN ('ok', 'out-of-domain')"""
        with self.transaction():
            self._run("INSERT OR IGNORE INTO models (id) VALUES (?)", (model,))
            self._run("UPDATE models SET retracted = 1 WHERE id = ?", (model,))
            keys = {key for (key,) in self._run(query, (model,))}
            for key in keys:
                if (last := self.last_delivery(key)) and last.model == model:
                    self.withdraw(key, "retracted")
        return keys

    def models(self) -> set[str]:
        query = "SELECT id FROM models UNION SELECT model FROM results"
        return {model for (model,) in self._run(f"{query} UNION SELECT model FROM deliveries")}

    def setting(self, name: str) -> Any:
        rows = self._run("SELECT value FROM settings WHERE name = ?", (name,))
        return json.loads(rows[0][0]) if rows else None

    def set_setting(self, name: str, value: object) -> None:
        self._change("INSERT OR REPLACE INTO settings VALUES (?, ?)", (name, json.dumps(value)))

    # Watches

    def watch(self, watch: Watch) -> None:
        self._change("INSERT OR REPLACE INTO watches VALUES (?, ?, ?, ?, ?, ?, ?)", watch)

    def unwatch(self, key: str) -> None:
        self._change("DELETE FROM watches WHERE study = ?", (key,))

    def watch_of(self, key: str) -> Watch | None:
        rows = self._run("SELECT * FROM watches WHERE study = ?", (key,))
        return next(map(Watch._make, rows), None)

    def watches(self, *, due_by: float, limit: int = -1) -> list[Watch]:
        query = "SELECT * FROM watches WHERE look_at <= ? ORDER BY look_at LIMIT ?"
        return list(map(Watch._make, self._run(query, (due_by, limit))))

    def holds(self) -> list[Hold]:
        query = """SELECT study, coalesce((SELECT json_extract(result, '$.identifiers.accession')
            FROM results WHERE results.study = watches.study), ''), reason, since, until
            FROM watches WHERE reason != '' ORDER BY since"""
        return list(map(Hold._make, self._run(query)))

    # Deliveries

    def queue(self, delivery: Delivery) -> None:
        columns, values = ", ".join(Delivery._fields), "?, " * len(delivery)
        change = f"INSERT INTO deliveries ({columns}, queued_at) VALUES ({values} ?)"
        self._change(change, (*delivery, time.time()))

    def cancel(self, delivery: Delivery) -> None:
        """Take a delivery out of the queue, if it is still there."""
        with self.transaction():
            change = "DELETE FROM deliveries WHERE study = ? AND folder = ? AND sent_at IS NULL"
            self._run(change, (delivery.study, delivery.folder))
            self.discard(delivery.folder)

    def withdraw(self, key: str, grounds: str) -> None:
        """Cancel a study's unsent results, and queue a withdrawal of any that the PACS may have."""
        with self.transaction():
            unsent = self._deliveries("study = ? AND sent_at IS NULL AND grounds = ''", key)
            tried = [one for one in unsent if self.was_tried(one)]
            for one in unsent:
                self.cancel(one)
            for one in (*self.deliveries(key)[-1:], *tried):
                if one.issued and not one.grounds:
                    folder = f"{key}-{secrets.token_hex(4)}"
                    self.queue(Delivery(key, one.model, "", "", folder, "", one.issued, grounds))

    def deliveries(self, key: str) -> list[Delivery]:
        return self._deliveries("study = ? ORDER BY id", key)

    def last_delivery(self, key: str) -> Delivery | None:
        return next(reversed(self.deliveries(key)), None)

    def undelivered(self) -> list[Delivery]:
        """Return the queue: those that have failed least come first, and then the oldest."""
        return self._deliveries("sent_at IS NULL ORDER BY attempts, id")

    def undelivered_since(self) -> dict[str, float]:
        query = "SELECT study, queued_at FROM deliveries WHERE sent_at IS NULL ORDER BY id DESC"
        return dict(self._run(query))

    def is_next(self, delivery: Delivery) -> bool:
        """Tell whether this is in the queue, and all that it replaces has been delivered."""
        queue = self._deliveries("study = ? AND sent_at IS NULL ORDER BY id", delivery.study)
        return bool(queue) and queue[0].folder == delivery.folder

    def was_tried(self, delivery: Delivery) -> bool:
        condition = "study = ? AND folder = ? AND attempts"
        return bool(self._deliveries(condition, delivery.study, delivery.folder))

    def begin(self, delivery: Delivery) -> bool:
        """Count a try before it is made, or return False if the delivery has been cancelled."""
        with self.transaction():
            self._amend(delivery, "attempts = attempts + 1")
            return self.is_next(delivery)

    def failed(self, delivery: Delivery, error: str) -> None:
        self._amend(delivery, "error = ?", error)

    def delivered(self, delivery: Delivery) -> None:
        with self.transaction():
            self._amend(delivery, "error = NULL, sent_at = ?", time.time())
            self.discard(delivery.folder)

    def confirm(self, delivery: Delivery) -> None:
        self._amend(delivery, "confirm_by = 0")

    def set_issued(self, delivery: Delivery, issued: str) -> None:
        self._amend(delivery, "issued = ?", issued)

    def delivery_states(self) -> dict[str, tuple[bool, str]]:
        """Return, by study, whether all that is due was delivered, and any error of the queue.

        A study whose result has been withdrawn is left out, once the PACS has the withdrawal.
        """
        states: dict[str, tuple[bool, str]] = {}
        query = "SELECT study, sent_at NOT NULL, error, grounds FROM deliveries ORDER BY id"
        for key, is_sent, error, grounds in self._run(query):
            states[key] = bool(is_sent), error or states.get(key, (False, ""))[1]
            if grounds and is_sent:
                del states[key]
        return states

    def discard(self, folder: str) -> None:
        """Mark a folder of the outbox for pruning."""
        self._change("INSERT OR IGNORE INTO prunable VALUES (?)", (folder,))

    def prunable(self) -> list[str]:
        return [folder for (folder,) in self._run("SELECT folder FROM prunable")]

    def pruned(self, folder: str) -> None:
        self._change("DELETE FROM prunable WHERE folder = ?", (folder,))

    # Folders of images

    def finishes(self) -> dict[Path, Finish]:
        return {_path(path): Finish(*rest) for path, *rest in self._run("SELECT * FROM finished")}

    def finish(self, stamps: dict[Path, str], model: str) -> None:
        with self.transaction():
            for path, stamp in stamps.items():
                row = os.fsencode(path), model, stamp, time.time()
                self._run("INSERT OR REPLACE INTO finished VALUES (?, ?, ?, ?)", row)

    def reopen(self, folders: Iterable[Path]) -> None:
        """Have these folders looked at again."""
        with self.transaction():
            for folder in folders:
                self._run("DELETE FROM finished WHERE path = ?", (os.fsencode(folder),))

    def settled_at(self, folder: Path) -> float | None:
        """Return when a folder's last result went: 0 if none is to go, None if work is left."""
        query = f"""SELECT sent_at FROM deliveries JOIN studies ON study = key WHERE {_UNDER}
            UNION ALL SELECT NULL FROM studies LEFT JOIN watches ON study = key
            WHERE {_UNDER} AND (waiting OR reason != '')"""
        times = [time for (time,) in self._run(query, _span(folder))]
        return None if None in times else max(times, default=0)

    def note_deletion(self, folder: Path) -> None:
        """Remember how many images gave a study its verdict, since their files are about to go."""
        change = f"""UPDATE studies SET deleted_images = max(deleted_images, image_count)
            WHERE {_UNDER} AND (basis NOT NULL OR EXISTS
            (SELECT 1 FROM results WHERE study = key AND state IN ('ok', 'out-of-domain')))"""
        self._change(change, _span(folder))

    def deleted_images(self, key: str) -> int:
        rows = self._run("SELECT deleted_images FROM studies WHERE key = ?", (key,))
        return rows[0][0] if rows else 0

    def _studies(self, condition: str, values: Sequence | dict) -> list[Sighting]:
        rows = self._run(f"SELECT {_STUDY} FROM studies WHERE {condition}", values)
        return [
            Sighting._make((key, _path(path), *rest, (one := json.loads(asked)) and Order(*one)))
            for key, path, *rest, asked in rows
        ]

    def _deliveries(self, condition: str, *values: str) -> list[Delivery]:
        query = f"SELECT {', '.join(Delivery._fields)} FROM deliveries WHERE {condition}"
        return list(map(Delivery._make, self._run(query, values)))

    def _amend(self, delivery: Delivery, assignments: str, *values: object) -> None:
        change = f"UPDATE deliveries SET {assignments} WHERE study = ? AND folder = ?"
        self._change(change, (*values, delivery.study, delivery.folder))

    def _change(self, statement: str, values: Sequence | dict = ()) -> None:
        with self.transaction():
            self._run(statement, values)

    def _run(self, statement: str, values: Sequence | dict = ()) -> list[Any]:
        try:
            with self._lock:
                return self._db.execute(statement, values).fetchall()
        except (sqlite3.IntegrityError, sqlite3.ProgrammingError):
            raise
        except sqlite3.DatabaseError as error:
            if is_passing(error):
                raise OSError(f"The ledger cannot be used: {error}.") from None
            raise unusable(self._file, error) from None


def _delivery_text(content: str, sent_content: str, grounds: str, is_sent: bool) -> str:
    if grounds:
        return "withdrawn" if is_sent else "its withdrawal is undelivered"
    text = "delivered" if is_sent else "undelivered"
    return text if content == sent_content else f"an earlier result is {text}"


def _path(stored: bytes) -> Path:
    return Path(os.fsdecode(stored))


def _span(folder: Path) -> dict[str, bytes]:
    path = os.fsencode(folder)
    return {"path": path, "first": path + b"/", "last": path + b"/\xff"}
