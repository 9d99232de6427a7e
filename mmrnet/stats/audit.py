"""Checks for shortcuts: can the label be told without looking at the images?"""

import warnings
from typing import Any

import numpy as np
import pandas as pd

from mmrnet.stats.characteristics import characteristic
from mmrnet.stats.roc import auc
from mmrnet.stats.subgroups import MAX_LEVELS, MISSING, add_holm, levels_of, measurements
from mmrnet.tables import level_key

FOLDS = 5
# A fact is flagged if it passes both. The first limits false alarms over all the facts together;
# the second spares a large cohort from alarms about links too weak to matter.
SIGNIFICANT = 0.04
LEAST_AUC = 0.6
BINS = 6
RARE_LEVEL = 4

Finding = dict[str, Any]


def acquisition_audit(labels: pd.Series, facts: pd.DataFrame, scores: pd.Series) -> list[Finding]:
    """Test how well each fact about the acquisition predicts the label, and all of them together.

    `labels` and `facts` (as text) cover every patient of a run. `scores` are the model's, with NaN
    for those who were not tested.
    """
    columns = {name: _typed(facts[name]) for name in facts if facts[name].nunique() > 1}
    if labels.value_counts().reindex([0, 1], fill_value=0).min() < FOLDS:
        return [finding("acquisition", False, "Too few patients to check for shortcuts.")]
    if not columns:
        return [finding("acquisition", False, "No known fact about the acquisition varies.")]
    tests = {name: {"p": _p_of_a_link(labels, values)} for name, values in columns.items()}
    add_holm([*tests.values()])
    findings = []
    for name, values in columns.items():
        # Bins can follow any pattern, and a plain trend is told better without them.
        shapes = [True] if isinstance(values.dtype, pd.CategoricalDtype) else [True, False]
        fits = [_cross_validated(labels, {name: values}, any_shape=shape) for shape in shapes]
        area = max(auc(labels, fit).value for fit in fits)
        (within, strata), p = _auc_within(labels, scores, values), tests[name]["p_holm"]
        flagged = p is not None and p < SIGNIFICANT and area >= LEAST_AUC
        message = f"The {name} alone predicts the label with an AUC of {area:.2f}"
        message += ", so a model could use it as a shortcut." if flagged else "."
        if within is not None:
            message += (
                f" Among test patients alike in this, the model's AUC is {within:.2f} "
                f"({strata['n']} patients, {strata['positives']} of them positive, in "
                f"{strata['groups']} group{'s' * (strata['groups'] > 1)})."
            )
        figures = {"auc": area, "p": p, "model_auc_within": within, "within": strata}
        findings.append(finding(name, flagged, message, **figures))
    together = auc(labels, _cross_validated(labels, columns))
    # Three standard errors, since cross-validated scores vary more than DeLong's formula allows.
    flagged = together.value >= max(LEAST_AUC, 0.5 + 3 * np.sqrt(together.variance or 0))
    message = (
        f"Acquisition facts alone ({', '.join(columns)}) predict the label with a cross-validated "
        f"AUC of {together.value:.2f}"
    )
    flagged = bool(flagged) or any(one["flagged"] for one in findings)
    message += "." if flagged else ", which shows no shortcut."
    return [finding("acquisition", flagged, message, auc=together.value), *findings]


def clinical_audit(labels: pd.Series, facts: pd.DataFrame, scores: pd.Series) -> Finding:
    """Set the model beside a logistic regression on clinical columns, and test what it adds.

    The baseline is cross-validated over every patient. The test is the likelihood ratio of adding
    the model's score to it, among the test patients.
    """
    from scipy import special, stats
    from statsmodels.discrete.discrete_model import Logit

    tested = scores.notna()
    if labels[tested].value_counts().reindex([0, 1], fill_value=0).min() < FOLDS:
        return finding("clinical baseline", False, "Too few test patients for a clinical baseline.")
    columns = {name: _typed(facts[name]) for name in facts}
    truth, baseline = labels[tested], _cross_validated(labels, columns, any_shape=False)[tested]
    logits = pd.DataFrame({"clinical": baseline, "images": scores[tested]}).clip(1e-6, 1 - 1e-6)
    logits = logits.apply(special.logit)
    with warnings.catch_warnings(action="ignore"):  # Of separation, which leaves the ratio valid.
        design = np.column_stack([np.ones(len(truth)), stats.zscore(logits)])
        design = np.nan_to_num(design)
        alone, both = (
            Logit(truth.to_numpy(), design[:, :width], check_rank=False).fit(
                method="bfgs", disp=False, skip_hessian=True
            )
            for width in (2, 3)
        )
    signed_root = np.sign(both.params[-1]) * np.sqrt(max(0, 2 * (both.llf - alone.llf)))
    p = float(stats.norm.sf(signed_root))
    areas = {name: auc(truth, logits[name]).value for name in logits}
    areas["both"] = auc(truth, _cross_validated(truth, dict(logits.items()), any_shape=False)).value
    verdict = "add to them" if p < 0.05 else "are not shown to add anything to them"
    message = (
        f"Clinical columns alone ({', '.join(facts)}) reach an AUC of {areas['clinical']:.2f}, the "
        f"model {areas['images']:.2f}, and the two together {areas['both']:.2f}. The images "
        f"{verdict} (one-sided p = {p:.2g})."
    )
    return finding("clinical baseline", p >= 0.05, message, auc=areas, p=p)


def finding(check: str, flagged: bool, message: str, **figures: object) -> Finding:
    """Return one entry of the audit in `metrics.json`."""
    return {"check": check, "flagged": flagged, "message": message, **figures}


def _typed(column: pd.Series) -> pd.Series:
    """Return numbers, or levels in which the rare ones are merged."""
    numbers = measurements(column)
    if numbers is not None:
        return numbers
    keys = column.map(level_key)
    counts = keys.value_counts().head(MAX_LEVELS - 1)
    is_rare = ~keys.isin(counts.index[counts >= RARE_LEVEL])
    return levels_of(keys.mask(is_rare & (keys != ""), "(rare)").rename("site"))


def _binned(numbers: pd.Series) -> pd.Series:
    return pd.qcut(numbers, BINS, duplicates="drop")


def _p_of_a_link(labels: pd.Series, values: pd.Series) -> float | None:
    """Test levels as they are, and numbers both for a trend and, in bins, for any other pattern."""
    is_levels = isinstance(values.dtype, pd.CategoricalDtype)
    forms = [values] if is_levels else [values, _binned(values).cat.rename_categories(str)]
    found = [p for form in forms if (p := characteristic(labels, form)["p"]) is not None]
    return min(1, len(found) * min(found)) if found else None


def _cross_validated(
    labels: pd.Series, columns: dict[Any, pd.Series], *, any_shape: bool = True
) -> pd.Series:
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    parts = []
    for values in columns.values():
        if isinstance(values.dtype, pd.CategoricalDtype):
            parts.append(pd.get_dummies(values))
        else:
            scaled = values.rank() if any_shape else values
            parts += [((scaled - scaled.mean()) / scaled.std()).fillna(0), values.isna()]
            parts += [pd.get_dummies(_binned(values))] if any_shape else []
    # Balanced classes keep each fold's own prevalence out of its scores.
    regression = LogisticRegression(class_weight="balanced")
    folds = StratifiedKFold(FOLDS, shuffle=True, random_state=0)
    design = np.column_stack(parts).astype(float)
    scores = cross_val_predict(regression, design, labels, cv=folds, method="predict_proba")
    return pd.Series(scores[:, 1], labels.index)


def _auc_within(
    labels: pd.Series, scores: pd.Series, values: pd.Series
) -> tuple[float | None, dict[str, int]]:
    """Return the AUC over the pairs of patients who share a level, or a bin of the numbers.

    It is None unless those pairs take in five patients of each class. With it comes the size
    of what it rests on: the groups that have both classes, their patients and their positives.
    """
    if not isinstance(values.dtype, pd.CategoricalDtype):
        values = _binned(values)
    tested = scores.notna() & (values != MISSING)
    areas, pairs, paired = [], [], np.zeros(2, int)
    for _, own in labels[tested].groupby(values[tested], observed=True):
        if own.nunique() == 2:
            areas.append(auc(own, scores[own.index]).value)
            pairs.append(own.value_counts().prod())
            paired += np.bincount(own.to_numpy(int))
    size = {"n": int(paired.sum()), "positives": int(paired[1]), "groups": len(areas)}
    return (float(np.average(areas, weights=pairs)) if paired.min() >= FOLDS else None), size
