"""The opening that every analysis shares: load a run, set up its replay, resolve the what-if."""

from collections.abc import Mapping
from typing import Any

from simspt.engine.replay import Replay, ReplayOptions
from simspt.engine.scenario import Change, Scenario
from simspt.errors import InputError, suggestion
from simspt.files import PathLike
from simspt.loading import Run, load
from simspt.machine.machine import Machine

_WHAT_IF = ("speedup", "delay", "machine", "set")


class Options(ReplayOptions, total=False):
    """The keywords of every function that takes a what-if."""

    speedup: Mapping[str, str]
    delay: Mapping[str, str]
    machine: Machine | PathLike | None
    set: Mapping[str, str | float]


def split_options(what_if: Scenario | None, options: Mapping[str, Any]) -> tuple[Scenario, Any]:
    """The whole what-if, and the keywords for Replay."""
    if what_if is not None and not isinstance(what_if, Scenario):
        raise InputError(f"A what-if is a simspt.Scenario, not {type(what_if).__name__}.")
    known = [*_WHAT_IF, *ReplayOptions.__annotations__]
    for name in options.keys() - known:
        raise InputError(f"{name!r} is no option. {suggestion(name, known)}")
    keywords = Scenario(**{name: options[name] for name in _WHAT_IF if name in options})
    rest = {name: value for name, value in options.items() if name not in _WHAT_IF}
    return (what_if or Scenario()) | keywords, rest


def open_replay(run: Run, what_if: Scenario | None = None, **options: Any) -> tuple[Replay, Change]:
    scenario, rest = split_options(what_if, options)
    replay = Replay(load(run), **rest)
    return replay, replay.resolve(scenario)
