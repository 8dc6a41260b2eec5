from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Option

from simspt.cli import options
from simspt.cli.output import emit
from simspt.cli.screening_text import show_screening
from simspt.cli.what_if import Keywords, takes_what_if

if TYPE_CHECKING:
    import pandas as pd

    from simspt.analysis.screen import Screening


@takes_what_if
def command(
    run: options.Run,
    by: Annotated[
        str | None,
        Option(
            "--by",
            metavar="KIND",
            autocompletion=options.KINDS,
            help="function, region, call or lock.",
        ),
    ] = None,
    factor: Annotated[
        list[str] | None,
        Option(metavar="SITE", help="Screen this site, or a parameter: latency, gap=2us."),
    ] = None,
    treatment: Annotated[
        str, Option(metavar="N%|TIME", help="The slowdown, or the delay at each visit.")
    ] = "10%",
    response: Annotated[
        str, Option(metavar="WHAT", help="time, idle, idle:SITE, rank:N or all.")
    ] = "time",
    prescreen: Annotated[bool, Option(help="First drop sites that provably cannot matter.")] = True,
    top: Annotated[int, Option(min=0, metavar="N", help="Rows to show; 0 for all.")] = 10,
    as_json: options.Json = False,
    csv: options.Csv = None,
    *,
    shared: Keywords,
) -> None:
    """Rank code points by what speeding them up would save.

    Example: simspt screen melt.sspt --by call --treatment 200us
    """
    from simspt.analysis.screen import screen

    result = screen(
        run,
        by=by,
        factor=factor,
        treatment=treatment,
        response=response,
        prescreen=prescreen,
        **shared,
    )
    emit(
        result, lambda found: show_screening(found, top), as_json=as_json, csv=csv, main_table=_main
    )


def _main(result: Screening) -> pd.DataFrame:
    if len(result.idle_effects):
        return result.idle_effects
    table = result.factors.copy()
    for column in [name for name in table if name.endswith("_interval_s")]:
        figure = column.removesuffix("_interval_s")
        table[[f"{figure}_low_s", f"{figure}_high_s"]] = table.pop(column).tolist() or None
    return table
