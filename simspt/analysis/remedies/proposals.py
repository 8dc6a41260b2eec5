"""A remedy that applies to a run, before it is priced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from simspt.engine.scenario import Change
from simspt.support.text import listed, shorten

WORTHWHILE = 0.01  # Of the run time.
_SMALL_RUN = 100_000  # Operations.


@dataclass(frozen=True, eq=False)
class Proposal:
    name: str
    what_if: dict[str, str]
    change: Change
    action: str
    condition: str  # What must be true of the code.
    simpler: Sequence["Proposal"] = ()  # It is offered only if it clearly beats these.
    worthwhile: float = WORTHWHILE
    at_stake: float = math.inf  # It will hardly save more than this.


def most_tried(operations: int) -> int:
    """Of each kind, since each takes a replay of its own."""
    return 6 if operations <= _SMALL_RUN else 2


def names(sites: Sequence[str]) -> str:
    return listed([shorten(name, 48) for name in dict.fromkeys(sites)], most=3)
