"""From a seed to an MPI program and a change to it. The idioms are in idioms.toml."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from validation.generated.cases import (
    FUNCTIONS,
    LONGEST_US,
    WORK_HEADER,
    Case,
    draw_change,
    draw_outline,
    draw_shorter,
)
from validation.generated.grammar import Part, draw_choices, log_uniform, read_grammar

MPI_HEADER = Path(__file__).with_name("ranks.h")
GRAMMAR = read_grammar(MPI_HEADER.with_name("idioms.toml"))
RANKS = 2
LAUNCHERS = {
    "openmpi": ("mpirun.openmpi", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"),
    "mpich": ("mpirun.mpich", "-bind-to", "core"),
}
MPIS = tuple(LAUNCHERS)
RUN_US = 350_000
_BYTES_PER_US = 4000
_SIZES = ((8, 256), (264, 4096), (4104, 65_536), (65_544, 1 << 20))  # Between eager limits.
_SLOTS = {"work": 1, "more": 1, "chunk": 8}  # How many pieces a burst is cut into.

# The C code of a burst, and its mean length as a share of `long`, given `ratio`.
PATTERNS = {
    "balanced": ("{f}({long});", lambda _: 1),
    "uneven": ("{f}(rank % 2 == {side} ? {long} : {short});", lambda _: 1),
    "by-rank": ("if (rank % 2 == {side}) {f}({long}); else {g}({short});", lambda _: 1),
    "varying": ("{f}({long} + {short} * scatter(step, {salt}));", lambda ratio: 1 + ratio / 3),
    "alternating": ("if (step % 2) {f}({long}); else {g}({short});", lambda ratio: (1 + ratio) / 2),
    "opposed": ("if ((step + rank) % 2) {f}({long}); else {g}({short});", lambda _: 1),
    "periodic": (
        "{f}({short}); if (step % {period} == 0 && rank % 2 == {side}) {g}({period} * {long});",
        lambda ratio: 1 + ratio,
    ),
    "several": (
        "{f}(rank % 2 == {side} ? {long} : {short}); {g}({short}); {h}({long} / 2.0);",
        lambda ratio: 1.5 + ratio,
    ),
}


@dataclass(frozen=True)
class Burst:
    pattern: str
    functions: tuple[str, ...]
    us: float
    ratio: float
    side: int
    period: int

    @property
    def mean_us(self) -> float:
        return self.us * PATTERNS[self.pattern][1](self.ratio)

    def code(self, pieces: int) -> str:
        long, named = self.us / pieces, dict(zip("fgh", self.functions, strict=True))
        lengths = {"long": f"{long:.1f}", "short": f"{long * self.ratio:.1f}"}
        numbers = {"side": self.side, "period": self.period, "salt": round(1000 * self.ratio)}
        return PATTERNS[self.pattern][0].format(**named, **lengths, **numbers)


@dataclass(frozen=True)
class MpiPart(Part):
    GRAMMAR = GRAMMAR
    SIMPLIFIABLE = ("afterwards", "meeting", "source", "group", "complete", "between", "send")

    bursts: Mapping[str, Burst]
    size: int
    first: int  # The root, or the head of a stream.

    @property
    def slots(self) -> list[str]:
        return [slot for slot in _SLOTS if self.uses(slot)]

    @property
    def bytes(self) -> int:
        return min(self.size, *(option.most_bytes for option in self.options))

    @property
    def step_us(self) -> float:
        slots = self.slots + [option.in_turns for option in self.options if option.in_turns]
        calls = sum(option.call_us for option in self.options) + 1 + self.bytes / _BYTES_PER_US
        return calls + sum(self.bursts[slot].mean_us for slot in slots)

    def filling(self, name: str) -> str:
        if name == "pause":
            return str(math.ceil(self.bursts["work"].us / 20))
        return self.bursts[name].code(_SLOTS[name])

    def preparation(self, index: int) -> str:
        return f"prepare(&parts[{index}], {index}, {self.bytes}, {self.first});"

    def plainer(self, function: str) -> Iterator[tuple[str, Self]]:
        for slot in self.slots:
            burst = self.bursts[slot]
            # The function that is changed comes first, where the plainer patterns still call it.
            is_called = f"{function}(" in burst.code(1)
            names = sorted(burst.functions, key=lambda name: not (is_called and name == function))
            for pattern in ("balanced", "uneven", "by-rank"):
                if pattern == burst.pattern:
                    break
                plain = replace(burst, pattern=pattern, functions=tuple(names))
                yield f"{pattern} {slot}", replace(self, bursts={**self.bursts, slot: plain})
        if self.size > 8:
            yield "size", replace(self, size=8)

    def __str__(self) -> str:
        bursts = (f"{self.bursts[s].pattern} {self.bursts[s].us:.0f}us" for s in self.slots)
        return f"{self.idiom} {self.bytes}B ({', '.join(bursts)})"


class MpiCase(Case):
    LEAST_STEPS = 2
    LOCALS = "int done, which[4];\nMPI_Status status;\nMPI_Message message;\n"

    @property
    def headers(self) -> tuple[Path, ...]:
        return MPI_HEADER, WORK_HEADER

    @property
    def compiler(self) -> list[str]:
        return [f"mpicc.{self.toolchain}"]

    @property
    def launcher(self) -> list[str]:
        return [*LAUNCHERS[self.toolchain], "-np", str(RANKS)]


def generate(seed: int) -> Case:
    dice = random.Random(seed)
    mpi, (in_phases, lengths) = dice.choice(MPIS), draw_outline(dice)
    parts = tuple(_part(dice, mpi, length) for length in lengths)
    return MpiCase(seed, mpi, parts, in_phases, *draw_change(dice, parts), RUN_US)


def _part(dice: random.Random, mpi: str, us: float) -> MpiPart:
    choices = draw_choices(dice, GRAMMAR, mpi)
    bursts = {s: _burst(dice, us if s == "work" else draw_shorter(dice, us)) for s in _SLOTS}
    size = 8 * round(log_uniform(dice, *dice.choice(_SIZES)) / 8)
    return MpiPart(choices, bursts, size, dice.randrange(RANKS))


def _burst(dice: random.Random, us: float) -> Burst:
    pattern, functions = dice.choice(list(PATTERNS)), tuple(dice.sample(FUNCTIONS, 3))
    ratio, side, period = dice.uniform(0.1, 0.9), dice.randrange(2), dice.randint(2, 8)
    # The periodic extra work is a burst too, and keeps to the same limit.
    period = max(min(period, int(LONGEST_US / us)), 2)
    return Burst(pattern, functions, us, ratio, side, period)
