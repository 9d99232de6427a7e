"""What a batch and a node share: find cases, score those that need it, record, and deliver."""

import logging
import secrets
import shutil
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from mmrnet.core.model import Model, Subtype
from mmrnet.core.result import Result
from mmrnet.execution import Lost, Need, Pool
from mmrnet.pacs.courier import Courier
from mmrnet.pacs.eligibility import Eligibility
from mmrnet.pacs.folders import DRAFTS, INCOMING, OUTBOX, RESULTS, claimed
from mmrnet.pacs.ledger import Delivery, Ledger, Sighting, Verdict
from mmrnet.pacs.peers import Destination, parse_destination
from mmrnet.pacs.tasks import Find, Found, Score, Scored, is_news, perform
from mmrnet.storage import whole
from mmrnet.tables import write_table

_Task = TypeVar("_Task", Find, Score)

_FINDING_S_A_FILE = 0.05
_IDENTIFIERS = ("patient_id", "accession", "study_uid")
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Policy:
    """What the administrator has said. See `mmrnet.batch`."""

    send_to: str | Destination | None
    eligibility: Eligibility
    resend: bool
    retry: bool
    time_limit_s: float
    subtype: Subtype = ""


class Engine:
    """Use `running` to get one. It logs keys and never paths, which may name a patient."""

    def __init__(
        self, folder: Path, model: Model, policy: Policy, ledger: Ledger, pool: Pool, need: Need
    ) -> None:
        self.folder, self.model, self.policy, self.ledger = folder, model, policy, ledger
        self.courier: Courier | None = None
        self._pool, self._need = pool, need

    def find(self, places: Iterable[tuple[Path, str, int]]) -> Generator[list[Found], None, None]:
        """Yield what lies under each path, given with its stamp and its number of files."""
        tasks = (
            Find(
                path=path,
                stamp=stamp,
                subtype=self.policy.subtype,
                time_limit_s=self.policy.time_limit_s + _FINDING_S_A_FILE * files,
            )
            for path, stamp, files in places
        )
        with closing(self._perform(tasks)) as answers:
            for task, answer in answers:
                if isinstance(answer, Lost):
                    answer = [task.set_aside(_set_aside(answer))]
                yield answer

    def enter(self, found: Sequence[Found]) -> list[Found]:
        """Put cases in the ledger, and return those that have to be scored."""
        self.ledger.follow_corrections([one.study for one in found])
        due = [
            one
            for one in found
            if self._is_due(one.study, self.ledger.verdict(one.study.key, self.model.id))
        ]
        self.ledger.note((one.study for one in found), {one.study.key for one in due})
        return due

    def score(self, due: Sequence[Found]) -> Iterator[Found]:
        """Yield each case once its result is recorded. One whose files have changed is left out."""
        for found in due:
            if not found.packed:
                self._refuse(found, found.refusal, found.state)
                yield found
        with closing(self._perform(self._task(one) for one in due if one.packed)) as answers:
            for task, answer in answers:
                if isinstance(answer, Lost):
                    self._refuse(task.found, _set_aside(answer), "set-aside")
                elif answer:
                    self._record(task, answer)
                else:
                    continue
                yield task.found

    def overdue(self) -> list[Path]:
        """Return the paths of finished studies that the present policy has work for."""
        verdicts = self.ledger.verdicts(self.model.id)
        return [study.path for study, verdict in verdicts if self._is_due(study, verdict)]

    def write_results(self) -> None:
        """Write `results.csv` from the ledger."""
        deliveries = self.ledger.delivery_states()
        rows = []
        for key, _, stored in self.ledger.results(self.model.id):
            result = Result(**stored)
            sent = ("undelivered", "delivered")[deliveries[key][0]] if key in deliveries else ""
            last, verdict = self.ledger.last_delivery(key), self.ledger.verdict(key, result.model)
            if last and verdict and last.content != verdict.content:
                sent = f"an earlier result is {sent}"
            whose = {name: result.identifiers.get(name, "") for name in _IDENTIFIERS}
            rows.append(whose | result.to_row() | {"delivery": sent, "key": key})
        blank = self.model.refusal("", "").to_row()
        columns = [*_IDENTIFIERS, *blank, "delivery", "key"]
        with whole(self.folder / RESULTS) as draft:
            write_table(pd.DataFrame(rows, columns=columns), draft)
            draft.chmod(0o600)

    def _perform(self, tasks: Iterable[_Task]) -> Generator[tuple[_Task, Any], None, None]:
        """Yield each task's answer from another process, so that no decoder can stop the queue."""
        work = partial(perform, self.model)
        return self._pool.isolated(work, tasks, self._need, limit_s=lambda task: task.time_limit_s)

    def _is_due(self, study: Sighting, verdict: Verdict | None) -> bool:
        if verdict is None or verdict.stamp != study.stamp:
            return True
        # The DICOM form needs the images, so a study that has become eligible is read again.
        return self._may_send(study) and is_news(
            verdict.state, verdict.content, self.ledger.last_delivery(study.key)
        )

    def _may_send(self, study: Sighting) -> bool:
        if not (self.courier and study.order and self.policy.eligibility.admits(study.order)):
            return False
        last = self.ledger.last_delivery(study.key)
        is_only_a_new_model = last and last.model != self.model.id and last.images == study.images
        return self.policy.resend or not is_only_a_new_model

    def _task(self, found: Found) -> Score:
        folder = self.folder / OUTBOX / f"{found.study.key}-{secrets.token_hex(4)}"
        return Score(
            found=found,
            subtype=self.policy.subtype,
            folder=folder if self._may_send(found.study) else None,
            last=self.ledger.last_delivery(found.study.key),
            time_limit_s=self.policy.time_limit_s,
        )

    def _record(self, task: Score, scored: Scored) -> None:
        study, delivery = task.found.study, None
        if task.folder and scored.is_written:
            name = task.folder.name
            delivery = Delivery(study.key, self.model.id, study.images, scored.content, name)
        verdict = Verdict(study.stamp, scored.result.status, scored.content)
        self.ledger.record(study.key, self.model.id, verdict, scored.result.to_json(), delivery)
        _log.info("Study %s: %s.", study.key, verdict.state)

    def _refuse(self, found: Found, reason: str, state: str) -> None:
        study = found.study
        result = self.model.refusal(str(study.path), reason, found.identifiers)
        verdict = Verdict(study.stamp, state, "")
        self.ledger.record(study.key, self.model.id, verdict, result.to_json(), None)
        _log.warning("Study %s: %s.", study.key, verdict.state)


@contextmanager
def running(
    folder: Path,
    model: Model,
    policy: Policy,
    stop: threading.Event,
    *,
    need: Need,
    scheduler: object = None,
    shared: Sequence[Path] = (),
    wait_s: float = 0,
) -> Iterator[Engine]:
    """Yield the one engine of a folder. Its work raises `StoppedError` once `stop` is set."""
    if policy.time_limit_s <= 0:
        raise ValueError(f"time_limit_s must be above 0, got {policy.time_limit_s}")
    send_to = policy.send_to
    destination = parse_destination(send_to) if isinstance(send_to, str) else send_to
    with ExitStack() as stack:
        stack.enter_context(
            claimed(folder, stop, wait_s=wait_s, own=(INCOMING, DRAFTS, OUTBOX, RESULTS))
        )
        ledger = stack.enter_context(closing(Ledger(folder)))
        shared = [folder, model.folder, *shared]
        pool = stack.enter_context(Pool(scheduler, shared=shared, stop=stop))
        engine = Engine(folder, model, policy, ledger, pool, need)
        if policy.retry:
            ledger.retry_set_aside()
        if destination:
            outbox, queued = folder / OUTBOX, ledger.outbox_folders()
            outbox.mkdir(mode=0o700, exist_ok=True)
            for one in outbox.iterdir():
                if one.name not in queued:  # Written just before a crash, and never sent.
                    shutil.rmtree(one, ignore_errors=True)
            if not policy.eligibility.rules:
                _log.warning("Nothing is sent until --eligible says which studies may be.")
            courier = Courier(ledger, outbox, destination, policy.eligibility, stop)
            engine.courier = stack.enter_context(closing(courier))
        yield engine


def _set_aside(failure: Lost) -> str:
    return f"Set aside: its reading or scoring {failure.what}. Give --retry to try it again."
