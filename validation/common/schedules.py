"""Seeded schedules, written in the input format of each simulator.

A pattern gives one iteration of one rank, which ends with a calc. All messages are eager.
"""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

BYTES = 1024
CALC_NS = (8_000, 12_000)


class Step(NamedTuple):
    verb: str  # calc, send, recv, isend, irecv or wait
    peer: int = 0
    wildcard: bool = False  # GOAL takes any source. The other formats take `peer`.


CALC, WAIT = Step("calc"), Step("wait")


def _neighbours(rank: int, ranks: int, direction: int) -> list[int]:
    """Those after (+1) or before (-1) `rank` on an open square grid."""
    side = math.isqrt(ranks)
    row, column = divmod(rank, side)
    places = ((row, column + direction), (row + direction, column))
    return [y * side + x for y, x in places if 0 <= x < side and 0 <= y < side]


def _exchange(sources: list[int], dests: list[int]) -> list[Step]:
    return [*(Step("irecv", peer) for peer in sources), *(Step("isend", peer) for peer in dests)]


def stencil(rank: int, ranks: int) -> Iterator[Step]:
    """A halo exchange behind interior work, and an allreduce by recursive doubling."""
    around = _neighbours(rank, ranks, -1) + _neighbours(rank, ranks, +1)
    yield from (*_exchange(around, around), CALC, WAIT)
    for bit in range(ranks.bit_length() - 1):
        partner = [rank ^ 1 << bit]
        yield from (*_exchange(partner, partner), WAIT)
    yield CALC


def wavefront(rank: int, ranks: int) -> Iterator[Step]:
    """A blocking sweep from one corner, and one back."""
    for direction in (+1, -1):
        yield from (Step("recv", peer) for peer in _neighbours(rank, ranks, -direction))
        yield CALC
        yield from (Step("send", peer) for peer in _neighbours(rank, ranks, direction))
    yield CALC


def all_to_all(rank: int, ranks: int) -> Iterator[Step]:
    others = [(rank + shift) % ranks for shift in range(1, ranks)]
    yield from (*_exchange(others[::-1], others), WAIT, CALC)


def master_worker(rank: int, ranks: int) -> Iterator[Step]:
    if rank:
        yield from (Step("recv", 0), CALC, Step("send", 0), CALC)
        return
    yield from (Step("send", worker) for worker in range(1, ranks))
    for worker in range(1, ranks):
        yield from (Step("recv", worker, wildcard=True), CALC)


PATTERNS = {
    "stencil": stencil,
    "wavefront": wavefront,
    "all-to-all": all_to_all,
    "master-worker": master_worker,
}


@dataclass(frozen=True)
class Schedule:
    pattern: str
    ranks: int  # A power of 4.
    size: int  # The operations asked for; whole iterations come near it.

    def steps(self, rank: int) -> list[Step]:
        return list(PATTERNS[self.pattern](rank, self.ranks))

    @cached_property
    def _operations_an_iteration(self) -> int:
        return sum(step != WAIT for rank in range(self.ranks) for step in self.steps(rank))

    @property
    def iterations(self) -> int:
        return max(round(self.size / self._operations_an_iteration), 1)

    @property
    def operations(self) -> int:
        """Calcs, sends and receives, with the empty calc that opens each rank."""
        return self.iterations * self._operations_an_iteration + self.ranks

    def filled(self, rank: int, template: str) -> Iterator[str]:
        """`template` for each iteration, with a duration in place of each `%d`."""
        draw, calcs = random.Random(rank).randint, range(template.count("%d"))
        for _ in range(self.iterations):
            yield template % tuple(draw(*CALC_NS) for _ in calcs)


def write_goal(schedule: Schedule, path: Path) -> Path:
    with path.open("w") as file:
        file.write(f"num_ranks {schedule.ranks}\n")
        for rank in range(schedule.ranks):
            template, last = _goal_iteration(schedule.steps(rank))
            file.write(f"rank {rank} {{\nl0{last}: calc 0\n")
            for before, text in enumerate(schedule.filled(rank, template)):
                file.write(text.replace("<", f"l{before}").replace("@", f"l{before + 1}"))
            file.write("}\n")
    return path


def _goal_iteration(steps: list[Step]) -> tuple[str, str]:
    """The text, with labels after `@` (this iteration) or `<` (the last), and its final label."""
    count = sum(step != WAIT for step in steps)
    numbers = [str(number).zfill(len(str(count - 1))) for number in range(count)]
    labels = (f"@{number}" for number in numbers)
    lines, needs, posted = [], [f"requires <{numbers[-1]}"], []
    for step in steps:
        if step == WAIT:
            needs = [need for need in needs if need.startswith("requires")] + posted
            posted = []
            continue
        label, source = next(labels), -1 if step.wildcard else step.peer
        action = {
            "calc": "calc %d",
            "send": f"send {BYTES}b to {step.peer} tag 0",
            "recv": f"recv {BYTES}b from {source} tag 0",
        }[step.verb.removeprefix("i")]
        lines += [f"{label}: {action}\n", *(f"{label} {need}\n" for need in needs)]
        if step.verb.startswith("i"):
            needs = [f"irequires {label}"]
            posted.append(f"requires {label}")
        else:
            needs = [f"requires {label}"]
    return "".join(lines), numbers[-1]


def write_simgrid(schedule: Schedule, folder: Path) -> Path:
    """A time-independent trace for each rank, and the list of them. A flop is a nanosecond."""
    paths = [folder / f"rank{rank}.txt" for rank in range(schedule.ranks)]
    for rank, path in enumerate(paths):
        words = {"calc": "compute %d", "wait": "waitall"}
        template = "".join(
            f"{rank} {words.get(step.verb, f'{step.verb} {step.peer} 0 {BYTES}')}\n"
            for step in schedule.steps(rank)
        )
        with path.open("w") as file:
            file.writelines((f"{rank} init\n", *schedule.filled(rank, template)))
            file.write(f"{rank} finalize\n")
    (folder / "traces.txt").write_text("".join(f"{path}\n" for path in paths))
    return folder / "traces.txt"


def write_dimemas(schedule: Schedule, path: Path) -> Path:
    """Each rank's records, and then the table of where they begin, which the header points to."""
    ranks = schedule.ranks
    header = f'#DIMEMAS:"speed":1,%018d:{ranks}({",".join("1" * ranks)}),1\n'
    with path.open("w") as file:
        file.write(header % 0 + f"d:1:1:{ranks}:{':'.join(map(str, range(ranks)))}\n")
        starts = []
        for rank in range(ranks):
            starts.append(f"s:{rank}:{file.tell()}\n")
            file.write(f"1:{rank}:0:1e-9\n")  # Dimemas skips a rank that opens with a message.
            file.writelines(schedule.filled(rank, _dimemas_iteration(rank, schedule.steps(rank))))
        table = file.tell()
        file.writelines(starts)
        file.seek(0)
        file.write(header % table)
    return path


def _dimemas_iteration(rank: int, steps: list[Step]) -> str:
    records = {"send": (2, 0), "isend": (2, 2), "recv": (3, 0), "irecv": (3, 1), "wait": (3, 2)}

    def message(verb: str, peer: int) -> str:
        record, mode = records[verb]
        return f"{record}:{rank}:0:{peer}:-1:{BYTES}:0:1:{mode}\n"

    lines, awaited = [], []
    for step in steps:
        if step == WAIT:
            lines += [message("wait", peer) for peer in awaited]
            awaited = []
        else:
            lines.append(f"1:{rank}:0:%de-9\n" if step == CALC else message(step.verb, step.peer))
            awaited += [step.peer] * (step.verb == "irecv")
    return "".join(lines)
