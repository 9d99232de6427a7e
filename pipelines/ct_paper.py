"""The experiments of the CT paper, each as a report that sets its arms side by side.

    python pipelines/ct_paper.py EXPERIMENT cohort.csv --out DIR [--recipe NAME] [--set K=V]...

roi       the whole body against the outlined tumour alone (needs a `mask` column)
networks  the recipe's network against another, by default VGG-19
axes      each axis against the fusion
kernels   the Gaussian process's kernels (needs 80 held-out patients: try split.folds=5)

Every experiment shares the run DIR/whole-body, and the same command resumes.
"""

from pathlib import Path
from typing import Annotated, Literal, get_args

import pandas as pd
from options import Recipe, side_by_side
from typer import Argument, Option

import mmrnet
from mmrnet.cli import run_script
from mmrnet.cli.options import Cohort, Out, Settings, parse_settings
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
    table = tested.filter(["patient_id", "site", "label", "split", "warnings", "warning_codes"])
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


def main(
    experiment: Annotated[Literal["roi", "networks", "axes", "kernels"], Argument()],
    cohort: Cohort,
    out: Out,
    recipe: Recipe = "mmrnet",
    changes: Settings = None,
    against: Annotated[str, Option(help="The network to compare with.")] = "vgg19",
) -> None:
    settings = parse_settings(changes)

    def train(name: str, own: dict[str, object]) -> Path:
        return mmrnet.train(cohort, out / name, recipe=recipe, settings=settings | own).folder

    report = whole = train("whole-body", {})
    if experiment == "kernels":
        report = kernels(whole, out / experiment)
    elif experiment == "roi":
        roi = train("roi-run", {"ct.roi": True})
        report = side_by_side({"whole body": whole, "ROI": roi}, out / experiment)
    elif experiment == "networks":
        network = mmrnet.load_recipe(recipe, settings).network.name
        other = train("other-network", {"network.name": against, "network.weights": None})
        report = side_by_side({network: whole, against: other}, out / experiment)
    print(report / "report.html")


if __name__ == "__main__":
    run_script(main, __doc__)
