"""The child processes of one machine."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, LifoQueue

from mmrnet.execution.child import Call, Child, StoppedError
from mmrnet.execution.needs import Need
from mmrnet.gpus import gpus_gb
from mmrnet.hardware import cpu_count, memory_bytes

__all__ = ["Children", "Machine", "shares"]

_POLL_S = 0.1


def shares(need: Need, cores: int) -> list[dict[str, str]]:
    """Return the environment of each process that this machine has room for, on so many cores."""
    whole = cpu_count()
    cores = min(cores, whole)
    uses_gpu = need.gpu_gb or not need.cores
    return need.environments(
        cores, memory_bytes() / 1e9 * cores / whole, gpus_gb() if uses_gpu else {}
    )


class Children:
    """Threads share them. One that is already running is preferred to a new one."""

    def __init__(
        self, need: Need, cores: int, environment: Mapping[str, str], folder: str | None = None
    ) -> None:
        self._all = [Child({**environment, **own}, folder) for own in shares(need, cores)]
        self._idle = LifoQueue[Child]()
        self._is_closed = False
        for child in reversed(self._all):
            self._idle.put(child)

    def __len__(self) -> int:
        return len(self._all)

    def answer(
        self, call: Call, is_unwanted: Callable[[], bool], patience_s: float = math.inf
    ) -> bytes | None:
        """Return the answer of the first child to be idle, or None if none is within the time."""
        deadline = time.monotonic() + patience_s

        def is_stopped() -> bool:
            return self._is_closed or is_unwanted()

        while not is_stopped():
            if time.monotonic() > deadline:
                return None
            with suppress(Empty):
                child = self._idle.get(timeout=_POLL_S)
                try:
                    return child.answer(call, is_stopped)
                finally:
                    self._idle.put(child)
        raise StoppedError

    def rest(self) -> None:
        """End the idle ones, to free their memory. They start again if they are needed."""
        idle = []
        with suppress(Empty):
            while True:
                idle.append(self._idle.get_nowait())
        for child in reversed(idle):
            child.kill()
            self._idle.put(child)

    def close(self) -> None:
        """Stop the busy ones, and end them all."""
        if not self._is_closed:
            self._is_closed = True
            for _ in self._all:
                self._idle.get().kill()


class Machine:
    """Runs calls on this machine's children."""

    def __init__(self, need: Need) -> None:
        self._children = Children(need, cpu_count(), {})
        self._threads = ThreadPoolExecutor(len(self._children))

    def width(self) -> int:
        return len(self._children)

    def submit(self, call: Call) -> Future:
        return self._threads.submit(self._children.answer, call, lambda: False)

    def close(self) -> None:
        self._children.close()
        self._threads.shutdown(cancel_futures=True)
