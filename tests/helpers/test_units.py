import math

import numpy as np
import pytest

from simspt import units
from simspt.errors import InputError
from simspt.units import parse_rate, parse_share, parse_size, parse_time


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
        (parse_time, "5m", "not a time"),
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
