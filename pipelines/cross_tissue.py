"""Train on each tissue and on all together, and test every model on every tissue.

    python pipelines/cross_tissue.py cohort.csv --out matrix --set slide.tumour.finder=FILE

The cohort needs a `tissue` column. One test part is set aside in each tissue, and serves every
model. `OUT/report.html` holds the matrix. The same command resumes. For feature files, add
`--recipe slide-features`.
"""

from dataclasses import replace

import pandas as pd
from options import Recipe, side_by_side

import mmrnet
from mmrnet.cli import run_script
from mmrnet.cli.options import Cohort, Out, Settings, parse_settings
from mmrnet.tables import SplitConfig, plan_splits, read_cohort, write_table


def cross_tissue(
    cohort: Cohort, out: Out, recipe: Recipe = "slide-multi-cancer", changes: Settings = None
) -> None:
    settings = parse_settings(changes)
    config = mmrnet.load_recipe(recipe, settings)
    table = read_cohort(cohort, exclude=config.exclude_labels)
    names = (table.classes.negative, table.classes.positive)
    tissues: dict[str, list] = {}
    for patient in table.patients:
        tissue = patient.rows[0].cells.get("tissue", "").lower()
        if not tissue:
            raise SystemExit(f"{cohort.name} gives no 'tissue' for patient {patient.id}.")
        tissues.setdefault(tissue, []).append(replace(patient, split=None))
    rows = []
    for tissue, patients in tissues.items():
        split = SplitConfig(test_fraction=config.split.test_fraction)
        tested = plan_splits(patients, split, seed=config.seed).final.test["test"]
        rows += [
            {**row.cells, "patient_id": patient.id, "path": row.path, "label": names[patient.label]}
            | {"tissue": tissue, "split": tissue if index in tested else "train"}
            for index, patient in enumerate(patients)
            for row in patient.rows
        ]
    everyone = pd.DataFrame(rows)

    runs = {}
    for number, tissue in enumerate([None, *tissues], 1):
        left_out = (everyone["split"] == "train") & (everyone["tissue"] != tissue) & bool(tissue)
        write_table(everyone[~left_out], out / f"cohort-{number}.csv")
        run = mmrnet.train(
            out / f"cohort-{number}.csv",
            out / f"run-{number}",
            recipe=recipe,
            settings={**settings, "training.balance_by": "tissue"},
        )
        runs[f"trained on {tissue or 'all'}"] = run.folder
    print(side_by_side(runs, out) / "report.html")


if __name__ == "__main__":
    run_script(cross_tissue, __doc__)
