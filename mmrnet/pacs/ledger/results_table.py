"""Write `results.csv` from a ledger, in the same memory however many studies it has."""

from dataclasses import fields
from itertools import count, islice
from pathlib import Path

import pandas as pd

from mmrnet.model.result import Result
from mmrnet.pacs.folders import RESULTS
from mmrnet.pacs.ledger.rows import Entry
from mmrnet.pacs.ledger.studies import Ledger
from mmrnet.storage import atomic_write
from mmrnet.tables import write_table

_IDENTIFIERS = ("patient_id", "accession", "study_uid")
_FIELDS = [field.name for field in fields(Result) if field.name != "identifiers"]
_ROWS_AT_A_TIME = 256


def write_results(folder: Path, ledger: Ledger, model: str | None) -> None:
    """Write a row for each study: this model's result, or else the latest."""
    rows, columns = map(_row, ledger.entries(model)), [*_IDENTIFIERS, *_FIELDS, "delivery", "key"]
    with atomic_write(folder / RESULTS) as draft, draft.open("wb") as stream:
        for number in count():
            page = list(islice(rows, _ROWS_AT_A_TIME))
            write_table(pd.DataFrame(page, columns=columns), part := draft.with_name("page.csv"))
            stream.write(part.read_bytes().partition(b"\n")[2] if number else part.read_bytes())
            if len(page) < _ROWS_AT_A_TIME:
                break


def _row(entry: Entry) -> dict[str, object]:
    state, stored = entry.as_shown()
    result = Result(**stored)
    whose = {name: result.identifiers.get(name, "") for name in _IDENTIFIERS}
    status = state if state in ("held", "retracted") else result.status
    own = {"status": status, "delivery": entry.delivery, "key": entry.key}
    return whose | result.to_row() | own
