"""The part of the ledger that records studies, their results and the models that made them."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmrnet.migration import with_warning_codes
from mmrnet.pacs.eligibility import Order
from mmrnet.pacs.ledger.deliveries import Deliveries
from mmrnet.pacs.ledger.rows import Entry, FinishedFolder, Inventory, Outcome, StudyRecord, Watch

_STUDY = "key, path, stamp, uid, images, image_count, date, changed_ns, sample, asked"
_UNDER = "(path = :path OR path BETWEEN :first AND :last)"
_PAGE = 256


class Ledger(Deliveries):
    """The studies, their results and who is watched, beside the queue of deliveries."""

    # Studies

    def note(self, studies: Iterable[StudyRecord], waiting: set[str]) -> None:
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
                    change = "UPDATE studies SET waiting = 0" if is_kept else "DELETE FROM studies"
                    if key not in but:
                        self._run(f"{change} WHERE key = ?", (key,))

    def study(self, key: str) -> StudyRecord | None:
        return next(iter(self._studies("key = ?", (key,))), None)

    def knows(self, study: StudyRecord) -> bool:
        """Tell whether a study has been recorded with the files that it has now."""
        return bool(self._studies("key = ? AND stamp = ?", (study.key, study.stamp)))

    def studies(self, under: Iterable[Path] | None = None) -> Iterator[StudyRecord]:
        """Yield the studies under some folders, or all of them, in order of their paths."""
        for folder in under or ():
            yield from self._studies(_UNDER, _span(folder))
        after = (b"", "")
        page = f"(path, key) > (?, ?) ORDER BY path, key LIMIT {_PAGE}"
        while under is None and (studies := self._studies(page, after)):
            yield from studies
            after = os.fsencode(studies[-1].path), studies[-1].key

    def with_same_uid(self, study: StudyRecord) -> list[StudyRecord]:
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

    def waiting(self) -> dict[Path, float]:
        """Return the path of each study that awaits a result, and since when it has."""
        query = "SELECT path, waiting FROM studies WHERE waiting > 0 ORDER BY waiting DESC"
        return {_path(path): since for path, since in self._run(query)}

    def inventory(self, key: str) -> Inventory | None:
        rows = self._run("SELECT basis FROM studies WHERE key = ? AND basis NOT NULL", (key,))
        return Inventory(**json.loads(rows[0][0])) if rows else None

    def scored_pixels(self, key: str) -> str:
        return inventory.pixels if (inventory := self.inventory(key)) else ""

    def set_inventory(self, key: str, inventory: Inventory | None) -> None:
        stored = inventory and json.dumps(inventory._asdict())
        self._change("UPDATE studies SET basis = ? WHERE key = ?", (stored, key))

    # Results

    def outcome(self, key: str, model: str) -> Outcome | None:
        query = "SELECT stamp, state, content FROM results WHERE study = ? AND model = ?"
        return next(map(Outcome._make, self._run(query, (key, model))), None)

    def record(
        self, key: str, model: str, outcome: Outcome, result: str, facts: Mapping[str, object]
    ) -> None:
        """Keep a result's JSON, and the facts of how its images were acquired."""
        row = (key, model, *outcome, result, time.time(), json.dumps(facts))
        with self.transaction():
            self._run("INSERT OR REPLACE INTO results VALUES (?, ?, ?, ?, ?, ?, ?, ?)", row)
            self._run("UPDATE studies SET waiting = 0 WHERE key = ?", (key,))

    def mark_results_current(self, study: StudyRecord) -> None:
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
            stored = with_warning_codes(json.loads(result)), made_at, json.loads(facts), date
            entries.append(Entry(key, maker, state, *stored, bool(is_retracted), delivery))
        return entries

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
        return next(iter(self._watches("study = ?", key)), None)

    def watches(self, *, due_by: float, limit: int = -1) -> list[Watch]:
        return self._watches("look_at <= ? ORDER BY look_at LIMIT ?", due_by, limit)

    def holds(self) -> list[Watch]:
        return self._watches("reason != '' ORDER BY since")

    def _watches(self, condition: str, *values: object) -> list[Watch]:
        return list(map(Watch._make, self._run(f"SELECT * FROM watches WHERE {condition}", values)))

    # Folders of images

    def finished_folders(self) -> dict[Path, FinishedFolder]:
        return {
            _path(path): FinishedFolder(*rest)
            for path, *rest in self._run("SELECT * FROM finished")
        }

    def mark_finished(self, stamps: dict[Path, str], model: str) -> None:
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
        """Remember how many images gave a study its outcome, since their files are about to go."""
        change = f"""UPDATE studies SET deleted_images = max(deleted_images, image_count)
            WHERE {_UNDER} AND (basis NOT NULL OR EXISTS
            (SELECT 1 FROM results WHERE study = key AND state IN ('ok', 'out-of-domain')))"""
        self._change(change, _span(folder))

    def deleted_images(self, key: str) -> int:
        rows = self._run("SELECT deleted_images FROM studies WHERE key = ?", (key,))
        return rows[0][0] if rows else 0

    def _studies(self, condition: str, values: Sequence | dict) -> list[StudyRecord]:
        rows = self._run(f"SELECT {_STUDY} FROM studies WHERE {condition}", values)
        return [
            StudyRecord._make((key, _path(path), *rest, (one := json.loads(asked)) and Order(*one)))
            for key, path, *rest, asked in rows
        ]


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
