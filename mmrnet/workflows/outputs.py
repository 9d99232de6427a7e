"""The tables and metrics that `train` and `evaluate` both write."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd

from mmrnet.core.result import Result
from mmrnet.stats import summarise
from mmrnet.storage import write_json
from mmrnet.tables import Exclusion, Patient, default_subgroups, write_table

__all__ = ["OUTPUTS", "Run", "Tested", "path_of", "write_outputs"]

OUTPUTS = ("predictions.csv", "excluded.csv", "metrics.json")


@dataclass(frozen=True)
class Run:
    """A finished `train` or `evaluate`."""

    folder: Path

    @property
    def metrics(self) -> dict[str, Any]:
        """The content of `metrics.json`."""
        return json.loads((self.folder / "metrics.json").read_bytes())


@dataclass(frozen=True)
class Tested:
    """A patient, their test cohort, and what the model said."""

    patient: Patient
    split: str
    result: Result


def path_of(patient: Patient) -> str:
    """Return where a patient's images are, for a table's cell."""
    return " + ".join(str(row.path) for row in patient.rows)


def write_outputs(
    folder: Path,
    tested: Sequence[Tested],
    excluded: Sequence[Exclusion],
    *,
    warnings: Sequence[str],
    notes: Sequence[str],
) -> None:
    """Write `predictions.csv`, `excluded.csv` and `metrics.json`."""
    predictions = pd.DataFrame(
        {
            "patient_id": case.patient.id,
            "label": case.patient.label,
            "split": case.split,
            **case.result.to_row(),
            **{f"view_{view}": score for view, score in case.result.views.items()},
        }
        for case in tested
    )
    facts = pd.DataFrame([dict(case.patient.facts) for case in tested])
    predictions = predictions.join(facts[default_subgroups(facts.columns)])
    write_table(predictions, folder / "predictions.csv")
    columns = [column.name for column in fields(Exclusion)]
    write_table(pd.DataFrame(map(asdict, excluded), columns=columns), folder / "excluded.csv")
    metrics = summarise(predictions.astype({"probability": float, "threshold": float}))
    write_json(
        {**metrics, "excluded": len(excluded), "warnings": warnings, "notes": notes},
        folder / "metrics.json",
    )
