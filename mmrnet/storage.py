"""Private outputs that appear whole or not at all, and the place for caches."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs

MODEL_CARD = "model_card.md"
# A model holds no patient's id, and a service account must be able to read it.
_MODEL_FILES = ("model.json", "fused.json", MODEL_CARD, "*.safetensors")


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yield a temporary path near `target`, and rename it to `target` if the block succeeds.

    The block makes a file or a folder there. The name keeps its ending, for writers that choose
    a format by it. An existing file is replaced; an existing folder with content is an error.

    Only its owner can read the file, unless it is part of a model. Until it is renamed, it lies in
    a folder that nobody else can enter. A folder keeps the permissions that the block gave it.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial-", dir=target.parent) as private:
        draft = Path(private) / f".partial-{target.name}"
        yield draft
        if draft.is_file() and not any(map(target.match, _MODEL_FILES)):
            with suppress(OSError):  # Some drives, such as Windows shares, have no such modes.
                draft.chmod(0o600)
        draft.replace(target)


def write_json(value: object, target: Path) -> None:
    """Write strict JSON, in which NaN is an error."""
    text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)
    with atomic_write(target) as draft:
        draft.write_text(text + "\n", encoding="utf-8")


def safe_name(text: str) -> str:
    """Reduce anyone's text to a short part of a file name."""
    return re.sub(r"[^\w.-]", "_", text)[:60].strip(".-") or "case"


def digest(value: object) -> str:
    """Return the SHA-256 of a JSON-like value, for use as a key. Paths count as their text."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()


def checksum(file: Path) -> str:
    """Return a file's SHA-256."""
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def cache_folder(name: str) -> Path:
    """Return a folder under `$MMRNET_CACHE` or the user's cache, readable by its owner alone."""
    root = Path(os.environ.get("MMRNET_CACHE") or platformdirs.user_cache_dir("mmrnet"))
    folder = root / name
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
