"""What ten times the operations, ranks, sites or scenarios costs each command."""

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

from validation.common.measuring import Timing, in_turns, run, worker
from validation.common.ring import save_ring
from validation.common.study import Figures, Row, Setup, progress

PAGE = "speed.md"
MOST = 12
_MEASURES = {"time": "Time", "work": "Time without start-up", "memory": "Peak memory"}
# RUN, HALF and QUARTER are recordings with that share of the ranks. N is a number of scenarios.
COMMANDS = {
    "info": "info RUN",
    "sites": "sites RUN",
    "predict": "predict RUN --speedup *=20% --set latency=x10",
    "sweep": "sweep RUN --vary speedup:*=1%..50%:{N}",
    "screen": "screen RUN",
    "explain": "explain RUN",
    "stability": "stability RUN --samples {N}",
    "compare": "compare HALF RUN",
    "scale": "scale QUARTER HALF RUN --at ranks=100000",
    "convert": "convert RUN {OUT}.json",
    "report": "report RUN -o {OUT}.html",
    "predict --noise": "predict RUN --noise uniform:5% --samples {N}",
}


class Size(NamedTuple):
    operations: int
    ranks: int
    sites: int
    scenarios: int = 8


_TINY = Size(1000, 16, 10)


def _has_workers(name: str) -> bool:
    return name in ("predict", "screen", "explain", "stability", "report")


def _cases(quick: bool) -> Iterator[tuple[str, str, Size, Size]]:
    base = 5_000 if quick else 50_000
    pairs = {
        "operations": (Size(base, 16, 10), Size(10 * base, 16, 10)),
        "ranks": (Size(base, base // 100, 10), Size(10 * base, base // 10, 10)),
        "sites": (Size(2 * base, 16, base // 500), Size(2 * base, 16, base // 50)),
    }
    for name, command in COMMANDS.items():
        yield from ((name, what, *pair) for what, pair in pairs.items())
        if _has_workers(name):
            yield name, "workers", *(Size(0, workers, 0) for workers in (base // 250, base // 25))
        if "{N}" in command:
            few = base // 25 if name == "sweep" else base // 2500
            # Only a free order gives `stability` anything to replay.
            shape = (0, base // 500, 0) if name == "stability" else (base, 16, 10)
            yield name, "scenarios", Size(*shape, few), Size(*shape, 10 * few)


def measure(setup: Setup) -> Figures:
    """`work` compares the CPU time of a process that has started, and `time` adds start-up."""
    cases, starts = [], {}
    with worker() as maker, worker() as inside:

        def words(name: str, size: Size) -> list[str]:
            return maker.submit(_arguments, COMMANDS[name], size).result()

        def forked(arguments: list[str]) -> Timing:
            return inside.submit(_in_a_fork, arguments).result()

        for name, what, small, large in _cases(setup.quick):
            if name not in starts:
                for tiny in (_TINY, _TINY._replace(sites=0))[: 1 + _has_workers(name)]:
                    inside.submit(_quietly, words(name, tiny)).result()
                starts[name] = run([sys.executable, "-m", "simspt", *words(name, _TINY)]).seconds
            contestants = {size: partial(forked, words(name, size)) for size in (small, large)}
            one, ten = in_turns(contestants, setup.budget_s(1.5)).values()
            progress(f"{name}: {what}")
            cases.append(
                {
                    "command": name,
                    "grows": what,
                    "from": getattr(small, what.replace("workers", "ranks")),
                    "work_s": one.seconds,
                    "work": ten.seconds / one.seconds,
                    "time": (starts[name] + ten.seconds) / (starts[name] + one.seconds),
                    "memory": ten.peak_bytes / one.peak_bytes,
                }
            )
    return {"cases": cases}


def _arguments(command: str, size: Size) -> list[str]:
    divisors = {"RUN": 1, "HALF": 2, "QUARTER": 4}
    return [
        _run(size, divisors[word]) if word in divisors else word.format(N=size.scenarios, OUT="out")
        for word in command.split()
    ]


def _run(size: Size, divisor: int) -> str:
    """A size without sites stands for a master and its workers, whose order is free."""
    if not size.sites:
        return f"model:master-worker,ranks={size.ranks}"
    shape = size.operations // divisor, size.ranks // divisor, size.sites
    path = Path("{}-{}-{}.sspt".format(*shape))
    if not path.exists():
        save_ring(path, *shape)
    return str(path)


def _quietly(arguments: list[str]) -> None:
    from simspt.cli.app import build_app

    with Path(os.devnull).open("w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
        build_app()(arguments, standalone_mode=False)


def _in_a_fork(arguments: list[str]) -> Timing:
    """A fork of a warm process has no start-up, and a CPU time and peak memory of its own."""
    if not (child := os.fork()):
        try:
            _quietly(arguments)
            os._exit(0)
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)
    _, status, usage = os.wait4(child, 0)
    if status:
        raise RuntimeError(f"simspt {' '.join(arguments)} failed.")
    return Timing(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024)


def rows(figures: Figures) -> list[Row]:
    found = []
    for key, label in _MEASURES.items():
        worst = max(figures["cases"], key=itemgetter(key))
        measured = f"{worst[key]:.1f} times (`{worst['command']}`, {worst['grows']})"
        row = Row(f"{label}, at worst", measured)
        found.append(
            row if key == "work" else row._replace(target=str(MOST), met=worst[key] <= MOST)
        )
    return found


def draw(figures: Figures, canvas) -> None:
    """Growth of each command"""
    panels = canvas.subplots(1, len(_MEASURES), sharex=True, sharey=True)
    for axes, (key, label) in zip(panels, _MEASURES.items(), strict=True):
        for what in ("operations", "ranks", "sites", "workers", "scenarios"):
            points = [(c[key], c["command"]) for c in figures["cases"] if c["grows"] == what]
            axes.plot(*zip(*points, strict=True), linestyle="", label=what)
        axes.axvline(10, color="0.5", linewidth=0.7)
        axes.set(title=label, xlabel="Times as much", xticks=(1, 5, 10))
    axes.invert_yaxis()
    canvas.legend(
        *axes.get_legend_handles_labels(), loc="outside right upper", title="Ten times the"
    )
