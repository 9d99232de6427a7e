"""The DICOM files that wait to be sent. The ledger remembers them once they have gone."""

import shutil
import threading
from collections.abc import Sequence
from pathlib import Path

from mmrnet.pacs.folders import OUTBOX, sync
from mmrnet.pacs.ledger.rows import Delivery
from mmrnet.pacs.ledger.studies import Ledger
from mmrnet.pacs.results.sent import SentResult, read_sent_result
from mmrnet.storage import atomic_write


class Outbox:
    """Only the run that has locked the folder may have one. It begins by pruning."""

    def __init__(self, folder: Path, ledger: Ledger) -> None:
        self.folder, self.ledger = folder / OUTBOX, ledger
        self._lock = threading.Lock()
        queued = {delivery.folder for delivery in ledger.undelivered()}
        for one in self.folder.glob("*"):
            if one.name not in queued:  # Delivered, or written just before a crash.
                shutil.rmtree(one, ignore_errors=True)

    def files(self, delivery: Delivery) -> list[Path]:
        """Return a delivery's files. A withdrawal's are written the first time."""
        folder = self.folder / delivery.folder
        with self._lock:
            issued = SentResult.model_validate_json(delivery.issued) if delivery.grounds else None
            if issued and issued.kind == "result":
                if not folder.exists():
                    self._write_withdrawal(issued, folder, delivery.grounds)
                self.ledger.set_issued(delivery, issued_json(list(folder.iterdir())))
        return sorted(folder.glob("*"))

    def last(self, key: str) -> Delivery | None:
        """Return a study's last delivery, with the record that a replacement must cite."""
        last = self.ledger.last_delivery(key)
        if last and last.grounds:
            self.files(last)
            return self.ledger.last_delivery(key)
        return last

    def prune(self) -> None:
        for name in self.ledger.prunable():
            shutil.rmtree(self.folder / name, ignore_errors=True)
            self.ledger.pruned(name)

    def _write_withdrawal(self, issued: SentResult, folder: Path, grounds: str) -> None:
        from mmrnet.pacs.results.writing import write_withdrawal

        self.folder.mkdir(mode=0o700, exist_ok=True)
        with atomic_write(folder) as draft:
            draft.mkdir(mode=0o700)
            numbered(write_withdrawal(issued, draft, reason=grounds))
            sync(draft)
        sync(self.folder)


def numbered(files: Sequence[Path]) -> list[Path]:
    """Rename files, since their names may hold a patient's, and be logged."""
    return [file.rename(file.with_name(f"{number}.dcm")) for number, file in enumerate(files, 1)]


def issued_json(files: Sequence[Path]) -> str:
    issued = read_sent_result(files)
    return issued.model_dump_json() if issued else ""
