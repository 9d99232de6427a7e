"""Prepared cases on disk, so that each is read once and no cohort is held in memory."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from mmrnet.codes import Caution, Message
from mmrnet.errors import ImageError
from mmrnet.model.cases import Case, Preprocessed, Tumour
from mmrnet.model.duplicates import StudySignature
from mmrnet.model.modality import Preprocessor
from mmrnet.storage import atomic_write, cache_folder, digest, write_json

# Raise it when the same files give another record: other facts, another series, or a refusal.
RECORD_VERSION = 10
_PLAIN_FIELDS = (
    "source",
    "facts",
    "measures",
    "source_hashes",
    "extras_hash",
    "phantom",
    "rows",
    "absent",
)


@dataclass(frozen=True, kw_only=True)
class CachedCase:
    """A preprocessed case. Its `details` have no pixels, which stay on disk until it is opened."""

    file: Path
    fingerprint: str
    details: Preprocessed

    @property
    def fingerprints(self) -> tuple[str, ...]:
        """Every hash by which these images can be known again."""
        return (self.fingerprint, *self.details.source_hashes)

    def open(self) -> Preprocessed:
        # Copy-on-write, because torch will not wrap a read-only array.
        return replace(self.details, pixels=np.load(self.file, mmap_mode="c"))


def fingerprint(pixels: np.ndarray) -> str:
    """Return a hash that is equal for the same images, whatever their files and identifiers."""
    return hashlib.sha256(np.ascontiguousarray(pixels).data).hexdigest()[:20]


def preprocess_once(
    preprocessor: Preprocessor,
    case: Case,
    way: str = "",
    read: Callable[[], Preprocessed] | None = None,
) -> CachedCase:
    """Preprocess a case, unless these very files were already preprocessed with these settings.

    Where a case can be read in several ways, `way` names one and `read` carries it out.
    """
    try:
        stamps = [
            (file.resolve(), (s := file.stat()).st_size, s.st_mtime_ns) for file in case.files
        ]
    except OSError as error:
        raise ImageError(f"{error.filename} cannot be read: {error.strerror}.") from None
    key = digest([RECORD_VERSION, stamps, dict(case.options), preprocessor.settings, way])
    pixels, record = (cache_folder("prepared") / f"{key}.{ending}" for ending in ("npy", "json"))
    with suppress(OSError, ValueError, EOFError):  # Absent or damaged: made again below.
        cached = _from_record(json.loads(record.read_bytes()), pixels, preprocessor)
        cached.open()
        record.touch()  # The least recently used are pruned first.
        return cached

    preprocessed = read() if read else preprocessor.preprocess(case)
    with atomic_write(pixels) as draft:
        np.save(draft, preprocessed.pixels)
    write_json(stored := _record(preprocessed), record)
    return _from_record(stored, pixels, preprocessor)


def _record(preprocessed: Preprocessed) -> dict[str, Any]:
    """Return all but the pixels and what identifies the study."""
    return {name: getattr(preprocessed, name) for name in _PLAIN_FIELDS} | {
        "fingerprint": fingerprint(preprocessed.pixels),
        "geometry": [array.tolist() for array in preprocessed.geometry],
        "warnings": [[one.code, one] for one in preprocessed.warnings],
        "tumour": preprocessed.tumour,
        "signature": preprocessed.signature.model_dump(),
    }


def _from_record(stored: dict[str, Any], file: Path, preprocessor: Preprocessor) -> CachedCase:
    details = Preprocessed(
        pixels=np.empty(0, np.uint8),
        geometry=preprocessor.geometry_type(*map(np.array, stored["geometry"])),
        warnings=tuple(Message(Caution(code), text) for code, text in stored["warnings"]),
        tumour=stored["tumour"] and Tumour(*stored["tumour"]),
        signature=StudySignature.model_validate(stored["signature"]),
        **{name: stored[name] for name in _PLAIN_FIELDS},
    )
    return CachedCase(file=file, fingerprint=stored["fingerprint"], details=details)
