"""The pool that hands out tasks, whether they run on this machine or on a Dask cluster."""

import math
import pickle
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, TypeVar

from mmrnet.errors import RunError
from mmrnet.execution.process_pool import ProcessPool, worker_environments
from mmrnet.execution.resources import Resources
from mmrnet.execution.worker import Lost, StoppedError, Task
from mmrnet.hardware import cpu_count

if TYPE_CHECKING:
    from mmrnet.execution.cluster import Cluster


_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")

_ANSWERS_KEPT = 256
_POLL_S = 0.1


class Pool:
    """Calls a function on many items, and gives the answers in the items' order.

    The function, the items and the answers must pickle, and a task must be safe to run twice.

    Parameters
    ----------
    scheduler
        A Dask scheduler's address or JSON file, or a Dask cluster. Without one, this machine works.
    shared
        Paths that the scheduler's workers must see, or they are refused.
    stop
        Once it is set, work in other processes ends with `StoppedError`.
    """

    def __init__(
        self,
        scheduler: object = None,
        *,
        shared: Sequence[Path] = (),
        stop: threading.Event | None = None,
    ) -> None:
        self._shared, self._stop = shared, stop or threading.Event()
        self._client: Any = None
        self._running: tuple[Resources, ProcessPool | Cluster] | None = None
        if scheduler:
            from mmrnet.execution.cluster import connect

            self._client = connect(scheduler)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
        if self._client:
            self._client.close()

    def is_single(self, resources: Resources) -> bool:
        """Tell whether tasks of this kind would run one at a time, and so in this very process."""
        return not self._client and len(worker_environments(resources, cpu_count())) == 1

    def map(
        self,
        work: Callable[[_Item], _Answer],
        items: Sequence[_Item],
        resources: Resources,
        *,
        tick: Callable[[], object] | None = None,
    ) -> Iterator[_Answer]:
        """Yield each item's answer. Small jobs run without worker processes.

        A process that is lost twice on one item is a `RunError`.
        `tick` is called now and then while other processes work.
        """
        if not self._serves(resources):
            self.release()
        is_small = len(items) < resources.min_tasks and not (self._client or self._running)
        if is_small or self.is_single(resources):
            yield from map(work, items)
            return
        for _, outcome in self.isolated(work, items, resources, tick=tick):
            if isinstance(outcome, Lost):
                raise RunError(
                    f"A worker process {outcome.what}, twice. Repeat the command to resume. If "
                    "memory is short, lower MMRNET_THREADS or training.images_per_pass."
                )
            yield outcome

    def isolated(
        self,
        work: Callable[[_Item], _Answer],
        items: Iterable[_Item],
        resources: Resources,
        *,
        limit_s: Callable[[_Item], float] = lambda item: math.inf,
        tick: Callable[[], object] | None = None,
    ) -> Generator[tuple[_Item, _Answer | Lost], None, None]:
        """Yield each item with its answer from another process, or `Lost` after two failures."""
        unsubmitted, submitted = iter(items), deque[tuple[_Item, Future[bytes]]]()
        packed = b""
        # Short tasks queue behind the running ones. A long one waits here for whoever is free.
        depth = 2 if resources.cores else 1
        try:
            while True:
                if self._stop.is_set():
                    raise StoppedError
                busy = [future for _, future in submitted if not future.done()]
                width = self._executor(resources).width() if submitted else 1
                room = min(depth * width - len(busy), _ANSWERS_KEPT + width - len(submitted))
                for item in islice(unsubmitted, max(0, room)):
                    packed = packed or pickle.dumps(work)
                    task = Task(packed, pickle.dumps(item), limit_s(item))
                    submitted.append((item, self._executor(resources).submit(task)))
                    busy.append(submitted[-1][1])
                if not submitted:
                    return
                if submitted[0][1].done():
                    item, future = submitted.popleft()
                    yield item, _outcome(future)
                else:
                    finished = wait(busy, _POLL_S, FIRST_COMPLETED).done
                    for future in () if resources.cores else finished:
                        _outcome(future)  # A long task's error does not wait for its turn.
                if tick:
                    tick()
        finally:
            if submitted:
                self.release()

    def _serves(self, resources: Resources) -> bool:
        return self._running is not None and self._running[0] == resources

    def _executor(self, resources: Resources) -> "ProcessPool | Cluster":
        """Return the executor for a kind of task, after ending the previous kind's processes."""
        if not (self._running and self._serves(resources)):
            self.release()
            if self._client:
                from mmrnet.execution.cluster import Cluster

                self._running = resources, Cluster(self._client, resources, self._shared)
            else:
                self._running = resources, ProcessPool(resources, cpu_count(), {})
        return self._running[1]

    def release(self) -> None:
        """End the other processes. The next task starts them again."""
        running, self._running = self._running, None
        if running:
            running[1].close()


def _outcome(future: Future[bytes]) -> Any:
    try:
        answer = pickle.loads(future.result())
    except (RunError, ChildProcessError):
        raise
    except (Exception, CancelledError) as error:  # Dask raises these when it loses machines.
        raise RunError(
            f"A task was dropped ({type(error).__name__}). Check the scheduler and its workers, "
            "and repeat the command to resume."
        ) from error
    if isinstance(answer, Exception):
        raise answer
    return answer
