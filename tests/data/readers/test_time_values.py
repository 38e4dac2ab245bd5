"""A request's times are parsed as the reader parsed those of the training log."""

from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import jaxrec
from jaxrec.data.columns import MISSING_TIME
from jaxrec.data.readers.time_values import TimeParser
from jaxrec.errors import InputError
from jaxrec.serving.request_times import RequestTimes

SECONDS = 1_709_296_200  # 2024-03-01T12:30 UTC.
NANOSECONDS = SECONDS * 10**9


def parse_time(value, time_format=None):
    return TimeParser(time_format, NANOSECONDS).parse_rows("time", [[value]]).item()


@pytest.mark.parametrize(
    "cells, time_format",
    [
        (["1709296200", "1709296200.25"], None),
        (["5", "1709296200123"], None),  # Alone, the first cell would be seconds.
        (["1709296200123456789", "1709296200123456790"], None),
        (["5", "70.5"], "ms"),
        (["45352", "45352.52"], None),
        (["20240301", "202403021230"], None),
        (["01032024", "13032024"], None),
        (["01/03/2024 12:30", "13/03/2024"], None),
        (["01/03/2024", "03/13/2024 1:05 PM"], None),
        (["2024-01-03", "2024-13-03"], "%Y-%d-%m"),
        (["2024-03-01T12:30:00+02:00", "2024-03-02 12:30:00 UTC", "2024/03/04"], None),
    ],
)
def test_each_cell_of_a_log_parses_alone_as_in_the_log(write_file, cells, time_format):
    path = write_file("user,item,time\n" + "".join(f"u,{index},{x}\n" for index, x in enumerate(cells)))
    log = jaxrec.read(path, time_format=time_format)
    parser = RequestTimes(jaxrec.Popularity(), log).parser
    assert [parser.parse_rows("time", [[cell]]).item() for cell in cells] == log.times.tolist()
    assert parser.parse_rows("time", [cells[:1], [], cells[1:]]).tolist() == log.times.tolist()


@pytest.mark.parametrize("time_format", [None, "ms", "%m/%d/%Y", "%Y%m%d"])
def test_typed_values_and_iso_text_do_not_depend_on_the_log(time_format):
    values = [
        datetime(2024, 3, 1, 12, 30),
        datetime(2024, 3, 1, 12, 30, tzinfo=UTC),
        datetime(2024, 3, 1, 14, 30, tzinfo=timezone(timedelta(hours=2))),
        np.datetime64("2024-03-01T12:30"),
        pd.Timestamp("2024-03-01 13:30", tz="Europe/Paris"),
        "2024-03-01T12:30Z",
        " 2024-03-01 14:30:00+02:00",
    ]
    assert {parse_time(value, time_format) for value in values} == {NANOSECONDS}
    midnights = {
        parse_time(x, time_format) for x in (date(2024, 3, 1), np.datetime64("2024-03"), "2024-03-01")
    }
    assert midnights == {NANOSECONDS - 45_000 * 10**9}
    for value in (pd.Timestamp(NANOSECONDS + 1), np.datetime64(NANOSECONDS + 1, "ns")):
        assert parse_time(value, time_format) == NANOSECONDS + 1
    for value in (None, np.nan, pd.NaT, pd.NA, np.datetime64("NaT"), ""):
        assert parse_time(value, time_format) == MISSING_TIME


def test_a_log_of_dates_accepts_unix_times_in_any_unit():
    values = [
        SECONDS,
        np.float64(SECONDS),
        Decimal(SECONDS),
        str(SECONDS),
        np.int64(1000 * SECONDS),
        NANOSECONDS,
    ]
    assert {parse_time(value, "%d/%m/%Y") for value in values} == {NANOSECONDS}


@pytest.mark.parametrize(
    "value, time_format",
    [
        ("yesterday", "s"),
        ("2024-02-31", None),
        ("13/03/2024", None),  # The log does not show whether the day comes first.
        ("03/13/2024", "%d/%m/%Y"),
        (45352, None),
        (1000 * SECONDS, "s"),
        (SECONDS, "ms"),
        (np.inf, "s"),
        (True, "s"),
        (np.timedelta64(5, "s"), "s"),
        ([SECONDS], "s"),
        (datetime(1, 1, 1), None),
        (np.datetime64("3000"), None),
    ],
)
def test_invalid_values_are_named(value, time_format):
    with pytest.raises(InputError, match=r"`time` has the invalid time .* Pass a datetime") as error:
        parse_time(value, time_format)
    assert str(value)[:4] in str(error.value) or isinstance(value, datetime | np.timedelta64)
