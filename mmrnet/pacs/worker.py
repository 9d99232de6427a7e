"""A child process that does all reading and scoring, so that no decoder can take the queue down.

It reads for one task while it finishes the one before, and answers in order.
"""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple, Protocol, TypeVar

from mmrnet.core.model import Model, load_model
from mmrnet.errors import MmrnetError, ModelError, RecipeError, RunError

_IN_FLIGHT = 2
_START_LIMIT_S = 300
_POLL_S = 0.1
_log = logging.getLogger(__name__)


class Task(Protocol):
    """Work for the child. A fault of the model, or an `OSError` of `finish`, ends all tasks."""

    @property
    def time_limit_s(self) -> float: ...

    def read(self, model: Model) -> Any: ...

    def finish(self, model: Model, read: Any) -> Any: ...


_T = TypeVar("_T", bound=Task)


class Failure(NamedTuple):
    """The answer to a task that crashed, hung or raised. `what` holds nothing from any file."""

    what: str


class StoppedError(Exception):
    """The caller asked for the work to end."""


class Worker:
    """The child starts with the first task, and again after it is lost."""

    def __init__(self, model: Model, stop: threading.Event) -> None:
        self._model, self._stop = model, stop
        self._process: subprocess.Popen | None = None
        self._post = ThreadPoolExecutor(1)  # A write to a child that hangs would block.

    def map(self, tasks: Iterable[_T]) -> Generator[tuple[_T, Any], None, None]:
        """Yield each task with its answer or `Failure`.

        When the child is lost, either task in flight may be to blame, or neither. So each is
        tried once more, alone.
        """
        fresh = iter(tasks)
        flying: deque[_T] = deque()
        try:
            while True:
                while len(flying) < _IN_FLIGHT and (task := next(fresh, None)) is not None:
                    flying.append(task)
                    self._send(task)
                if not flying:
                    return
                answer = self._receive(flying[0].time_limit_s)
                is_lost = self._process is None
                if not is_lost:
                    yield flying.popleft(), answer
                    continue
                _log.warning("The scoring process %s; trying its studies one by one.", answer.what)
                while flying:
                    self._send(flying[0])
                    answer = self._receive(flying[0].time_limit_s)
                    yield flying.popleft(), answer
        finally:
            if flying:
                self._kill()

    def close(self) -> None:
        self._kill()
        self._post.shutdown()

    def _send(self, task: Task) -> None:
        if self._process is None:
            self._start()
        self._post.submit(self._pipe.send, task)

    def _start(self) -> None:
        self._pipe, theirs = Pipe()
        code = f"from {__name__} import work; work({theirs.fileno()})"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-W", "ignore", "-c", code],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                umask=0o077,
            )
        model = self._model
        self._post.submit(self._pipe.send, (model.folder, model.runtime, model.id))
        if isinstance(answer := self._receive(_START_LIMIT_S), Failure):
            raise ChildProcessError(f"The scoring process {answer.what} as it started.")

    def _receive(self, limit_s: float) -> Any:
        deadline = time.monotonic() + limit_s
        try:
            while not self._stop.is_set() and not self._pipe.poll(_POLL_S):
                if time.monotonic() > deadline:
                    self._kill()
                    return Failure(f"gave no answer within {limit_s:.0f} s")
            if self._stop.is_set():
                raise StoppedError
            answer = self._pipe.recv()
        except (EOFError, OSError):
            return Failure(f"crashed with status {self._kill()}")
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _kill(self) -> int | None:
        process, self._process = self._process, None
        if process is None:
            return None
        process.kill()
        self._post.submit(self._pipe.close)
        return process.wait()


def work(descriptor: int) -> None:
    """Be the child: answer tasks until the parent closes the pipe, or dies."""
    for number in (signal.SIGINT, signal.SIGTERM):  # These reach a whole group of processes.
        signal.signal(number, signal.SIG_IGN)
    logging.disable()  # Libraries log paths and values of tags, which may name a patient.
    pipe = Connection(descriptor)
    reader, finisher = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    def answer(task: Task, reading: Future) -> None:
        try:
            read = reading.result()
            try:
                outcome = task.finish(model, read)
            except OSError as error:  # A full disk is no fault of the study.
                outcome = OSError(error.errno, error.strerror or "A result could not be written")
        except (ModelError, RecipeError, RunError) as error:
            outcome = error
        except Exception as error:  # Decoders raise errors of many types on damage.
            outcome = Failure(f"failed with {type(error).__name__}")
        pipe.send(outcome)

    with suppress(EOFError, OSError):
        folder, runtime, model_id = pipe.recv()
        try:
            model = load_model(folder, runtime=runtime)
            if model.id != model_id:
                raise ModelError(f"The model in {folder} was changed while in use. Start again.")
        except MmrnetError as error:
            pipe.send(error)
            return
        pipe.send(None)
        while True:
            task = pipe.recv()
            finisher.submit(answer, task, reader.submit(task.read, model))
    os._exit(0)  # Without waiting for a thread that may hang.
