"""Whether a batch or a node needs a person, and the same figures for Prometheus."""

import os
import shutil
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mmrnet.pacs import defaults
from mmrnet.pacs.folders import is_node_running
from mmrnet.pacs.ledger.studies import Ledger
from mmrnet.pacs.operations.status import Status, arriving, status

_GIB = 2**30
_SMALL_DISK_SHARE = 0.2  # Twice the share at which a node starts to refuse images.
_WAITS = {
    "waiting": "A study has waited {} to be scored",
    "held": "A study has been held for {}",
    "undelivered": "A result has waited {} to be delivered",
}


@dataclass(frozen=True, kw_only=True)
class Health:
    """The state of a folder at one moment.

    Attributes
    ----------
    is_running
        Whether the node is listening. A batch's folder has no node, and gives None.
    longest_wait_s
        For `waiting`, `held` and `undelivered`, the age of the oldest such study, or 0.
    alarms
        A sentence for each check that fails: `node`, `disk`, `waiting`, `held` or `undelivered`.
    """

    folder: Path
    status: Status
    is_running: bool | None
    free_bytes: int
    longest_wait_s: Mapping[str, float]
    alarms: Mapping[str, str]

    def write_prometheus(self, file: str | os.PathLike[str]) -> None:
        """Write the figures for the node exporter's textfile collector. None names a patient."""
        from prometheus_client import CollectorRegistry, Gauge, write_to_textfile

        registry = CollectorRegistry()

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"mmrnet_{name}", meaning, ["folder", *labels], registry=registry)

        studies = gauge("studies", "Studies, as mmrnet status counts them.", "state")
        for state, count in vars(self.status).items():
            if state != "problems":
                studies.labels(self.folder, state).set(count)
        waits = gauge("longest_wait_seconds", "The age of the oldest study in a state.", "state")
        for state, wait_s in self.longest_wait_s.items():
            waits.labels(self.folder, state).set(wait_s)
        alarms = gauge("alarm", "1 if this check of mmrnet status --check fails.", "check")
        for name in ("node", "disk", *_WAITS):
            alarms.labels(self.folder, name).set(name in self.alarms)
        gauge("disk_free_bytes", "Free space.").labels(self.folder).set(self.free_bytes)
        if self.is_running is not None:
            gauge("node_running", "1 if it is listening.").labels(self.folder).set(self.is_running)
        write_to_textfile(os.fspath(file), registry)


def check(
    folder: str | os.PathLike[str],
    *,
    max_wait_hours: float = defaults.MAX_WAIT_HOURS,
    min_free_gb: float | None = None,
) -> Health:
    """Look at the `out` of a batch or the `spool` of a node, without disturbing either.

    `min_free_gb` is in GiB. Its default is 5, or a fifth of a disk that is smaller than 25.

    Raises
    ------
    RunError
        If the folder has no usable ledger.
    """
    folder = Path(os.path.abspath(folder))  # noqa: PTH100
    counts = status(folder)
    with closing(Ledger(folder, create=False)) as ledger:
        since = {
            "waiting": [*arriving(folder, ledger).values(), *ledger.waiting().values()],
            "held": [hold.since for hold in ledger.holds()],
            "undelivered": ledger.undelivered_since(),
        }
    now = time.time()
    waits_s = {state: now - min([now, *times]) for state, times in since.items()}
    is_running, disk = is_node_running(folder), shutil.disk_usage(folder)
    if min_free_gb is None:
        min_free_gb = min(defaults.MIN_FREE_GB, _SMALL_DISK_SHARE * disk.total / _GIB)

    alarms = {}
    if is_running is False:
        alarms["node"] = "The node is not running. Start it, or see its log for why it stopped."
    if disk.free < min_free_gb * _GIB:
        alarms["disk"] = (
            f"The disk is nearly full: {disk.free / _GIB:.2f} GiB are free, and the limit is "
            f"{min_free_gb:.3g}. Free some space, or keep images for a shorter time."
        )
    for state, wait_s in waits_s.items():
        if wait_s > 3600 * max_wait_hours:
            waited = _WAITS[state].format(_duration(wait_s))
            alarms[state] = f"{waited}, and the limit is {_duration(3600 * max_wait_hours)}."
    return Health(
        folder=folder,
        status=counts,
        is_running=is_running,
        free_bytes=disk.free,
        longest_wait_s=waits_s,
        alarms=alarms,
    )


def _duration(seconds: float) -> str:
    return f"{seconds / 3600:.1f} hours" if seconds >= 3600 else f"{seconds / 60:.1f} minutes"
