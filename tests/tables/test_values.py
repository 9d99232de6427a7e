import datetime
import math

import pytest

from mmrnet.errors import TableError
from mmrnet.tables import parse_dates, parse_numbers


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


@pytest.mark.parametrize("cell", ["5 mm", "<0.01", "inf", "1e999", "1_000", "%", "1,2,3"])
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
