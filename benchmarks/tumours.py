"""Measure the recipe `ct-tumour` on synthetic tumours in real abdomens, and on real nodules.

    python benchmarks/tumours.py planted TRAIN.csv TEST.csv [--masks N] [--shuffle] [--free DIR]
    python benchmarks/tumours.py nodules COHORT.csv [--seeds 0 1 2] [--against-quick]

Each table has `patient_id`, `path`, `label`, `mask` and `point`. The planted ones come from
different host abdomens, and their column `truth` is the best score possible. DIR holds scans of the
test hosts with no tumour. `--set KEY=VALUE` changes the recipe, and `--recipe mmrnet` with or
without `--set ct.focus=tumour` measures the paper's networks, which needs a GPU.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import mmrnet

# One host has little contrast medium, and would otherwise be refused.
PLANTED = {"ct.selection.phase": "any"}
NODULES = PLANTED | {
    "ct.selection.region": "any",
    "ct.window_hu": [-1024, 400],
    "split.outer_folds": 5,
}


def read(table: Path) -> pd.DataFrame:
    rows = pd.read_csv(table, dtype=str)
    for column in ("path", "mask"):
        rows[column] = [str(table.absolute().parent / cell) for cell in rows[column]]
    return rows


def predictions(folder: Path) -> pd.DataFrame:
    return pd.read_csv(folder / "predictions.csv", dtype={"patient_id": str}, index_col=0)


def planted(options: argparse.Namespace) -> None:
    train, test = read(options.tables[0]), read(options.tables[1])
    truth = test.set_index("patient_id")["truth"].astype(float)
    if options.masks:
        train.loc[options.masks :, "mask"] = ""
    if options.shuffle:
        train["label"] = np.random.default_rng(0).permutation(train["label"])
    both = pd.concat([train.assign(split="train"), test.assign(split="test")])
    both.drop(columns="truth").to_csv(table := options.work / "cohort.csv", index=False)
    test.drop(columns=["truth", "mask"]).to_csv(clicks := options.work / "clicks.csv", index=False)

    start, run = time.perf_counter(), options.work / "run"
    settings = PLANTED | options.settings
    mmrnet.train(table, run, recipe=options.recipe, settings=settings, scheduler=options.scheduler)
    print(f"Training and testing took {(time.perf_counter() - start) / 60:.1f} minutes.")
    found = predictions(run)
    scores = {"as marked": found["probability"]}
    if "unaided_probability" in found:
        mmrnet.evaluate(clicks, run, options.work / "clicks")
        scores["clicks"] = predictions(options.work / "clicks")["probability"]
        scores["unaided"] = found["unaided_probability"]
        print(found["unaided_reason_code"].value_counts().to_string())
    best = roc_auc_score(found["label"], truth[found.index])
    print(f"The best AUC possible is {best:.3f}.\n")
    print("| Tumour | Scored | AUC | Share of the signal | The same, all patients |")
    print("|---|---|---|---|---|")
    for name, own in scores.items():
        scored = own.dropna().index
        auc, limit = (roc_auc_score(found["label"][scored], one[scored]) for one in (own, truth))
        # A patient without a result counts as a patient of whom nothing is known.
        overall = roc_auc_score(found["label"], own[found.index].fillna(own.median()))
        shares = (auc - 0.5) / (limit - 0.5), (overall - 0.5) / (best - 0.5)
        print(f"| {name} | {len(scored)} | {auc:.3f} | {shares[0]:.0%} | {shares[1]:.0%} |")
    if options.free:
        results = mmrnet.load_model(run).predict(options.free)
        called = sum(result.call != "indeterminate" for result in results)
        print(f"\n{called} of {len(results)} scans with no tumour got a call.")


def nodules(options: argparse.Namespace) -> None:
    # Every nodule has a mask, so six pairs of locators would be trained for nothing.
    recipes = {options.recipe: {"ct.tumour.locate": False} | options.settings}
    if options.against_quick:
        recipes["ct-quick"] = {"ct.roi": True}
    aucs = []
    for seed in options.seeds:
        aucs.append({})
        for recipe, settings in recipes.items():
            run = options.work / f"{recipe}-{seed}"
            settings = NODULES | settings | {"seed": seed}
            mmrnet.train(options.tables[0], run, recipe=recipe, settings=settings)
            found = predictions(run).dropna(subset="probability")
            columns = {recipe: "probability", "radiomics alone": "view_radiomics"}
            for name, column in columns.items():
                if column in found:
                    aucs[-1][name] = roc_auc_score(found["label"], found[column])
        print(f"Seed {seed}, {len(found)} nodules:", aucs[-1], flush=True)
    print(pd.DataFrame(aucs).mean().round(3).to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=("planted", "nodules"))
    parser.add_argument("tables", nargs="+", type=Path)
    parser.add_argument("--masks", type=int, help="Keep so many masks, and points for the rest.")
    parser.add_argument("--shuffle", action="store_true", help="Shuffle the training labels.")
    parser.add_argument("--free", type=Path, metavar="DIR")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--against-quick", action="store_true")
    parser.add_argument("--recipe", default="ct-tumour")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--scheduler", help="Train the planted cohort on this Dask cluster.")
    parser.add_argument("--work", type=Path, default=Path("build/tumours"))
    options = parser.parse_args()
    options.settings = dict(one.split("=", 1) for one in options.set)
    options.work.mkdir(parents=True, exist_ok=True)
    {"planted": planted, "nodules": nodules}[options.job](options)


if __name__ == "__main__":
    main()
