"""Prepared cases on disk, so that each is read once and no cohort is held in memory."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mmrnet.errors import ImageError
from mmrnet.model.duplicates import StudySignature
from mmrnet.model.modality import Case, Modality, Preprocessed
from mmrnet.storage import atomic_write, cache_folder, digest, write_json

__all__ = ["CachedCase", "fingerprint", "preprocess_once"]

# Raise it when the same files give another record: other facts, another series, or a refusal.
RECORD_VERSION = 3


@dataclass(frozen=True, kw_only=True)
class CachedCase:
    """A prepared case whose pixels stay on disk until `open` maps them."""

    file: Path
    fingerprint: str
    about: dict

    @property
    def fingerprints(self) -> tuple[str, ...]:
        """Every hash by which these images can be known again."""
        return (self.fingerprint, *self.about["origins"])

    @property
    def signature(self) -> StudySignature:
        return StudySignature.model_validate(self.about["signature"])

    def open(self) -> Preprocessed:
        # Copy-on-write, because torch will not wrap a read-only array.
        pixels = np.load(self.file, mmap_mode="c")
        typed = {
            "layout": np.array(self.about["layout"]),
            "warnings": tuple(self.about["warnings"]),
            "signature": self.signature,
        }
        return Preprocessed(pixels=pixels, **{**self.about, **typed})


def fingerprint(prepared: Preprocessed) -> str:
    """Return a hash that is equal for the same images, whatever their files and identifiers."""
    return hashlib.sha256(np.ascontiguousarray(prepared.pixels).data).hexdigest()[:20]


def preprocess_once(modality: Modality, case: Case) -> CachedCase:
    """Prepare a case, unless these very files were already prepared with these settings."""
    try:
        stamps = [
            (file.resolve(), (s := file.stat()).st_size, s.st_mtime_ns) for file in case.files
        ]
    except OSError as error:
        raise ImageError(f"{error.filename} cannot be read: {error.strerror}.") from None
    key = digest([RECORD_VERSION, stamps, dict(case.options), modality.settings])
    pixels, record = (cache_folder("prepared") / f"{key}.{ending}" for ending in ("npy", "json"))

    with suppress(OSError, ValueError, EOFError):  # Absent or damaged: made again below.
        cached = CachedCase(file=pixels, **json.loads(record.read_bytes()))
        cached.open()
        record.touch()  # The least recently used are pruned first.
        return cached

    prepared = modality.prepare(case)
    about = {
        "layout": prepared.layout.tolist(),
        "source": prepared.source,
        "warnings": list(prepared.warnings),
        "facts": dict(prepared.facts),
        "measures": dict(prepared.measures),
        "origins": list(prepared.origins),
        "signature": prepared.signature.model_dump(),
        "phantom": prepared.phantom,
    }
    cached = CachedCase(file=pixels, fingerprint=fingerprint(prepared), about=about)
    with atomic_write(pixels) as draft:
        np.save(draft, prepared.pixels)
    write_json({"fingerprint": cached.fingerprint, "about": about}, record)
    return cached
