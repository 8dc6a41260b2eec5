"""Putting names and numbers into sentences."""

import math
import re
from collections.abc import Sequence

_INNERMOST_TEMPLATE = re.compile(r"<[^<>]*>")
_NOTES = re.compile(r" \[(?:with|clone) .*\]|\[abi:\w+\]")
_RESULT_TYPE = re.compile(r"^[\w:]+[*&]* (?=[\w:*& ]+::~?\w+$)")
_CLASS_OF_CALLER = re.compile(r"^\w+::(?=\w+:\w)")
_ARGUMENTS = re.compile(r"(?<=[\w>)\]])(?<!operator)\((?:[^()]|\([^()]*\))*\)(?: const)?")
_OUTER_SCOPE = re.compile(r"^(?:\w+|\(anonymous namespace\))::(?=.*::)")
_LEAST_USEFUL_FIRST = (
    _NOTES,
    _ARGUMENTS,
    _INNERMOST_TEMPLATE,
    _RESULT_TYPE,
    _OUTER_SCOPE,
    _CLASS_OF_CALLER,
)


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that it cannot drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(name: str, width: int) -> str:
    """Fit a C++ name: drop its arguments, templates and outer scopes, and lastly its middle."""
    for pattern in _LEAST_USEFUL_FIRST:
        while len(name) > width and pattern.search(name):
            name = pattern.sub("", name)
    if len(name) <= width:
        return name
    head = (width - 1) // 3
    return f"{name[:head]}…{name[len(name) + head + 1 - width :]}"


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """`1 rank`, `1,024 ranks`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def percent(part: float, whole: float = 1.0) -> str:
    return f"{round(part / whole, 3) + 0.0:.1%}" if whole and math.isfinite(part / whole) else "-"


def signed_percent(change: float, whole: float) -> str:
    text = percent(change, whole)
    return text if text.startswith(("-", "0.0%")) else f"+{text}"


def listed(items: Sequence[str], most: int = 4) -> str:
    """`a, b and c`, or `a, b, c and 5 more`."""
    if len(items) > most:
        items = [*items[: most - 1], f"{len(items) - most + 1:,} more"]
    *others, last = items
    return f"{', '.join(others)} and {last}" if others else last
