"""What the associations that brought a study tell about images that are missing from it.

Before an association's first image of a study is stored, the study gets a mark on disk. An orderly
release removes it. A later association that takes up the same series replaces it with its own.
"""

import logging
import secrets
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, TypeAdapter

from mmrnet.pacs import audit
from mmrnet.pacs.folders import DRAFTS, INCOMING, sync

TRANSFERS = "transfers"

# Between two images the sender "aborted", "closed" the connection, or was silent for too long.
# "broken" is an end in the middle of a message, and "interrupted" one by the node's own stop.
Ending = Literal["released", "aborted", "closed", "timed-out", "broken", "interrupted"]
Loss = Literal["not-stored", "unreadable", "cut-short"]

_SENDERS = "senders.json"
_MOVED_ON_S = 60
_NO_RELEASE_STUDIES, _NO_RELEASE_S = 3, 600
_ORPHAN_S = 7 * 86400
_ENDINGS = {
    "aborted": "was aborted by the sender",
    "closed": "lost its connection",
    "timed-out": "stalled and timed out",
    "broken": "broke off",
    "interrupted": "was cut off when the node stopped",
}
_LOSSES = {
    "not-stored": "could not be stored, as on a full disk",
    "unreadable": "could not be read",
    "cut-short": "broke off halfway",
}
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Arrival:
    """An object's place. `series` is empty for one that is never scored, such as a scout."""

    folder: str
    file: str
    series: str
    patient_id: str
    study_uid: str


@dataclass(kw_only=True)
class Transfer:
    """One association. `folders` are the studies that it has brought, the latest last."""

    title: str
    address: str
    token: str = field(default_factory=lambda: secrets.token_hex(8))
    began_at: float = field(default_factory=time.time)
    folders: dict[str, "_StudyTransfer"] = field(default_factory=dict)
    is_in_order: bool = True  # It has never gone back to an earlier study.
    strays: list[tuple[str, str]] = field(default_factory=list)


class _StudyTransfer(BaseModel):
    """One association's part in one study. While it is open, `ending` is None."""

    title: str = ""
    address: str = ""
    patient_id: str = ""
    study_uid: str = ""
    series: list[str] = [""]  # The latest is last.
    at: float = 0
    is_in_order: bool = False
    is_taken_up: bool = False
    ending: Ending | None = None
    stored: int = 0
    refused: int = 0


class _Study(BaseModel):
    marks: dict[str, _StudyTransfer] = {}
    lost: dict[str, Loss] = {}


class _Sender(BaseModel):
    """How a sender has ended every association since a time. One release settles it for good."""

    ending: Ending
    since: float
    folders: list[str] = []


_SENDER_TABLE = TypeAdapter(dict[str, _Sender])


class Transfers:
    """The marks of a spool's studies. Safe across threads."""

    def __init__(self, spool: Path) -> None:
        self._spool, self._folder = spool, spool / TRANSFERS
        self._folder.mkdir(mode=0o700, exist_ok=True)
        self._lock = threading.RLock()
        self._studies: dict[str, _Study] = {}
        self._unsaved: set[str] = set()
        self._senders: dict[str, _Sender] = {}
        with suppress(FileNotFoundError, ValueError):
            self._senders = _SENDER_TABLE.validate_json((self._folder / _SENDERS).read_bytes())
        for file in list(self._folder.iterdir()):
            if file.name != _SENDERS:
                self._load(file)

    def unfinished(self, folder: str) -> str | None:
        """Say why images of a study are known to be missing or still coming, if they are."""
        with self._lock:
            self._save(*self._unsaved)
            study = self._studies.get(folder, _Study())
            for mark in study.marks.values():
                if not mark.ending:
                    return f"{mark.title} is still sending the study."
            for loss in study.lost.values():
                count = list(study.lost.values()).count(loss)
                return f"{count} of the study's images {_LOSSES[loss]}, and must be sent again."
            for mark in study.marks.values():
                if mark.ending and not self._sender_never_releases(mark):
                    return (
                        f"The transfer from {mark.title or 'the sender'} {_ENDINGS[mark.ending]}, "
                        "so images may be missing."
                    )
        return None

    def is_any_open(self) -> bool:
        with self._lock:
            return any(not m.ending for one in self._studies.values() for m in one.marks.values())

    def expect(self, transfer: Transfer, arrival: Arrival) -> None:
        """Mark a study, before one of its objects is stored."""
        name, now = arrival.folder, time.time()
        with self._lock:
            study, changed = self._studies.setdefault(name, _Study()), set()
            if name in transfer.folders and name != next(reversed(transfer.folders)):
                transfer.is_in_order = False
            mark = transfer.folders.pop(name, None) or _StudyTransfer(
                title=transfer.title,
                address=transfer.address,
                patient_id=arrival.patient_id,
                study_uid=arrival.study_uid,
            )
            if (
                transfer.token not in study.marks
                or arrival.series not in mark.series
                or mark.is_in_order != transfer.is_in_order
            ):
                changed.add(name)
            transfer.folders[name] = study.marks[transfer.token] = mark
            mark.series = [one for one in mark.series if one != arrival.series] + [arrival.series]
            mark.at, mark.is_in_order, mark.is_taken_up = now, transfer.is_in_order, False
            for token, earlier in list(study.marks.items()):
                if earlier.at < transfer.began_at and earlier.series[-1] in ("", arrival.series):
                    changed |= self._mark_resumed(token, earlier)
            while transfer.strays:
                file, patient_id = transfer.strays.pop()
                if patient_id in ("", arrival.patient_id):
                    study.lost[file] = "unreadable"
                    changed.add(name)
            # A router may keep one association busy all day.
            for other, old in list(transfer.folders.items()):
                if now - old.at < _MOVED_ON_S:
                    break
                del transfer.folders[other]
                self._studies.get(other, _Study()).marks.pop(transfer.token, None)
                self._audit(old, "moved-on")
                changed.add(other)
            self._save(*changed)

    def note_stored(self, transfer: Transfer, arrival: Arrival) -> None:
        with self._lock:
            transfer.folders[arrival.folder].stored += 1
            studies = self._studies.items()
            self._save(*[name for name, one in studies if one.lost.pop(arrival.file, None)])

    def note_lost(self, transfer: Transfer, folder: str, file: str, loss: Loss) -> None:
        with self._lock:
            transfer.folders[folder].refused += 1
            self._studies.setdefault(folder, _Study()).lost[file] = loss
            self._save(folder)

    def note_stray(self, transfer: Transfer, file: str, patient_id: str) -> None:
        """Count an image that names no study as missing from the one before it, or else after."""
        with self._lock:
            name = next(reversed(transfer.folders), None)
            if name and patient_id in ("", transfer.folders[name].patient_id):
                self.note_lost(transfer, name, file, "unreadable")
            else:
                transfer.strays.append((file, patient_id))

    def end(self, transfer: Transfer, ending: Ending) -> None:
        """Settle the marks of an association that is over, and put it in the audit log."""
        with self._lock:
            for name, mark in transfer.folders.items():
                mark.ending = ending
                self._learn(mark, ending, name)
                if ending == "released" or mark.is_taken_up or self._sender_never_releases(mark):
                    self._studies.get(name, _Study()).marks.pop(transfer.token, None)
                self._save(name)
                self._audit(mark, ending)
            self._forget_orphans()

    def forget(self, folder: str) -> None:
        with self._lock:
            self._studies.pop(folder, None)
            self._save(folder)

    def _mark_resumed(self, token: str, mark: _StudyTransfer) -> set[str]:
        """Let go of a mark, and of those on the studies that its association had finished."""
        changed = set()
        for name, study in self._studies.items():
            other = study.marks.get(token)
            if other and (other is mark or (mark.is_in_order and other.at < mark.at)):
                other.is_taken_up = True
                if other.ending:
                    del study.marks[token]
                    changed.add(name)
        return changed

    def _learn(self, mark: _StudyTransfer, ending: Ending, folder: str) -> None:
        if ending in ("broken", "interrupted"):
            return
        key = f"{mark.title}@{mark.address}"
        sender = self._senders.get(key)
        if not sender or sender.ending not in (ending, "released"):
            sender = self._senders[key] = _Sender(ending=ending, since=time.time())
        if folder not in sender.folders and len(sender.folders) < _NO_RELEASE_STUDIES:
            sender.folders.append(folder)
            with suppress(OSError):  # It is learned again.
                self._write(_SENDERS, _SENDER_TABLE.dump_json(self._senders))

    def _sender_never_releases(self, mark: _StudyTransfer) -> bool:
        """Tell whether this sender ends every association so. One outage must not teach that."""
        sender = self._senders.get(f"{mark.title}@{mark.address}")
        return (
            sender is not None
            and sender.ending == mark.ending
            and len(sender.folders) == _NO_RELEASE_STUDIES
            and time.time() - sender.since > _NO_RELEASE_S
        )

    def _forget_orphans(self) -> None:
        """Drop old marks of studies of which no image was ever stored."""
        limit = time.time() - _ORPHAN_S
        for name in list(self._studies):
            with suppress(FileNotFoundError):
                is_old = (self._folder / name).stat().st_mtime < limit
                if is_old and not (self._spool / INCOMING / name).exists():
                    del self._studies[name]
                    self._save(name)

    def _audit(self, mark: _StudyTransfer, ending: str, *, is_counted: bool = True) -> None:
        audit.record(
            self._spool,
            "received",
            caller=mark.title,
            address=mark.address,
            patient_id=mark.patient_id,
            study_uid=mark.study_uid,
            ending=ending,
            **({"stored": mark.stored, "refused": mark.refused} if is_counted else {}),
        )

    def _load(self, file: Path) -> None:
        try:
            study = _Study.model_validate_json(file.read_bytes())
        except ValueError:  # See `_save`.
            study = _Study(marks={file.name: _StudyTransfer(ending="broken")})
        self._studies[file.name] = study
        for mark in study.marks.values():
            if not mark.ending:
                mark.ending = "interrupted"
                self._audit(mark, mark.ending, is_counted=False)
                self._save(file.name)

    def _save(self, *folders: str) -> None:
        """Write marks. On a full disk leave an empty file, which needs no room, and try later."""
        for name in folders:
            study, file = self._studies.get(name), self._folder / name
            try:
                if study and (study.marks or study.lost):
                    self._write(name, study.model_dump_json().encode())
                else:
                    self._studies.pop(name, None)
                    file.unlink(missing_ok=True)
                    sync(self._folder)
                self._unsaved.discard(name)
            except OSError as error:
                if name not in self._unsaved:
                    _log.warning("Cannot write down the state of a transfer (%s).", error.strerror)
                self._unsaved.add(name)
                with suppress(OSError):
                    file.touch(mode=0o600)
                    file.write_bytes(b"")
                    sync(file, self._folder)

    def _write(self, name: str, content: bytes) -> None:
        draft = self._spool / DRAFTS / TRANSFERS
        try:
            draft.touch(mode=0o600)
            draft.write_bytes(content)
            sync(draft)
            draft.replace(self._folder / name)
        finally:
            draft.unlink(missing_ok=True)
        sync(self._folder)
