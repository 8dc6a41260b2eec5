"""The remedies that engineers use besides a speedup, each priced by replay."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd


class Remedy(NamedTuple):
    id: str  # Of the leading site, where it takes several.
    name: str
    remedy: str  # balance, overlap, overlap+poll, poll, parallelise or drop
    gain_s: float
    gain_bounds_s: list[float]
    advice: str  # What to do, and what it saves.
    condition: str  # What must be true of the code.
    what_if: dict[str, str]  # The `remedy` option that replays it.


def remedy_table(remedies: Sequence[Remedy]) -> pd.DataFrame:
    """By falling gain."""
    rows = sorted(remedies, key=lambda remedy: -remedy.gain_s)
    return pd.DataFrame(rows, columns=Remedy._fields)
