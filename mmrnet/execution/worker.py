"""A worker process that runs one task at a time, so that a crash or a hang costs only that task.

It is a fresh interpreter: it neither forks the caller nor runs the caller's script again. It ends
as soon as its parent does, however that happens.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import NamedTuple

from mmrnet.errors import MmrnetError
from mmrnet.hardware import tune_process

_START_LIMIT_S = 300
_POLL_S = 0.1
_IDLE_LIMIT_S = 3600
_STARTED = b""
_log = logging.getLogger(__name__)


class Task(NamedTuple):
    """A pickled function and its argument. A worker unpickles the function only when it changes."""

    work: bytes
    item: bytes
    limit_s: float


class Lost(NamedTuple):
    """The result of a task that crashed or hung. `what` describes that without quoting any file.

    `is_killed` says that its process was ended from outside, which may be no fault of the task.
    """

    what: str
    is_killed: bool = False


class StoppedError(Exception):
    """The caller asked for the work to end."""


class WorkerProcess:
    """The process is started for the first task, and is started again after it is lost."""

    def __init__(self, environment: Mapping[str, str], folder: str | None = None) -> None:
        self._environment, self._folder = environment, folder
        self._process: subprocess.Popen | None = None

    def run(self, task: Task, is_stopped: Callable[[], bool]) -> bytes:
        """Return the pickled result or exception, or `Lost` if the task fails twice."""
        answer, has_started = self._attempt(task, is_stopped)
        if isinstance(answer, Lost):
            _log.warning("A worker process %s; trying its task again.", answer.what)
            answer, has_started = self._attempt(task, is_stopped)
        if isinstance(answer, bytes):
            return answer
        if not has_started:
            raise ChildProcessError(f"A worker process {answer.what} as it started.")
        return pickle.dumps(answer)

    def kill(self) -> int | None:
        """End the process, and return its exit status."""
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        self._pipe.close()
        return process.wait()

    def _attempt(self, task: Task, is_stopped: Callable[[], bool]) -> tuple[bytes | Lost, bool]:
        """Return the answer, and whether the worker got as far as starting the task."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        with suppress(OSError):  # If it has died, the answer says so.
            self._pipe.send(task)
        answer = self._receive(_START_LIMIT_S, is_stopped)
        if answer != _STARTED:
            return answer, False
        return self._receive(task.limit_s, is_stopped), True

    def _start(self) -> None:
        self.kill()
        self._pipe, theirs = Pipe()
        code = f"from {__name__} import serve; serve({theirs.fileno()})"
        paths = os.pathsep.join(map(os.path.abspath, sys.path))
        environment = {**os.environ, **self._environment, "PYTHONPATH": paths}
        environment.pop("MALLOC_TRIM_THRESHOLD_", None)  # Dask sets it, and it slows allocation.
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=environment,
                cwd=self._folder,
                umask=0o077,
                process_group=0,  # Only the parent receives Ctrl-C.
            )

    def _receive(self, limit_s: float, is_stopped: Callable[[], bool]) -> bytes | Lost:
        deadline = time.monotonic() + limit_s
        try:
            while not self._pipe.poll(_POLL_S):
                if is_stopped():
                    self.kill()
                    raise StoppedError
                if time.monotonic() > deadline:
                    self.kill()
                    return Lost(f"gave no answer within {limit_s:.0f} s")
            return self._pipe.recv_bytes()
        except (EOFError, OSError):
            status = self.kill()
        if status == -signal.SIGKILL:
            return Lost("was killed, probably for lack of memory", is_killed=True)
        return Lost(f"crashed with status {status}")


def serve(descriptor: int) -> None:
    """Run tasks in a worker process, until the parent closes the pipe or is idle for an hour."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A service manager sends it to every process.
    # Only the networks' own warnings get out. Others may hold paths and tags that name a patient.
    logging.getLogger().addHandler(handler := logging.StreamHandler())
    handler.addFilter(
        lambda record: record.name.startswith(("mmrnet.training", "mmrnet.inference"))
    )
    logging.disable(logging.INFO)
    tune_process()
    pipe, tasks = Connection(descriptor), SimpleQueue[Task]()
    function = lru_cache(maxsize=1)(pickle.loads)

    def listen() -> None:
        with suppress(EOFError, OSError):
            while True:
                tasks.put(pipe.recv())
        os._exit(0)

    threading.Thread(target=listen, daemon=True).start()
    try:
        while task := tasks.get(timeout=_IDLE_LIMIT_S):
            try:
                work = function(task.work)
                pipe.send_bytes(_STARTED)
                answer = pickle.dumps(work(pickle.loads(task.item)))
            except Exception as error:  # It is raised again in the parent.
                if not isinstance(error, MmrnetError | OSError):
                    error.add_note(traceback.format_exc())
                answer = pickle.dumps(error)
            pipe.send_bytes(answer)
    finally:
        os._exit(0)  # This does not wait for threads, which may hang.
