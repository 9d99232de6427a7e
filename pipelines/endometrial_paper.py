"""The endometrial paper's comparison: its own method against ClassicMIL, CLAM, TOAD and KAT.

    python pipelines/endometrial_paper.py cohort.csv --out DIR --set slide.tumour.finder=FILE

Each method is cross-validated in five folds, and every --set applies to all five methods. DIR gets
folds.csv (each fold's figures), lsd.csv (Fisher's LSD tests), times.csv (seconds to predict a case)
and report.html. The same command resumes.
"""

import time
from pathlib import Path

import pandas as pd
from options import side_by_side

import mmrnet
from mmrnet.cli import run_script
from mmrnet.cli.options import Cohort, Out, Settings, parse_settings
from mmrnet.stats.fold_figures import against_first, fold_figures
from mmrnet.tables import as_predictions, read_cohort, read_table, write_table

RECIPES = ("slide-endometrial", "slide-classic-mil", "slide-clam", "slide-toad", "slide-kat")
SAME_SPLIT = {"split.outer_folds": 5, "split.folds": 1}
TIMED_PATIENTS = 10


def run_time(run: Path, cohort: Path) -> dict[str, float]:
    """Time the path from file to result, after a first case that loads the networks."""
    model, seconds = mmrnet.load_model(run), []
    for patient in read_cohort(cohort).patients:
        row = patient.rows[0]
        options = {name: row.cells.get(name) for name in model.finder.options}
        start = time.perf_counter()
        if model.predict(row.path, **options)[0].status != "refused":
            seconds.append(time.perf_counter() - start)
        if len(seconds) > TIMED_PATIENTS:
            break
    return pd.Series(seconds[1:]).agg(["count", "median", "min", "max"]).to_dict()


def compare(cohort: Cohort, out: Out, changes: Settings = None) -> None:
    settings = SAME_SPLIT | parse_settings(changes)
    if not mmrnet.load_recipe(RECIPES[0], settings).split.outer_folds:
        raise SystemExit("Fisher's LSD test compares folds: set split.outer_folds to 2 or more.")
    runs, tested = {}, {}
    for name in RECIPES:
        runs[name] = mmrnet.train(cohort, out / name, recipe=name, settings=settings).folder
        found = as_predictions(read_table(runs[name] / "predictions.csv"))
        tested[name] = found.patients.assign(score=found.scores["probability"])
    figures = fold_figures(tested)
    write_table(figures, out / "folds.csv")
    write_table(against_first(figures), out / "lsd.csv")
    times = [{"method": name, **run_time(run, cohort)} for name, run in runs.items()]
    write_table(pd.DataFrame(times), out / "times.csv")
    print(side_by_side(runs, out) / "report.html")


if __name__ == "__main__":
    run_script(compare, __doc__)
