"""MMR status from the immunohistochemistry (IHC) of the four mismatch repair proteins."""

import re
from collections.abc import Iterable, Sequence

import pandas as pd

from mmrnet.errors import TableError
from mmrnet.tables.cohorts.labels import is_open, value_key, yes_or_no
from mmrnet.tables.columns import key
from mmrnet.tables.messages import listed, source_of

PROTEINS = ("MLH1", "PMS2", "MSH2", "MSH6")

_OTHER_TEST = re.compile("methyl|promot|muta|germline|variant|date|clone")
_DETAIL = "(ihc|nuclear|protein|expression|staining|of)*"
# The whole header must ask this: under "MLH1 (0=loss, 1=intact)" or "No loss", 1 is no loss.
_LOSS_HEADER = re.compile(
    rf"{_DETAIL}(loss|lost|deficien(t|cy)|verlust|ausfall){_DETAIL}(yn|yesno|janein|1yes(0no)?)?"
)
_LOST = re.compile(
    rf"{_DETAIL}((complete|total)?(los[st]|absen(t|ce))|deficient|notexpressed|no(?=.)|verlust"
    rf"|ausfall|ausgefallen|perte|perdue?|缺失){_DETAIL}"
)
_INTACT = re.compile(
    rf"{_DETAIL}(intact|retained|preserved|present|normal|proficient|expressed|noloss|erhalten"
    rf"|intakt|conservée?|maintenue?){_DETAIL}"
)


def proteins_in(header: str) -> list[str]:
    """Return the mismatch repair proteins that a header names."""
    return [protein for protein in PROTEINS if protein.lower() in key(header)]


def is_panel(headers: Sequence[str]) -> bool:
    """Tell whether these are four columns, one for each protein."""
    return sorted(map(proteins_in, headers)) == sorted([protein] for protein in PROTEINS)


def ihc_columns(headers: Iterable[str]) -> list[str]:
    """Return the four columns of the stains, or none if any is absent or in doubt."""
    found = [
        one for one in headers if len(proteins_in(one)) == 1 and not _OTHER_TEST.search(key(one))
    ]
    return found if is_panel(found) else []


def mmr_status(stains: pd.DataFrame, loss: str | None) -> tuple[pd.Series, tuple[str, ...]]:
    """Return "dMMR", "pMMR" or "" for each row, and sentences on how the cells were read.

    Any loss is dMMR, and four intact proteins are pMMR. `loss` is the value that means a loss,
    which is needed for 1/0, for positive/negative, and for words that are not known here.

    Raises
    ------
    TableError
        If the cells could be read in two ways, or `loss` is none of them.
    """
    where = f"{source_of(stains)}, columns {listed(stains.columns)}"
    texts = sorted({text for header in stains for text in stains[header]} - {""})
    side = yes_or_no(loss) if loss else None
    named = {
        text
        for text in texts
        if loss and (value_key(text) == value_key(loss) or yes_or_no(text) is side is not None)
    }
    if loss and side is None and (not named or _INTACT.fullmatch(value_key(loss))):
        raise TableError(
            f"{where}: --positive must name the value that means a loss, of {listed(texts)}."
        )
    others = [text for text in texts if text not in named and not is_open(text)]

    def is_lost(text: str, header: str) -> bool | None:
        word, answer = value_key(text), yes_or_no(text)
        asks_for_loss = bool(
            _LOSS_HEADER.fullmatch(re.sub(r"h?(mlh1|pms2|msh[26])", "", key(header)))
        )
        if text in named:
            return True
        if asks_for_loss and word in ("present", "absent"):
            return word == "present"
        if answer is not None:
            if side is None and not asks_for_loss:
                raise TableError(
                    f"{where}: {text!r} could mean a loss or an intact protein. "
                    "Name the value that means a loss with --positive VALUE."
                )
            return answer if side is None else False
        if _LOST.fullmatch(word):
            return True
        is_the_other = loss and text in others and len(set(map(value_key, others))) == 1
        return False if _INTACT.fullmatch(word) or is_the_other else None

    readings = {
        (text, header): is_lost(text, header)
        for header in stains
        for text in sorted(set(stains[header]) - {""})
    }
    rows = ({readings.get(cell) for cell in zip(row, stains, strict=True)} for row in stains.values)
    status = ["dMMR" if True in row else "pMMR" if row == {False} else "" for row in rows]
    if not any(status):
        raise TableError(
            f"{where}: no row has a loss or four intact proteins among {listed(texts)}. "
            "Write 'lost' and 'intact', or name the value that means a loss with --positive VALUE."
        )
    meanings = "; ".join(
        f"{listed(found)} read as {name}"
        for name, lost in (("a loss", True), ("intact", False), ("neither", None))
        if (found := dict.fromkeys(text for (text, _), one in readings.items() if one is lost))
    )
    note = (
        f"MMR status is derived from {listed(stains.columns)}: any loss is dMMR, four intact "
        f"proteins are pMMR, and anything else has no label ({meanings})."
    )
    column = pd.Series(status, stains.index, dtype=str, name="MMR")
    column.attrs = stains.attrs
    return column, (note,)
