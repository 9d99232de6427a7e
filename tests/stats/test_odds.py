import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from mmrnet.stats.odds import odds_ratios


def test_a_two_by_two_table_gives_the_cross_product_and_woolfs_interval():
    cells = [12, 8, 5, 25]
    (ratio,) = odds_ratios(
        np.repeat([1, 0, 1, 0], cells), np.repeat([1.0, 1, 0, 0], cells)[:, None]
    )
    reach = 1.959964 * np.sqrt(sum(1 / cell for cell in cells))
    assert (ratio.low, ratio.value, ratio.high) == pytest.approx(7.5 * np.exp([-reach, 0, reach]))


def test_a_category_of_one_class_has_no_ratio_and_the_other_facts_keep_theirs():
    rng = np.random.default_rng(0)
    values = np.column_stack([rng.normal(6, 1, 200), rng.random(200) < 0.5, np.arange(200) < 9])
    labels = (rng.logistic(size=200) < values[:, 0] - 6) & (values[:, 2] == 0)
    *finite, rare = odds_ratios(labels.astype(int), values)
    peer = LogisticRegression(C=np.inf, tol=1e-10).fit(values[9:, :2], labels[9:])
    assert [one.value for one in finite] == pytest.approx(np.exp(peer.coef_[0]), rel=1e-4)
    assert (rare.problem, rare.value, rare.p) == ("separation", None, None)


def test_complete_separation_is_told_from_a_repeated_fact():
    values = np.arange(8.0)[:, None]
    assert odds_ratios([0] * 4 + [1] * 4, values)[0].problem == "separation"
    repeated = odds_ratios([0, 1, 0, 0, 1, 0, 1, 1], np.hstack([values, 2 * values]))
    assert [one.problem for one in repeated] == ["collinear"] * 2
