import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp

from mmrnet.stats.drift import drift, quantile_distance

LEVELS = np.linspace(0, 1, 21)


def results(month, probabilities, **columns):
    usual = {"status": "ok", "call": "negative", "scanner": "A", "kernel": "", "phase": ""}
    return pd.DataFrame({"month": month, "probability": probabilities, **usual, **columns})


@pytest.mark.parametrize("shape", [2, 3, 8])
def test_the_distance_is_within_one_step_of_that_from_the_whole_sample(shape):
    rng = np.random.default_rng(shape)
    held_out, month = rng.beta(2, 5, 401), rng.beta(shape, 5, 90)
    exact = ks_2samp(month, held_out).statistic
    assert exact - 0.055 <= quantile_distance(month, np.quantile(held_out, LEVELS)) <= exact + 0.005


def test_tied_probabilities_are_no_difference():
    assert quantile_distance([0.3] * 50, [0.3] * 21) == 0


@pytest.mark.slow
def test_a_shifted_month_has_drifted_and_a_small_held_out_part_rarely_raises_a_false_alarm():
    rng, alarms = np.random.default_rng(0), []
    for _ in range(20):
        steady = [results(f"2024-0{month}", rng.beta(2, 5, 150)) for month in (1, 2, 3)]
        found = drift(
            pd.concat([*steady, results("2024-04", rng.beta(5, 3, 150))]),
            quantiles=np.quantile(rng.beta(2, 5, 25), LEVELS).tolist(),
            held_out=25,
            acquisition={},
        )
        alarms.append([month["scores"]["drifted"] for month in found["months"].values()])
    alarms = np.array(alarms)
    assert alarms[:, 3].all()
    assert alarms[:, :3].any(axis=1).sum() <= 2


def test_shares_scanners_and_months_without_a_study():
    march = results(
        "2024-03",
        [0.1, 0.9, 0.5, 0.99, np.nan],
        status=["ok", "ok", "ok", "out-of-domain", "refused"],
        call=["negative", "positive", *["indeterminate"] * 3],
        scanner=["A", "A", "B", "C", ""],
    )
    table = pd.concat([results("1900-01", [0.2]), results("2023-12", [0.2]), march])
    known = {"scanner": {"A": 10, "B": 30, "": 7}}
    months = drift(table, quantiles=(), held_out=0, acquisition=known)["months"]
    assert list(months) == ["1900-01", "2023-12", "2024-01", "2024-02", "2024-03"]
    assert (months["2024-01"]["studies"], months["2024-01"]["refused"]["value"]) == (0, None)
    last = months["2024-03"]
    shares = [last[name]["value"] for name in ("refused", "out_of_domain", "called_positive")]
    assert shares == [1 / 5, 1 / 4, 1 / 2]
    assert (last["scores"]["median"], last["scores"]["distance"]) == (0.5, None)
    scanners = last["acquisition"]["scanner"]
    assert (scanners["new"]["value"], scanners["shift"]) == (1 / 4, (0.25 + 0.5 + 0.25) / 2)


@pytest.mark.parametrize("scores", [[0.95], [0.95, 0.96]])
def test_a_few_studies_beyond_the_held_out_ones_have_the_exact_p_value(scores):
    held_out = np.linspace(0.1, 0.9, 25)
    quantiles = np.quantile(held_out, LEVELS)
    found = drift(results("2024-01", scores), quantiles=quantiles, held_out=25, acquisition={})
    exact = ks_2samp(scores, held_out, method="exact").pvalue
    assert found["months"]["2024-01"]["scores"]["p"] == pytest.approx(exact)
