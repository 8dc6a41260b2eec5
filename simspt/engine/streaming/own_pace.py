"""Replaying all the parts of a run at once, with each thread going through them at its own pace.

A thread then meets at a lock whoever is there in the whole run, however far they have drifted.
"""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from simspt.engine.run import Evaluator, Method, Responses, in_threads
from simspt.engine.scenario import Change
from simspt.engine.streaming.part_replay import Resumed, Seams
from simspt.engine.streaming.part_strands import PartStrands, StepFile
from simspt.engine.streaming.passes import Cast
from simspt.kernels.dag import Costs
from simspt.kernels.strand_loop import Braid, run_strands
from simspt.support.arrays import NONE, Array
from simspt.support.errors import StalledError
from simspt.support.memory import give_back_memory, reserve
from simspt.support.progress import stage


class _GateTies:
    """Which finish time each gate waits for. Each is a part and a number in it."""

    def __init__(self, ranks: int) -> None:
        self.found: list[tuple[int, int, int, int]] = []
        self._ranks, self._parts, self._origin = ranks, 0, np.nan
        self._ends: dict[int, tuple[int, int]] = {}
        self._entries: dict[int, tuple[int, int]] = {}

    def add(self, seams: Seams) -> Array:
        """Returns the gates' times. Threads that nothing starts begin as they were recorded."""
        part, resumes, gates = self._parts, seams.resumed != NONE, np.zeros(len(seams.echoes))
        if np.isnan(self._origin) and resumes.any():
            self._origin = seams.began[resumes].min()
        for gate, key in enumerate(np.where(resumes, seams.resumed, seams.echoes).tolist()):
            if awaited := (self._ends if resumes[gate] else self._entries).get(key):
                self.found.append((*awaited, part, gate))
            elif resumes[gate]:
                gates[gate] = max(seams.began[gate] - self._origin, 0)
        first = self._ranks
        for known, keys in ((self._ends, seams.threads), (self._entries, seams.echoed)):
            known |= {key: (part, rank) for rank, key in enumerate(keys.tolist(), first)}
            first += len(keys)
        self._parts += 1
        return gates


class _Priced(NamedTuple):
    """One part, for the scenarios that share its DAG."""

    form: PartStrands
    costs: Costs


def at_own_pace(
    casts: Iterable[tuple[Sequence[Change], Cast]],
    file: StepFile,
    ranks: int,
    jobs: int,
    wake_factor: float,
) -> Responses:
    """For each part: the changes as they are there, and what replays them."""
    ties, priced, chosen = _GateTies(ranks), list[_Priced](), []
    for changes, cast in casts:
        if not cast:
            continue
        gates, places = ties.add(cast[0][1].seams), np.empty((len(changes), 2), int)
        while cast:
            rows, player = cast.pop()
            places[rows, 0], places[rows, 1] = len(priced), np.arange(len(rows))
            resumed = [Resumed.of(changes[row], gates, gates[:0]) for row in rows]
            priced.append(_Priced(*player.strands(resumed, file)))
            reserve(4 * priced[-1].costs.scale.nbytes, "Pricing the work that remedies move")
            del player
        chosen.append(places)
    give_back_memory()  # What making the parts has left, before the steps take their place.
    steps, give_back = file.shelf.mapped()

    @cache
    def braid_of(numbers: tuple[int, ...]) -> Braid:
        return _braided(steps, [priced[number] for number in numbers], ties)

    def replay(places: Array) -> Array:
        braid = braid_of(tuple(places[:, 0].tolist()))
        columns = ([each[:, column] for each in priced[n].costs] for n, column in places)
        costs = Costs(*map(np.concatenate, zip(*columns, strict=True)))
        if (finish := run_strands(braid, costs, wake_factor, give_back)) is None:
            raise StalledError("Deadlock: threads take their locks in an order that blocks them.")
        return np.asarray(finish[braid.first_rank[:-1, None] + np.arange(ranks)].max(axis=0))

    by_scenario, found = [*np.stack(chosen, axis=1)], []
    with stage("Replaying scenarios", len(by_scenario)) as advance:
        for each in in_threads(replay, by_scenario, jobs):
            found.append(each)
            advance(1)
    finish = np.array(found)
    return Responses(finish.max(axis=1), finish, finish[:, :0], (Method(Evaluator.EVENT_LOOP),))


def _braided(steps: Array, parts: Sequence[_Priced], ties: _GateTies) -> Braid:
    forms = [each.form for each in parts]
    sizes = [(form.strands.ranks, len(form.strands.first), len(form.gates)) for form in forms]
    first_rank, first_strand, first_gate = np.cumsum([(0, 0, 0), *sizes], axis=0).T
    earlier, rank, later, gate = np.array(ties.found, int).reshape(-1, 4).T
    follower = np.concatenate([form.gates for form in forms])[first_gate[later] + gate]
    return Braid.of(
        steps,
        [form.strands for form in forms],
        [len(each.costs.scale) for each in parts],
        [form.shared_locks for form in forms],
        (first_rank[earlier] + rank, first_strand[later] + follower),
    )
