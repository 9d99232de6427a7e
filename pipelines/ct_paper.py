"""The experiments of the CT paper, each as a report that sets its arms side by side.

    python pipelines/ct_paper.py EXPERIMENT cohort.csv --out DIR [--recipe NAME] [--set K=V]...

roi       the whole body against the outlined tumour alone (needs a `mask` column)
networks  the recipe's network against another, by default VGG-19
axes      each axis against the fusion
kernels   the Gaussian process's kernels (needs 80 held-out patients: try split.folds=5)

Every experiment shares the run DIR/whole-body, and the same command resumes.
"""

import argparse
from pathlib import Path
from typing import get_args

import pandas as pd
from options import run_script, side_by_side

import mmrnet
from mmrnet.cli.repeats import StrictParser
from mmrnet.model.fusion import fit_fusion
from mmrnet.model.recipe import KernelName
from mmrnet.tables import read_table, write_table


def kernels(run: Path, out: Path) -> Path:
    """Fit each kernel on the run's held-out scores, and apply it to the test patients'."""
    roles, tested = read_table(run / "splits.csv"), read_table(run / "predictions.csv")
    views = [name for name in roles if name.startswith("view_")]
    held_out = roles[roles["final"].str.startswith("held out")]
    tested = tested[(tested["status"] != "refused") & (tested["split"] != "cross-validation")]
    if tested.empty:
        raise SystemExit("Comparing kernels needs a test cohort: leave split.outer_folds out.")
    table = tested[["patient_id", "site", "label", "split", "warnings"]]
    recipe = mmrnet.load_model(run).recipe
    for kernel in get_args(KernelName):
        fusion, _ = fit_fusion(
            held_out[views].to_numpy(float),
            held_out["label"].to_numpy(int),
            recipe.fusion.model_copy(update={"method": "gp", "kernel": kernel}),
            seed=recipe.seed,
        )
        if fusion.method != "gp":
            raise SystemExit(f"{fusion.note} Hold more patients out, as with --set split.folds=5.")
        table = table.assign(
            **{kernel: pd.Series(fusion(tested[views].to_numpy(float)), tested.index)}
        )
    write_table(table, out / "scores.csv")
    return mmrnet.write_report(out / "scores.csv", out, scores=get_args(KernelName)).folder


def experiment(options: argparse.Namespace, settings: dict[str, object]) -> Path:
    def train(name: str, changes: dict[str, object]) -> Path:
        both = {**settings, **changes}
        return mmrnet.train(
            options.cohort, options.out / name, recipe=options.recipe, settings=both
        ).folder

    whole, out = train("whole-body", {}), options.out / options.experiment
    if options.experiment == "axes":
        return whole
    if options.experiment == "kernels":
        return kernels(whole, out)
    if options.experiment == "roi":
        return side_by_side({"whole body": whole, "ROI": train("roi-run", {"ct.roi": True})}, out)
    own = mmrnet.load_recipe(options.recipe, settings).network.name
    other = train("other-network", {"network.name": options.against, "network.weights": None})
    return side_by_side({own: whole, options.against: other}, out)


if __name__ == "__main__":
    parser = StrictParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("experiment", choices=["roi", "networks", "axes", "kernels"])
    parser.add_argument("--against", default="vgg19", help="the other network")
    run_script(parser, "mmrnet", experiment)
