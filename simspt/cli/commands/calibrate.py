from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from simspt.cli import options
from simspt.cli.output import emit, facts, say, table
from simspt.support.text import counted, percent
from simspt.support.units import format_rate, format_seconds, format_size

if TYPE_CHECKING:
    from simspt.lab.calibrate import Calibration


def command(
    launcher: Annotated[
        list[str] | None, Argument(metavar="-- LAUNCHER", help="As in mpirun -np 2, no program.")
    ] = None,
    output: Annotated[
        Path | None, Option("-o", "--output", metavar="OUT.toml", help="The file to write.")
    ] = None,
    from_: Annotated[
        list[Path] | None,
        Option("--from", metavar="FILE", help="Read OSU, IMB or Netgauge output instead."),
    ] = None,
    as_json: options.Json = False,
    csv: options.Csv = None,
    plot: options.Plot = None,
) -> None:
    """Measure a network and write its machine file.

    Example: simspt calibrate -o cluster.toml -- mpirun -np 2 --map-by node
    """
    from simspt.lab.calibrate import calibrate

    result = calibrate(launcher, output=output, from_=from_)
    emit(result, show, as_json=as_json, csv=csv, main_table=lambda result: result.fit, plot=plot)


def show(result: Calibration) -> None:
    rows = [
        (f"{size:,}", *map(format_seconds, (measured, model)), percent(model - measured, measured))
        for size, measured, model in result.fit.itertuples(index=False)
    ]
    table(["Bytes", "One way", "Model", "Error"], rows, ">>>>")
    say()
    facts(_facts(result))
    say()
    advice = "Add -o FILE.toml to keep it."
    if result.output:
        advice = f"Use it with --machine {shlex.quote(result.output)}, or --source-machine."
    say(
        f"A model in {counted(result.pieces, 'piece')} fits with a median error of "
        f"{percent(result.median_error)}. {advice}"
    )


def _facts(result: Calibration) -> list[tuple[str, str]]:
    latency = f"{format_seconds(result.latency_s)} ± {format_seconds(result.latency_error_s, 2)}"
    spread = percent(result.bandwidth_error_bytes_per_s, result.bandwidth_bytes_per_s)
    rows = [
        ("Latency", f"{latency} (an empty message, one way)"),
        ("Bandwidth", f"{format_rate(result.bandwidth_bytes_per_s)} ± {spread}"),
    ]
    if result.send_overhead_s or result.receive_overhead_s:
        send, receive = map(format_seconds, (result.send_overhead_s, result.receive_overhead_s))
        rows.append(("Overheads", f"{send} to send and {receive} to receive, of the latency"))
    if result.gap_s:
        rows.append(("Gap", format_seconds(result.gap_s)))
    if result.eager_limit_bytes is not None:
        rows.append(("Eager limit", format_size(result.eager_limit_bytes)))
    if slowdown := result.two_way_slowdown:
        rows.append(("Links", f"{result.links} (two ways take {slowdown:.2f} times one way)"))
    if len(result.collectives):
        ratio = result.collectives.measured_s / result.collectives.model_s
        rows.append(("Collectives", f"take {ratio.min():.2f} to {ratio.max():.2f} times the model"))
    return rows
