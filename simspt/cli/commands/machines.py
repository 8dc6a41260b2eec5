from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument

from simspt.cli import options
from simspt.cli.output import emit, say, table
from simspt.support.units import format_rate, format_seconds

if TYPE_CHECKING:
    from simspt.analysis.machines import MachineList


def command(
    name: Annotated[
        str | None, Argument(metavar="[NAME|FILE]", help="Print this one as a machine file.")
    ] = None,
    as_json: options.Json = False,
    csv: options.Csv = None,
) -> None:
    """List the machines that --machine knows by name.

    Example: simspt machines ethernet-10g > mine.toml
    """
    from simspt.analysis.machines import machines

    result = machines(name)
    emit(result, show, as_json=as_json, csv=csv, main_table=lambda result: result.machines)


def show(result: MachineList) -> None:
    if result.toml:
        print(result.toml, end="")
        return
    rows = [
        (
            row.name,
            format_seconds(row.latency_s),
            format_rate(row.bandwidth_bytes_per_s),
            "nominal" if row.nominal else "fitted",
            row.description,
        )
        for row in result.machines.itertuples()
    ]
    table(["Name", "Latency", "Bandwidth", "Figures", "What it is"], rows, "<>><<")
    say()
    say(
        "Fitted machines come from published benchmarks; nominal ones are round figures. "
        "simspt machines NAME prints one with its source, and simspt calibrate measures yours."
    )
