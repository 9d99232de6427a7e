"""A Dask cluster. Dask places each call, and its worker hands that to a child of its own.

So time limits, crashes and GPUs are dealt with as on one machine, and no long task holds up a
worker's heartbeat. Images and networks travel through a shared file system, not through Dask.
"""

import logging
import math
import secrets
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from mmrnet.errors import RunError
from mmrnet.execution.child import Call
from mmrnet.execution.machine import Children, shares
from mmrnet.execution.needs import Need
from mmrnet.extras import require
from mmrnet.storage import cache_folder

__all__ = ["Cluster", "connect"]

_CONNECT_LIMIT_S = 20
_COUNT_EVERY_S = 2
_PATIENCE_S = 2
_log = logging.getLogger(__name__)
_lock = threading.Lock()
_children: dict[str, Children] = {}  # On a worker: those of each `Cluster` that has called.


class _Setting(NamedTuple):
    """What a worker must share with the caller. `mark` is a file in the caller's cache."""

    need: Need
    version: str
    folder: Path
    mark: Path
    shared: tuple[Path, ...]


def connect(scheduler: Any) -> Any:
    """Return a client, given a scheduler's address or JSON file, or a Dask cluster object."""
    distributed = require("distributed", extra="cluster", purpose="A Dask scheduler")
    where = {"address": scheduler}
    if str(scheduler).endswith(".json"):
        if not Path(scheduler).is_file():
            raise RunError(f"There is no scheduler file {scheduler}. Start the scheduler first.")
        where = {"scheduler_file": str(scheduler)}
    try:
        return distributed.Client(**where, timeout=_CONNECT_LIMIT_S, set_as_default=False)
    except (OSError, ValueError, RuntimeError, TypeError) as error:
        raise RunError(
            f"No Dask scheduler answers at {scheduler} ({error}). Give --scheduler tcp://HOST:PORT."
        ) from None


class Cluster:
    """Runs calls on the workers that the scheduler has at the time. A lost worker's are redone."""

    def __init__(self, client: Any, need: Need, shared: Sequence[Path]) -> None:
        mark = cache_folder("clusters").absolute() / secrets.token_hex(8)
        mark.touch()
        paths = tuple(path.absolute() for path in shared if path.exists())
        self._setting = _Setting(need, version("mmrnet"), Path.cwd(), mark, paths)
        self._client, self._executor = client, client.get_executor(pure=False)
        self._rooms: dict[str, int] = {}
        self._counted_at = -math.inf

    def width(self) -> int:
        """Return how many calls the workers can run at once; 1 while there are no workers."""
        if time.monotonic() > self._counted_at + _COUNT_EVERY_S:
            try:
                self._count()
            except (OSError, AttributeError):  # A client that has lost its scheduler forgets it.
                raise _scheduler_lost() from None
        return max(1, sum(self._rooms.values()))

    def submit(self, call: Call) -> Future[bytes]:
        if self._client.status != "running":
            raise _scheduler_lost()
        return self._executor.submit(_answer, self._setting, call)

    def close(self) -> None:
        self._setting.mark.unlink(missing_ok=True)
        if self._client.status == "running":
            with suppress(OSError):
                self._executor.shutdown(wait=False)
                self._client.run(_release, self._setting.mark.name, on_error="ignore")

    def _count(self) -> None:
        workers = self._client.nthreads()
        if not workers and (self._rooms or self._counted_at < 0):
            _log.info("Waiting for the scheduler to have a worker.")
        rooms = {name: self._rooms[name] for name in workers if name in self._rooms}
        if new := [name for name in workers if name not in rooms]:
            rooms |= self._client.run(_room, self._setting.need, workers=new, on_error="ignore")
        self._rooms, self._counted_at = rooms, time.monotonic()


def _scheduler_lost() -> RunError:
    return RunError("The Dask scheduler has gone. Start it, and the same command resumes.")


def _room(need: Need, dask_worker: Any) -> int:
    return len(shares(need, dask_worker.state.nthreads))


def _answer(setting: _Setting, call: Call) -> bytes:
    from distributed import Reschedule, get_worker

    worker, name = get_worker(), setting.mark.name
    task = worker.state.tasks[worker.get_current_task()]
    with _lock:
        if name not in _children:
            _require_alike(setting, worker.address)
            for earlier in list(_children.values()):  # Their callers may have been killed.
                earlier.rest()
            cache = {"MMRNET_CACHE": str(setting.mark.parents[1])}
            cores = worker.state.nthreads
            _children[name] = Children(setting.need, cores, cache, str(setting.folder))
        children = _children[name]
    # A task is cancelled when its caller dies, and must then stop writing to the run's folder.
    patience_s = math.inf if setting.need.cores else _PATIENCE_S
    answer = children.answer(call, lambda: task.state == "cancelled", patience_s)
    if answer is None:  # Dask counts free threads, and another worker may have a free child.
        raise Reschedule
    return answer


def _require_alike(setting: _Setting, worker: str) -> None:
    if version("mmrnet") != setting.version:
        raise RunError(
            f"The worker {worker} has mmrnet {version('mmrnet')}, and this is {setting.version}. "
            "Install the same version on both."
        )
    for path in (setting.mark, setting.folder, *setting.shared):
        if not path.exists():
            raise RunError(
                f"The worker {worker} cannot see {path}. The images, --out, the current folder "
                "and $MMRNET_CACHE must have the same paths on every machine."
            )


def _release(name: str) -> None:
    if children := _children.pop(name, None):
        threading.Thread(target=children.close).start()  # This runs on the worker's event loop.
