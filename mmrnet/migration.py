"""Brings what format 1 stored up to date: warnings without codes, and an unfinished run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmrnet.codes import Caution

# What format 1 wrote. These must stay as they are when today's sentences are reworded.
_FORMAT_1_WARNINGS = {
    Caution.PHANTOM_MODEL: (
        "This model was trained on phantoms. Its output says nothing about a patient."
    ),
    Caution.NO_SIGNAL: (
        "This model did no better than chance on its held-out patients, so it makes no call."
    ),
}


def with_warning_codes(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return a stored result, table row or `RunFacts` with `warning_codes`, if it had none.

    Only the warnings about the model are recognised. Those about a case had no fixed wording.
    """
    warnings = stored.get("warnings", ())
    codes = [code.value for code, text in _FORMAT_1_WARNINGS.items() if text in warnings]
    return {"warning_codes": codes, **stored}


def rename_moment_files(work: Path) -> None:
    """Give the feature moments of an unfinished run the ending that they have now."""
    for file in list(work.glob("*/*.looks")):
        file.replace(file.with_suffix(".moments"))
