import math
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from simspt.support import units
from simspt.support.errors import InputError
from simspt.support.units import parse_rate, parse_share, parse_size, parse_time


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (parse_time, "200us", 2e5),
        (parse_time, " 1.5\N{NO-BREAK SPACE}ms ", 1.5e6),
        (parse_time, "2\N{MICRO SIGN}s", 2e3),
        (parse_time, "2\N{GREEK SMALL LETTER MU}s", 2e3),
        (parse_time, "1e-3 S", 1e6),
        (parse_time, "2 minutes", 1.2e11),
        (parse_size, "64KiB", 65536),
        (parse_size, "1.5 MB", 1.5e6),
        (parse_size, "16 bits", 2),
        (parse_size, 12, 12),
        (parse_rate, "12.5GB/s", 12.5e9),
        (parse_rate, "100Gbit/s", 12.5e9),
        (parse_rate, "1 MiB / s", 2**20),
        (parse_share, "−20 %", -0.2),
    ],
)
def test_quantities_are_read_as_people_write_them(parse, text, value):
    assert parse(text) == pytest.approx(value)


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        (parse_time, "200", "write 200us or 200ms"),
        (parse_time, "5m", "ambiguous: write 5min or 5ms"),
        (parse_time, "1:30", "ambiguous: write 1h30min for hours and minutes, or 1min30s"),
        (parse_time, "5m 30us", "not a time"),
        (parse_time, "1h30", "not a time"),
        (parse_time, "1h 2h", "not a time"),
        (parse_time, "15min 2h", "from the largest down"),
        (parse_time, "1h 1,5min", "not a time"),
        (parse_time, "1:75:00", "not a time"),
        (parse_time, "1:02:03:04", "not a time"),
        (parse_time, "3-5", "not a time"),
        (parse_time, "-1 day, 23:00:00", "not a time"),
        (parse_time, "P1M", "Cannot read"),
        (parse_time, "PT", "Cannot read"),
        (parse_time, "1e200s", "the limit of 31 years"),
        (parse_time, "9" * 400 + ":00:00", "the limit of 31 years"),
        (parse_time, "1,5ms", "Cannot read"),
        (parse_time, "nan ms", "Cannot read"),
        (parse_time, "1e308h", "Cannot read"),
        (parse_size, "64K", "Write KB for bytes or Kbit for bits"),
        (parse_rate, "100Gb/s", "Write GB/s for bytes or Gbit/s for bits"),
        (parse_rate, "100Gbps", "bytes or bits"),
        (parse_rate, "10GB", "no bandwidth"),
        (parse_share, "0.2", "not a percentage"),
    ],
)
def test_nothing_is_guessed(parse, text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    {
        "2h 15min": 8100,
        "2 hours and 15 minutes": 8100,
        "1 hr, 5 mins": 3900,
        "1h30m": 5400,
        "1m30.5s": 90.5,
        "1d 2h": 93600,
        "1s 500ms": 1.5,
        "-1min30s": -90,
        "1:30:00": 5400,
        "+36:00:00": 129600,
        "0:00:01.5": 1.5,
        "1:30.25": 90.25,
        "1:30 min": 90,
        "1:30 h": 5400,
        "1-12:00:00": 129600,
        "1-12:30": 131400,
        "PT1H30M": 5400,
        "P2D": 172800,
        "3 milliseconds": 0.003,
    }.items(),
)
def test_times_in_several_units(text, seconds):
    assert parse_time(text) == pytest.approx(seconds * 1e9)


def test_times_as_python_and_pandas_print_them():
    for us in (10 ** np.random.default_rng(0).uniform(0, 13, 200)).astype(int).tolist():
        time = timedelta(microseconds=us)
        for text in (str(time), str(pd.Timedelta(time)), pd.Timedelta(time).isoformat()):
            assert parse_time(text) == pytest.approx(us * 1e3, rel=1e-12)


def test_what_is_printed_can_be_read_back():
    pairs = [
        (units.format_time, parse_time),
        (units.format_size, parse_size),
        (units.format_rate, parse_rate),
    ]
    for value in 10 ** np.random.default_rng(0).uniform(-3, 16, 300):
        for show, parse in pairs:
            assert parse(show(value)) == pytest.approx(value, rel=0.005)


def test_times_are_printed_in_their_natural_unit():
    times = [-0.0, 999.7, -1500, 1234e9, math.inf, math.nan]
    expected = ["0 ns", "1 us", "-1.5 us", "1234 s", "unlimited", "unknown"]
    assert [units.format_time(time) for time in times] == expected
