"""Score the studies under a folder, each once."""

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterable
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from mmrnet.codes import Reason
from mmrnet.errors import ImageError, RunError
from mmrnet.execution import SCORING, StoppedError
from mmrnet.inference.given import FactTable, Given
from mmrnet.inference.predictor import Predictor
from mmrnet.pacs.defaults import HOLD_HOURS, SETTLE_S, TIME_LIMIT_S
from mmrnet.pacs.eligibility import Eligibility
from mmrnet.pacs.folders import RESULTS
from mmrnet.pacs.ledger.results_table import write_results
from mmrnet.pacs.operations.status import Status, status
from mmrnet.pacs.peers import Destination, parse_destination
from mmrnet.pacs.processing.changes import Part, part_of, scan_parts
from mmrnet.pacs.processing.engine import Engine, Policy
from mmrnet.pacs.processing.tasks import Found
from mmrnet.progress import Progress, silent
from mmrnet.storage import digest
from mmrnet.tables import TableSource

_WAIT_FOR_OTHER_RUN_S = 600
_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Batch:
    """How a run ended.

    Attributes
    ----------
    results
        The table, with a row for each study of this run or an earlier one.
    scored
        How many studies this run gave a result, refusals included.
    unsent
        How many eligible results the destination has yet to accept. The next run tries again.
    needs_images
        The paths of eligible studies whose images must come back before a result can be sent.
    held
        The paths of studies of which more may come. The next run looks at them again.
    """

    results: Path
    scored: int
    unsent: int
    needs_images: list[Path]
    held: list[Path]
    status: Status


def batch(
    root: str | os.PathLike[str],
    model: Predictor | str | os.PathLike[str] | None,
    out: str | os.PathLike[str],
    *,
    send_to: str | Destination | None = None,
    eligible: str | Iterable[str] | None = None,
    resend: bool = False,
    retry: bool = False,
    subtype: Given = "",
    facts: TableSource | None = None,
    settle_s: float = SETTLE_S,
    hold_hours: float = HOLD_HOURS,
    ask_archive: bool = True,
    time_limit_s: float = TIME_LIMIT_S,
    scheduler: object = None,
    progress: Progress = silent,
    stop: threading.Event | None = None,
) -> Batch:
    """Score the new and changed studies under `root`, which is only read, and write `results.csv`.

    Parameters
    ----------
    out
        The folder for the table and the ledger. It is made readable by its owner alone.
    send_to
        `AET@HOST:PORT`, a DICOMweb URL, or what `parse_destination` returns.
    eligible
        Whose results are sent: `all`, `accessions=FILE`, `code=VALUE` or `description=PATTERN`,
        or several of these. Without any, nothing is sent.
    resend
        Also send this model's results for studies that have had another model's.
    retry
        Try again the studies that were set aside.
    subtype
        As for `Model.predict`.
    facts
        A table of clinical facts, as for `Model.predict`. If a row changes, so does its result.
    settle_s
        A study whose files change within this time is still being copied, and is left.
    hold_hours
        A study that shows signs of being incomplete is held until its files are this old.
    ask_archive
        Whether to ask `send_to` how many images it has of each study.
    time_limit_s
        A study that takes longer than this, twice, is set aside.
    scheduler
        A Dask scheduler's address, or a Dask cluster, whose workers then read and score.
    stop
        Set it to end the run early. What was finished is kept.

    Raises
    ------
    RunError
        If `out` lies within `root`, holds a ledger that is newer, emptied or damaged, or stays
        in use for ten minutes.
    """
    root, out = Path(os.path.abspath(root)), Path(os.path.abspath(out))  # noqa: PTH100
    if not root.exists():
        raise ImageError(
            f"{root} does not exist. Give the folder that holds the studies.", Reason.NOT_FOUND
        )
    if out.resolve().is_relative_to(root.resolve()):
        raise RunError(f"{out} lies within {root}, which is only read. Choose another --out.")
    if root.is_dir():
        os.scandir(root).close()  # An archive that cannot be listed is not an empty one.
    if isinstance(send_to, str):
        send_to = parse_destination(send_to)
    eligibility, model = Eligibility(eligible), Predictor.load(model)
    policy = Policy(
        send_to=send_to,
        eligibility=eligibility,
        resend=resend,
        retry=retry,
        hold_hours=hold_hours,
        ask_archive=ask_archive,
        time_limit_s=time_limit_s,
        subtype=subtype,
        table=None if facts is None else FactTable(facts, model.manifest.clinical),
    )
    stop = stop or threading.Event()
    with Engine(
        out,
        model,
        policy,
        stop,
        resources=SCORING,
        scheduler=scheduler,
        shared=[root],
        wait_s=_WAIT_FOR_OTHER_RUN_S,
    ) as engine:
        run = _Run(engine, root)
        with suppress(StoppedError):
            run.work(settle_s, stop, progress)
        unsent = engine.sender.drain() if engine.sender else 0
        write_results(out, engine.ledger, model.id)
        needs_images = [path for path in engine.overdue() if not path.exists()]
        held = [engine.ledger.study(hold.study) for hold in engine.ledger.holds()]
        return Batch(
            results=out / RESULTS,
            needs_images=needs_images,
            held=[study.path for study in held if study],
            scored=run.scored,
            unsent=unsent,
            status=status(out),
        )


class _Run:
    def __init__(self, engine: Engine, root: Path) -> None:
        self.scored = 0
        self._engine, self._ledger, self._root = engine, engine.ledger, root
        policy = engine.policy
        self._salt = digest([policy.subtype, policy.facts] if policy.facts else policy.subtype)
        self._parts = scan_parts(root)

    def work(self, settle_s: float, stop: threading.Event, progress: Progress) -> None:
        self._engine.watcher.review(stop)
        if not (changed := self._changed()):
            return
        latest_ns = max(part.changed_ns for part in self._parts.values())
        growing = self._growing(changed, settle_s, stop)
        searched, found = self._search(changed, progress)
        self._ledger.forget(searched, but={one.study.key for one in found})
        due = self._engine.enter(found, is_in_order=False)

        sharing = Counter(one.study.path for one in found)
        ready = [
            one
            for one in due
            if one.study.changed_ns <= latest_ns
            and not (one.study.path in growing and sharing[one.study.path] == 1)
        ]
        left = {one.study.key: one.study.path for one in due}
        try:
            for number, one in enumerate(self._engine.score(ready), 1):
                del left[one.study.key]
                watch = self._ledger.watch_of(one.study.key)
                self.scored += not (watch and watch.reason)
                progress("Scoring studies", number, len(ready))
        finally:
            done = changed - {part_of(path, self._root) for path in left.values()}
            stamps = {path: self._stamp(self._parts[path]) for path in done}
            self._ledger.reopen(changed - done)
            self._ledger.mark_finished(stamps, self._engine.model.id)
        if left:
            _log.info(
                "%d studies are still being copied, and are left for the next run.", len(left)
            )

    def _changed(self) -> set[Path]:
        """Return the parts that may hold work."""
        finished, model = self._ledger.finished_folders(), self._engine.model.id
        changed = {
            path
            for path, part in self._parts.items()
            if finished.get(path, ())[:2] != (model, self._stamp(part))
        }
        for path in (*self._engine.overdue(), *self._ledger.waiting()):
            if path.is_relative_to(self._root) and path.exists():
                changed.add(part_of(path, self._root))
        self._parts.setdefault(self._root, Part({}, 0, 0))
        return changed & self._parts.keys()

    def _growing(self, changed: set[Path], settle_s: float, stop: threading.Event) -> set[Path]:
        """Look again once new files have had time to settle; return all folders above a change."""
        newest_ns = max(self._parts[path].changed_ns for path in changed)
        if time.time_ns() - newest_ns > settle_s * 1e9:
            return set()
        if stop.wait(settle_s):
            raise StoppedError
        growing: set[Path] = set()
        for path, part in scan_parts(self._root, changed).items():
            before = self._parts[path].folders if path in self._parts else {}
            for folder, _ in part.folders.items() ^ before.items():
                growing |= {Path(folder), *Path(folder).parents}
        return growing

    def _search(self, changed: set[Path], progress: Progress) -> tuple[set[Path], list[Found]]:
        """Return the folders searched, and their cases as a search of the whole would give them."""
        if self._root not in changed:
            found: dict[str, Found] = {}
            orders: set[tuple[str, str]] = set()
            with closing(self._find(changed)) as answers:
                for done, (path, own) in enumerate(zip(sorted(changed), answers, strict=True), 1):
                    if any(
                        one.study.key in found or self._may_span_parts(one, path) for one in own
                    ):
                        break
                    # Series that were given study UIDs of their own still share these.
                    ordered = {
                        (one.identifiers.get("patient_id", ""), accession)
                        for one in own
                        if (accession := one.identifiers.get("accession"))
                    }
                    if orders & ordered:
                        break
                    orders |= ordered
                    found |= {one.study.key: one for one in own}
                    progress("Finding studies", done, len(changed))
                else:
                    return changed, list(found.values())
        files = sum(part.files for part in self._parts.values())
        stamp = digest([self._stamp(part) for part in self._parts.values()])
        [whole] = self._engine.find([(self._root, stamp, files)])
        if whole and whole[0].state in ("set-aside", "killed") and len(self._parts) > 1:
            apart = [one for own in self._find(self._parts.keys() - {self._root}) for one in own]
            whole = [*{one.study.key: one for one in apart}.values(), *whole]
        return {self._root}, whole

    def _find(self, paths: set[Path]) -> Generator[list[Found], None, None]:
        parts = ((path, self._parts[path]) for path in sorted(paths))
        return self._engine.find((path, self._stamp(part), part.files) for path, part in parts)

    def _may_span_parts(self, found: Found, part: Path) -> bool:
        """Tell whether a case may have files in other parts too."""
        if not found.study.uid:
            return bool(found.packed)
        known = self._ledger.study(found.study.key)
        if known is None or known.path.is_relative_to(part):
            return False
        return known.path.is_relative_to(self._root) and known.path.exists()

    def _stamp(self, part: Part) -> str:
        return digest([self._salt, part.folders])
