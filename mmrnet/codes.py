"""Stable codes for reasons and warnings. Programs go by these, and never by the wording."""

from enum import StrEnum
from typing import Self

__all__ = ["NO_SIGNAL_WARNING", "PHANTOM_WARNING", "Caution", "Message", "Reason"]


class Reason(StrEnum):
    """Why a result has no call."""

    UNREADABLE = "unreadable"
    NOT_FOUND = "not-found"
    NOT_CT = "not-ct"
    NO_USABLE_SERIES = "no-usable-series"
    INCOMPLETE = "incomplete"
    GEOMETRY = "geometry"
    NO_CONTRAST = "no-contrast"
    NO_BODY = "no-body"
    ANNOTATION = "annotation"
    AMBIGUOUS = "ambiguous"
    TOO_LARGE = "too-large"
    RESOLUTION = "resolution"
    NO_TISSUE = "no-tissue"
    NO_TUMOUR = "no-tumour"
    SEVERAL_TUMOURS = "several-tumours"
    NOT_VALIDATED = "not-validated"
    BLURRED = "blurred"
    NOT_BRIGHTFIELD = "not-brightfield"
    NOT_DIAGNOSTIC = "not-diagnostic"
    UNLIKE_TILES = "unlike-tiles"
    UNLIKE_FEATURES = "unlike-features"
    WORKER_LOST = "worker-lost"
    RETRACTED = "retracted"
    NOT_FINITE = "not-finite"
    OTHER_PHASE = "other-phase"
    OUT_OF_DOMAIN = "out-of-domain"
    NO_SIGNAL = "no-signal"
    NO_CUT_OFF = "no-cut-off"
    UNCERTAIN = "uncertain"


class Caution(StrEnum):
    """What a warning is about."""

    PHANTOM_MODEL = "phantom-model"
    NO_SIGNAL = "no-signal"
    RESAMPLED = "resampled"
    IMAGES_SKIPPED = "images-skipped"
    LOSSY = "lossy"
    PIXEL_VALUES = "pixel-values"
    SERIES_CHOICE = "series-choice"
    MAY_BE_INCOMPLETE = "may-be-incomplete"
    RESOLUTION = "resolution"
    FEW_TILES = "few-tiles"
    BLURRED = "blurred"
    NOT_DIAGNOSTIC = "not-diagnostic"
    ENCODER_UNKNOWN = "encoder-unknown"
    VIEW_UNUSED = "view-unused"
    ROUGH_OUTLINE = "rough-outline"
    OTHER_FINDING = "other-finding"
    MODALITY_UNUSED = "modality-unused"
    CORRECTED_AFTER_SCORES = "corrected-after-scores"


class Message(str):
    """A sentence for a person, which carries its code for programs.

    Examples
    --------
    >>> Message(Caution.LOSSY, "The images were compressed with loss.").code.value
    'lossy'
    """

    code: Reason | Caution

    def __new__(cls, code: Reason | Caution, text: str) -> Self:
        message = super().__new__(cls, text)
        message.code = code
        return message

    def __reduce__(self) -> tuple:
        return Message, (self.code, str(self))


PHANTOM_WARNING = Message(
    Caution.PHANTOM_MODEL,
    "This model was trained on phantoms. Its output says nothing about a patient.",
)
NO_SIGNAL_WARNING = Message(
    Caution.NO_SIGNAL,
    "This model did no better than chance on its held-out patients, so it makes no call.",
)
