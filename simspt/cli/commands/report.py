from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from simspt.cli import options
from simspt.cli.output import emit, say
from simspt.cli.what_if import Keywords, takes_what_if
from simspt.support.units import format_size

if TYPE_CHECKING:
    from simspt.views.reporting import Report


@takes_what_if
def command(
    run: options.Run,
    output: Annotated[
        Path, Option("-o", "--output", metavar="OUT.html", help="The page to write.")
    ],
    by: Annotated[
        str | None,
        Option(
            metavar="KIND",
            autocompletion=options.KINDS,
            help="Rank by function, region, call or lock.",
        ),
    ] = None,
    verify: Annotated[
        Path | None, Option(metavar="FILE", help="The output of verify --json, or its journal.")
    ] = None,
    as_json: options.Json = False,
    *,
    shared: Keywords,
) -> None:
    """Write findings, a timeline and sliders as one HTML file.

    Example: simspt report melt.sspt -o melt.html --speedup '*PairLJCut*=20%'
    """
    from simspt.views.reporting import report

    emit(report(run, output, by=by, verify=verify, **shared), _show, as_json=as_json)


def _show(result: Report) -> None:
    say(result.findings[0])
    say(f"The report is {result.output} ({format_size(result.bytes)}). Open it in a browser.")
