"""Reading the value of one parameter: `5us`, `x10`, `+5us`, `5us ± 2%` or `unlimited`."""

import math
import re
from collections.abc import Callable, Sequence

from simspt.support.errors import InputError, suggestion
from simspt.support.units import (
    RefusedValueError,
    bounded_time,
    parse_rate,
    parse_share,
    parse_size,
    parse_time,
    split,
)

Parser = Callable[[object], float]

TIMES = ("x", "X", "×", "*")
_UNLIMITED = ("unlimited", "inf", "infinite", "infinity")
_PLUS_MINUS = re.compile(r"±|\+/?-")
_LARGEST_FACTOR = 1e15
LEAST_RATE, _GREATEST_RATE = 1e-3, 1e30
_LARGEST_COUNT = 2**31 - 1


def factor_in(value: object) -> float | None:
    """The 10 of `x10`, or None for a value of another form."""
    text = str(value).strip()
    if not text.startswith(TIMES):
        return None
    try:
        factor = float(text[1:])
    except ValueError:
        factor = math.nan
    if not 0 <= factor < math.inf:
        raise InputError(f"{text!r} is no factor. Write it as in x10 or x0.5.")
    if factor and not 1 / _LARGEST_FACTOR <= factor <= _LARGEST_FACTOR:
        raise RefusedValueError(f"{text} is beyond the limits of a factor, x1e-15 and x1e15.")
    return factor


def updated(current: float, value: object, parse: Parser) -> float:
    """`current` once `value` has multiplied it, been added to it or replaced it."""
    if (factor := factor_in(value)) is not None:
        return current * factor if factor else 0.0
    return parse(value) + (current if is_increment(value) else 0.0)


def is_increment(value: object) -> bool:
    return str(value).lstrip().startswith("+")


def with_error(value: object, parse: Parser) -> tuple[object, float]:
    """Split `5us ± 2%` or `5us ± 0.1us` into the value and its standard error."""
    text, *error = _PLUS_MINUS.split(str(value), maxsplit=1)
    if not error:
        return value, 0.0
    if error[0].strip().endswith("%"):
        amount = abs(parse(text) * parse_share(error[0]))
    else:
        amount = parse(error[0])
    if _is_unlimited(text) or not math.isfinite(amount):
        raise InputError(f"what is unlimited has no standard error. Take it out of {value}.")
    return text, amount


def duration(value: object) -> float:
    ns = 0.0 if str(value).strip() in ("0", "0.0") else parse_time(value)
    if ns < 0:
        raise InputError(f"a time cannot be negative, as {value} is. To lower it, write x0.5.")
    return ns


def time(current: float, value: object, parse: Parser = duration) -> float:
    return bounded_time(updated(current, value, parse), value)


def rate(value: object) -> float:
    return math.inf if _is_unlimited(value) else bounded_rate(parse_rate(value), value)


def bounded_rate(bytes_per_s: float, value: object) -> float:
    """`bytes_per_s`, which `value` stands for or leads to, if it lies in the range of rates."""
    if not LEAST_RATE <= bytes_per_s <= _GREATEST_RATE:
        raise RefusedValueError(
            f"a bandwidth must be above zero, from 0.001 B/s to 1e30 B/s or unlimited, and "
            f"{value} gives {bytes_per_s:g} B/s."
        )
    return bytes_per_s


def size(value: object) -> float:
    count = math.inf if _is_unlimited(value) else parse_size(value)
    if count < 0:
        raise InputError(f"a size cannot be negative, as {value} is.")
    return count


def number(value: object) -> float:
    amount, unit = split(value, "2 or x2")
    if unit:
        raise InputError(f"{str(value)!r} must be a plain number, as in 2 or x2.")
    return amount


def speed(current: float, value: object) -> float:
    result = updated(current, value, number)
    if not 1e-9 <= result <= 1e15:
        raise InputError(
            f"{value} is no possible factor: the limits are 1e-9 and 1e15. "
            "Write 2 for twice, or 0.5 for half."
        )
    return result


def count(current: int | None, value: object) -> int:
    if current is None and (is_increment(value) or factor_in(value) is not None):
        raise InputError(f"it has no value yet that {value} could change. Give a number.")
    result = updated(current or 0, value, number)
    if not 1 <= result <= _LARGEST_COUNT or result != int(result):
        raise InputError(
            f"it must be a whole number from 1 to {_LARGEST_COUNT:,}, and {value} gives {result:g}."
        )
    return int(result)


def word(value: object) -> str:
    return re.sub(r"[_ ]", "-", str(value).strip().lower())


def choice(value: object, choices: Sequence[str]) -> str:
    if word(value) not in choices:
        raise InputError(f"{str(value)!r} is not known. {suggestion(word(value), choices)}")
    return word(value)


def _is_unlimited(value: object) -> bool:
    return str(value).strip().lower() in _UNLIMITED
