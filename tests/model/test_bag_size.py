"""The number of a patient's images must not act as evidence."""

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from mmrnet.model.head import Head
from mmrnet.model.recipe import HeadConfig
from mmrnet.training.device import seeded


def noise_aucs(pooling, labels, counts):
    """Score bags of noise with a head whose attention favours high scores, the worst case.

    Returns the AUC before and after the head has seen the bags of other, held-out patients.
    """
    rng = np.random.default_rng(0)
    with seeded(0):
        head = Head(HeadConfig(pooling=pooling), 1)
    bags = [np.repeat(rng.normal(size=(n, 1)), 2, axis=1) for n in np.tile(counts, 10)]
    weights = [np.exp(rng.random(len(bag))) for bag in bags]

    def area():
        scores = [head.saved().view_score(*pair) for pair in zip(bags, weights, strict=True)]
        return roc_auc_score(np.tile(labels, 10), scores)

    before = area()
    head.fit_bag_size_correction(
        [np.repeat(rng.normal(size=(n, 1)), 2, axis=1) for n in counts[::5]], rng
    )
    return before, area()


@pytest.mark.parametrize("pooling", ["mean", "weighted", "top-k", "attention"])
def test_noise_scores_a_half_though_the_count_gives_the_label_away(pooling):
    rng = np.random.default_rng(1)
    labels = np.arange(230) % 6 == 0
    counts = np.where(labels, rng.integers(8, 21, 230), rng.integers(1, 13, 230))
    before, after = noise_aucs(pooling, labels, counts)
    assert roc_auc_score(labels, counts) > 0.85
    assert after == pytest.approx(0.5, abs=0.05)
    assert (before > 0.6) == (pooling in ("top-k", "attention"))


@pytest.mark.parametrize("pooling", ["mean", "weighted", "top-k", "attention"])
def test_noise_scores_a_half_with_the_real_tile_counts(real_data, pooling):
    from mmrnet.tables import read_cohort

    patients = read_cohort(real_data / "tiles/msi-colorectal/cohort.csv").patients
    counts = np.array([len(list(one.rows[0].path.iterdir())) for one in patients])
    _, after = noise_aucs(pooling, [one.label for one in patients], counts)
    print(pooling, after)
    assert after == pytest.approx(0.5, abs=0.05)
