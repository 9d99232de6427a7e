"""The worker processes of one machine."""

import math
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from queue import Empty, LifoQueue

from mmrnet.execution.resources import Resources
from mmrnet.execution.worker import StoppedError, Task, WorkerProcess
from mmrnet.gpus import gpus_gb
from mmrnet.hardware import cpu_count, memory_bytes

_POLL_S = 0.1


def worker_environments(resources: Resources, cores: int) -> list[dict[str, str]]:
    """Return the environment of each process that fits on this many of the machine's cores."""
    all_cores = cpu_count()
    cores = min(cores, all_cores)
    uses_gpu = resources.gpu_gb or not resources.cores
    return resources.environments(
        cores, memory_bytes() / 1e9 * cores / all_cores, gpus_gb() if uses_gpu else {}
    )


class ProcessPool:
    """Any thread may run a task. A process that is already running is preferred to a new one."""

    def __init__(
        self,
        resources: Resources,
        cores: int,
        environment: Mapping[str, str],
        folder: str | None = None,
    ) -> None:
        self._all = [
            WorkerProcess({**environment, **own}, folder)
            for own in worker_environments(resources, cores)
        ]
        self._threads = ThreadPoolExecutor(len(self._all))
        self._idle = LifoQueue[WorkerProcess]()
        self._is_closed = False
        for process in reversed(self._all):
            self._idle.put(process)

    def width(self) -> int:
        return len(self._all)

    def submit(self, task: Task) -> Future:
        return self._threads.submit(self.run, task, lambda: False)

    def run(
        self, task: Task, is_cancelled: Callable[[], bool], wait_s: float = math.inf
    ) -> bytes | None:
        """Run a task in the first idle process. Return None if all stay busy for `wait_s`."""
        deadline = time.monotonic() + wait_s

        def is_stopped() -> bool:
            return self._is_closed or is_cancelled()

        while not is_stopped():
            if time.monotonic() > deadline:
                return None
            with suppress(Empty):
                process = self._idle.get(timeout=_POLL_S)
                try:
                    return process.run(task, is_stopped)
                finally:
                    self._idle.put(process)
        raise StoppedError

    def stop_idle(self) -> None:
        """End the idle processes to free their memory. They start again if they are needed."""
        idle = []
        with suppress(Empty):
            while True:
                idle.append(self._idle.get_nowait())
        for process in reversed(idle):
            process.kill()
            self._idle.put(process)

    def close(self) -> None:
        """Interrupt the running tasks, and end all the processes."""
        if not self._is_closed:
            self._is_closed = True
            for _ in self._all:
                self._idle.get().kill()
            self._threads.shutdown(cancel_futures=True)
