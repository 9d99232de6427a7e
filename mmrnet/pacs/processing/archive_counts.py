"""Ask the archive about studies, and ask again for as long as its answer matters."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mmrnet.codes import Message, Reason
from mmrnet.errors import PeerError
from mmrnet.inference.predictor import Predictor
from mmrnet.pacs.ledger.rows import Delivery, Outcome, StudyRecord, Watch
from mmrnet.pacs.ledger.studies import Ledger
from mmrnet.pacs.peers import Destination
from mmrnet.pacs.processing.holding import FEWEST_SLICES, ArrivalStatus, shortfall
from mmrnet.pacs.remote import archive_at
from mmrnet.pacs.search import image_counts
from mmrnet.storage import digest

_QUERY_LIMIT_S = 10
_REST_FACTOR = 5  # A silent archive may take up a sixth of the time.
_LOOKS_AT_A_TIME = 16
_LONGEST_PAUSE_S = 300
_log = logging.getLogger(__name__)


class Watcher:
    """The engine and the delivery queue share it. A node sets the three public attributes.

    Attributes
    ----------
    transfers
        Says why the study at a path is known to lack images.
    pause_s
        The least time between two looks at a study. If 0, each run looks once.
    began_at
        The time for which a study is held runs from here at the earliest, since no sender could
        finish while the node was down.
    """

    def __init__(
        self, ledger: Ledger, model: Predictor, archive: Destination | None, *, hold_s: float
    ) -> None:
        self.transfers: Callable[[Path], str | None] = lambda folder: None
        self.pause_s = self.began_at = 0.0
        self._ledger, self._model, self._hold_s = ledger, model, hold_s
        self._archive = archive and replace(
            archive, timeout_s=min(archive.timeout_s, _QUERY_LIMIT_S)
        )
        self._failure, self._rest_until = "", 0.0
        self._checking = threading.Lock()

    def until(self, study: StudyRecord) -> float:
        """Return the time up to which the rest of a study is waited for."""
        return max(min(study.changed_ns / 1e9, time.time()), self.began_at) + self._hold_s

    def ask(self, study: StudyRecord, *, series: int) -> ArrivalStatus:
        """Return what the archive and the spool say of a study that has this many series here."""
        arrival = self._arrival(study)
        if self._archive and arrival.counts and max(len(arrival.counts), series) > 1:
            keys = {"StudyInstanceUID": study.uid, "SeriesInstanceUID": "", "SeriesDescription": ""}
            with suppress(PeerError):  # Without descriptions, every series is waited for.
                rows = archive_at(self._archive).find("SERIES", keys).rows
                descriptions = {row["SeriesInstanceUID"]: row["SeriesDescription"] for row in rows}
                return arrival._replace(descriptions=descriptions)
        return arrival

    def follow(self, study: StudyRecord, arrival: ArrivalStatus, *, hold: str) -> None:
        """Watch a study that is held, or whose archive may yet get more of it."""
        now, until = time.time(), self.until(study)
        may_grow = arrival.is_unreachable or (self.pause_s and arrival.counts is not None)
        if not (hold or (may_grow and now < until)):
            self._ledger.unwatch(study.key)
            return
        before = self._ledger.watch_of(study.key)
        since = before.since if hold and before and before.reason else now
        look_at = min(now + self.pause_s, until)
        self._ledger.watch(Watch(study.key, hold, since, until, look_at, _seen(arrival)))

    def review(self, stop: threading.Event) -> None:
        """Look at the studies whose time has come, and queue those that have changed."""
        if self.pause_s:
            watches = self._ledger.watches(due_by=time.time(), limit=_LOOKS_AT_A_TIME)
        else:
            watches = self._ledger.watches(due_by=math.inf)
        for watch in watches:
            if not stop.is_set() and (study := self._ledger.study(watch.study)):
                with self._checking:
                    self._look(study, watch)

    def confirm(self, delivery: Delivery) -> bool:
        """Tell whether a result that was made while the archive was out of reach may go.

        Raises
        ------
        PeerError
            If the archive still cannot be asked, and the time for that has not run out.
        """
        study = self._ledger.study(delivery.study)
        if not (study and delivery.confirm_by):
            return True
        arrival = self._arrival(study)
        if arrival.is_unreachable:
            if time.time() < delivery.confirm_by:
                raise PeerError(self._failure)
            return True
        with self._checking:
            return self._check_counts(study, arrival.counts)

    def cancel_unconfirmed_result(self, key: str) -> bool:
        """Forget a result that still awaits the archive's word, and tell if there was one."""
        with self._ledger.transaction():
            last = self._ledger.last_delivery(key)
            if not (last and last.confirm_by) or self._ledger.was_tried(last):
                return False
            self._ledger.cancel(last)
            self._ledger.drop_results(key)
            self._ledger.set_inventory(key, None)
            self._ledger.requeue(key)
            return True

    def _arrival(self, study: StudyRecord) -> ArrivalStatus:
        transfer = self.transfers(study.path)
        if not (self._archive and study.uid):
            return ArrivalStatus(transfer=transfer)
        if (start := time.monotonic()) >= self._rest_until:
            try:
                return ArrivalStatus(image_counts(self._archive, study.uid), transfer=transfer)
            except PeerError as error:
                self._failure, now = str(error), time.monotonic()
                self._rest_until = now + _REST_FACTOR * (now - start)
        return ArrivalStatus(transfer=transfer, is_unreachable=True)

    def _look(self, study: StudyRecord, watch: Watch) -> None:
        now, until = time.time(), self.until(study) if study.changed_ns else watch.until
        arrival = ArrivalStatus() if watch.kills else self._arrival(study)
        has_changed = not arrival.is_unreachable and _seen(arrival) != watch.seen
        pause_s = max(self.pause_s, min((now - watch.since) / 4, _LONGEST_PAUSE_S))
        look_at = min(now + pause_s, until if now < until else math.inf)
        with self._ledger.transaction():
            if self._ledger.watch_of(study.key) != watch:
                return
            self._ledger.watch(watch._replace(look_at=look_at, until=until))
            if not watch.reason:
                if now >= until or (not arrival.is_unreachable and not self.pause_s):
                    self._ledger.unwatch(study.key)
                if not arrival.is_unreachable:
                    self._check_counts(study, arrival.counts)
            elif study.path.exists():
                if has_changed or now >= until or watch.kills:
                    self._ledger.requeue(study.key)
            elif now >= until:
                self._ledger.unwatch(study.key)
                if any(one.state == "held" for one in self._ledger.entries_of(study.key)):
                    self._refuse(study, watch.message)

    def _check_counts(self, study: StudyRecord, counts: Mapping[str, int] | None) -> bool:
        """Tell whether a study's result survives the archive's counts, and act if it does not."""
        ledger, key = self._ledger, study.key
        with ledger.transaction():
            inventory, is_here = ledger.inventory(key), study.path.exists()
            if inventory and (reason := shortfall(inventory, counts)):
                _log.warning("Study %s: the PACS has more of the series that was scored.", key)
                ledger.withdraw(key, "incomplete")
                ledger.set_inventory(key, inventory._replace(pixels=""))
                ledger.unwatch(key)
                self._refuse(study, Message(Reason.INCOMPLETE, reason))
                if is_here:
                    ledger.requeue(key)
                return False
            has_more = inventory and any(
                count >= FEWEST_SLICES and count > inventory.files.get(uid, 0)
                for uid, count in (counts or {}).items()
            )
            if has_more and is_here and self.cancel_unconfirmed_result(key):
                return False
            if (last := ledger.last_delivery(key)) and last.confirm_by:
                ledger.confirm(last)
            return True

    def _refuse(self, study: StudyRecord, reason: Message) -> None:
        entries = self._ledger.entries_of(study.key)
        identifiers = entries[-1].result["identifiers"] if entries else {}
        result = self._model.refusal(str(study.path), reason, identifiers)
        self._ledger.drop_results(study.key)
        outcome = Outcome(study.stamp, "refused", "")
        self._ledger.record(study.key, self._model.id, outcome, result.to_json(), {})


def _seen(arrival: ArrivalStatus) -> str:
    return digest([arrival.counts, arrival.transfer])[:16]
