"""Send the results that the ledger has queued, beside the scoring, until the PACS has them."""

import logging
import sqlite3
import threading
from pathlib import Path

from mmrnet.errors import PeerError
from mmrnet.pacs.eligibility import Eligibility
from mmrnet.pacs.ledger import Ledger
from mmrnet.pacs.peers import Destination
from mmrnet.pacs.sender import send

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.5, 60
_FILES_OF_A_RESULT = 2
_FAILURES_IN_A_ROUND = 3
_LAST_SEND_S = 5
_log = logging.getLogger(__name__)


class Courier:
    """Each try sends the same files, so a PACS that gets them twice keeps them once."""

    def __init__(
        self,
        ledger: Ledger,
        outbox: Path,
        destination: Destination,
        eligibility: Eligibility,
        stop: threading.Event,
    ) -> None:
        self._ledger, self._outbox = ledger, outbox
        self._destination, self._eligibility = destination, eligibility
        self._stop, self._closing = stop, threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="courier", daemon=True)
        self._thread.start()

    def drain(self) -> int:
        """End with one more round, and return how many results the PACS has yet to accept."""
        self._closing.set()
        while self._thread.is_alive() and not self._stop.is_set():
            self._thread.join(0.1)
        return sum(map(self._is_allowed, {one.study for one in self._ledger.undelivered()}))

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
            except (OSError, sqlite3.Error) as error:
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
                if not self._is_allowed(delivery.study):
                    continue
                if not self._ledger.is_next(delivery):
                    behind.append(delivery)
                    continue
                try:
                    files = sorted((self._outbox / delivery.folder).iterdir())
                    if len(files) < _FILES_OF_A_RESULT:
                        raise PeerError("Its files have gone from the outbox. Restore them.")
                    send(files, self._destination)
                except (PeerError, OSError) as error:
                    failures += 1
                    _log.warning("Study %s: its result is undelivered. %s", delivery.study, error)
                    self._ledger.attempted(delivery, str(error) or type(error).__name__)
                else:
                    self._ledger.attempted(delivery, None)
                    _log.info("Study %s: its result was delivered.", delivery.study)
            queue = behind
        return not failures

    def _is_allowed(self, key: str) -> bool:
        study = self._ledger.study(key)
        return bool(study and study.order and self._eligibility.admits(study.order))
