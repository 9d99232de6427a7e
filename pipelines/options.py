"""What the experiments share: their options, and a report that compares several runs."""

import argparse
import logging
from collections.abc import Callable, Mapping
from pathlib import Path

import mmrnet
from mmrnet.model.recipe import parse_yaml
from mmrnet.tables import read_table, write_table


def run_script(
    parser: argparse.ArgumentParser,
    recipe: str,
    work: Callable[[argparse.Namespace, dict[str, object]], Path],
) -> None:
    """Call `work` with the options and the recipe's changes, and name the report that it makes."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("mmrnet").setLevel(logging.INFO)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--recipe", default=recipe)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    pairs = [change.partition("=") for change in options.set]
    try:
        print(
            work(options, {key: parse_yaml(text, name=key) for key, _, text in pairs})
            / "report.html"
        )
    except mmrnet.MmrnetError as error:
        raise SystemExit(f"Error: {error}") from None


def side_by_side(runs: Mapping[str, Path], out: Path) -> Path:
    """Report the named runs' test probabilities together. The first is the main one."""
    keys, joined = ["patient_id", "site", "label", "split"], None
    for name, run in runs.items():
        table = read_table(run / "predictions.csv").rename(columns={"probability": name})
        if joined is None:
            joined = table[[*keys, name, "warnings"]]
        else:
            joined = joined.merge(table[[*keys, name]], on=keys, how="outer")
    write_table(joined, out / "scores.csv")
    return mmrnet.write_report(out / "scores.csv", out, scores=list(runs)).folder
