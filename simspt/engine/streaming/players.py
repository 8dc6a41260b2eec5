"""What replays one part for scenarios that share a DAG: all of its replay, or a kept form."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np

from simspt.engine.cost.bursts import Bursts
from simspt.engine.cost.dag import CostedDag
from simspt.engine.lower.builder import Crew, FileWork, LoweredRun
from simspt.engine.options import ReplayOptions
from simspt.engine.run import (
    Evaluator,
    Method,
    Outputs,
    Responses,
    TapeCache,
    choose_evaluator,
    in_threads,
)
from simspt.engine.scenario import Change
from simspt.engine.streaming.part_replay import PartDag, PartReplay, Resumed, Seams
from simspt.engine.streaming.part_strands import NoStrandsError, PartStrands, StepFile
from simspt.engine.streaming.summed import in_rows
from simspt.kernels.dag import FIRST, SECOND, Costs, Locks, Role, TaskDag
from simspt.kernels.tape import LANES, NO_WAITS, VECTOR, Tape
from simspt.machine.machine import Machine
from simspt.support.arrays import NONE, Array, group_ids

_MOST_COSTS = 4_000_000  # Of the classes on all machines.
_BY_TASK = ("weight", "cost_class", "finishes", "successor_start", "successors", "role", "needs")
BY_RANK = Outputs(ranks=True)


class Sharing(NamedTuple):
    """What the threads of a part compete for."""

    has_flows: bool
    has_locks: bool
    busy: Array  # By scenario and link, for how long it is in use.

    @classmethod
    def of(cls, lowered: LoweredRun, costs: Sequence[tuple[Array, Array]]) -> "Sharing":
        """`costs` are those of each scenario's machine."""
        dag = lowered.dag
        busy = np.zeros((len(costs), dag.resources))
        if dag.resources:
            task = np.flatnonzero(dag.role == Role.USE)
            first = dag.cost_class[task]
            link = np.append(dag.needs[task, FIRST], dag.needs[task, SECOND])
            cost_class, weight = np.append(first, dag.second_class[first]), dag.weight[task]
            used = link != NONE
            link, cost_class, weight = link[used], cost_class[used], np.tile(weight, 2)[used]
            pair, example = group_ids(link, cost_class)
            weight, count = np.bincount(pair, weight), np.bincount(pair)
            for row, (scale, offset) in zip(busy, costs, strict=True):
                time = weight * scale[cost_class[example]] + count * offset[cost_class[example]]
                row[:] = np.bincount(link[example], time.clip(0), dag.resources)
        return cls(bool(len(dag.flows.size)), bool(len(dag.locks.lock)), busy)


class Player(Protocol):
    @property
    def seams(self) -> Seams: ...

    def sharing(self, changes: Sequence[Change]) -> Sharing: ...

    def play(self, changes: Sequence[Resumed]) -> Responses:
        """With the finish times that `lay_seams` adds to those of the ranks."""

    def strands(self, changes: Sequence[Resumed], file: StepFile) -> tuple[PartStrands, Costs]:
        """For a replay of all parts at once. The costs have a column for each change."""


class FullPlayer(NamedTuple):
    """It takes any change."""

    replay: PartReplay
    outputs: Outputs = BY_RANK

    @property
    def seams(self) -> Seams:
        return self.replay.seams

    def sharing(self, changes: Sequence[Change]) -> Sharing:
        replay, memory = self.replay, self.replay.memory
        lowered = replay.lowered(changes[0])
        machines = [change.machine or replay.source for change in changes]
        costs = [*map(lowered.machine_costs, machines * bool(lowered.dag.resources))]
        found, shares_memory = (
            Sharing.of(lowered, costs),
            any(map(memory.matters, changes)) if memory else False,
        )
        busy = found.busy if costs else np.zeros((len(changes), 0))
        return found._replace(has_flows=found.has_flows or shares_memory, busy=busy)

    def play(self, changes: Sequence[Resumed]) -> Responses:
        return self.replay.responses(changes, self.outputs)

    def strands(self, changes: Sequence[Resumed], file: StepFile) -> tuple[PartStrands, Costs]:
        if (costed := self.replay.costed(changes)).shares_memory:
            raise NoStrandsError
        return file.add(self.replay, costed), costed.cost_table(changes)


class KeptForm(NamedTuple):
    """All that replays a part on some machines. Its work has a class for each of `rows_of`."""

    seams: Seams
    dag: TaskDag  # With a tape or strands, it has no tasks.
    tape: Tape | None
    strands: PartStrands | None
    file_rows: Array
    costs: list[tuple[Array, Array]]  # By machine.
    sharing: Sharing

    @classmethod
    def of(
        cls,
        replay: PartReplay,
        bursts: Bursts,
        rows: tuple[Array, Array],
        machines: Sequence[Machine],
        file: StepFile | None = None,
    ) -> "KeptForm | None":
        """The machines share a DAG. None if their costs would be larger than that.

        With a `file`, it is kept as strands.
        """
        lowered = replay.lowered(Change(machine=machines[0]))
        if len(machines) * len(lowered.dag.second_class) > _MOST_COSTS:
            return None
        alike = machines[0].changed(node_speeds=())
        costed = CostedDag(lambda: lowered, in_rows(bursts, rows), alike, [Change()])
        dag, strands = costed.dag, file.add(replay, costed) if file else None
        tape = TapeCache().tape(costed, NO_WAITS) if dag.is_plain and not file else None
        if tape or strands:
            emptied: dict[str, Any] = dict.fromkeys(_BY_TASK, np.zeros(0, np.int32))
            dag = dag._replace(**emptied, locks=Locks())
        costs = [*map(lowered.machine_costs, machines)]
        files = np.unique(rows[0][lowered.file_work.op])
        return cls(replay.seams, dag, tape, strands, files, costs, Sharing.of(lowered, costs))


@dataclass(frozen=True, eq=False, kw_only=True)
class _KeptRun(LoweredRun):
    costs: dict[int, tuple[Array, Array]]  # By the machine's `id`.

    def machine_costs(self, machine: Machine) -> tuple[Array, Array]:
        return self.costs[id(machine)]


@dataclass(frozen=True)
class KeptPlayer:
    form: KeptForm
    places: dict[Machine, int]  # In the form's lists.
    summed: Bursts
    row: Array  # By class of work in the form, its row of `summed`.
    source: Machine
    options: ReplayOptions
    outputs: Outputs

    @property
    def seams(self) -> Seams:
        return self.form.seams

    def sharing(self, changes: Sequence[Change]) -> Sharing:
        found = self.form.sharing
        return found._replace(busy=found.busy[[place for _, place in self._places_of(changes)]])

    def play(self, changes: Sequence[Resumed]) -> Responses:
        costed, tape = self._costed(changes), self.form.tape
        dag, row_of = self.form.dag, self._row_of(costed)
        if tape is None:
            second_class = np.zeros(row_of.max() + 1, np.int32)
            second_class[row_of] = dag.second_class
            dag = dag._replace(cost_class=row_of[dag.cost_class], second_class=second_class)
            costed.dag = costed.as_resumed(dag)
            evaluate = choose_evaluator(costed, self.outputs, self.options, TapeCache())
            return evaluate(np.arange(len(changes)))

        threads = self.options.threads
        lanes = min(-(-len(changes) // (threads * VECTOR)) * VECTOR, LANES)

        def on_tape(first: int) -> Array:
            return tape.play(costed.cost_table(changes[first : first + lanes]), row_of)[0].T

        blocks = in_threads(on_tape, range(0, len(changes), lanes), threads)
        return _from_tape(np.concatenate([*blocks]))

    def strands(self, changes: Sequence[Resumed], file: StepFile) -> tuple[PartStrands, Costs]:
        assert self.form.strands
        return self.form.strands, self.costs(changes)

    def costs(self, changes: Sequence[Resumed]) -> Costs:
        """By class of the form."""
        row_of = self._row_of(costed := self._costed(changes))
        return Costs(*(each[row_of] for each in costed.cost_table(changes)))

    def _places_of(self, changes: Sequence[Change]) -> list[tuple[int, int]]:
        """By change: its machine's `id`, which is quick to hash, and its place."""
        machines = [change.machine or self.source for change in changes]
        distinct = {id(machine): machine for machine in machines}
        known = {key: self.places[machine] for key, machine in distinct.items()}
        return [(id(machine), known[id(machine)]) for machine in machines]

    def _costed(self, changes: Sequence[Resumed]) -> PartDag:
        form, none = self.form, np.full(len(self.summed.example), NONE)
        lowered = _KeptRun(
            dag=form.dag._replace(second_class=np.zeros(len(form.costs[0][0]), np.int32)),
            cost_models=(),
            work=none,
            entry=none,
            call=none,
            offered=none[:0],
            taking=none[:0],
            crew=Crew(),
            file_work=FileWork(op=self.row[form.file_rows]),
            costs={key: form.costs[place] for key, place in self._places_of(changes)},
        )
        return PartDag(lambda: lowered, self.summed, self.source, changes)

    def _row_of(self, costed: PartDag) -> Array:
        """By class of the form: its row of the costs, which go by machine, work and file work."""
        of_machine, work = len(self.form.costs[0][0]), costed.work
        _, of_files = np.unique(work.of_op[costed.lowered.file_work.op], return_inverse=True)
        rows = np.arange(-of_machine, 0), work.of_op[self.row], work.classes + of_files
        return np.asarray(np.concatenate(rows) + of_machine, np.int32)


class LanePlayer(NamedTuple):
    """A few scenarios on one tape, each in its own reading of the samples. They cost one play."""

    players: Sequence[KeptPlayer]  # By scenario.

    @property
    def seams(self) -> Seams:
        return self.players[0].seams

    def sharing(self, changes: Sequence[Change]) -> Sharing:
        return self.players[0].sharing(changes)

    def play(self, changes: Sequence[Resumed]) -> Responses:
        tape = self.players[0].form.tape
        assert tape
        columns = (each.costs([change]) for each, change in zip(self.players, changes, strict=True))
        return _from_tape(tape.play(Costs(*map(np.hstack, zip(*columns, strict=True))))[0].T)

    def strands(self, changes: Sequence[Resumed], file: StepFile) -> NoReturn:
        raise NoStrandsError


def _from_tape(finish: Array) -> Responses:
    return Responses(finish.max(axis=1), finish, finish[:, :0], (Method(Evaluator.TAPE),))
