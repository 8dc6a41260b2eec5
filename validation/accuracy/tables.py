"""Markdown for the study's results."""

from collections.abc import Iterable, Sequence


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], align: str) -> str:
    """`align` has a `<` or a `>` for each column."""
    rule = ["---:" if side == ">" else "---" for side in align]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (headers, rule, *rows))


def ms(seconds: float) -> str:
    return f"{round(seconds * 1e3, 1) + 0.0:.1f}"


def with_margin(effect_s: float, interval_s: Sequence[float]) -> str:
    return f"{ms(effect_s)} ±{ms((interval_s[1] - interval_s[0]) / 2)}"
