"""What a report was asked for, in the words of the command line."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from simspt.engine.scenario import Scenario
from simspt.machine.machine import Machine

_DEFAULTS = {"window": "mpi", "order": "auto", "seed": 0}
_WITHOUT_EFFECT = ("engine", "jobs", "scheduler")


@dataclass(frozen=True)
class Request:
    path: str | None
    what_if: Scenario
    options: Mapping[str, Any]  # For Replay.
    by: str | None

    @property
    def title(self) -> str:
        if self.path is None:
            return "A run"
        return self.path if self.path.startswith("model:") else Path(self.path).resolve().name

    @property
    def what_if_words(self) -> str:
        words = _flag("machine", self.what_if.machine)
        for option in ("speedup", "delay", "set"):
            for name, value in getattr(self.what_if, option).items():
                words += _flag(option, f"{name}={value}")
        return shlex.join(words)

    @property
    def replay_words(self) -> str:
        return shlex.join(
            word
            for name, value in self.options.items()
            if name not in _WITHOUT_EFFECT and value != _DEFAULTS.get(name)
            for word in _flag(name, value)
        )

    @property
    def predict_command(self) -> str:
        parts = (shlex.quote(self.path or "RUN"), self.replay_words, self.what_if_words)
        return " ".join(["simspt predict", *filter(None, parts)])


def _flag(name: str, value: object) -> list[str]:
    if value is None:
        return []
    return [f"--{name.replace('_', '-')}", value.name if isinstance(value, Machine) else str(value)]
