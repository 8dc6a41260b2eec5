"""Making each part of a long run ready in turn, from what an earlier pass kept wherever it can."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from simspt.engine.anchor.readings import Doubt, Reading
from simspt.engine.cost.bursts import SAMPLING_DOUBTS, Bursts
from simspt.engine.cost.work import delayed_ops
from simspt.engine.options import ReplayOptions
from simspt.engine.run import Outputs
from simspt.engine.scenario import Change, Target
from simspt.engine.streaming.errors import WholeRunError
from simspt.engine.streaming.part_replay import OF_BURSTS, PartReplay, replay_of_part
from simspt.engine.streaming.part_strands import StepFile
from simspt.engine.streaming.players import (
    BY_RANK,
    FullPlayer,
    KeptForm,
    KeptPlayer,
    LanePlayer,
    Player,
)
from simspt.engine.streaming.shelf import Item, Shelf
from simspt.engine.streaming.summed import BurstSums, FoldedGroups, SumsOfRows, rows_of
from simspt.engine.streaming.survey import Survey
from simspt.graph.graph import Graph
from simspt.machine.machine import Machine
from simspt.support.arrays import Array

_MOST_FORMS = 4  # Of one part. Each DAG has its own.
_OF_GROUPS = (*OF_BURSTS, *SAMPLING_DOUBTS)
_NOT_IN_A_FORM = (Doubt.JITTER, Doubt.MEMORY)
Cast = list[tuple[Array, Player]]  # For some rows of a batch, what replays them.


@dataclass(frozen=True, eq=False)
class Batch:
    """Some changes, in one reading and one kind of order."""

    changes: Sequence[Change]
    options: ReplayOptions
    reading: Reading | None
    source: Machine
    is_sampled: bool  # Whether samples have a say in its costs.
    later: Sequence[Change] = ()  # The rest of its study, for which the parts are made ready too.
    outputs: Outputs = BY_RANK
    keeps: bool = True  # Otherwise so few replays are needed that a tape would not pay.
    # Further rows: each is one of `changes`, in another reading of the samples.
    asides: Sequence[tuple[Reading, int]] = ()
    as_strands: bool = False

    @cached_property
    def machines(self) -> tuple[list[Machine], Array]:
        """The distinct ones, and the number of each change's."""
        given = [each.machine or self.source for each in (*self.changes, *self.later)]
        numbers: dict[Machine, int] = {}
        by_id = {id(each): each for each in given}
        found = {key: numbers.setdefault(each, len(numbers)) for key, each in by_id.items()}
        return list(numbers), np.array([found[id(each)] for each in given[: len(self.changes)]])


class _Kept(NamedTuple):
    form: Callable[[], KeptForm]
    sums: dict[Reading | None, Callable[[], SumsOfRows]]  # By the reading of the samples.
    places: dict[Machine, int]
    is_folded: bool
    deals_jobs: bool  # A change to some ranks then needs classes of its own.


class Passes:
    """It learns as it goes, and nothing that it keeps changes an answer."""

    def __init__(
        self, survey: Survey, graph: Graph, source: Machine, options: ReplayOptions
    ) -> None:
        """`graph` has the run's sites, also the derived ones."""
        self.survey, self._graph, self._source, self._options = survey, graph, source, options
        self.open: defaultdict[int, dict[Reading, None]] = defaultdict(dict)  # By part.
        self.contested: set[Machine] = set()  # Those on which something competes in some part.
        self.sampled_sites: set[int] = set()
        self.keeps_readings = False  # Whether the other readings are asked often enough for that.
        self.has_kept = False  # For a whole study, and not only for its other readings.
        self._remaking: set[Reading] = set()
        self._shelf, self._outside = Shelf(), set[int]()
        self.step_file = StepFile(Shelf(), sum(survey.run.sizes))
        self._kept: defaultdict[Hashable, list[_Kept]] = defaultdict(list)
        self._sums: dict[int, Callable[[], BurstSums]] = {}
        self._visits: dict[int, Array] = {}
        self._folded: dict[int, Callable[[], FoldedGroups] | None] = {}  # None without room.

    def remakes(self, number: int) -> set[Reading]:
        """The readings for which that part has to be made anew."""
        return {each for each in [*self.open[number]] if each.doubt not in SAMPLING_DOUBTS}

    def replay(
        self, number: int, options: ReplayOptions, reading: Reading | None = None
    ) -> PartReplay | None:
        """None if the part lies outside the window."""
        how = replace(self._options, order=options.order)
        found = replay_of_part(self.survey, number, self._graph.stacks, self._source, how, reading)
        if found is None:
            self._outside.add(number)
        elif (folded := self._folded.get(number)) and found.doubt not in _OF_GROUPS:
            folded().give_to(found.bursts)
        return found

    def cast(self, number: int, batch: Batch, changes: Sequence[Change]) -> Cast:
        """`changes` are those of `batch`, with their visits counted in this part."""
        if number in self._outside:
            return []
        reading = batch.reading if batch.reading in self.open[number] else None
        is_likely = reading is None or reading.doubt in SAMPLING_DOUBTS
        is_recorded = batch.options.order == "recorded"
        key = number, is_recorded, batch.as_strands, None if is_likely else reading
        if found := self._from_shelf(self._kept[key], batch, changes, reading):
            return found
        if (replay := self.replay(number, batch.options, reading)) is None:
            return []
        if reading is None:
            self.listen(number, replay, batch, changes)
        keeps = reading is None
        if self.keeps_readings:  # Such a study asks about each other machine only once.
            is_plain = reading is None or not (is_likely or reading.doubt in _NOT_IN_A_FORM)
            keeps = is_plain and len(batch.machines[0]) == 1
        if keeps and (batch.keeps or batch.asides) and all(map(_is_keepable, changes)):
            fresh = self._keep(key, replay, batch)
            if found := self._from_shelf(fresh, batch, changes, reading):
                return found
        shape = replay.batches(changes)
        cast: Cast = []
        for rows in (np.flatnonzero(shape == each) for each in set(shape)):
            # A few DAGs are lowered now, while the part before is being replayed.
            is_early = shape.max() < _MOST_FORMS
            own = replay.with_own_dags() if is_early and cast else replay
            cast.append((rows, FullPlayer(own, batch.outputs)))
            if is_early:
                own.lowered(changes[rows[0]])
        is_fixed = len(cast) == 1 and replay.lowered(changes[0]).dag.is_plain
        if reading is None and not (is_fixed and all(map(replay.order_is_fixed, changes))):
            self.contested.update(
                change.machine or self._source for change in changes if not change.remedies
            )
        for row, (other, like) in enumerate(batch.asides, len(changes)):
            # The rows of one DAG stay together, as a replay keeps only its latest.
            place = next(n for n, (rows, _) in enumerate(cast) if like in rows)
            player = cast[place][1]
            assert isinstance(player, FullPlayer)
            cast.insert(
                place, (np.array([row]), player._replace(replay=player.replay.read_as(other)))
            )
        return cast

    def sums(self, number: int) -> BurstSums | None:
        """With the samples folded. None if the part lies outside the window."""
        if number in self._sums:
            return self._sums[number]()
        if number in self._outside or (replay := self.replay(number, self._options)) is None:
            return None
        self._sums[number] = self._shelved(BurstSums.of(replay.bursts))
        return self._sums[number]()

    def in_part(self, number: int, change: Change) -> Change:
        """`change`, whose visits count from the run's beginning, for one part."""
        if _names_no_visit(change):
            return change
        sites = self._graph.sites
        if any(t.visit is not None and sites[t.site].kind == "region" for t, _ in change.speedups):
            raise WholeRunError("A speedup of one visit to a region")
        speedups, delays = (
            tuple((here, by) for target, by in each for here in self._located(number, target))
            for each in (change.speedups, change.delays)
        )
        return replace(change, speedups=speedups, delays=delays)

    def _located(self, number: int, target: Target) -> Iterator[Target]:
        if target.visit is None:
            yield target
            return
        before, after = self._visits_before(target.site)[number : number + 2]
        for rank in target.ranks or ():
            if before[rank] <= target.visit < after[rank]:
                yield target._replace(ranks=(rank,), visit=target.visit - int(before[rank]))

    def _visits_before(self, site: int) -> Array:
        """By part and rank."""
        run = self.survey.run
        if len(run.threads) > run.ranks or self.survey.repeats_itself:
            raise WholeRunError("Naming a visit among threads, or among repeated iterations,")
        if site not in self._visits:
            counts = np.zeros((len(run) + 1, run.ranks))
            for number in range(len(run)):
                if sums := self.sums(number):
                    ops = sums.ops.take(delayed_ops(sums.bursts(self._graph), Target(site)))
                    counts[number + 1] = np.bincount(ops.thread, ops.visits, run.ranks)
            self._visits[site] = np.cumsum(counts, axis=0)
        return self._visits[site]

    def listen(
        self, number: int, replay: PartReplay, batch: Batch, changes: Sequence[Change]
    ) -> None:
        """Note what the part leaves in doubt."""
        changes = [*changes, *(Change(machine=machine) for machine in batch.machines[0])]
        replay.batches(changes)  # Some rules are only asked once the machine is known.
        folds = batch.is_sampled and number not in self._folded
        self.open[number] |= dict.fromkeys(replay.open_readings(changes, folds))
        self._remaking = self._remaking | self.remakes(number)
        if folds:
            self._folded[number] = self._shelf.keep(FoldedGroups.of(replay.bursts))
        self.sampled_sites.update(replay.sampled_sites.tolist())

    def _keep(self, key: Hashable, replay: PartReplay, batch: Batch) -> list[_Kept]:
        """Returns the new forms as they are, whether or not the shelf had room."""
        machines, memory = batch.machines[0], replay.memory
        plain = [Change(machine=machine) for machine in machines]
        shape = replay.batches(plain)
        if shape.max() >= _MOST_FORMS or (memory and any(map(memory.matters, plain))):
            return []
        bursts = replay.bursts if batch.is_sampled else replay.bursts.for_sites(())
        # No reading settles two doubts.
        others = [r for r in bursts.other_readings if r.doubt is Doubt.TURNS and not replay.doubt]
        readings: dict[Reading | None, Bursts] = {each: bursts.read_as(each) for each in others}
        readings[None] = bursts
        rows = rows_of(*readings.values())
        sums = {key: self._shelved(SumsOfRows.of(each, rows)) for key, each in readings.items()}
        fresh = []
        if bursts.folds and replay.doubt is None:
            self._sums[replay.number] = lambda: sums[None]().sums
        for each in range(shape.max() + 1):
            alike = [machines[row] for row in np.flatnonzero(shape == each)]
            file = self.step_file if batch.as_strands else None
            if (form := KeptForm.of(replay, bursts, rows, alike, file)) is None:
                return []
            if form.tape is None:
                self.contested.update(alike)
            places = {machine: place for place, machine in enumerate(alike)}
            deals = bool(len(form.dag.pools.start))
            fresh.append(_Kept(_giving(form), sums, places, bursts.folds, deals))
            is_wanted = batch.keeps or self._remaking - self.remakes(replay.number)
            if is_wanted and (kept_form := self._shelf.keep(form)):
                self.has_kept |= batch.keeps
                self._kept[key].insert(0, fresh[-1]._replace(form=kept_form))
        del self._kept[key][_MOST_FORMS:]
        return fresh

    def _shelved(self, sums: Item) -> Callable[[], Item]:
        return self._shelf.keep(sums) or (lambda: sums)

    def _from_shelf(
        self, kept: list[_Kept], batch: Batch, changes: Sequence[Change], reading: Reading | None
    ) -> Cast:
        """Empty unless they cover all the changes."""
        if not kept or not all(map(_is_keepable, changes)):
            return []
        machines, of_change = batch.machines
        chosen: list[tuple[Array, _Kept]] = []
        left = np.ones(len(changes), bool)
        for each in kept:
            if batch.is_sampled > each.is_folded or (each.deals_jobs and _is_by_rank(batch)):
                continue
            has = np.array([machine in each.places for machine in machines])[of_change] & left
            chosen += [(np.flatnonzero(has), each)] * bool(has.any())
            left &= ~has
        if left.any():
            return []
        players = [self._player(each, batch, reading) for _, each in chosen]
        if batch.asides and len(chosen) == 1 and players[0].form.tape:
            players *= len(changes)
            players += [self._player(chosen[0][1], batch, other) for other, _ in batch.asides]
            return [(np.arange(len(players)), LanePlayer(players))]
        cast: Cast = [(rows, player) for (rows, _), player in zip(chosen, players, strict=True)]
        for row, (other, like) in enumerate(batch.asides, len(changes)):
            each = next(each for rows, each in chosen if like in rows)
            cast.append((np.array([row]), self._player(each, batch, other)))
        return cast

    def _player(self, kept: _Kept, batch: Batch, reading: Reading | None) -> KeptPlayer:
        lean = (1 if reading.verdict else -1) if reading and reading.doubt is Doubt.SHARES else 0
        sums, row = kept.sums.get(reading, kept.sums[None])()
        summed = sums.bursts(self._graph, lean)
        options = replace(batch.options, jobs=batch.options.threads)
        return KeptPlayer(
            kept.form(), kept.places, summed, row, self._source, options, batch.outputs
        )


def _giving(form: KeptForm) -> Callable[[], KeptForm]:
    return lambda: form


def _names_no_visit(change: Change) -> bool:
    return all(target.visit is None for target, _ in (*change.speedups, *change.delays))


def _is_keepable(change: Change) -> bool:
    return not change.remedies and _names_no_visit(change)


def _is_by_rank(batch: Batch) -> bool:
    targets = (target for c in batch.changes for target, _ in (*c.speedups, *c.delays))
    machines = batch.source, *batch.machines[0]
    return any(t.ranks for t in targets) or any(each.node_speeds for each in machines)
