from __future__ import annotations

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument

from simspt.cli import options
from simspt.cli.output import emit, say, say_command
from simspt.cli.screening_text import show_screening

if TYPE_CHECKING:
    from simspt.views.demo import Demonstration


def command(
    folder: Annotated[Path, Argument(metavar="[DIR]", help="Where to leave the files.")] = Path(
        "simspt-demo"
    ),
    as_json: options.Json = False,
) -> None:
    """Try simspt on a small MPI program.

    Its hot spot is not its bottleneck. The demo records it, screens it and writes a report.

    Example: simspt demo
    """
    from simspt.views.demo import demo

    emit(demo(folder), _show, as_json=as_json)


def _show(result: Demonstration) -> None:
    show_screening(result.screening)
    say()
    origin = "The run" if result.recorded else "The shipped recording"
    say(f"{origin} is in {result.run}, and the program in {result.source}. Try:")
    for what_if in ("solve_fluid=50%", "find_contacts=50%"):
        say_command(f"simspt predict {shlex.quote(result.run)} --speedup {what_if}")
    say(f"The report is {result.report}. Open it in a browser.")
