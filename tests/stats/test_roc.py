import json
from dataclasses import astuple

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest
from sklearn.metrics import roc_auc_score, roc_curve

from mmrnet.stats import Confusion, auc, confusion, wilson, youden_threshold


def proc_cases(real_data):
    reference = json.loads((real_data / "statistics" / "expected.json").read_text())
    for task in (reference["hinata_tcga"], reference["hinata_tcga_msi"]):
        table = pd.read_csv(real_data / "statistics" / task["file"])
        cases = [(table, score, expected) for score, expected in task["scores"].items()]
        for score, levels in task["by_gender"].items():
            cases += [
                (table[table.gender == sex], score, levels[sex]) for sex in ("female", "male")
            ]
        for rows, score, expected in cases:
            rows = rows.dropna(subset=score)
            yield rows[task["label"]], rows[score], expected


def test_figures_match_proc(real_data):
    cases = list(proc_cases(real_data))
    assert len(cases) >= 9
    for labels, scores, expected in cases:
        assert astuple(auc(labels, scores))[:4] == pytest.approx(
            (expected["auc"], expected["var_delong"], *expected["ci95_delong"]), abs=1e-9
        )
        best = min(expected["youden"], key=lambda one: one["threshold"])
        threshold = youden_threshold(labels, scores)
        assert threshold == pytest.approx(best["threshold"], abs=1e-9)
        counts = confusion(labels, scores, threshold)
        assert counts == Confusion(**{name: best[name] for name in ("tp", "fp", "tn", "fn")})
        for name in ("sensitivity", "specificity", "ppv", "npv"):
            assert astuple(counts.figures()[name]) == pytest.approx(
                (best[name]["estimate"], *best[name]["wilson"]), abs=1e-9
            )


@pytest.mark.parametrize("seed", range(5))
def test_tied_scores_match_the_definitions(seed):
    labels = np.arange(60) % 3 == 0
    scores = np.round(np.random.default_rng(seed).normal(labels) * 2)
    wins = (np.sign(scores[labels][:, None] - scores[~labels]) + 1) / 2
    area = auc(labels, scores)
    assert area.value == pytest.approx(roc_auc_score(labels, scores))
    assert area.variance == pytest.approx(
        wins.mean(1).var(ddof=1) / 20 + wins.mean(0).var(ddof=1) / 40
    )
    called = scores >= youden_threshold(labels, scores)
    fpr, tpr, _ = roc_curve(labels, scores)
    assert called[labels].mean() - called[~labels].mean() == pytest.approx((tpr - fpr).max())


def test_one_patient_of_a_class_gives_no_interval():
    assert astuple(auc([0, 0, 1], [1, 3, 2]))[:4] == (0.5, None, None, None)


@pytest.mark.parametrize(
    ("labels", "scores", "threshold"),
    [
        ([0, 1, 0, 1], [1, 2, 3, 4], 1.5),
        ([0, 1], [3, 3], 3),
        ([1, 0], [1, 2], 1),
        ([0, 1], [1, np.nextafter(1, 2)], np.nextafter(1, 2)),
    ],
)
def test_youden_on_ties_and_degenerate_scores(labels, scores, threshold):
    assert youden_threshold(labels, scores) == threshold


@pytest.mark.parametrize(("count", "total"), [(0, 7), (3, 7), (7, 7), (1, 1000)])
def test_wilson_matches_scipy(count, total):
    interval = binomtest(count, total).proportion_ci(method="wilson")
    assert astuple(wilson(count, total)) == pytest.approx((count / total, *interval))


@pytest.mark.parametrize(
    ("labels", "scores"), [([1, 1], [0, 1]), ([0, 2], [0, 1]), ([0, 1], [0, np.nan]), ([0, 1], [0])]
)
def test_unusable_samples_are_refused(labels, scores):
    with pytest.raises(ValueError):
        auc(labels, scores)
