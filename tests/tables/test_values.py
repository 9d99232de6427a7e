import datetime
import math

import pandas as pd
import pytest

from mmrnet.errors import TableError
from mmrnet.stats import levels_of, measurements
from mmrnet.tables import parse_dates, parse_numbers
from mmrnet.tables.cohorts.inclusion_criteria import Condition


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["1.234", "−2", "1e-3", ".5", "NA", "45 %"], [1.234, -2, 0.001, 0.5, math.nan, 0.45]),
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "2,345.5"], [1234, 2345.5]),
        (["1.234", "2.345,5", "1\xa0234,5"], [1234, 2345.5, 1234.5]),
        (["0,625", "1'000"], [0.625, 1000]),
    ],
)
def test_numbers_in_several_spellings(cells, numbers):
    assert parse_numbers(cells).tolist() == pytest.approx(numbers, nan_ok=True)


@pytest.mark.parametrize("cell", ["5 mm", "<", "<<1", "inf", "1e999", "1_000", "%", "1,2,3"])
def test_text_is_not_a_number(cell):
    with pytest.raises(TableError, match=r"row 2: .* is not a number"):
        parse_numbers(["1", cell])


def test_a_comma_before_three_digits_is_ambiguous():
    with pytest.raises(TableError, match="'1,234' is ambiguous"):
        parse_numbers(["1,234", "7"])


@pytest.mark.parametrize(
    "cell",
    [
        "2021-03-25",
        "2021/3/25",
        "20210325",
        "2021年3月25日",
        "2021-03-25T23:10:00+08:00",
        "25.03.2021",
        "3/25/21 9:05 PM",
        "25-Mar-21",
        "25MAR2021",
        "Thursday, March 25th, 2021",
    ],
)
def test_dates_in_several_spellings(cell):
    assert parse_dates([cell, ""]).tolist() == [datetime.date(2021, 3, 25), None]


def test_the_column_settles_the_order_of_day_and_month():
    assert parse_dates(["03/04/2021", "13/04/2021"]).iloc[0] == datetime.date(2021, 4, 3)
    assert parse_dates(["03/04/2021", "04/13/2021"]).iloc[0] == datetime.date(2021, 3, 4)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["03/04/2021", "2021-05-20"], "row 1: '03/04/2021' is ambiguous"),
        (["13/04/2021", "04/13/2021"], "row 2: .*opposite order"),
        (["2021-02-30"], "not a date"),
        (["March 2021"], "not a date"),
        (["2021"], "not a date"),
    ],
)
def test_dates_are_never_guessed(cells, message):
    with pytest.raises(TableError, match=message):
        parse_dates(cells)


LABORATORY = pd.Series(["<0.5", "0.5", "3.1", "12", "100", "> 100", "≥100", ""], name="CEA")


def test_values_beyond_an_assays_range_are_numbers_on_their_side_of_the_limit():
    numbers = measurements(LABORATORY)
    assert numbers[:-1].tolist() == pytest.approx([0.5, 0.5, 3.1, 12, 100, 100, 100])
    assert numbers[0] < numbers[1]
    assert numbers[4] == numbers[6] < numbers[5]
    assert parse_numbers(["<0,5", "1,250"]).tolist() == pytest.approx([0.5, 1.25])
    with pytest.raises(TableError, match="is not a number"):
        parse_numbers(["<0.01"], limits=False)


@pytest.mark.parametrize(
    ("condition", "rows"),
    [
        ("CEA<0.5", [0]),
        ("CEA<=5", [0, 1, 2]),
        ("CEA>0", [0, 1, 2, 3, 4, 5, 6]),
        ("CEA>100", [5]),
        ("CEA<200", [0, 1, 2, 3, 4]),
        ("CEA=0.5", [1]),
        ("CEA=<0.5", [0]),
    ],
)
def test_a_limit_meets_a_condition_only_if_all_that_it_can_mean_does(condition, rows):
    assert LABORATORY.index[Condition.parse(condition).holds(LABORATORY)].tolist() == rows


def test_a_limit_that_straddles_a_bound_is_not_put_on_either_side():
    assert "may or may not" in Condition.parse("CEA<200").rejections(LABORATORY)[5].reason
    assert levels_of(LABORATORY, [5]).tolist()[:7] == ["≤ 5"] * 3 + ["> 5"] * 4
    assert levels_of(LABORATORY, [200]).tolist() == ["≤ 200"] * 5 + ["(missing)"] * 3
