"""Write `results.csv` from a ledger, in the same memory however many studies it has."""

from dataclasses import fields
from pathlib import Path

from mmrnet.model.result import Result
from mmrnet.pacs.folders import RESULTS
from mmrnet.pacs.ledger.rows import Entry
from mmrnet.pacs.ledger.studies import Ledger
from mmrnet.tables.writing import write_rows

_IDENTIFIERS = ("patient_id", "accession", "study_uid")
_FIELDS = [field.name for field in fields(Result) if field.name != "identifiers"]
_COLUMNS = (*_IDENTIFIERS, *_FIELDS, "delivery", "key")


def write_results(folder: Path, ledger: Ledger, model: str | None) -> None:
    """Write a row for each study: this model's result, or else the latest."""
    rows = (map(_row(entry).get, _COLUMNS) for entry in ledger.entries(model))
    write_rows(_COLUMNS, rows, folder / RESULTS)


def _row(entry: Entry) -> dict[str, object]:
    state, stored = entry.as_shown()
    result = Result(**stored)
    whose = {name: result.identifiers.get(name, "") for name in _IDENTIFIERS}
    status = state if state in ("held", "retracted") else result.status
    own = {"status": status, "delivery": entry.delivery, "key": entry.key}
    return whose | result.to_row() | own
