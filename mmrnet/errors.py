"""The errors that bad data raises. A bad argument raises `ValueError` or `TypeError` instead."""

from mmrnet.codes import Message, Reason

__all__ = [
    "AnnotationError",
    "ImageError",
    "IncompleteError",
    "MmrnetError",
    "ModelError",
    "PeerError",
    "RecipeError",
    "RunError",
    "TableError",
]


class MmrnetError(Exception):
    """An input was refused. The message is one line: what was found, and what to do next."""


class ImageError(MmrnetError):
    """A case's images are missing, damaged, or not of a kind that can be read rightly."""

    code = Reason.UNREADABLE

    def __init__(self, text: str, code: Reason | None = None) -> None:
        super().__init__(text)
        self.code = code or self.code

    @property
    def reason(self) -> Message:
        """The message with its code, for a result."""
        return Message(self.code, str(self))


class AnnotationError(ImageError):
    """A mask or a point cannot be read, or does not mark one tumour of this scan."""

    code = Reason.ANNOTATION


class IncompleteError(ImageError):
    """Only a part of a study is there. The rest may be on its way.

    `missing` says what shows this, without the study's path and without a remedy.
    """

    code = Reason.INCOMPLETE

    def __init__(self, message: str, missing: str = "") -> None:
        super().__init__(message)
        self.missing = missing or message


class TableError(MmrnetError):
    """A table is unreadable or ambiguous, or its patients cannot support what was asked."""


class RecipeError(MmrnetError):
    """A recipe is missing, has an unknown key or value, or names a network that cannot be built."""


class ModelError(MmrnetError):
    """A model folder is missing, damaged or of an unknown version."""


class RunError(MmrnetError):
    """A run cannot start or go on, for instance because its folder holds other work."""


class PeerError(MmrnetError):
    """A PACS is badly named, cannot be reached, or did not do all that it was asked."""
