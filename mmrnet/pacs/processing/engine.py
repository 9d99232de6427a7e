"""What a batch and a node share: find cases, score those that need it, record, and deliver."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, TypeVar

from mmrnet.codes import Message, Reason
from mmrnet.execution import Lost, Pool, Resources
from mmrnet.inference.given import FactTable, Given, cells_for
from mmrnet.inference.predictor import Predictor
from mmrnet.pacs.eligibility import Eligibility
from mmrnet.pacs.folders import DRAFTS, INCOMING, OUTBOX, RESULTS, locked
from mmrnet.pacs.ledger.baseline import Baseline
from mmrnet.pacs.ledger.rows import ANSWERS, Inventory, Outcome, StudyRecord, Watch, needs_delivery
from mmrnet.pacs.ledger.studies import Ledger
from mmrnet.pacs.peers import Destination
from mmrnet.pacs.processing.archive_counts import Watcher
from mmrnet.pacs.processing.tasks import (
    Find,
    Found,
    Score,
    Scored,
    cells_stamp,
    image_hashes,
    perform,
)
from mmrnet.pacs.results.delivery import DeliveryQueue
from mmrnet.pacs.results.outbox import Outbox

_Task = TypeVar("_Task", Find, Score)

_FINDING_S_A_FILE = 0.05
_PAUSES_AFTER_KILLS_S = (5, 60, 600)
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What the administrator has said. See `mmrnet.batch`."""

    send_to: Destination | None
    eligibility: Eligibility
    resend: bool
    retry: bool
    hold_hours: float
    ask_archive: bool
    time_limit_s: float
    subtype: Given
    table: FactTable | None

    def __post_init__(self) -> None:
        if not (self.time_limit_s > 0 and self.hold_hours >= 0):
            raise ValueError("time_limit_s must be above 0, and hold_hours must be 0 or more")

    @property
    def facts(self) -> Mapping[str, Given]:
        return self.table.columns if self.table else {}


class Engine(ExitStack):
    """The one engine of a folder, which it keeps locked until its `with` block ends.

    Its work raises `StoppedError` once `stop` is set. It logs keys and never paths, which may name
    a patient.
    """

    def __init__(
        self,
        folder: Path,
        model: Predictor,
        policy: Policy,
        stop: threading.Event,
        *,
        resources: Resources,
        scheduler: object = None,
        shared: Sequence[Path] = (),
        wait_s: float = 0,
    ) -> None:
        super().__init__()
        self.folder, self.model, self.policy = folder, model, policy
        self.sender: DeliveryQueue | None = None
        self._resources = resources
        self._fresh: set[str] = set()
        self._is_in_order = False
        with ExitStack() as stack:
            own = INCOMING, DRAFTS, OUTBOX, RESULTS
            stack.enter_context(locked(folder, stop, wait_s=wait_s, own=own))
            self.ledger = ledger = stack.enter_context(closing(Ledger(folder)))
            shared = [folder, model.folder, *shared]
            self._pool = stack.enter_context(Pool(scheduler, shared=shared, stop=stop))
            self.outbox = Outbox(folder, ledger)
            archive = policy.send_to if policy.ask_archive else None
            self.watcher = Watcher(ledger, model, archive, hold_s=3600 * policy.hold_hours)
            if policy.retry:
                ledger.retry_set_aside()
            ledger.note_model(model.id, Baseline.of(model).model_dump_json())
            if ledger.is_retracted(model=model.id):
                _log.warning(
                    "Model %s has been retracted, so none of its results is sent.", model.id
                )
            if policy.send_to:
                self.outbox.folder.mkdir(mode=0o700, exist_ok=True)
                if not policy.eligibility.rules:
                    _log.warning("Nothing is sent until --eligible says which studies may be.")
                rules, confirm = policy.eligibility, self.watcher.confirm
                sender = DeliveryQueue(self.outbox, policy.send_to, rules, stop, confirm)
                self.sender = stack.enter_context(closing(sender))
            self.push(stack.pop_all())

    def find(self, places: Iterable[tuple[Path, str, int]]) -> Generator[list[Found], None, None]:
        """Yield what lies under each path, given with its stamp and its number of files."""
        tasks = (
            Find(
                path=path,
                stamp=stamp,
                subtype=self.policy.subtype,
                facts=self.policy.facts,
                time_limit_s=self.policy.time_limit_s + _FINDING_S_A_FILE * files,
            )
            for path, stamp, files in places
        )
        with closing(self._perform(tasks)) as answers:
            for task, answer in answers:
                if isinstance(answer, Lost):
                    answer = [task.set_aside(*_set_aside(answer))]
                yield answer

    def enter(self, found: Sequence[Found], *, is_in_order: bool) -> list[Found]:
        """Put cases in the ledger, and return those that have to be scored.

        `is_in_order` says that the times of their files are those of their arrival.
        """
        with self.ledger.transaction():
            fresh = {one.study.key: one for one in found if not self.ledger.knows(one.study)}
            due = [one for one in found if self._is_due(one.study)]
            self.ledger.note((one.study for one in found), {one.study.key for one in due})
            self._fresh, self._is_in_order = set(fresh), is_in_order
            for one in sorted(fresh.values(), key=lambda one: one.study.changed_ns):
                self._follow_correction(one)
            return [one for one in found if self._is_due(one.study)]

    def score(
        self, due: Sequence[Found], is_current: Callable[[Path], bool] = lambda path: True
    ) -> Iterator[Found]:
        """Yield each case once its outcome is recorded. One that has changed is left out.

        `is_current` tells whether nothing has been added to a case's path since it was found.
        """
        for found in due:
            if not found.packed:
                self._refuse(found, found.refusal, found.state)
                yield found
        with closing(self._perform(self._task(one) for one in due if one.packed)) as answers:
            for task, answer in answers:
                if isinstance(answer, Lost):
                    self._refuse(task.found, *_set_aside(answer))
                elif not (answer and self._record(task, answer, is_current(task.found.study.path))):
                    continue
                yield task.found

    def overdue(self, under: Iterable[Path] | None = None) -> list[Path]:
        """Return the paths of finished studies that the present policy has work for."""
        return [
            study.path
            for study in self.ledger.studies(under)
            if self.ledger.outcome(study.key, self.model.id) and self._is_due(study)
        ]

    def with_other_facts(self, under: Iterable[Path]) -> Iterator[Path]:
        """Yield the paths of finished studies whose rows in the table of facts have changed."""
        for study in self.ledger.studies(under):
            for entry in self.ledger.entries_of(study.key)[-1:]:
                known = entry.result["identifiers"]
                names = [known[name] for name in known.keys() - {"series", "series_uid"}]
                cells = cells_for([*names, study.path.name], self.policy.facts)
                if study.stamp.partition(":")[2] != cells_stamp(cells):
                    yield study.path

    def _perform(self, tasks: Iterable[_Task]) -> Generator[tuple[_Task, Any], None, None]:
        """Yield each task's answer from another process, so that no decoder can stop the queue."""
        work, limit_s = partial(perform, self.model), attrgetter("time_limit_s")
        return self._pool.isolated(work, tasks, self._resources, limit_s=limit_s)

    def _follow_correction(self, found: Found) -> None:
        """Of two patients who were given the same images, the later is the right one."""
        study = found.study
        if not (others := self._with_same_uid(study)):
            return
        hashes = image_hashes(found.unpack())
        for other in others:
            is_same = other.images == study.images or not hashes.isdisjoint(other.sample.split())
            if hashes and is_same:
                self._correct(study, other)

    def _with_same_uid(self, study: StudyRecord) -> list[StudyRecord]:
        """Return other patients' studies of a new study's UID, if it is known which came first."""
        others = self.ledger.with_same_uid(study) if study.key in self._fresh else []
        return [one for one in others if self._is_in_order or one.key not in self._fresh]

    def _correct(self, *studies: StudyRecord) -> None:
        wrong, right = sorted(studies, key=lambda study: study.changed_ns)
        self.ledger.correct(wrong=wrong.key, right=right.key)
        _log.warning("Study %s: its images came again for another patient.", wrong.key)

    def _is_due(self, study: StudyRecord) -> bool:
        outcome = self.ledger.outcome(study.key, self.model.id)
        if self.ledger.is_misfiled(study.key):
            return False
        if outcome is None or outcome.stamp != study.stamp:
            return True
        # The DICOM form needs the images, so a study that has become eligible is read again.
        return (
            bool(outcome.content)
            and self._may_send(study)
            and needs_delivery(outcome.state, outcome.content, self.ledger.last_delivery(study.key))
        )

    def _may_send(self, study: StudyRecord) -> bool:
        if not (self.sender and study.order and self.policy.eligibility.admits(study.order)):
            return False
        if self.ledger.is_retracted(model=self.model.id, key=study.key):
            return False
        last = self.ledger.last_delivery(study.key)
        is_only_a_new_model = last and last.model != self.model.id and last.images == study.images
        return self.policy.resend or not is_only_a_new_model

    def _task(self, found: Found) -> Score:
        study = found.study
        self.watcher.cancel_unconfirmed_result(study.key)
        folder = self.outbox.folder / f"{study.key}-{secrets.token_hex(4)}"
        return Score(
            found=found,
            subtype=self.policy.subtype,
            folder=folder if self._may_send(study) else None,
            last=self.outbox.last(study.key),
            arrival=self.watcher.ask(study, series=len(found.series_uids)),
            earlier=self.ledger.inventory(study.key),
            is_deleted=bool(self.ledger.deleted_images(study.key)),
            is_final=time.time() >= self.watcher.until(study),
            time_limit_s=self.policy.time_limit_s,
        )

    def _record(self, task: Score, scored: Scored, is_current: bool) -> bool:
        """Record all of it, or nothing if a transfer or a withdrawal has overtaken the task."""
        ledger, study, assessment = self.ledger, task.found.study, scored.assessment
        with ledger.transaction():
            last = ledger.last_delivery(study.key)
            if (
                not is_current
                or (self.watcher.transfers(study.path) and not task.arrival.transfer)
                or (last and last.folder) != (task.last and task.last.folder)
                or (scored.delivery and not self._may_send(study))
            ):
                if scored.delivery:
                    ledger.discard(scored.delivery.folder)
                return False
            self.watcher.follow(study, task.arrival, hold=scored.hold)
            if scored.result is None:
                ledger.mark_results_current(study)
            else:
                state = "held" if scored.hold else scored.result.status
                if assessment.was_partial:
                    ledger.drop_results(study.key)
                outcome, text = Outcome(study.stamp, state, scored.content), scored.result.to_json()
                ledger.record(study.key, self.model.id, outcome, text, scored.facts)
                self._keep_inventory(study, assessment.inventory, is_answer=state in ANSWERS)
                self._queue(task, scored)
        if scored.hold:
            _log.info("Study %s: held, since more of it may be on its way.", study.key)
        elif scored.result:
            _log.info("Study %s: %s.", study.key, scored.result.status)
        else:
            _log.info("Study %s: its late images are no better, and its result stands.", study.key)
        return True

    def _keep_inventory(
        self, study: StudyRecord, inventory: Inventory | None, *, is_answer: bool
    ) -> None:
        kept = inventory if is_answer else inventory and inventory._replace(pixels="")
        self.ledger.set_inventory(study.key, kept)
        # A PACS may give corrected images new instance UIDs, and then only their pixels tell.
        if inventory and inventory.pixels:
            for other in self._with_same_uid(study):
                if self.ledger.scored_pixels(other.key) == inventory.pixels:
                    self._correct(study, other)

    def _queue(self, task: Score, scored: Scored) -> None:
        ledger, study, last = self.ledger, task.found.study, task.last
        if not scored.delivery or ledger.is_misfiled(study.key):
            if scored.delivery:
                ledger.discard(scored.delivery.folder)
            if scored.assessment.was_partial and last and last.content != scored.content:
                ledger.withdraw(study.key, "incomplete")
            return
        if last and len(ledger.deliveries(study.key)) == 1 and ledger.is_next(last):
            ledger.cancel(last)  # If the PACS has a part of it, the replacement rejects that.
        confirm_by = self.watcher.until(study) if task.arrival.is_unreachable else 0
        ledger.queue(scored.delivery._replace(confirm_by=confirm_by))

    def _refuse(self, found: Found, reason: str, state: str) -> None:
        study, now = found.study, time.time()
        with self.ledger.transaction():
            kills = watch.kills if (watch := self.ledger.watch_of(study.key)) else 0
            self.ledger.unwatch(study.key)
            if state == "killed" and kills < len(_PAUSES_AFTER_KILLS_S):
                text = "Its worker process was killed. It will be tried again."
                state, reason = "held", Message(Reason.WORKER_LOST, text)
                at = now + _PAUSES_AFTER_KILLS_S[kills]
                self.ledger.watch(Watch(study.key, reason, now, at, at, kills=kills + 1))
            outcome = Outcome(study.stamp, "set-aside" if state == "killed" else state, "")
            result = self.model.refusal(str(study.path), reason, found.identifiers)
            if state == "held" and self.ledger.scored_pixels(study.key):
                self.ledger.mark_results_current(study)
            else:
                self.ledger.record(study.key, self.model.id, outcome, result.to_json(), {})
        _log.warning("Study %s: %s.", study.key, outcome.state)


def _set_aside(failure: Lost) -> tuple[Message, str]:
    text = f"Set aside: its reading or scoring {failure.what}. Give --retry to try it again."
    return Message(Reason.WORKER_LOST, text), "killed" if failure.is_killed else "set-aside"
