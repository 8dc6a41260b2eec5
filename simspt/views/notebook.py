"""A result as a notebook shows it: its figures, and then each of its tables."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from html import escape
from typing import Any

import pandas as pd

from simspt.analysis.results import Result
from simspt.support.text import printable
from simspt.support.units import format_rate, format_seconds

_MOST_ROWS, _MOST_ITEMS = 20, 8


def as_html(result: Result) -> str:
    figures, tables = [], []
    for name, value in _leaves(result):
        if isinstance(value, pd.DataFrame):
            tables += [_table(name, value)] if len(value) else []
        elif name != "warnings" and (text := _text(name, value)):
            figures.append(_row("td", [name, text], align="left"))
    warnings = [f"<p><b>Warning:</b> {_safe(warning)}</p>" for warning in result.warnings]
    body = "".join([*warnings, f"<table>{''.join(figures)}</table>", *tables])
    # The classes keep MathJax away from dollar signs in names.
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _leaves(record: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for spec in fields(record):
        if spec.repr and not spec.name.startswith("_"):
            value = getattr(record, spec.name)
            if is_dataclass(value):
                yield from _leaves(value, f"{prefix}{spec.name}.")
            else:
                yield prefix + spec.name, value


def _table(name: str, frame: pd.DataFrame) -> str:
    records = frame.head(_MOST_ROWS).to_dict("records")
    rows = [_row("td", [_text(str(key), cell) for key, cell in row.items()]) for row in records]
    rest = f" (the first {_MOST_ROWS} of {len(frame):,} rows)" if len(frame) > _MOST_ROWS else ""
    header = _row("th", list(map(str, frame.columns)))
    return f"<p><b>{_safe(name)}</b>{rest}</p><table>{header}{''.join(rows)}</table>"


def _row(tag: str, cells: list[str], align: str = "right") -> str:
    inner = "".join(f'<{tag} style="text-align: {align}">{_safe(cell)}</{tag}>' for cell in cells)
    return f"<tr>{inner}</tr>"


def _safe(text: str) -> str:
    return escape(printable(text))


def _text(name: str, value: Any) -> str:
    """The end of `name` gives the unit."""
    if isinstance(value, Mapping):
        return ", ".join(f"{key}: {_text(name, item)}" for key, item in value.items())
    if isinstance(value, list | tuple):
        more = [f"… ({len(value):,} in all)"] if len(value) > _MOST_ITEMS else []
        return ", ".join([*(_text(name, item) for item in value[:_MOST_ITEMS]), *more])
    if not isinstance(value, float):
        return "" if value is None or value is pd.NA else str(value)
    if math.isnan(value):
        return ""
    if name.endswith("bytes_per_s"):
        return format_rate(value, 4)
    is_time = name.endswith("_s") and not name.endswith("_per_s")
    return format_seconds(value, 4) if is_time else f"{value:.4g}"
