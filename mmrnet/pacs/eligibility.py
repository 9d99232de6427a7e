"""Which studies' results may be sent to a PACS."""

import logging
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from mmrnet.errors import MmrnetError

__all__ = ["Eligibility", "Order"]

_FORMS = "all, accessions=FILE, code=VALUE or description=PATTERN"
_log = logging.getLogger(__name__)


class Order(NamedTuple):
    """What a study's headers say was asked for."""

    accession: str
    codes: list[str]
    descriptions: list[str]


class Eligibility:
    """A study is eligible if any rule takes it. Without rules, none is.

    Parameters
    ----------
    rules
        Each is `all`, `accessions=FILE` (one a line), `code=VALUE` (a procedure code), or
        `description=PATTERN` (a regular expression, sought in any case).

    Examples
    --------
    >>> rules = Eligibility(["description=colon|rect(um|al)", "code=CTCAP"])
    >>> rules.admits(Order("A1", [], ["Staging, RECTAL cancer"]))
    True
    >>> rules.admits(Order("A2", ["CTKUB"], ["Renal colic"]))
    False
    """

    def __init__(self, rules: str | Iterable[str] | None = None) -> None:
        self.rules = (rules,) if rules and isinstance(rules, str) else tuple(rules or ())
        values: dict[str, list[str]] = {"accessions": [], "code": [], "description": []}
        for rule in set(self.rules) - {"all"}:
            kind, _, value = rule.partition("=")
            if kind not in values or not value.strip():
                raise ValueError(f"{rule!r} is no rule of eligibility. Give {_FORMS}.")
            values[kind].append(value.strip())
        self._codes = set(values["code"])
        self._patterns = [_pattern(text) for text in values["description"]]
        self._lists = [Path(name) for name in values["accessions"]]
        self._accessions = self._listed()

    def admits(self, order: Order) -> bool:
        """Tell whether this study's result may be sent."""
        return (
            "all" in self.rules
            or order.accession in self._accessions
            or not self._codes.isdisjoint(order.codes)
            or any(one.search(text) for one in self._patterns for text in order.descriptions)
        )

    def refresh(self) -> bool:
        """Read the accession lists again, and tell whether they have changed."""
        before = self._accessions
        try:
            self._accessions = self._listed()
        except MmrnetError as error:
            if before:
                _log.warning("%s No accession number counts until then.", error)
            self._accessions = set()
        return self._accessions != before

    def _listed(self) -> set[str]:
        accessions = set()
        for file in self._lists:
            try:
                accessions |= {line.strip() for line in file.read_text("utf-8-sig").splitlines()}
            except (OSError, UnicodeError):
                raise MmrnetError(
                    f"{file} cannot be read. Give a UTF-8 file with one accession number a line."
                ) from None
        return accessions - {""}


def _pattern(text: str) -> re.Pattern[str]:
    try:
        pattern = re.compile(text, re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"{text!r} is no regular expression ({error}).") from None
    if pattern.search(""):
        raise ValueError(f"{text!r} matches every description. If you mean that, give 'all'.")
    return pattern
