"""From a seed to a C program and a change to it. The idioms are in idioms.toml."""

import math
import random
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from textwrap import indent

HEADER = Path(__file__).with_name("program.h")
RANKS = 2
MPIS = ("openmpi", "mpich")
FUNCTIONS = ("solve", "pack", "update", "smooth")
SHORTEST_US, LONGEST_US = 20, 50_000
RUN_US = 350_000  # Roughly, as the number of steps must not depend on the host.
_BYTES_PER_US = 4000
_SIZES = ((8, 256), (264, 4096), (4104, 65_536), (65_544, 1 << 20))  # Between eager limits.
_SLOTS = {"work": 1, "more": 1, "chunk": 8}  # How many pieces a burst is cut into.
_NAME = re.compile(r"\$([a-z]+)")


@dataclass(frozen=True)
class Option:
    """idioms.toml explains the fields."""

    step: str = ""
    set_up: str = ""
    finish: str = ""
    weight: float = 1
    fixes: Mapping[str, str] = field(default_factory=dict)
    not_after: Sequence[str] = ()
    mpi: str | None = None
    most_bytes: int = _SIZES[-1][-1]
    in_turns: str | None = None
    call_us: float = 0
    lingers: bool = False
    spins: bool = False

    @property
    def names(self) -> list[str]:
        return _NAME.findall(f"{self.step} {self.set_up} {self.finish}")


GRAMMAR = {
    choice: {
        name: Option(entry) if isinstance(entry, str) else Option(**entry)
        for name, entry in options.items()
    }
    for choice, options in tomllib.loads(HEADER.with_name("idioms.toml").read_text()).items()
}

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
class Part:
    """One use of an idiom. It may hold choices and bursts that its code does not reach."""

    choices: Mapping[str, str]
    bursts: Mapping[str, Burst]
    size: int
    first: int  # The root, or the head of a stream.

    def reached(self, choice: str = "idiom") -> dict[str, Option]:
        """By choice, each after those that it names."""
        option, found = GRAMMAR[choice][self.choices[choice]], {}
        for name in option.names:
            found |= self.reached(name) if name in GRAMMAR else {}
        return found | {choice: option}

    @property
    def options(self) -> list[Option]:
        return list(self.reached().values())

    @property
    def slots(self) -> list[str]:
        return [slot for slot in _SLOTS if any(slot in option.names for option in self.options)]

    @property
    def bytes(self) -> int:
        return min(self.size, *(option.most_bytes for option in self.options))

    @property
    def step_us(self) -> float:
        slots = self.slots + [option.in_turns for option in self.options if option.in_turns]
        calls = sum(option.call_us for option in self.options) + 1 + self.bytes / _BYTES_PER_US
        return calls + sum(self.bursts[slot].mean_us for slot in slots)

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
        if name in _SLOTS:
            return self.bursts[name].code(_SLOTS[name])
        if name == "pause":
            return str(math.ceil(self.bursts["work"].us / 20))
        return self._expanded(GRAMMAR[name][self.choices[name]].step)

    def __str__(self) -> str:
        reached = self.reached()
        names = dict.fromkeys(name for choice, name in self.choices.items() if choice in reached)
        bursts = (f"{self.bursts[s].pattern} {self.bursts[s].us:.0f}us" for s in self.slots)
        return f"{' '.join(names)} {self.bytes}B ({', '.join(bursts)})"


@dataclass(frozen=True)
class Case:
    seed: int
    mpi: str
    parts: tuple[Part, ...]
    in_phases: bool  # Each part has a loop of its own.
    function: str
    speedup: float  # The share of the function's work that goes. A slowdown is negative.
    run_us: float = RUN_US

    @property
    def source(self) -> str:
        functions = [
            _function(f"{stage}_{index}(struct part *s{more})", head + part.code(stage))
            for index, part in enumerate(self.parts)
            for stage, more, head in _STAGES
            if part.code(stage)
        ]
        prepared = [
            f"prepare(&parts[{index}], {index}, {part.bytes}, {part.first});"
            for index, part in enumerate(self.parts)
        ]
        return "\n\n".join(
            [
                f'#include "{HEADER.name}"\n\nstatic struct part parts[{len(self.parts)}];',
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
            yield f"for (int step = 0; step < {max(round(steps), 2)}; step++) {{"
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


_STAGES = (
    ("set_up", "", ""),
    ("step", ", int step", "int done, which[4];\nMPI_Status status;\nMPI_Message message;\n"),
    ("finish", "", ""),
)


def _function(signature: str, body: str) -> str:
    return f"static void {signature} {{\n{indent(body, '    ')}\n}}"


def called(parts: tuple[Part, ...]) -> list[str]:
    code = "".join(part.code("step") for part in parts)
    return [name for name in (*FUNCTIONS, "filler") if f"{name}(" in code]


def generate(seed: int) -> Case:
    dice = random.Random(seed)
    mpi, count, in_phases = dice.choice(MPIS), dice.choice((1, 1, 2, 2, 3)), dice.random() < 0.3
    us = _log_uniform(dice, SHORTEST_US, LONGEST_US)
    lengths = [us, *(_shorter(dice, us) for _ in range(count - 1))]
    parts = tuple(_part(dice, mpi, length) for length in lengths)
    percent = dice.randint(25, 90) if dice.random() < 0.8 else -dice.randint(25, 100)
    return Case(seed, mpi, parts, in_phases, dice.choice(called(parts)), percent / 100)


def _part(dice: random.Random, mpi: str, us: float) -> Part:
    choices: dict[str, str] = {}

    def choose(choice: str, fixed: Mapping[str, str]) -> None:
        options = {
            name: option
            for name, option in GRAMMAR[choice].items()
            if option.mpi in (None, mpi) and set(option.not_after).isdisjoint(choices.values())
        }
        (drawn,) = dice.choices(list(options), [option.weight for option in options.values()])
        option = options[choices.setdefault(choice, fixed.get(choice, drawn))]
        for name in option.names:
            if name in GRAMMAR and name not in choices:
                choose(name, {**fixed, **option.fixes})

    choose("idiom", {})
    bursts = {slot: _burst(dice, us if slot == "work" else _shorter(dice, us)) for slot in _SLOTS}
    size = 8 * round(_log_uniform(dice, *dice.choice(_SIZES)) / 8)
    return Part(choices, bursts, size, dice.randrange(RANKS))


def _burst(dice: random.Random, us: float) -> Burst:
    pattern, functions = dice.choice(list(PATTERNS)), tuple(dice.sample(FUNCTIONS, 3))
    ratio, side, period = dice.uniform(0.1, 0.9), dice.randrange(2), dice.randint(2, 8)
    # The periodic extra work is a burst too, and keeps to the same limit.
    period = max(min(period, int(LONGEST_US / us)), 2)
    return Burst(pattern, functions, us, ratio, side, period)


def _shorter(dice: random.Random, us: float) -> float:
    return _log_uniform(dice, max(us / 5, SHORTEST_US), us)


def _log_uniform(dice: random.Random, low: float, high: float) -> float:
    return math.exp(dice.uniform(math.log(low), math.log(high)))
