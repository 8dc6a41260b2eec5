from __future__ import annotations

import math
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from simspt.cli import options
from simspt.cli.output import emit, say, table
from simspt.support.text import counted, percent
from simspt.support.units import format_seconds

if TYPE_CHECKING:
    from simspt.analysis.sites import Profile

_MEANINGS = {
    "function": "Functions, by their own sampled time",
    "region": "Regions, by the computation inside them",
    "call": "Calls, by the computation that ends at them",
    "lock": "Locks, by the time that they are held",
}


def command(
    run: options.Run,
    kind: Annotated[
        str | None,
        Option(
            "--kind",
            metavar="KIND",
            autocompletion=options.KINDS,
            help="Only function, region, call or lock.",
        ),
    ] = None,
    top: options.Top = 15,
    window: options.Window = "mpi",
    as_json: options.Json = False,
    csv: options.Csv = None,
) -> None:
    """List the code points that --delay and --speedup can name.

    Example: simspt sites melt.sspt --kind call --top 0
    """
    from simspt.analysis.sites import sites

    emit(
        sites(run, kind=kind, window=window),
        lambda profile: _show(profile, top),
        as_json=as_json,
        csv=csv,
        main_table=lambda profile: profile.sites,
    )


def _show(profile: Profile, top: int) -> None:
    if not len(profile.sites):
        say("This run has no such sites.")
        return
    for kind, meaning in _MEANINGS.items():
        rows = profile.sites[profile.sites["kind"] == kind]
        if len(rows):
            say(f"{meaning}:")
            _print(list(rows.head(top or len(rows)).itertuples()), profile.computation_s)
            if top and len(rows) > top:
                say(f"... and {counted(len(rows) - top, 'more', 'more')}; --top 0 shows all.")
            say()
    if profile._recordings > 1:
        say(f"Visits and times are means over {profile._recordings} recordings.")
    say("Times are summed over ranks. simspt screen shows which of them limit the run.")


def _print(rows: list[Any], computation_s: float) -> None:
    """Columns that say nothing about any of these sites are left out."""
    columns = {
        ("Id", "<"): [row.id for row in rows],
        ("Name", "<"): [row.name for row in rows],
        ("Source", "<"): [_source(row) for row in rows],
        ("Visits", ">"): [f"{row.visits:,}" if row.kind != "function" else "" for row in rows],
        ("Time", ">"): [format_seconds(row.time_s) for row in rows],
        ("Share", ">"): [percent(row.time_s, computation_s) for row in rows],
        ("In call", ">"): [
            "" if math.isnan(row.call_time_s) else format_seconds(row.call_time_s) for row in rows
        ],
    }
    columns = {heading: cells for heading, cells in columns.items() if any(cells)}
    headers, sides = zip(*columns, strict=True)
    table(headers, zip(*columns.values(), strict=True), "".join(sides))


def _source(row: Any) -> str:
    if not isinstance(row.file, str):
        return ""
    return f"{PurePath(row.file).name}:{row.line}".removesuffix(":<NA>")
