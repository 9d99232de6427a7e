import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn import metrics

from mmrnet.stats.fold_figures import against_first, fold_figures


def patients(noise, threshold):
    labels = np.arange(200) % 2
    scores = labels + noise * np.random.default_rng(noise).normal(size=200)
    folds = np.repeat(["1", "2", "3", "4", ""], 40)
    return pd.DataFrame({"fold": folds, "label": labels, "score": scores, "threshold": threshold})


def test_figures_match_scikit_learn_and_their_tests_match_a_regression():
    methods = {"own": patients(1, 0.5), "b": patients(2, 0.3), "calls nobody": patients(3, 99)}
    tests = against_first(fold_figures(methods))
    references = {
        "f1": metrics.f1_score,
        "accuracy": metrics.accuracy_score,
        "ppv": lambda *pair: metrics.precision_score(*pair, zero_division=0),
        "sensitivity": metrics.recall_score,
    }
    for name, reference in references.items():
        values = [
            reference(fold["label"], fold["score"] >= fold["threshold"])
            for own in methods.values()
            for _, fold in own[:160].groupby("fold")
        ]
        fit = sm.OLS(values, sm.add_constant(-np.repeat(np.eye(3)[:, 1:], 4, axis=0))).fit()
        ours = tests[tests["figure"] == name]
        assert ours["second"].tolist() == ["b", "calls nobody"]
        wanted = np.column_stack([fit.params, fit.conf_int(), fit.pvalues])[1:]
        np.testing.assert_allclose(ours[["difference", "low", "high", "p"]], wanted, atol=1e-12)
        assert ours["anova_p"].tolist() == pytest.approx([fit.f_pvalue] * 2)


def test_a_figure_that_never_varies_has_means_and_no_test():
    tests = against_first(fold_figures({"a": patients(0, 0.5), "b": patients(0, 0.5)}))
    assert (tests["first_mean"] == 1).all() and "p" not in tests
