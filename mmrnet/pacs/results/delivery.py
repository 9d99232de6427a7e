"""Send the results that the ledger has queued, beside the scoring, until the PACS has them."""

import logging
import sqlite3
import threading
from collections.abc import Callable

from mmrnet.errors import PeerError, RunError
from mmrnet.pacs import audit
from mmrnet.pacs.eligibility import Eligibility
from mmrnet.pacs.ledger.rows import Delivery
from mmrnet.pacs.peers import Destination
from mmrnet.pacs.results.outbox import Outbox
from mmrnet.pacs.results.sent import SentResult
from mmrnet.pacs.sender import send

DESTINATION = "destination"

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 60
_FILES_OF_A_RESULT = 2
_FAILURES_IN_A_ROUND = 3
_LAST_SEND_S = 5
_log = logging.getLogger(__name__)


class DeliveryQueue:
    """Each try sends the same files, so a PACS that gets them twice keeps them once.

    A result goes only if it is eligible and `confirm` agrees. A withdrawal always goes.
    """

    def __init__(
        self,
        outbox: Outbox,
        destination: Destination,
        eligibility: Eligibility,
        stop: threading.Event,
        confirm: Callable[[Delivery], bool] = lambda delivery: True,
    ) -> None:
        self._ledger, self._outbox, self._confirm = outbox.ledger, outbox, confirm
        title = getattr(destination, "calling_ae", None)
        self._ledger.set_setting(DESTINATION, {"peer": str(destination), "calling_ae": title})
        self._destination, self._eligibility = destination, eligibility
        self._stop, self._closing = stop, threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="sender", daemon=True)
        self._thread.start()

    def drain(self) -> int:
        """End with one more round, and return how many results the PACS has yet to accept."""
        self._closing.set()
        while self._thread.is_alive() and not self._stop.is_set():
            self._thread.join(0.1)
        return len({one.study for one in self._ledger.undelivered() if self._is_allowed(one)})

    def close(self) -> None:
        self._is_closed = True
        self._closing.set()
        self._thread.join(_LAST_SEND_S)

    def _must_end(self) -> bool:
        return self._is_closed or self._stop.is_set()

    def _run(self) -> None:
        pause_s = _FIRST_PAUSE_S
        while not self._must_end():
            is_last = self._closing.is_set()
            try:
                went_well = self._round()
                self._outbox.prune()
            except (OSError, sqlite3.Error, RunError) as error:
                _log.warning("Deliveries are held up: %s", error)
                went_well = False
            if is_last:
                return
            pause_s = _FIRST_PAUSE_S if went_well else min(2 * pause_s, _LONGEST_PAUSE_S)
            self._closing.wait(pause_s)

    def _round(self) -> bool:
        failures = 0
        queue = self._ledger.undelivered()
        # The second pass takes those that stood behind a result which they replace.
        for _ in range(2):
            behind = []
            for delivery in queue:
                if self._must_end() or failures == _FAILURES_IN_A_ROUND:
                    return False
                if not self._is_allowed(delivery):
                    continue
                if not self._ledger.is_next(delivery):
                    behind.append(delivery)
                    continue
                try:
                    self._deliver(delivery)
                except (PeerError, OSError) as error:
                    failures += 1
                    what = "withdrawal" if delivery.grounds else "result"
                    _log.warning("Study %s: its %s is undelivered. %s", delivery.study, what, error)
                    self._ledger.failed(delivery, str(error) or type(error).__name__)
            queue = behind
        return not failures

    def _deliver(self, delivery: Delivery) -> None:
        if not (self._confirm(delivery) and self._ledger.begin(delivery)):
            return
        files = self._outbox.files(delivery)
        if len(files) < _FILES_OF_A_RESULT:
            raise PeerError("Its files have gone from the outbox. Restore them.")
        send(files, self._destination)
        issued = SentResult.model_validate_json(delivery.issued) if delivery.issued else None
        whose = issued.study if issued else {}
        done = "withdrawn" if delivery.grounds else "delivered"
        audit.record(
            self._outbox.folder.parent,
            done,
            study=delivery.study,
            study_uid=whose.get("StudyInstanceUID"),
            accession=whose.get("AccessionNumber"),
            model=delivery.model,
            to=str(self._destination),
            objects=len(files),
            **({"grounds": delivery.grounds} if delivery.grounds else {}),
        )
        self._ledger.delivered(delivery)
        self._outbox.prune()
        _log.info("Study %s: its result was %s.", delivery.study, done)

    def _is_allowed(self, delivery: Delivery) -> bool:
        study = self._ledger.study(delivery.study)
        is_eligible = study and study.order and self._eligibility.admits(study.order)
        return bool(delivery.grounds or is_eligible)
