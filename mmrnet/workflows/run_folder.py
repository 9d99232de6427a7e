"""An output folder that belongs to one piece of work at a time, and loses nothing unasked."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from mmrnet.errors import RunError
from mmrnet.storage import write_json

__all__ = ["FORMAT_VERSION", "claim", "finish", "locked"]

FORMAT_VERSION = 1
# `run.json` comes first: a folder that is half cleared must not look finished.
_OUTPUTS = (
    "run.json",
    "metrics.json",
    "predictions.csv",
    "excluded.csv",
    "splits.csv",
    "model",
    "work",
)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keep other runs out of a folder. The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        lock.acquire()
    except Timeout:
        raise RunError(f"Another run is writing to {folder}. Choose another --out.") from None
    try:
        yield
    finally:
        lock.release()


def claim(folder: Path, key: str, *, overwrite: bool) -> bool:
    """Make `folder` the home of the work named by `key`. Return whether it is already finished.

    Unfinished work with the same key is kept, to be resumed. Other work is an error, unless
    `overwrite` is given or it never got as far as saving anything.
    """
    finished, started = folder / "run.json", folder / "work" / "started.json"
    present = [name for name in _OUTPUTS if (folder / name).exists()]
    if not overwrite:
        for record in (finished, started):
            if record.exists() and json.loads(record.read_bytes()).get("key") == key:
                return record is finished
        saved = present != ["work"] or not started.exists() or any(started.parent.glob("*/*"))
        if present and saved:
            raise RunError(
                f"{folder} holds other work ({', '.join(present)}): the recipe, model or patients "
                "differ. Choose another --out, or add --overwrite to replace it."
            )
    for name in present:
        if (folder / name).is_dir():
            shutil.rmtree(folder / name)
        else:
            (folder / name).unlink()
    write_json({"format_version": FORMAT_VERSION, "key": key}, started)
    return False


def finish(folder: Path, key: str, facts: Mapping[str, object]) -> None:
    """Record that the work is complete, and remove what was kept only for resuming it."""
    write_json({"format_version": FORMAT_VERSION, "key": key, **facts}, folder / "run.json")
    shutil.rmtree(folder / "work")
