"""Train on each tissue and on all together, and test every model on every tissue.

    python pipelines/cross_tissue.py cohort.csv --out matrix --set slide.tumour.finder=FILE

The cohort needs a `tissue` column. One test part is set aside in each tissue, and serves every
model. `OUT/report.html` holds the matrix. The same command resumes.
"""

import argparse
import logging
from dataclasses import replace
from pathlib import Path

import pandas as pd

import mmrnet
from mmrnet.core.recipe import parse_yaml
from mmrnet.tables import SplitConfig, plan_splits, read_cohort, read_table, write_table


def cross_tissue(cohort: Path, out: Path, recipe: str, settings: dict[str, object]) -> Path:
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

    matrix = None
    for number, tissue in enumerate([*tissues, None], 1):
        left_out = (everyone["split"] == "train") & (everyone["tissue"] != tissue) & bool(tissue)
        write_table(everyone[~left_out], out / f"cohort-{number}.csv")
        run = mmrnet.train(
            out / f"cohort-{number}.csv",
            out / f"run-{number}",
            recipe=recipe,
            settings={**settings, "training.balance_by": "tissue"},
        )
        keys, name = ["patient_id", "site", "label", "split"], f"trained on {tissue or 'all'}"
        scores = read_table(run.folder / "predictions.csv").rename(columns={"probability": name})
        scores = scores[[*keys, name]]
        matrix = scores if matrix is None else matrix.merge(scores, on=keys, how="outer")
    write_table(matrix, out / "matrix.csv")
    models = [name for name in reversed(matrix.columns) if name.startswith("trained on")]
    return mmrnet.write_report(out / "matrix.csv", out, scores=models).folder / "report.html"


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cohort", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--recipe", default="slide-multi-cancer")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    pairs = [change.partition("=") for change in options.set]
    try:
        changes = {key: parse_yaml(value, name=key) for key, _, value in pairs}
        print(cross_tissue(options.cohort, options.out, options.recipe, changes))
    except mmrnet.MmrnetError as error:
        raise SystemExit(f"Error: {error}") from None
