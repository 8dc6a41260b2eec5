"""Tables of C fragments, and the parts of a program that are drawn from them."""

import math
import random
import re
import tomllib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import indent
from typing import ClassVar, Self

_NAME = re.compile(r"\$([a-z]+)")


@dataclass(frozen=True)
class Option:
    """idioms.toml explains the fields."""

    step: str = ""
    functions: str = ""
    set_up: str = ""
    finish: str = ""
    weight: float = 1
    fixes: Mapping[str, str] = field(default_factory=dict)
    not_after: Sequence[str] = ()
    only: Sequence[str] = ()
    most_bytes: float = math.inf
    least_us: float = 0
    most_us: float = math.inf
    in_turns: str | None = None
    call_us: float = 0
    lingers: bool = False
    spins: bool = False

    @property
    def names(self) -> list[str]:
        return _NAME.findall(f"{self.step} {self.functions} {self.set_up} {self.finish}")

    def suits(self, toolchain: str) -> bool:
        return not self.only or toolchain in self.only


Grammar = dict[str, dict[str, Option]]


def read_grammar(*paths: Path) -> Grammar:
    """Several files may add options to the same choice."""
    grammar: Grammar = {}
    for path in paths:
        for choice, options in tomllib.loads(path.read_text()).items():
            grammar.setdefault(choice, {}).update(
                (name, Option(entry) if isinstance(entry, str) else Option(**entry))
                for name, entry in options.items()
            )
    return grammar


def draw_choices(dice: random.Random, grammar: Grammar, toolchain: str) -> dict[str, str]:
    choices: dict[str, str] = {}

    def choose(choice: str, fixed: Mapping[str, str]) -> None:
        options = {
            name: option
            for name, option in grammar[choice].items()
            if option.suits(toolchain) and set(option.not_after).isdisjoint(choices.values())
        }
        (drawn,) = dice.choices(list(options), [option.weight for option in options.values()])
        option = options[choices.setdefault(choice, fixed.get(choice, drawn))]
        for name in option.names:
            if name in grammar and name not in choices:
                choose(name, {**fixed, **option.fixes})

    choose("idiom", {})
    return choices


def log_uniform(dice: random.Random, low: float, high: float) -> float:
    return math.exp(dice.uniform(math.log(low), math.log(high)))


@dataclass(frozen=True)
class Part(ABC):
    """One use of an idiom. It may hold choices that its code does not reach."""

    GRAMMAR: ClassVar[Grammar]
    SIMPLIFIABLE: ClassVar[Sequence[str]]  # Choices whose first option is plain, and always fits.

    choices: Mapping[str, str]

    @property
    @abstractmethod
    def step_us(self) -> float:
        """A guess, which only sets the number of steps."""

    @abstractmethod
    def filling(self, name: str) -> str:
        """The code for a name that is no choice."""

    @abstractmethod
    def preparation(self, index: int) -> str: ...

    @abstractmethod
    def plainer(self, function: str) -> Iterator[tuple[str, Self]]:
        """The same idiom with simpler work, by the name of each simplification."""

    def reached(self, choice: str = "idiom") -> dict[str, Option]:
        """By choice, each after those that it names."""
        option, found = self.GRAMMAR[choice][self.choices[choice]], {}
        for name in option.names:
            found |= self.reached(name) if name in self.GRAMMAR else {}
        return found | {choice: option}

    @property
    def options(self) -> list[Option]:
        return list(self.reached().values())

    @property
    def idiom(self) -> str:
        reached = self.reached()
        return " ".join(dict.fromkeys(n for choice, n in self.choices.items() if choice in reached))

    def uses(self, name: str) -> bool:
        return any(name in option.names for option in self.options)

    def code(self, stage: str) -> str:
        if stage == "step":
            return self._expanded("$idiom")
        pieces = filter(None, (getattr(option, stage) for option in self.options))
        return self._expanded("\n".join(pieces))

    def _expanded(self, text: str) -> str:
        lines = []
        for line in text.splitlines():
            whole = _NAME.sub(lambda found: self._meaning(found[1]), line.lstrip())
            lines += indent(whole, line.removesuffix(line.lstrip())).splitlines()
        return "\n".join(lines)

    def _meaning(self, name: str) -> str:
        if name in self.GRAMMAR:
            return self._expanded(self.GRAMMAR[name][self.choices[name]].step)
        return self.filling(name)
