"""A C program made of parts, and a change to one of its functions."""

import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from textwrap import indent
from typing import ClassVar

from validation.generated.grammar import Part, log_uniform

WORK_HEADER = Path(__file__).with_name("work.h")
FUNCTIONS = ("solve", "pack", "update", "smooth")
SHORTEST_US, LONGEST_US = 20, 50_000


@dataclass(frozen=True)
class Case(ABC):
    LEAST_STEPS: ClassVar[int] = 1
    LOCALS: ClassVar[str] = ""  # Of every step.

    seed: int
    toolchain: str  # The MPI library, or else the compiler.
    parts: tuple[Part, ...]
    in_phases: bool  # Each part has a loop of its own.
    function: str
    speedup: float  # The share of the function's work that goes. A slowdown is negative.
    run_us: float  # Roughly, as the number of steps must not depend on the host.

    @property
    @abstractmethod
    def headers(self) -> tuple[Path, ...]:
        """The program includes the first, and that includes the others."""

    @property
    @abstractmethod
    def compiler(self) -> list[str]: ...

    @property
    @abstractmethod
    def launcher(self) -> list[str]: ...

    @property
    def source(self) -> str:
        stages = (
            ("functions", "", ""),
            ("set_up", "(struct part *s)", ""),
            ("step", "(struct part *s, int step)", self.LOCALS),
            ("finish", "(struct part *s)", ""),
        )
        functions = [
            _function(f"{stage}_{index}{takes}", head + code) if takes else code
            for index, part in enumerate(self.parts)
            for stage, takes, head in stages
            if (code := part.code(stage).replace("@", str(index)))
        ]
        prepared = [part.preparation(index) for index, part in enumerate(self.parts)]
        return "\n\n".join(
            [
                f'#include "{self.headers[0].name}"',
                f"static struct part parts[{len(self.parts)}];",
                *functions,
                _function("set_up(void)", "\n".join([*prepared, *self._calls("set_up")])),
                _function("run(void)", "\n".join(self._loops())),
                _function("finish(void)", "\n".join(self._calls("finish"))) + "\n",
            ]
        )

    def _calls(self, stage: str) -> list[str]:
        return [f"{stage}_{i}(&parts[{i}]);" for i, p in enumerate(self.parts) if p.code(stage)]

    def _loops(self) -> Iterator[str]:
        spins = any(option.spins for part in self.parts for option in part.options)
        numbered = list(enumerate(self.parts))
        loops = [[each] for each in numbered] if self.in_phases else [numbered]
        for loop in loops:
            steps = self.run_us / len(loops) / sum(part.step_us for _, part in loop)
            yield f"for (int step = 0; step < {max(round(steps), self.LEAST_STEPS)}; step++) {{"
            for index, part in loop:
                yield f"    step_{index}(&parts[{index}], step);"
                if spins and any(option.lingers for option in part.options):
                    yield "    MPI_Barrier(WORLD);"
            yield "}"

    @property
    def program(self) -> str:
        return (" THEN " if self.in_phases else " AND ").join(map(str, self.parts))

    @property
    def change(self) -> str:
        return f"{self.function}={self.speedup:.0%}"

    def __str__(self) -> str:
        return f"/* {self.toolchain}, {self.change} */\n{self.source}"


def _function(signature: str, body: str) -> str:
    return f"static void {signature} {{\n{indent(body, '    ')}\n}}"


def called(parts: Sequence[Part]) -> list[str]:
    code = "".join(part.code("functions") + part.code("step") for part in parts)
    return [name for name in (*FUNCTIONS, "filler") if f"{name}(" in code]


def draw_outline(dice: random.Random) -> tuple[bool, list[float]]:
    """Whether the parts run in phases, and the length of each one's bursts."""
    count, in_phases = dice.choice((1, 1, 2, 2, 3)), dice.random() < 0.3
    us = log_uniform(dice, SHORTEST_US, LONGEST_US)
    return in_phases, [us, *(draw_shorter(dice, us) for _ in range(count - 1))]


def draw_shorter(dice: random.Random, us: float) -> float:
    return log_uniform(dice, max(us / 5, SHORTEST_US), us)


def draw_change(dice: random.Random, parts: Sequence[Part]) -> tuple[str, float]:
    percent = dice.randint(25, 90) if dice.random() < 0.8 else -dice.randint(25, 100)
    return dice.choice(called(parts)), percent / 100
