"""What the experiments share: the option `--recipe`, and a report that compares several runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Option

import mmrnet
from mmrnet.tables import read_table, write_table

Recipe = Annotated[str, Option(help="A recipe's name or YAML file.")]


def side_by_side(runs: Mapping[str, Path], out: Path) -> Path:
    """Report the named runs' test probabilities together. The first is the main one."""
    keys, joined = ["patient_id", "site", "label", "split"], None
    for name, run in runs.items():
        table = read_table(run / "predictions.csv").rename(columns={"probability": name})
        if joined is None:
            joined = table.filter([*keys, name, "warnings", "warning_codes"])
        else:
            joined = joined.merge(table[[*keys, name]], on=keys, how="outer")
    write_table(joined, out / "scores.csv")
    return mmrnet.write_report(out / "scores.csv", out, scores=list(runs)).folder
