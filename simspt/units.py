"""Quantities as people write them. Inside simspt, time is nanoseconds and size is bytes."""

import math
import re

from simspt.errors import InputError

NS_PER_S = 1e9

_TIMES = {"ps": 1e-3, "ns": 1.0, "us": 1e3, "ms": 1e6, "s": 1e9, "min": 6e10, "h": 3.6e12}
_TIME_ALIASES = {"µs": "us", "μs": "us", "nsec": "ns", "usec": "us", "msec": "ms", "sec": "s"}
_TIME_ALIASES |= {"secs": "s", "second": "s", "seconds": "s", "mins": "min", "minute": "min"}
_TIME_ALIASES |= {"minutes": "min", "hour": "h", "hours": "h"}
_PREFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_PREFIXES |= {f"{letter}i": 1024.0 ** (power + 1) for power, letter in enumerate("kmgt")}
_QUANTITY = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*([^\d\s.,].*)?", re.ASCII)
_LARGEST = 1e250  # Still finite in any unit.
_BYTES = re.compile(r"(?i:([kmgt]i?)?)(B|(?i:bytes?|bits?))")


def split(text: object, example: str) -> tuple[float, str]:
    """The number and the unit (maybe empty) in `text`; `example` shows how to write one."""
    match = _QUANTITY.fullmatch(" ".join(str(text).replace("−", "-").split()))
    if not match or abs(float(match[1])) > _LARGEST:
        raise InputError(f"Cannot read {str(text)!r}. Write a number and a unit, as in {example}.")
    return float(match[1]), match[2] or ""


def time_unit(unit: str) -> float | None:
    """Nanoseconds in `unit`, or None if it is no unit of time."""
    return _TIMES.get(_TIME_ALIASES.get(unit.lower(), unit.lower()))


def parse_time(text: object) -> float:
    """Nanoseconds in, say, `1.5 ms`."""
    number, unit = split(text, "200us")
    if not unit:
        raise InputError(f"The time {text} needs a unit: write {number:g}us or {number:g}ms.")
    if (scale := time_unit(unit)) is None:
        raise InputError(f"{str(text)!r} is not a time. Its unit must be ns, us, ms, s, min or h.")
    return number * scale


def parse_size(text: object) -> float:
    """Bytes in, say, `64KiB`. A bare number counts bytes."""
    number, unit = split(text, "64KiB")
    return number * _bytes_in(unit, text, "") if unit else number


def parse_rate(text: object) -> float:
    """Bytes a second in, say, `12.5GB/s` or `100Gbit/s`."""
    number, unit = split(text, "12.5GB/s")
    size_unit = re.fullmatch(r"(.+?) ?(?:/ ?s|ps)", unit)
    if not size_unit:
        raise InputError(
            f"{str(text)!r} is no bandwidth: write {number:g}GB/s or {number:g}Gbit/s."
        )
    return number * _bytes_in(size_unit[1], text, "/s")


def parse_share(text: object) -> float:
    """The fraction in, say, `20%`."""
    number, unit = split(text, "20%")
    if unit != "%":
        raise InputError(f"{str(text)!r} is not a percentage. Write it as in 20%.")
    return number / 100


def _bytes_in(unit: str, text: object, suffix: str) -> float:
    match = _BYTES.fullmatch(unit)
    if not match:
        prefix = unit.removesuffix("b") if unit.lower().removesuffix("b") in _PREFIXES else "M"
        raise InputError(
            f"{str(text)!r} does not say bytes or bits. "
            f"Write {prefix}B{suffix} for bytes or {prefix}bit{suffix} for bits."
        )
    bits = match[2].lower().startswith("bit")
    return _PREFIXES[(match[1] or "").lower()] / (8 if bits else 1)


def format_time(ns: float, digits: int = 3) -> str:
    """`ns` in its natural unit, spelled so that `parse_time` reads it back."""
    return _scaled(ns, {unit: _TIMES[unit] for unit in ("ns", "us", "ms", "s")}, digits)


def format_seconds(seconds: float, digits: int = 3) -> str:
    return format_time(seconds * NS_PER_S, digits)


def format_size(size: float, digits: int = 3) -> str:
    return _scaled(size, {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}, digits)


def format_rate(bytes_per_s: float, digits: int = 3) -> str:
    steps = {"B/s": 1, "kB/s": 1e3, "MB/s": 1e6, "GB/s": 1e9, "TB/s": 1e12}
    return _scaled(bytes_per_s, steps, digits)


def _scaled(value: float, steps: dict[str, float], digits: int) -> str:
    if not math.isfinite(value):
        return "unknown" if math.isnan(value) else "unlimited"
    rounded = abs(float(f"{value:.{digits}g}"))
    fitting = [unit for unit, step in steps.items() if step <= max(rounded, abs(value))]
    unit = fitting[-1] if fitting else next(iter(steps))
    number = value / steps[unit] + 0.0  # Never -0.
    whole_digits = len(str(round(abs(number))))
    return f"{number:.{max(digits, whole_digits)}g} {unit}"
