"""What a report was asked for, in the words of the command line."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from simspt.engine.options import ReplayOptions
from simspt.engine.scenario import Scenario
from simspt.machine.machine import Machine

_WITHOUT_EFFECT = ("engine", "jobs", "scheduler")


@dataclass(frozen=True)
class Request:
    path: str | None
    what_if: Scenario
    options: ReplayOptions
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
            for name, value in vars(self.options).items()
            if name not in _WITHOUT_EFFECT and value != getattr(ReplayOptions, name)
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
