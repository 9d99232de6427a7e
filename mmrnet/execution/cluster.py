"""A Dask cluster. Each Dask worker hands its tasks to worker processes of our own.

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
from mmrnet.execution.process_pool import ProcessPool, worker_environments
from mmrnet.execution.resources import Resources
from mmrnet.execution.worker import Task
from mmrnet.extras import require
from mmrnet.storage import cache_folder

_CONNECT_LIMIT_S = 20
_COUNT_EVERY_S = 2
_WAIT_S = 2
_log = logging.getLogger(__name__)
_lock = threading.Lock()
_pools: dict[str, ProcessPool] = {}  # A Dask worker has one for each `Cluster` that uses it.


class _Context(NamedTuple):
    """What a worker must share with the caller. `marker` is a file in the caller's cache."""

    resources: Resources
    version: str
    folder: Path
    marker: Path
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
    """Runs tasks on the scheduler's current workers. A lost worker's tasks are run again."""

    def __init__(self, client: Any, resources: Resources, shared: Sequence[Path]) -> None:
        marker = cache_folder("clusters").absolute() / secrets.token_hex(8)
        marker.touch()
        paths = tuple(path.absolute() for path in shared if path.exists())
        self._context = _Context(resources, version("mmrnet"), Path.cwd(), marker, paths)
        self._client, self._executor = client, client.get_executor(pure=False)
        self._capacities: dict[str, int] = {}
        self._counted_at = -math.inf

    def width(self) -> int:
        """Return how many tasks the workers can run at once, or 1 while there are no workers."""
        if time.monotonic() > self._counted_at + _COUNT_EVERY_S:
            try:
                self._count()
            except (OSError, AttributeError):  # A client that has lost its scheduler forgets it.
                raise _scheduler_lost() from None
        return max(1, sum(self._capacities.values()))

    def submit(self, task: Task) -> Future[bytes]:
        if self._client.status != "running":
            raise _scheduler_lost()
        return self._executor.submit(_run, self._context, task)

    def close(self) -> None:
        self._context.marker.unlink(missing_ok=True)
        if self._client.status == "running":
            with suppress(OSError):
                self._executor.shutdown(wait=False)
                self._client.run(_release, self._context.marker.name, on_error="ignore")

    def _count(self) -> None:
        workers = self._client.nthreads()
        if not workers and (self._capacities or self._counted_at < 0):
            _log.info("Waiting for the scheduler to have a worker.")
        capacities = {name: self._capacities[name] for name in workers if name in self._capacities}
        if new := [name for name in workers if name not in capacities]:
            capacities |= self._client.run(
                _capacity, self._context.resources, workers=new, on_error="ignore"
            )
        self._capacities, self._counted_at = capacities, time.monotonic()


def _scheduler_lost() -> RunError:
    return RunError("The Dask scheduler has stopped. Start it, and repeat the command to resume.")


def _capacity(resources: Resources, dask_worker: Any) -> int:
    return len(worker_environments(resources, dask_worker.state.nthreads))


def _run(context: _Context, task: Task) -> bytes:
    from distributed import Reschedule, get_worker

    worker, name = get_worker(), context.marker.name
    dask_task = worker.state.tasks[worker.get_current_task()]
    with _lock:
        if name not in _pools:
            _require_same_setup(context, worker.address)
            for earlier in list(_pools.values()):  # Their callers may have been killed.
                earlier.stop_idle()
            cache = {"MMRNET_CACHE": str(context.marker.parents[1])}
            cores = worker.state.nthreads
            _pools[name] = ProcessPool(context.resources, cores, cache, str(context.folder))
        pool = _pools[name]
    # A task is cancelled when its caller dies, and must then stop writing to the run's folder.
    wait_s = math.inf if context.resources.cores else _WAIT_S
    answer = pool.run(task, lambda: dask_task.state == "cancelled", wait_s)
    if answer is None:  # Dask counts free threads, and another worker may have an idle process.
        raise Reschedule
    return answer


def _require_same_setup(context: _Context, worker: str) -> None:
    if version("mmrnet") != context.version:
        raise RunError(
            f"The worker {worker} has mmrnet {version('mmrnet')}, and this is {context.version}. "
            "Install the same version on both."
        )
    for path in (context.marker, context.folder, *context.shared):
        if not path.exists():
            raise RunError(
                f"The worker {worker} cannot see {path}. The images, --out, the current folder "
                "and $MMRNET_CACHE must have the same paths on every machine."
            )


def _release(name: str) -> None:
    if pool := _pools.pop(name, None):
        threading.Thread(target=pool.close).start()  # This runs on the worker's event loop.
