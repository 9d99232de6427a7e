"""ClassicMIL, CLAM, TOAD and KAT, in miniature. `benchmarks/baselines.py` has the full size."""

import numpy as np
import pandas as pd
import pytest
import torch
from feature_writer import clam, grid
from sklearn.metrics import roc_auc_score

import mmrnet
from mmrnet.errors import RecipeError
from mmrnet.model.bag_head import rows_at
from mmrnet.model.cases import Bag, places_of
from mmrnet.model.encoder import save_weights
from mmrnet.model.head_factory import load_head, new_head
from mmrnet.training.batches import BagBatches, size_matched
from mmrnet.training.device import seeded
from mmrnet.training.trainer import fit
from wsi_bridge.mil.kat import anchor_ranks

WIDTH = 8
TINY = {
    "head.hidden": [16],
    "training.epochs": 8,
    "training.images_per_bag": 32,
    "training.images_per_patient": 32,
    "training.batch_size": 320,
    "training.learning_rate": 0.01,
    "training.mixed_precision": False,
}
baselines = pytest.mark.parametrize("name", ["classic-mil", "clam", "toad", "kat"])


def bags_of(counts, planted=0):
    """Return each bag's features and places. Every tenth tile of a `planted` bag is moved."""
    rng, bags = np.random.default_rng(0), []
    for count, is_planted in np.broadcast(counts, planted):
        features = rng.standard_normal((count, WIDTH), np.float32)
        features[::10, :4] += 3 * is_planted
        bags.append((features, np.column_stack([grid(count, 256), np.ones(count)])))
    return bags


def untrained(name):
    with seeded(0):
        return new_head(mmrnet.load_recipe(f"slide-{name}", TINY), WIDTH).eval()


def scores_of(head, features, places):
    return head.scores(features, [Bag(images=features, positions=places[:, :2])])


def trained(name, bags, labels, folder):
    """Train on the first 50 patients, and correct for size on the next 20."""
    head, some = untrained(name), np.arange(50)
    config = mmrnet.load_recipe(f"slide-{name}", TINY).training
    head.standardise(np.concatenate([features for features, _ in bags[:50]]))
    head.limit_size(np.array([len(features) for features, _ in bags[:50]]), labels[:50])
    draw = size_matched(bags.__getitem__, some, labels, int(head.size))
    batches = BagBatches(draw, some, labels, config, seed=0)
    fit(
        head,
        batches,
        lambda outputs, labels: head.losses(outputs, labels).mean(),
        config,
        held_out=batches,
        seed=0,
        checkpoint=folder / "checkpoint",
        device=torch.device("cpu"),
        on_step=lambda step: None,
    )
    head.fit_scale(bags[50:70])
    return head


@baselines
def test_a_signal_in_a_tenth_of_the_tiles_is_found_and_those_tiles_score_highest(name, tmp_path):
    labels, recipe = np.arange(90) % 2, mmrnet.load_recipe(f"slide-{name}", TINY)
    bags = bags_of(30, labels)
    head = trained(name, bags, labels, tmp_path)
    scores = np.array([scores_of(head, *bag) for bag in bags[70:]])
    assert roc_auc_score(labels[70:], scores[:, 0]) > 0.9
    assert roc_auc_score(np.tile(np.arange(30) % 10 == 0, 10), scores[1::2, 1:].ravel()) > 0.8
    save_weights(head, tmp_path / "head")
    assert scores_of(load_head(recipe, tmp_path / "head"), *bags[70]) == scores[0].tolist()


@baselines
def test_noise_scores_a_half_though_the_count_gives_the_label_away(name, tmp_path):
    labels, rng = np.arange(300) % 2, np.random.default_rng(0)
    counts = np.where(labels, rng.integers(10, 41, 300), rng.integers(3, 11, 300))
    bags = bags_of(counts)
    head = trained(name, bags, labels, tmp_path)
    scores = [head.bag_score(*bag) for bag in bags[70:]]
    assert roc_auc_score(labels[70:], scores) == pytest.approx(0.5, abs=0.1)


def test_a_head_that_favours_large_bags_is_corrected_within_the_size_of_a_sub_bag():
    labels = np.arange(300) % 2
    bags, head = bags_of(np.where(labels, 12, 3)), untrained("classic-mil")
    with torch.no_grad():  # Its logit is now a sum over the top tiles, plus 1 for each.
        head.recurrence.bias.fill_(1)
        head.score.weight.fill_(1 / 16)

    def area():
        return roc_auc_score(labels, [head.bag_score(*bag) for bag in bags])

    head.quantiles *= 10
    assert area() > 0.99
    head.fit_scale(bags[:100])
    assert area() == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize(
    ("few", "logit_of"),
    [
        (2, lambda noise, size: (2 * noise).exp()),
        (2, lambda noise, size: (9 * noise - 5).tanh()),
        (np.arange(400) % 9 + 2, lambda noise, size: (noise + size).tanh()),
    ],
    ids=["skewed", "two peaks", "saturating with size"],
)
def test_the_shape_of_the_logits_does_not_set_small_bags_apart(few, logit_of):
    labels = np.arange(400) % 2
    counts, head = np.where(labels, 60, few), untrained("toad")
    head.read = lambda features, places, present: logit_of(
        features[..., :1].sum(dim=1) / features.shape[1] ** 0.5, features.shape[1]
    )
    bags = bags_of(counts)
    head.limit_size(counts, labels)
    head.fit_scale(bags[:40])
    scores = np.array([head.bag_score(*bag) for bag in bags])
    smallest = (counts == 2) | (labels == 1)
    for some in (slice(None), smallest):
        assert roc_auc_score(labels[some], scores[some]) == pytest.approx(0.5, abs=0.1)


def test_sub_bags_shrink_if_few_held_out_patients_can_fill_one():
    head = untrained("toad")
    head.fit_scale(bags_of([3, 5, 5, 6, 40]))
    assert head.size == 5


def test_both_classes_train_on_the_same_sizes_and_on_no_tile_twice():
    labels, rng = np.array([0, 0, 1, 1]), np.random.default_rng(0)
    draw = size_matched(bags_of([2, 9, 5, 40]).__getitem__, np.arange(4), labels, 8)
    for patients in ([0, 1], [2, 3]):
        drawn = [draw(patient, 10, rng) for patient in patients * 200]
        sizes = [len(np.unique(rows[rows[:, -1] > 0], axis=0)) for rows in drawn]
        assert np.bincount(sizes) / 400 == pytest.approx(
            [0, 0, 0.5, 0, 0, 0.25, 0, 0, 0.25], abs=0.06
        )


@baselines
def test_padding_changes_nothing(name):
    head, counts = untrained(name), [1, 5, 20, 40]
    rows = [rows_at(*bag, np.arange(len(bag[0]))) for bag in bags_of(counts)]
    padded = np.stack([np.pad(own, ((0, 48 - len(own)), (0, 0))) for own in rows])
    alone = torch.cat([head(torch.tensor(own)[None]) for own in rows])
    torch.testing.assert_close(head(torch.tensor(padded)), alone)


@baselines
@pytest.mark.parametrize("count", [1, 50_000])
def test_any_number_of_tiles_is_read_a_few_at_a_time_even_without_coordinates(name, count):
    head, seen = untrained(name), []
    head.hidden[0].register_forward_hook(lambda _, given, __: seen.append(given[0].numel()))
    scores = scores_of(head, bags_of([count])[0][0], np.zeros((count, 2)))
    assert len(scores) == count + 1 and np.isfinite(scores).all()
    assert max(seen) <= 2100 * WIDTH


def test_the_clustering_loss_is_the_smooth_svm_loss_of_the_most_and_least_attended_tiles():
    head, (bag,) = untrained("clam"), bags_of([20])
    tiles = head.hidden[0](torch.tensor(bag[0])).relu()
    content, gate = head.branches(tiles).split(256, dim=1)
    order = head.attention(content.tanh() * gate.sigmoid())[:, 0].argsort()
    margins = head.clusters(tiles)[:, 1]
    wrong = torch.cat([margins[order[:8]], -margins[order[-8:]]])
    svm = torch.stack([torch.zeros(16), 1 + wrong]).logsumexp(dim=0).mean()
    outputs = head(torch.tensor(rows_at(*bag, np.arange(20)))[None])
    wanted = -0.7 * outputs[0, 0].sigmoid().log() + 0.3 * svm
    assert head.losses(outputs, torch.ones(1)).item() == pytest.approx(wanted.item(), abs=1e-6)


def test_anchors_keep_to_their_own_slide_and_kat_reads_positions_in_any_unit():
    features, places = bags_of([32])[0]
    two = places_of([Bag(images=features[:16], positions=grid(16, 256))] * 2)
    ranks, _ = anchor_ranks(torch.tensor(two)[None], torch.ones(1, 32, dtype=bool))
    assert sorted((ranks[0] < 16).tolist()) == [
        [False] * 16 + [True] * 16,
        [True] * 16 + [False] * 16,
    ]
    head = untrained("kat")
    places[:, :2] = np.random.default_rng(0).uniform(0, 5000, (32, 2))
    score = head.bag_score(features, places)
    assert head.bag_score(features, places * [4, 4, 1]) == pytest.approx(score, abs=1e-7)
    assert head.bag_score(features, places[::-1]) != pytest.approx(score, abs=1e-5)


def test_a_saved_model_repeats_its_test_scores_for_patients_with_several_slides(tmp_path):
    labels = np.arange(30) % 2
    for index, (features, _) in enumerate(bags_of(20 + np.arange(60) % 7, labels.repeat(2))):
        (folder := tmp_path / str(index // 2)).mkdir(exist_ok=True)
        clam(folder / f"TCGA-AA-{index // 2:04}-01Z-00-DX{index % 2 + 1}.h5", features)
    table = pd.DataFrame({"patient_id": range(30), "path": range(30), "label": labels})
    table.to_csv(tmp_path / "cohort.csv", index=False)
    settings = TINY | {"split.folds": 2, "training.epochs": 2}
    mmrnet.train(tmp_path / "cohort.csv", tmp_path / "run", recipe="slide-kat", settings=settings)
    model, tested = (
        mmrnet.load_model(tmp_path / "run"),
        pd.read_csv(tmp_path / "run/predictions.csv"),
    )
    results = [model.predict(tmp_path / str(one))[0] for one in tested["patient_id"]]
    assert [one.probability for one in results] == pytest.approx(tested["probability"], abs=1e-5)
    assert "kernel attention transformer" in (tmp_path / "run/report.html").read_text("utf-8")


def test_a_baseline_needs_a_frozen_network():
    with pytest.raises(RecipeError, match=r"clam needs network\.frozen=true"):
        mmrnet.load_recipe("slide-clam", {"network.frozen": False})
