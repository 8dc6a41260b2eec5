from __future__ import annotations

from itertools import product
from typing import TYPE_CHECKING, Annotated

from typer import Option

from simspt.cli import options
from simspt.cli.output import emit, say, table
from simspt.cli.what_if import Keywords, takes_what_if
from simspt.support.text import signed_percent
from simspt.support.units import format_seconds

if TYPE_CHECKING:
    from simspt.analysis.sweep import Sweep

_MOST_ROWS = 64
_VARY_HELP = (
    "A machine parameter, machine, speedup:SITE or delay:SITE, with a range (1us..100us:50, "
    ":log after it for even ratios) or a list (1us,2us). Several make a grid."
)


@takes_what_if
def command(
    run: options.Run,
    vary: Annotated[list[str], Option("--vary", metavar="NAME=VALUES", help=_VARY_HELP)],
    as_json: options.Json = False,
    csv: options.Csv = None,
    plot: options.Plot = None,
    *,
    shared: Keywords,
) -> None:
    """Predict the run time over a grid of machines and code changes.

    With --csv the table grows as points finish, and the same command resumes after an interruption.

    Example: simspt sweep run.sspt --vary latency=1us..100us:50:log --csv latency.csv
    """
    from simspt.analysis.sweep import sweep

    result = sweep(run, vary=vary, csv=csv, **shared)
    emit(result, _show, as_json=as_json, plot=plot)


def _show(result: Sweep) -> None:
    axes, times, baseline = result._axes, result.points["predicted_s"], result.baseline_s
    labels = list(product(*(axis.labels for axis in axes)))
    last, shown = len(labels) - 1, min(len(labels), _MOST_ROWS)
    rows = (round(index * last / max(shown - 1, 1)) for index in range(shown))
    table(
        (*(axis.name for axis in axes), "run time", "change"),
        (
            (
                *labels[row],
                format_seconds(times[row], 4),
                signed_percent(times[row] - baseline, baseline),
            )
            for row in rows
        ),
        "".join(">" if axis.quantity else "<" for axis in axes) + ">>",
    )
    if shown < len(labels):
        say(f"({shown} of {len(labels):,} points; --csv and --json give them all.)", "dim")

    def point(row: int) -> str:
        where = ", ".join(f"{a.name} {text}" for a, text in zip(axes, labels[row], strict=True))
        return f"{format_seconds(times[row], 4)} ({where})"

    say()
    against = f"The baseline takes {format_seconds(baseline, 4)}."
    if times.max() - times.min() <= 1e-9 * baseline:
        say(f"What was varied makes no difference to the run time. {against}")
    else:
        say(f"The run takes from {point(times.argmin())} to {point(times.argmax())}. {against}")
    say(f"Baseline machine: {result.source_machine}. Method: {result.method}.", "dim")
