"""The kinds of record that a ledger holds."""

from pathlib import Path
from typing import Any, NamedTuple

from mmrnet.codes import Message, Reason
from mmrnet.pacs.eligibility import Order

ANSWERS = ("ok", "out-of-domain")


class StudyRecord(NamedTuple):
    """A study as it was last found.

    `stamp` changes with any of its files, and `images` only with the set of its CT images.
    `changed_ns` is the time of the last change. `sample` has hashes of a few images' UIDs.
    `order` is None unless it is DICOM CT, which alone can be answered in DICOM.
    """

    key: str
    path: Path
    stamp: str
    uid: str = ""
    images: str = ""
    image_count: int = 0
    date: str = ""
    changed_ns: int = 0
    sample: str = ""
    order: Order | None = None


class Outcome(NamedTuple):
    """How one model fared with the files that had `stamp`.

    `state` is a result's status, `held` or `set-aside`. `content` changes with what it tells a
    reader.
    """

    stamp: str
    state: str
    content: str


class Inventory(NamedTuple):
    """The images from which a study's result was made. This record is kept after they are deleted.

    Attributes
    ----------
    slices
        By series UID, a short hash of each slice's place, with spaces between. For an answer these
        are the series that were scored, and otherwise all.
    files
        By series UID, how many files had come.
    pixels, phase
        For an answer: the fingerprint of the volume, and its phase.
    span_mm, scan
        The two ends of the last series scored, and a hash of what its continuation would share.
    """

    slices: dict[str, str]
    files: dict[str, int]
    pixels: str = ""
    phase: str = ""
    span_mm: tuple[float, float] = (0, 0)
    scan: str = ""


class Delivery(NamedTuple):
    """A result written as DICOM, in this folder of the outbox; or the withdrawal of one.

    Attributes
    ----------
    issued
        The JSON of an `SentResult`. Until a withdrawal is written, it is that of the result to go.
    grounds
        Why a result is withdrawn. It is empty for a result.
    confirm_by
        If the archive could not be asked about the study: until when it must be, before this goes.
    """

    study: str
    model: str
    images: str
    content: str
    folder: str
    pixels: str = ""
    issued: str = ""
    grounds: str = ""
    confirm_by: float = 0


def needs_delivery(state: str, content: str, last: Delivery | None) -> bool:
    """Tell whether a result must be sent. A refusal is sent only to replace a result."""
    if last is None or last.grounds:
        return state in ANSWERS
    return state not in ("set-aside", "held") and content != last.content


class Watch(NamedTuple):
    """A study to look at again. It is held if there is a `reason`, and otherwise has a result.

    `seen` is a digest of what the archive and the spool said. `kills` counts its lost workers.
    """

    study: str
    reason: str
    since: float
    until: float
    look_at: float
    seen: str = ""
    kills: int = 0

    @property
    def message(self) -> Message:
        """Why the study is held, with its code."""
        return Message(Reason.WORKER_LOST if self.kills else Reason.INCOMPLETE, self.reason)


class FinishedFolder(NamedTuple):
    """Nothing was left for this model to do under a folder, at a time when it had this stamp."""

    model: str
    stamp: str
    at: float


class Entry(NamedTuple):
    """One model's result for a study. `study_date` is `YYYY-MM-DD` or empty."""

    key: str
    model: str
    state: str
    result: dict[str, Any]
    made_at: float
    facts: dict[str, Any]
    study_date: str
    is_retracted: bool
    delivery: str

    def as_shown(self) -> tuple[str, dict[str, Any]]:
        """Return the state and the result, which has no figures once it is retracted."""
        if not (self.is_retracted and self.state in ANSWERS):
            return self.state, self.result
        blank = dict.fromkeys(("probability", "variance")) | {"views": {}, "call": "indeterminate"}
        reason = "The administrator has retracted its result."
        refusal = {"status": "refused", "reason": reason, "reason_code": Reason.RETRACTED.value}
        return "retracted", self.result | blank | refusal
