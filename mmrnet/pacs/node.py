"""A DICOM node: receive studies, score each once it is quiet, and delete it in time."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from mmrnet.errors import ModelError
from mmrnet.execution import SERVING, StoppedError
from mmrnet.inference.given import FactTable
from mmrnet.inference.predictor import Predictor
from mmrnet.pacs import defaults
from mmrnet.pacs.eligibility import Eligibility
from mmrnet.pacs.folders import arrivals, liveness_lock
from mmrnet.pacs.ledger.results_table import write_results
from mmrnet.pacs.peers import Destination, Tls, parse_destination
from mmrnet.pacs.processing.engine import Engine, Policy
from mmrnet.pacs.processing.tasks import Found
from mmrnet.pacs.receiving.receiver import parse_callers, receiving
from mmrnet.pacs.receiving.spool import Spool
from mmrnet.tables import TableSource

_TICK_S = 0.5
_PAUSE_AFTER_FAULT_S = 5
_STUDIES_AT_A_TIME = 16
_TABLING_SHARE = 0.05
_log = logging.getLogger(__name__)


def serve(
    model: Predictor | str | os.PathLike[str] | None,
    spool: str | os.PathLike[str],
    *,
    host: str = defaults.HOST,
    port: int = defaults.PORT,
    ae_title: str = defaults.AE_TITLE,
    allow: Iterable[str] = (),
    tls: Tls | None = None,
    send_to: str | Destination | None = None,
    eligible: str | Iterable[str] | None = None,
    resend: bool = False,
    retry: bool = False,
    facts: TableSource | None = None,
    quiet_s: float = defaults.QUIET_S,
    keep_hours: float = defaults.KEEP_HOURS,
    hold_hours: float = defaults.HOLD_HOURS,
    ask_archive: bool = True,
    time_limit_s: float = defaults.TIME_LIMIT_S,
    stop: threading.Event | None = None,
    listening: Callable[[int], object] | None = None,
) -> None:
    """Receive and score CT studies until `stop` is set. Other parameters are as for `batch`.

    Parameters
    ----------
    spool
        The folder for images, the ledger and `results.csv`. It is made its owner's alone.
    allow
        Who may call: `AET`, `AET@ADDRESS` or `AET@NETWORK/BITS`. Required unless on loopback.
    tls
        Our certificate and key, and the authority that signs those of the callers.
    facts
        A table of clinical facts, which is read again whenever it is saved.
    quiet_s
        A study is looked at when no image of it has come for this long.
    keep_hours
        Images are deleted this long after their result is delivered, or made if it is not to go.
    listening
        Told the port once it is open, which is of use with `port=0`.
    """
    callers = parse_callers([allow] if isinstance(allow, str) else allow, host)
    if not (quiet_s > 0 and keep_hours >= 0):
        raise ValueError(f"need quiet_s > 0 and keep_hours >= 0, got {quiet_s} and {keep_hours}")
    if isinstance(send_to, str):
        send_to = parse_destination(send_to, calling_ae=ae_title)
    model = Predictor.load(model)
    policy = Policy(
        send_to=send_to,
        eligibility=Eligibility(eligible),
        resend=resend,
        retry=retry,
        hold_hours=hold_hours,
        ask_archive=ask_archive,
        time_limit_s=time_limit_s,
        subtype="",
        table=None if facts is None else FactTable(facts, model.manifest.clinical),
    )
    if model.recipe.modality != "ct":
        raise ModelError(f"A node takes CT, and {model.folder} is for another kind of image.")
    folder, stop = Path(os.path.abspath(spool)), stop or threading.Event()  # noqa: PTH100
    with Engine(folder, model, policy, stop, resources=SERVING) as engine:
        store = Spool(folder)
        queue = _Queue(engine, store, quiet_s=quiet_s, keep_s=3600 * keep_hours)
        with (
            suppress(StoppedError),
            liveness_lock(folder),
            receiving(store, (host, port), ae_title=ae_title, callers=callers, tls=tls) as port,
        ):
            _log.info("Listening as %s on %s:%d with model %s.", ae_title, host, port, model.id)
            if listening:
                listening(port)
            pause_s = 0.0
            while not stop.wait(pause_s):
                try:
                    pause_s = 0 if queue.step(stop) else _TICK_S
                except OSError as error:
                    reason = error.strerror or error
                    _log.warning("The queue is held up, and will be tried again: %s", reason)
                    pause_s = _PAUSE_AFTER_FAULT_S
        with suppress(OSError):
            queue.write_table()
    _log.info("Stopped.")


class _Queue:
    """All its state is in the spool and the ledger, so a restart takes up where it left off."""

    def __init__(self, engine: Engine, spool: Spool, *, quiet_s: float, keep_s: float) -> None:
        self._engine, self._ledger, self._spool = engine, engine.ledger, spool
        self._quiet_s, self._keep_s = quiet_s, keep_s
        self._is_policy_new = True
        self._tabled: tuple[int, int] | None = None
        self._table_again_at = 0.0
        watcher = engine.watcher
        watcher.pause_s, watcher.began_at, watcher.transfers = quiet_s, time.time(), self._transfer

    def step(self, stop: threading.Event) -> bool:
        """Do what is due, and tell whether that included any study."""
        engine, folders = self._engine, arrivals(self._spool.incoming)
        self._is_policy_new |= engine.policy.eligibility.refresh()
        self._is_policy_new |= bool(engine.policy.table and engine.policy.table.refresh())
        if self._is_policy_new:
            overdue = [*engine.overdue(under=folders), *engine.with_other_facts(folders)]
            self._ledger.reopen(one for path in overdue for one in (path, path.parent))
            self._is_policy_new = False
        engine.watcher.review(stop)
        finished = self._ledger.finished_folders()
        waiting = {one for path in self._ledger.waiting() for one in (path, path.parent)}
        quiet: dict[Path, str] = {}
        for folder, at_ns in sorted(folders.items(), key=lambda at: at[1]):
            finish = None if folder in waiting else finished.get(folder)
            if finish and finish[:2] == (engine.model.id, str(at_ns)):
                self._expire(folder, at_ns, finish.at)
            elif len(quiet) < _STUDIES_AT_A_TIME and abs(time.time() - at_ns / 1e9) > self._quiet_s:
                quiet[folder] = str(at_ns)
        if quiet:
            self._score(quiet)
        # The table grows for years, so it may take only a share of the time.
        if (start := time.monotonic()) > self._table_again_at and self.write_table():
            self._table_again_at = start + (time.monotonic() - start) / _TABLING_SHARE
        return bool(quiet)

    def write_table(self) -> bool:
        """Bring `results.csv` up to date, and tell whether it had to be."""
        if (revision := self._ledger.revision) == self._tabled:
            return False
        write_results(self._engine.folder, self._ledger, self._engine.model.id)
        self._tabled = revision
        return True

    def _transfer(self, path: Path) -> str | None:
        return self._spool.transfers.unfinished(self._folder_of(path).name)

    def _folder_of(self, path: Path) -> Path:
        """The path of a study of one image is that file."""
        return path if path.parent == self._spool.incoming else path.parent

    def _score(self, stamps: dict[Path, str]) -> None:
        def is_current(path: Path) -> bool:
            folder = self._folder_of(path)
            return str(folder.stat().st_mtime_ns) == stamps[folder]

        places = [(folder, stamp, len(list(folder.iterdir()))) for folder, stamp in stamps.items()]
        found = []
        for (folder, _, _), own in zip(places, self._engine.find(places), strict=True):
            if is_current(folder):
                found += own
            else:  # More is coming after all.
                del stamps[folder]
        found = [one for one in found if not self._is_late_part(one)]
        self._ledger.forget(stamps, but={one.study.key for one in found})
        due = self._engine.enter(found, is_in_order=True)
        scored = self._engine.score(due, is_current)
        left = {one.study.path for one in due} - {one.study.path for one in scored}
        left |= {path.parent for path in left}
        done = {folder: stamp for folder, stamp in stamps.items() if folder not in left}
        self._ledger.mark_finished(done, self._engine.model.id)

    def _is_late_part(self, found: Found) -> bool:
        """Tell whether these are late images of a deleted study of which only a count is known."""
        key = found.study.key
        if not (deleted := self._ledger.deleted_images(key)) or self._ledger.inventory(key):
            return False
        if not (entries := self._ledger.entries_of(key)):
            return False
        used = entries[-1].result["identifiers"].get("series_uid")
        if found.study.image_count >= deleted and (not used or used in found.series_uids):
            return False
        _log.warning(
            "Study %s: more images came after its others were deleted, and its result stands. "
            "Send the whole study to have it scored again.",
            found.study.key,
        )
        return True

    def _expire(self, folder: Path, arrival_ns: int, finished_at: float) -> None:
        policy, limit = self._engine.policy, time.time() - self._keep_s
        awaits_rules = policy.send_to and not policy.eligibility.rules
        if finished_at > limit or awaits_rules:
            return
        sent_at = self._ledger.settled_at(folder)
        if sent_at is not None and sent_at <= limit:
            self._ledger.note_deletion(folder)
            if self._spool.delete(folder, arrival_ns):
                self._ledger.reopen([folder])
