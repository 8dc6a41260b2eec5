"""What a part of the benchmark is given, and what it hands back."""

from pathlib import Path
from typing import NamedTuple


class Setup(NamedTuple):
    folder: Path  # For scratch files.
    quick: bool = False  # Tiny inputs, to see that everything runs.
    full: bool = False  # Every case and every round, however long it takes.

    def budget_s(self, usual: float) -> float:
        return 0 if self.quick else float("inf") if self.full else usual


class Target(NamedTuple):
    work: str  # Names the row on the page.
    wanted: str
    measured: str = "needs LogGOPSim and txt2bin on PATH"
    met: bool | None = None

    @property
    def row(self) -> str:
        verdict = {True: "met", False: "**missed**", None: "not measured"}[self.met]
        return f"| {self.work} | {self.wanted} | {self.measured} | {verdict} |"


class Findings(NamedTuple):
    text: str
    targets: list[Target]


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"
