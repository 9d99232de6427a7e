import datetime
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from mmrnet.errors import TableError
from mmrnet.tables import Classes, Patient, SplitConfig, plan_splits

START = datetime.date(2020, 1, 1)
MIDDLE = START + datetime.timedelta(days=70)


def people(negatives, positives, *, sites="ABCD", seed=0):
    rng = np.random.default_rng(seed)
    return [
        Patient(
            id=str(number),
            label=int(number < positives),
            site=sites[rng.integers(len(sites))],
            date=START + datetime.timedelta(days=int(rng.integers(100))),
        )
        for number in range(negatives + positives)
    ]


def plan(patients, seed=0, **settings):
    return plan_splits(
        patients, SplitConfig(**settings), seed=seed, classes=Classes("pMMR", "dMMR")
    )


def counts(patients, indices):
    return np.bincount([patients[index].label for index in indices], minlength=2).tolist()


def ids_in(splits, patients):
    return [
        [patients[index].id for index in part]
        for fit in (splits.final, *splits.outer)
        for fold in fit.folds
        for part in (fold.fit, fold.held_out, *fit.test.values())
    ]


@pytest.mark.parametrize("seed", range(60))
def test_no_patient_is_on_both_sides_and_row_order_is_irrelevant(seed):
    rng = np.random.default_rng(seed)
    patients = people(rng.integers(60, 150), rng.integers(45, 60), sites="ABCDEFG", seed=seed)
    outer_folds = [None, 3, 5][seed % 3]
    settings = {
        "folds": int(rng.integers(1, 6)),
        "outer_folds": outer_folds,
        "group_by_site": bool(outer_folds and rng.integers(2)),
        "test_from": [None, MIDDLE][rng.integers(2)],
        "external_sites": [[], "A"][rng.integers(2)],
    }
    splits = plan(patients, seed, **settings)

    development = sorted([*splits.final.folds[0].fit, *splits.final.folds[0].held_out])
    for fit, whole in [(splits.final, range(len(patients)))] + [
        (fit, development) for fit in splits.outer
    ]:
        tested = [index for part in fit.test.values() for index in part]
        held_out = [index for fold in fit.folds for index in fold.held_out]
        assert tested or (outer_folds and fit is splits.final)
        assert len(fit.folds) == settings["folds"]
        assert len(set(held_out)) == len(held_out)
        assert min(counts(patients, held_out)) >= 3
        if settings["folds"] > 1:
            assert sorted(held_out + tested) == list(whole)
        for fold in fit.folds:
            assert sorted([*fold.fit, *fold.held_out, *tested]) == list(whole)
            assert min(counts(patients, fold.fit)) >= 2
            assert min(counts(patients, fold.held_out)) >= 1

    parts = [fit.test["cross-validation"] for fit in splits.outer]
    assert len(parts) == (outer_folds or 0)
    if parts:
        assert sorted(np.concatenate(parts)) == development
    if settings["group_by_site"]:
        sites = [site for part in parts for site in {patients[index].site for index in part}]
        assert len(sites) == len(set(sites))

    shuffled = [patients[index] for index in rng.permutation(len(patients))]
    assert ids_in(plan(shuffled, seed, **settings), shuffled) == ids_in(splits, patients)


def test_the_default_split_is_stratified_and_seeded():
    patients = people(100, 25)
    splits = plan(patients)
    assert counts(patients, splits.final.test["test"]) == [20, 5]
    assert counts(patients, splits.final.folds[0].held_out) == [16, 4]
    assert "development (n = 100) and test (n = 25)" in splits.description
    assert set(plan(patients, 1).final.test["test"]) != set(splits.final.test["test"])


def test_late_patients_are_internal_and_another_site_is_external():
    patients = people(80, 40)
    test = plan(patients, test_from=str(MIDDLE), external_sites="b").final.test
    assert {name: {patients[index].id for index in part} for name, part in test.items()} == {
        "external": {one.id for one in patients if one.site == "B"},
        "internal": {one.id for one in patients if one.site != "B" and one.date >= MIDDLE},
    }


def test_the_tables_split_is_followed():
    patients = [replace(one, split="train") for one in people(10, 10)]
    assert plan(patients).final.test == {}
    patients[3] = replace(patients[3], split="bern")
    assert {name: list(part) for name, part in plan(patients).final.test.items()} == {"bern": [3]}
    with pytest.raises(TableError, match=r"'split' column and split\.external_sites"):
        plan(patients, external_sites="A")
    with pytest.raises(TableError, match="but not 'train'"):
        plan([replace(one, split="dev") for one in patients])


@pytest.mark.parametrize("settings", [{}, {"folds": 5}, {"outer_folds": 5}])
def test_ten_patients_of_each_class_can_train(settings):
    patients = people(10, 10)
    assert min(counts(patients, plan(patients, **settings).final.folds[0].fit)) >= 5


def test_too_few_of_a_class_says_how_many_are_needed():
    with pytest.raises(TableError, match=r"Too few dMMR patients: the cohort has 5.*at least 6"):
        plan(people(50, 5))
    assert len(plan(people(6, 6)).final.test["test"]) == 2


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"date": None}, {"test_from": MIDDLE}, "date, and there is none for '0'"),
        ({"site": ""}, {"external_sites": "A"}, "site, and there is none for '0'"),
        ({"split": "train"}, {}, "each patient's split"),
        ({}, {"external_sites": "Z"}, "No patient is from 'Z'.*'A'"),
        ({}, {"external_sites": list("ABCD")}, "Too few"),
        ({}, {"test_from": "2030-01-01"}, "dates run from 2020"),
        ({}, {"outer_folds": 5, "group_by_site": True}, "has 4 sites"),
        ({}, {"folds": 25}, "lower split.folds"),
    ],
)
def test_a_split_that_cannot_be_made_is_explained(change, settings, message):
    first, *rest = people(40, 20)
    with pytest.raises(TableError, match=message):
        plan([replace(first, **change), *rest], **settings)


@pytest.mark.parametrize(
    "settings", [{"fold": 2}, {"folds": 0}, {"group_by_site": True}, {"test_from": 20200101}]
)
def test_wrong_settings_are_refused(settings):
    with pytest.raises(ValidationError):
        SplitConfig(**settings)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("settings", [{}, {"outer_folds": 3}, {"external_sites": ["A"]}])
def test_patients_who_trained_the_tumour_finder_are_never_tested(seed, settings):
    patients = people(60, 40, seed=seed)
    barred = set(np.random.default_rng(seed).choice(100, 50, replace=False).tolist())
    found = plan_splits(patients, SplitConfig(**settings), seed=seed, untestable=barred)
    tested = [n for fit in (found.final, *found.outer) for part in fit.test.values() for n in part]
    assert barred.isdisjoint(tested)
    external = {n for n, patient in enumerate(patients) if patient.site == "A"}
    expected = {"outer_folds": 50, "external_sites": len(external - barred)}
    assert len(tested) == expected.get(next(iter(settings), None), 20)
