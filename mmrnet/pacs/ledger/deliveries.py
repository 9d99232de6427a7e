"""The part of the ledger that queues results and withdrawals, and remembers those that went."""

import secrets
import time

from mmrnet.pacs.ledger.rows import Delivery
from mmrnet.pacs.ledger.schema import LedgerFile


class Deliveries(LedgerFile):
    """A study's deliveries go in the order in which they were queued."""

    def queue(self, delivery: Delivery) -> None:
        columns, values = ", ".join(Delivery._fields), "?, " * len(delivery)
        change = f"INSERT INTO deliveries ({columns}, queued_at) VALUES ({values} ?)"
        self._change(change, (*delivery, time.time()))

    def cancel(self, delivery: Delivery) -> None:
        """Take a delivery out of the queue, if it is still there."""
        with self.transaction():
            change = "DELETE FROM deliveries WHERE study = ? AND folder = ? AND sent_at IS NULL"
            self._run(change, (delivery.study, delivery.folder))
            self.discard(delivery.folder)

    def withdraw(self, key: str, grounds: str) -> None:
        """Cancel a study's unsent results, and queue a withdrawal of any that the PACS may have."""
        with self.transaction():
            unsent = self._deliveries("study = ? AND sent_at IS NULL AND grounds = ''", key)
            tried = [one for one in unsent if self.was_tried(one)]
            for one in unsent:
                self.cancel(one)
            for one in (*self.deliveries(key)[-1:], *tried):
                if one.issued and not one.grounds:
                    folder = f"{key}-{secrets.token_hex(4)}"
                    self.queue(Delivery(key, one.model, "", "", folder, "", one.issued, grounds))

    def deliveries(self, key: str) -> list[Delivery]:
        return self._deliveries("study = ? ORDER BY id", key)

    def last_delivery(self, key: str) -> Delivery | None:
        return next(reversed(self.deliveries(key)), None)

    def undelivered(self) -> list[Delivery]:
        """Return the queue: those that have failed least come first, and then the oldest."""
        return self._deliveries("sent_at IS NULL ORDER BY attempts, id")

    def undelivered_since(self) -> list[float]:
        return [at for (at,) in self._run("SELECT queued_at FROM deliveries WHERE sent_at IS NULL")]

    def is_next(self, delivery: Delivery) -> bool:
        """Tell whether this is in the queue, and all that it replaces has been delivered."""
        queue = self._deliveries("study = ? AND sent_at IS NULL ORDER BY id", delivery.study)
        return bool(queue) and queue[0].folder == delivery.folder

    def was_tried(self, delivery: Delivery) -> bool:
        condition = "study = ? AND folder = ? AND attempts"
        return bool(self._deliveries(condition, delivery.study, delivery.folder))

    def begin(self, delivery: Delivery) -> bool:
        """Count a try before it is made, or return False if the delivery has been cancelled."""
        with self.transaction():
            self._amend(delivery, "attempts = attempts + 1")
            return self.is_next(delivery)

    def failed(self, delivery: Delivery, error: str) -> None:
        self._amend(delivery, "error = ?", error)

    def delivered(self, delivery: Delivery) -> None:
        with self.transaction():
            self._amend(delivery, "error = NULL, sent_at = ?", time.time())
            self.discard(delivery.folder)

    def confirm(self, delivery: Delivery) -> None:
        self._amend(delivery, "confirm_by = 0")

    def set_issued(self, delivery: Delivery, issued: str) -> None:
        self._amend(delivery, "issued = ?", issued)

    def delivery_states(self) -> dict[str, tuple[bool, str]]:
        """Return, by study, whether all that is due was delivered, and any error of the queue.

        A study whose result has been withdrawn is left out, once the PACS has the withdrawal.
        """
        states: dict[str, tuple[bool, str]] = {}
        query = "SELECT study, sent_at NOT NULL, error, grounds FROM deliveries ORDER BY id"
        for key, is_sent, error, grounds in self._run(query):
            states[key] = bool(is_sent), error or states.get(key, (False, ""))[1]
            if grounds and is_sent:
                del states[key]
        return states

    def discard(self, folder: str) -> None:
        """Mark a folder of the outbox for pruning."""
        self._change("INSERT OR IGNORE INTO prunable VALUES (?)", (folder,))

    def prunable(self) -> list[str]:
        return [folder for (folder,) in self._run("SELECT folder FROM prunable")]

    def pruned(self, folder: str) -> None:
        self._change("DELETE FROM prunable WHERE folder = ?", (folder,))

    def _deliveries(self, condition: str, *values: str) -> list[Delivery]:
        query = f"SELECT {', '.join(Delivery._fields)} FROM deliveries WHERE {condition}"
        return list(map(Delivery._make, self._run(query, values)))

    def _amend(self, delivery: Delivery, assignments: str, *values: object) -> None:
        change = f"UPDATE deliveries SET {assignments} WHERE study = ? AND folder = ?"
        self._change(change, (*values, delivery.study, delivery.folder))
