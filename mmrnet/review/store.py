"""Prepared studies in the cache, so that they outlast the server and are not held in memory."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from pydantic import BaseModel

from mmrnet.review.records import Card, Heatmap, Point, Reading, Work
from mmrnet.storage import atomic_write, cache_folder, digest, write_json
from mmrnet.training.cache_limit import REVIEW_FOLDERS, limit_gb

READING, LAYERS = "reading.json", "layers.npz"
VOLUMES_GB = 4
VOLUMES_ALWAYS_KEPT = 12  # Those of the open patients and the next ones, in a few tabs.

_Record = TypeVar("_Record", bound=BaseModel)


@dataclass(frozen=True, slots=True)
class Stored:
    """The files that were made from one state of a study's own files, which `stamp` stands for."""

    key: str
    stamp: str

    @classmethod
    def start(cls, key: str, sources: Iterable[Path]) -> Self:
        """Record which files and folders a study is about to be read from."""
        names = sorted(map(str, set(sources)))
        stamp = _stamp(names)
        with atomic_write(_folder() / f"{key}-sources.json") as draft:
            draft.write_text(json.dumps(names))
        write_json(stamp, _folder() / f"{key}-stamp.json")
        return cls(key, stamp)

    @classmethod
    def latest(cls, key: str) -> Self | None:
        """Return what was last made, without checking that the study is still the same."""
        with suppress(OSError, ValueError):
            return cls(key, json.loads((_folder() / f"{key}-stamp.json").read_bytes()))
        return None

    @classmethod
    def current(cls, key: str) -> Self | None:
        """Return where to find what was made from the study's files as they are now."""
        with suppress(OSError, ValueError):
            sources = _folder() / f"{key}-sources.json"
            stored = cls(key, _stamp(json.loads(sources.read_bytes())))
            sources.touch()  # The least recently used are pruned first.
            return stored
        return None

    def file(self, name: str) -> Path:
        return _folder() / f"{self.key}-{self.stamp}-{name}"

    @property
    def volume(self) -> Path:
        """The scan in HU, as int16 [z, y, x]. Only the volumes that were used last are kept."""
        return _volumes_folder() / f"{self.key}-{self.stamp}.npy"

    def reading(self) -> Reading | None:
        return self._load(Reading, READING)

    def card(self, point: Point | None) -> Card | None:
        return self._load(Card, name_for(point, "card.json"))

    def heatmap(self, point: Point | None) -> Heatmap | None:
        return self._load(Heatmap, name_for(point, "heatmap.json"))

    def has(self, work: Work) -> bool:
        """Tell whether some work is already done."""
        if work.need == "heatmap":
            return bool(self.heatmap(work.request.point))
        return (
            self.can_be_opened() if work.need == "volume" else bool(self.card(work.request.point))
        )

    def can_be_opened(self) -> bool:
        """Tell whether all is there that the viewer needs, and keep it from being pruned soon."""
        reading = self.reading()
        with suppress(OSError):
            os.utime(self.volume)
        return reading is not None and (not reading.affine or self.volume.exists())

    def save(self, name: str, record: BaseModel) -> None:
        with atomic_write(self.file(name)) as draft:
            draft.write_text(json.dumps(record.model_dump()))

    def _load(self, kind: type[_Record], name: str) -> _Record | None:
        with suppress(OSError, ValueError):  # Absent or damaged: it is made again.
            return kind.model_validate(json.loads(self.file(name).read_bytes()))
        return None


def name_for(point: Point | None, ending: str) -> str:
    """Return the name of a file that depends on the tumour's point."""
    return f"{digest(point)[:8]}-{ending}"


def make_room(size_bytes: int, *, is_needed: bool) -> bool:
    """Tell whether to store a volume. One that `is_needed` pushes out the least recently used."""
    volumes = []
    for file in _volumes_folder().glob("[!.]*"):
        with suppress(FileNotFoundError):
            volumes.append(((status := file.stat()).st_mtime, status.st_size, file))
    room = min(VOLUMES_GB, limit_gb()) * 1e9 - size_bytes
    for rank, (_, size, file) in enumerate(sorted(volumes, reverse=True)):
        room -= size
        if room < 0 and is_needed and rank >= VOLUMES_ALWAYS_KEPT:
            file.unlink(missing_ok=True)
    return is_needed or room >= 0


def _folder() -> Path:
    return cache_folder(REVIEW_FOLDERS[0])


def _volumes_folder() -> Path:
    return cache_folder(REVIEW_FOLDERS[1])


def _stamp(names: Iterable[str]) -> str:
    states = []
    for name in names:
        with suppress(OSError, ValueError):
            status = Path(name).stat()
            states.append((name, status.st_size, status.st_mtime_ns, status.st_mode))
    return digest(states)[:12]
