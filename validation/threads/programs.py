"""From a seed to a program of threads, processes or workers, and a change to it."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from validation.generated.cases import FUNCTIONS, WORK_HEADER, Case, draw_change, draw_outline
from validation.generated.grammar import Part, draw_choices, log_uniform, read_grammar
from validation.generated.programs import MPIS, MpiCase

HEADER = Path(__file__).with_name("threads.h")
GRAMMAR = read_grammar(*sorted(HEADER.parent.glob("*.toml")))
TOOLCHAINS = {"gcc": 9, "clang": 7, "openmpi": 3, "mpich": 1}  # With how often each is drawn.
CORES = 2
RUN_US = 260_000
LEAST_ITEMS, MOST_STEPS = 6, 60
# The least and the most that each lesser computation takes, as a share of an ordinary item.
_SIDES = {"make": (0.05, 0.5), "inside": (0.05, 0.5), "hold": (0.3, 2), "serial": (0.03, 0.2)}

# The C code of item i. In the last three, `few` items are long, and have `share` of the work.
PATTERNS = {
    "even": "{f}({us});",
    "halves": "if (i < {items} / 2) {f}({us}); else {g}({us});",
    "alternating": "if (i % 2) {f}({us} + {spread}); else {g}({us} - {spread});",
    "uneven": "{f}({us} + {spread} * hashed(i + 7919 * step));",
    "mixed": "{f}({us} / 2 * (1 + hashed(i + 7919 * step))); {g}({us} / 2);",
    "long-first": "if (i < {few}) {f}({long}); else {g}({us});",
    "long-last": "if (i >= {items} - {few}) {f}({long}); else {g}({us});",
    "long-anywhere": (
        "if ((i + step * {place} + {place}) % {gap} == 0 && i < {few} * {gap}) {f}({long}); "
        "else {g}({us});"
    ),
}


class Side(NamedTuple):
    function: str
    share: float


@dataclass(frozen=True)
class ItemsPart(Part):
    GRAMMAR = GRAMMAR
    SIMPLIFIABLE = (
        *("afterwards", "making", "sum", "combine", "handling", "threads", "team", "capacity"),
        *("wake", "turn", "leave", "channel", "record", "ending", "hearing"),
    )

    pattern: str
    functions: tuple[str, str]
    us: float  # Of an ordinary item.
    share: float
    few: int
    place: int
    sides: Mapping[str, Side]
    is_mpi: bool
    items: int = LEAST_ITEMS

    @property
    def long_us(self) -> float:
        if not self.pattern.startswith("long"):
            return self.us
        rest_us = (self.items - self.few) * self.us
        return max(rest_us * self.share / (1 - self.share) / self.few, 2 * self.us)

    def side_us(self, name: str) -> float:
        """In all, for one step."""
        return self.items * self.us * self.sides[name].share if self.uses(name) else 0

    @property
    def step_us(self) -> float:
        work = (self.items - self.few) * self.us + self.few * self.long_us
        sides = sum(map(self.side_us, ("make", "inside", "hold")))
        is_alone = any(o.fixes.get("threads") == "one" for o in self.options)
        longest = max((work + sides) / CORES, sides, work if is_alone else 0)
        calls = self.items * sum(option.call_us for option in self.options)
        return longest + self.long_us / 3 + self.side_us("serial") + calls

    def filling(self, name: str) -> str:
        if name in _SIDES:
            us = self.side_us(name) / (1 if name == "serial" else self.items)
            return f"{self.sides[name].function}({us:.1f});"
        if name in ("items", "pause"):
            return str(self.items if name == "items" else math.ceil(min(self.us / 20, 200)))
        f, g = {"work": self.functions, "cost": ("s->costs[i] += ",) * 2}[name]
        lengths = {"us": self.us, "long": self.long_us, "spread": 1.5 * self.share * self.us}
        numbers = {"items": self.items, "few": self.few, "gap": self.items // self.few}
        texts = {key: f"{us:.1f}" for key, us in lengths.items()}
        return PATTERNS[self.pattern].format(f=f, g=g, place=self.place, **numbers, **texts)

    def preparation(self, index: int) -> str:
        if not self.is_mpi:
            return f"prepare(&parts[{index}]);"
        return (
            "keep_workers_apart();\n" * (index == 0) + f"prepare(&parts[{index}], {index}, 8, 0);"
        )

    def plainer(self, function: str) -> Iterator[tuple[str, Self]]:
        if self.pattern != "even":
            yield "even", replace(self, pattern="even", functions=self._leading(function))
        if self.pattern in ("long-last", "long-anywhere"):
            yield "long-first", replace(self, pattern="long-first")
        if self.pattern.startswith("long") and self.few > 1:
            yield "one long item", replace(self, few=1)

    def _leading(self, function: str) -> tuple[str, str]:
        f, g = self.functions
        return (g, f) if f"{function}(" in self.filling("work") and function == g else (f, g)

    def sized(self, step_us: float) -> Self:
        """With as many items as fill a step of that length, or shorter ones if too few would."""
        many = replace(self, items=1000)
        items = max(round(many.items * step_us / many.step_us), LEAST_ITEMS)
        return replace(self, items=items, us=self.us * min(step_us / self.step_us, 1))

    def __str__(self) -> str:
        long = f", {self.few} of {self.long_us:.0f}us" * (self.long_us > self.us)
        return f"{self.idiom} ({self.items} {self.pattern} {self.us:.0f}us{long})"


class ThreadsCase(Case):
    @property
    def headers(self) -> tuple[Path, ...]:
        return HEADER, WORK_HEADER

    @property
    def compiler(self) -> list[str]:
        return [self.toolchain, "-fopenmp" if "#pragma omp" in self.source else "-pthread"]

    @property
    def launcher(self) -> list[str]:
        return []


class WorkersCase(MpiCase):
    LEAST_STEPS = 1

    @property
    def headers(self) -> tuple[Path, ...]:
        return HEADER.with_name("workers.h"), *super().headers

    @property
    def launcher(self) -> list[str]:
        if self.toolchain == "mpich":
            return super().launcher
        crowded = ["--oversubscribe", "--bind-to", "none", "--mca", "mpi_yield_when_idle", "1"]
        return [*super().launcher[:-1], "3", *crowded]


def plain_part(choices: Mapping[str, str], **fields: Any) -> ItemsPart:
    """With the first option of every other choice. `solve` has any long item."""
    firsts = {choice: next(iter(options)) for choice, options in GRAMMAR.items()}
    chosen = {**firsts, **GRAMMAR["idiom"][choices["idiom"]].fixes, **choices}
    is_mpi = not GRAMMAR["idiom"][chosen["idiom"]].suits("gcc")
    return replace(ItemsPart(chosen, "even", FUNCTIONS[:2], 1000, 0.5, 1, 1, {}, is_mpi), **fields)


def case_of(seed: int, toolchain: str, *fields: Any) -> Case:
    return (WorkersCase if toolchain in MPIS else ThreadsCase)(seed, toolchain, *fields)


def generate(seed: int) -> Case:
    dice = random.Random(f"threads {seed}")
    (toolchain,) = dice.choices(list(TOOLCHAINS), list(TOOLCHAINS.values()))
    in_phases, lengths = draw_outline(dice)
    drawn = [_part(dice, toolchain, us) for us in lengths]
    part_us = RUN_US / len(drawn)
    most_steps = max(min(part_us / max(part.step_us for part in drawn), MOST_STEPS), 1)
    steps = 1 if dice.random() < 0.4 else int(log_uniform(dice, 1, most_steps + 1))
    parts = tuple(part.sized(part_us / steps) for part in drawn)
    return case_of(seed, toolchain, parts, in_phases, *draw_change(dice, parts), RUN_US)


def _part(dice: random.Random, toolchain: str, us: float) -> ItemsPart:
    part = ItemsPart(
        choices=draw_choices(dice, GRAMMAR, toolchain),
        pattern=dice.choice(list(PATTERNS)),
        functions=tuple(dice.sample(FUNCTIONS, 2)),
        us=us,
        share=dice.uniform(0.15, 0.6),
        few=dice.choice((1, 1, 2, 3)),
        place=dice.randrange(1, 100_000),
        sides={
            name: Side(dice.choice(FUNCTIONS), log_uniform(dice, *shares))
            for name, shares in _SIDES.items()
        },
        is_mpi=toolchain in MPIS,
    )
    least = max(option.least_us for option in part.options)
    most = min(option.most_us for option in part.options)
    if not least <= us <= most:
        us = (
            log_uniform(dice, least, 5 * least)
            if us < least
            else log_uniform(dice, most / 10, most)
        )
    return replace(part, us=us)
