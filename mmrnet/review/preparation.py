"""Preparing studies in worker processes, beginning with those that the reader is waiting for."""

import logging
import os
import pickle
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, Self

from mmrnet.codes import Reason
from mmrnet.execution import READING, Lost, StoppedError
from mmrnet.execution.process_pool import worker_environments
from mmrnet.execution.worker import Task, WorkerProcess
from mmrnet.hardware import cpu_count
from mmrnet.review.records import Card, Note, Request, Setup, Work
from mmrnet.review.store import Stored

log = logging.getLogger(__name__)

Queue = Literal["open", "next", "heatmap", "shown", "rest"]

TIME_LIMIT_S = 600
MAX_BACKGROUND_PROCESSES = 7
_AHEAD_NICENESS, _BACKGROUND_NICENESS = 10, 19


class Preparation:
    """Queues of work, and the cards that are ready.

    One process serves only the open patient, so that it is never busy with the rest of the cohort.
    A study's files are checked for changes once, the first time that it is wanted.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._queues: dict[Queue, deque[Work]] = {}
        self._running: set[Work] = set()
        self._changed = threading.Condition()
        self._is_stopped = False
        self._threads: list[threading.Thread] = []
        self._stored: dict[str, Stored] = {}
        self._recalled: dict[str, Stored] = {}
        self._cards: dict[Request, tuple[Stored | None, Card]] = {}
        self._failures: dict[tuple[str, bool], Note] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

    def recall(self, requests: Iterable[Request]) -> None:
        """Take up the cards of an earlier review, to be shown until they have been checked."""
        for request in requests:
            if (stored := Stored.latest(request.key)) and (card := stored.card(request.point)):
                self._recalled[request.key], self._cards[request] = stored, (stored, card)

    def start(self, requests: Iterable[Request]) -> None:
        """Begin to prepare every study."""
        self.want("rest", [Work("card", request) for request in requests])
        first, *others = worker_environments(READING, cpu_count())
        # One core stays free for the reader, unless it is the only one.
        background = others[:MAX_BACKGROUND_PROCESSES] or [first]
        workers: list[tuple[Sequence[Queue], dict[str, str], int]] = [
            (("open",), first, 0),
            (("heatmap",), first, 0),
            (("next", "shown"), first, _AHEAD_NICENESS),
            *((("shown", "rest"), own, _BACKGROUND_NICENESS) for own in background),
        ]
        for worker in workers:
            self._threads.append(threading.Thread(target=self._serve, args=worker, daemon=True))
            self._threads[-1].start()

    def want(self, queue: Queue, works: Iterable[Work]) -> None:
        """Put this work in a queue, in place of what was waiting there."""
        with self._changed:
            self._queues[queue] = deque(works)
            self._changed.notify_all()

    def add(self, request: Request) -> None:
        """Have a card made ahead of the rest of the cohort."""
        with self._changed:
            self._queues.setdefault("rest", deque()).appendleft(Work("card", request))
            self._changed.notify_all()

    def opened(self, key: str) -> Stored | None:
        """Return a study's files if the viewer can open them, even before its card is made."""
        stored = self._stored.get(key) or Stored.current(key)
        return self._stored.setdefault(key, stored) if stored and stored.can_be_opened() else None

    def card(self, request: Request) -> tuple[Stored | None, Card] | None:
        """Return a card that is ready, and where its picture lies."""
        return self._cards.get(request)

    def stored(self, key: str) -> Stored | None:
        """Return the files of a study of this cohort, once they are known to be current."""
        return self._stored.get(key)

    def recalled(self, key: str) -> Stored | None:
        """Return the files that an earlier review made of a study of this cohort."""
        return self._recalled.get(key)

    def failure(self, work: Work) -> Note | None:
        """Say why some work crashed or hung. It is not tried again until the next review."""
        return self._failures.get((work.request.key, work.need == "heatmap"))

    def _serve(self, queues: Sequence[Queue], environment: dict[str, str], niceness: int) -> None:
        process = WorkerProcess(environment)
        function = pickle.dumps(partial(_in_worker, self._setup, niceness))

        def run(item: tuple[Work, Stored | None] | None) -> object:
            task = Task(function, pickle.dumps(item), TIME_LIMIT_S)
            try:
                return pickle.loads(process.run(task, lambda: self._is_stopped))
            except OSError as error:
                return error

        with suppress(StoppedError):
            if "open" in queues:
                run(None)
            while work := self._take(queues):
                self._do(work, run)
                with self._changed:
                    self._running.remove(work)
        process.kill()

    def _take(self, queues: Sequence[Queue]) -> Work | None:
        with self._changed:
            while not self._is_stopped:
                waiting = next(filter(None, map(self._queues.get, queues)), None)
                if not waiting:
                    self._changed.wait()
                elif (work := waiting.popleft()) not in self._running:
                    self._running.add(work)
                    return work
        return None

    def _do(self, work: Work, run: Callable[[tuple[Work, Stored | None]], object]) -> None:
        request = work.request
        if not self.failure(work):
            known = self._stored.get(request.key) or Stored.current(request.key)
            outcome = known if known and known.has(work) else run((work, known))
            if isinstance(outcome, Stored):
                self._stored[request.key] = outcome
                if card := outcome.card(request.point):
                    self._cards[request] = outcome, card
                return
            self._failures[request.key, work.need == "heatmap"] = _failure(request, outcome)
        if work.need != "heatmap":
            self._cards[request] = None, Card(problem=self.failure(work))


def _failure(request: Request, outcome: object) -> Note:
    if isinstance(outcome, Lost):
        text = f"The process that read this study {outcome.what}, twice. Export it again."
        return Note(Reason.WORKER_LOST, text)
    log.error("%s could not be prepared: %s: %s", request.path, type(outcome).__name__, outcome)
    text = "This study could not be prepared. The terminal in which the review runs says why."
    return Note(Reason.UNREADABLE, text)


def _in_worker(setup: Setup, niceness: int, item: tuple[Work, Stored | None] | None) -> object:
    """Prepare a study, or with no item only get ready. The server never makes these imports."""
    os.nice(max(0, niceness - os.nice(0)))
    from mmrnet.review.reading import prepare, warm_up

    if item:
        return prepare(setup, *item)
    warm_up(setup)
    return None
