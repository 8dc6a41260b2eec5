"""The arguments and options that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from simspt.support.errors import InputError

if TYPE_CHECKING:
    from simspt.engine.scenario import Scenario

_WHAT_IF, _REPLAY = "What if", "Replay"


def one_of(*words: str) -> Callable[[], list[str]]:
    """What the shell offers for an option's value."""
    return lambda: list(words)


def _machine_names() -> list[str]:
    from simspt.machine.file import preset_files

    return list(preset_files())


KINDS = one_of("function", "region", "call", "lock")

Run = Annotated[
    str, Argument(metavar="RUN", help="A .sspt file, a trace, a task graph or model:NAME.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Csv = Annotated[Path | None, Option("--csv", metavar="FILE", help="Write the main table.")]
Plot = Annotated[
    Path | None, Option("--plot", metavar="FILE", help="Draw it: .png, .svg, .pdf, .html.")
]
Top = Annotated[int, Option("--top", min=0, metavar="N", help="Rows of each table; 0 for all.")]
ChargedTo = Annotated[
    str | None,
    Option(
        "--by",
        metavar="KIND",
        autocompletion=one_of("function", "region", "call"),
        help="Charge time to a function, region or call.",
    ),
]


def _text(
    flag: str,
    metavar: str,
    help_text: str,
    panel: str,
    offered: Callable[[], list[str]] | None = None,
) -> object:
    return Option(
        flag, metavar=metavar, help=help_text, rich_help_panel=panel, autocompletion=offered
    )


Delay = Annotated[list[str] | None, _text("--delay", "SITE=TIME", "Wait at each visit.", _WHAT_IF)]
Speedup = Annotated[
    list[str] | None, _text("--speedup", "SITE=N%", "Remove that share of its time.", _WHAT_IF)
]
Set = Annotated[
    list[str] | None,
    _text("--set", "NAME=VALUE", "Set a machine parameter: 5us, x10 or +5us.", _WHAT_IF),
]
Machine = Annotated[
    str | None,
    _text(
        "--machine", "NAME|FILE", "Target machine; see simspt machines.", _WHAT_IF, _machine_names
    ),
]
SourceMachine = Annotated[
    str | None,
    _text(
        "--source-machine",
        "NAME|FILE",
        "The machine recorded on (default: estimate).",
        _REPLAY,
        _machine_names,
    ),
]
Loggops = Annotated[
    str | None, _text("--loggops", "L=2500,o=1500", "Use LogGOPSim's rules (ns, bytes).", _REPLAY)
]
Window = Annotated[
    str, _text("--window", "PART", "mpi, all or START:END.", _REPLAY, one_of("mpi", "all"))
]
Order = Annotated[
    str,
    _text(
        "--order",
        "ORDER",
        "Matches and lock grants: auto, recorded or free.",
        _REPLAY,
        one_of("auto", "recorded", "free"),
    ),
]
Engine = Annotated[
    str,
    _text("--engine", "ENGINE", "auto, simpy or fast.", _REPLAY, one_of("auto", "simpy", "fast")),
]
Jobs = Annotated[
    int | None, _text("--jobs", "N", "Threads for a batch (default: all cores).", _REPLAY)
]
Scheduler = Annotated[
    str | None, _text("--scheduler", "ADDRESS", "Replay batches on this Dask cluster.", _REPLAY)
]
Noise = Annotated[
    str | None,
    _text(
        "--noise",
        "SPEC",
        "Random durations: uniform:5%, normal:5%, empirical, os:period=10ms,length=25us "
        "or os:file=FILE.",
        _WHAT_IF,
    ),
]
Samples = Annotated[int | None, _text("--samples", "N", "Noisy replays (default: 100).", _WHAT_IF)]
Seed = Annotated[int, _text("--seed", "N", "Picks the random numbers.", _WHAT_IF)]


def assignments(flag: str, given: list[str] | None, example: str) -> dict[str, str]:
    """`NAME=VALUE` options as a mapping. They split at the last `=`, as names may hold one."""
    pairs: dict[str, str] = {}
    for text in given or ():
        name, _, value = (part.strip() for part in text.rpartition("="))
        if not name or not value:
            raise InputError(f"Cannot read {flag} {text}. Write it as in {flag} {example}.")
        if name in pairs:
            raise InputError(f"{flag} names {name} twice. Give it once.")
        pairs[name] = value
    return pairs


def what_if(
    delay: list[str] | None, speedup: list[str] | None, set_: list[str] | None, machine: str | None
) -> Scenario:
    from simspt.engine.scenario import Scenario

    return Scenario(
        delay=assignments("--delay", delay, "main:MPI_Send=200us"),
        speedup=assignments("--speedup", speedup, "solve=20%"),
        set=assignments("--set", set_, "latency=5us"),
        machine=machine,
    )
