"""The one way in which tasks are handed out, wherever they run."""

import math
import pickle
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, Self, TypeVar

from mmrnet.errors import RunError
from mmrnet.execution.child import Call, Lost, StoppedError
from mmrnet.execution.machine import Machine, shares
from mmrnet.execution.needs import Need
from mmrnet.hardware import cpu_count

__all__ = ["Pool"]

_Item = TypeVar("_Item")
_Answer = TypeVar("_Answer")

_WORTH_STARTS = 4  # Processes pay once the work left would take this many times their start.
_PACE_ITEMS = 5
_ANSWERS_KEPT = 256
_POLL_S = 0.1


class _Executor(Protocol):
    def width(self) -> int: ...
    def submit(self, call: Call) -> Future[bytes]: ...
    def close(self) -> None: ...


class Pool:
    """Calls a function on many items, and gives the answers in the items' order.

    The function, the items and the answers must pickle, and a task must bear being run twice.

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
        self._running: tuple[Need, _Executor] | None = None
        if scheduler:
            from mmrnet.execution.cluster import connect

            self._client = connect(scheduler)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
        if self._client:
            self._client.close()

    def is_single(self, need: Need) -> bool:
        """Tell whether tasks of this kind would run one at a time, and so in this very process."""
        return not self._client and len(shares(need, cpu_count())) == 1

    def map(
        self,
        work: Callable[[_Item], _Answer],
        items: Sequence[_Item],
        need: Need,
        *,
        tick: Callable[[], object] | None = None,
    ) -> Iterator[_Answer]:
        """Yield each item's answer. Work too short to pay for processes stays in this one.

        A process that is lost twice on one item is a `RunError`.
        `tick` is called now and then while other processes work.
        """
        done, pace_s = 0, deque[float](maxlen=_PACE_ITEMS)
        is_single = self.is_single(need)
        if not self._serves(need):
            self.release()
        starts_here = is_single or (need.cores and not (self._client or self._running))
        while starts_here and done < len(items):
            is_long = (
                len(pace_s) == _PACE_ITEMS
                and sorted(pace_s)[_PACE_ITEMS // 2] * (len(items) - done)
                > _WORTH_STARTS * need.start_s
            )
            if is_long and not is_single:
                break
            start = time.perf_counter()
            answer = work(items[done])
            pace_s.append(time.perf_counter() - start)
            done += 1
            yield answer
        for _, outcome in self.isolated(work, islice(items, done, None), need, tick=tick):
            if isinstance(outcome, Lost):
                raise RunError(
                    f"A worker process {outcome.what}, twice. The same command resumes; if memory "
                    "is short, lower MMRNET_THREADS or training.images_per_pass."
                )
            yield outcome

    def isolated(
        self,
        work: Callable[[_Item], _Answer],
        items: Iterable[_Item],
        need: Need,
        *,
        limit_s: Callable[[_Item], float] = lambda item: math.inf,
        tick: Callable[[], object] | None = None,
    ) -> Generator[tuple[_Item, _Answer | Lost], None, None]:
        """Yield each item with its answer from another process, or `Lost` after two failures."""
        fresh, flying = iter(items), deque[tuple[_Item, Future[bytes]]]()
        packed = b""
        # Short tasks queue behind the running ones. A long one waits here for whoever is free.
        depth = 2 if need.cores else 1
        try:
            while True:
                if self._stop.is_set():
                    raise StoppedError
                busy = [future for _, future in flying if not future.done()]
                width = self._executor(need).width() if flying else 1
                room = min(depth * width - len(busy), _ANSWERS_KEPT + width - len(flying))
                for item in islice(fresh, max(0, room)):
                    packed = packed or pickle.dumps(work)
                    call = Call(packed, pickle.dumps(item), limit_s(item))
                    flying.append((item, self._executor(need).submit(call)))
                    busy.append(flying[-1][1])
                if not flying:
                    return
                if flying[0][1].done():
                    item, future = flying.popleft()
                    yield item, _outcome(future)
                else:
                    finished = wait(busy, _POLL_S, FIRST_COMPLETED).done
                    for future in () if need.cores else finished:
                        _outcome(future)  # A long task's error does not wait for its turn.
                if tick:
                    tick()
        finally:
            if flying:
                self.release()

    def _serves(self, need: Need) -> bool:
        return self._running is not None and self._running[0] == need

    def _executor(self, need: Need) -> _Executor:
        """Return the executor of a kind of task. The last kind's processes free their memory."""
        if not (self._running and self._serves(need)):
            self.release()
            if self._client:
                from mmrnet.execution.cluster import Cluster

                self._running = need, Cluster(self._client, need, self._shared)
            else:
                self._running = need, Machine(need)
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
    except (Exception, CancelledError) as error:  # Dask's own, when it loses machines.
        raise RunError(
            f"A task was dropped ({type(error).__name__}). Check the scheduler and its workers; "
            "the same command resumes."
        ) from error
    if isinstance(answer, Exception):
        raise answer
    return answer
