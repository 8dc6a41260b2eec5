"""`demo`: record a small program whose hot spot is not its bottleneck, and report on it."""

from dataclasses import dataclass

from simspt.analysis.results import Result
from simspt.analysis.screen import Screening
from simspt.lab.demo import record_example
from simspt.support.files import PathLike
from simspt.views.reporting import report


@dataclass(frozen=True, eq=False, kw_only=True)
class Demonstration(Result):
    run: str
    source: str
    report: str
    recorded: bool  # False if the shipped recording stood in.
    screening: Screening


def demo(folder: PathLike = "simspt-demo") -> Demonstration:
    """Leave the program, its run and the run's report in `folder`."""
    source, run, recorded = record_example(folder)
    written = report(run, run.with_suffix(".html"))
    assert written._screening is not None
    return Demonstration(
        run=str(run),
        source=str(source),
        report=written.output,
        recorded=recorded,
        screening=written._screening,
    )
