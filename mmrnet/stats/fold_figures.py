"""Several methods' figures in each cross-validation fold, and Fisher's LSD test between them."""

from collections.abc import Mapping

import pandas as pd

from mmrnet.stats.accuracy import accuracy
from mmrnet.stats.comparisons import least_significant_difference

FIGURES = ("f1", "accuracy", "ppv", "sensitivity", "auc")


def fold_figures(methods: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    """Return a row for each method and fold, with `n` and the `FIGURES`.

    Each method's patients have `fold`, `label`, `score` and `threshold`. Those in no fold are left
    out. The PPV of a fold in which nobody is called positive is 0, as in scikit-learn.
    """
    rows = []
    for method, patients in methods.items():
        for fold, own in patients[patients["fold"] != ""].groupby("fold"):
            found = accuracy(own)
            values = {name: found[name]["value"] for name in FIGURES}
            values["ppv"] = values["ppv"] or 0.0
            rows.append({"method": method, "fold": fold, "n": found["n"], **values})
    return pd.DataFrame(rows).astype(dict.fromkeys(FIGURES, float))


def against_first(figures: pd.DataFrame) -> pd.DataFrame:
    """Test the first method of `fold_figures` against each other one, in each figure.

    A figure is compared over the folds in which every method has it. Its tests are left blank if
    there are under two of those, or if it never varies from fold to fold.
    """
    first, *others = figures["method"].unique()
    rows = []
    for name in FIGURES:
        table = figures.pivot(index="fold", columns="method", values=name).dropna()
        lsd = least_significant_difference(table, [(first, other) for other in others])
        for index, other in enumerate(others):
            row = {"figure": name, "first": first, "second": other, "folds": len(table)}
            row |= {"first_mean": table[first].mean(), "second_mean": table[other].mean()}
            rows.append(row | lsd["pairs"][index] | {"anova_p": lsd["p"]} if lsd else row)
    return pd.DataFrame(rows).rename(columns={"value": "difference"})
