"""Taking scenarios through the parts of a long run, one after another."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from simspt.engine.anchor.readings import Doubt, Judge, Reading
from simspt.engine.anchor.wakeups import wake_factor
from simspt.engine.cost.bursts import Bursts
from simspt.engine.replay import Replay
from simspt.engine.run import Method, Responses, in_turn
from simspt.engine.scenario import Change
from simspt.engine.streaming.crossing import RunningTimes, RunningWaits, least_exact
from simspt.engine.streaming.drift import NOTABLE_DRIFT, prefer_whole
from simspt.engine.streaming.errors import WholeRunError
from simspt.engine.streaming.frontier import Frontier
from simspt.engine.streaming.own_pace import at_own_pace
from simspt.engine.streaming.part_replay import PartReplay, Resumed
from simspt.engine.streaming.part_strands import NoStrandsError
from simspt.engine.streaming.passes import Batch, Cast, Passes
from simspt.engine.streaming.players import FullPlayer, Player
from simspt.engine.streaming.survey import MOST_AT_ONCE
from simspt.engine.timeline import Timeline
from simspt.graph.parts import LongRun
from simspt.support.arrays import Array
from simspt.support.errors import Caveat, StalledError
from simspt.support.memory import give_back_memory
from simspt.support.progress import stage
from simspt.support.threads import one_ahead

DRIFTING = Reading(Doubt.DRIFT, True)


class PartTimeline(NamedTuple):
    """`replay.timeline(change)` is `timeline`. Its times count from the window's start.

    The operations whose `echo` is not NONE only stand for earlier parts. They take no time.
    """

    replay: PartReplay
    change: Change
    timeline: Timeline
    weight: float  # The next part begins that many of this one's lengths later.
    beside: float  # The run time so far under the other change, or 0.


class _Parting(NamedTuple):
    """Where a small batch stood before the first part that some reading has to make anew."""

    changes: list[Change]
    order: str
    number: int
    frontier: Frontier


@dataclass
class _Learned:
    """What all readings of one run have found so far."""

    bursts: Bursts | None = None
    tried: set[tuple[object, ...]] = field(default_factory=set)
    caveats: dict[object, list[Caveat]] = field(default_factory=dict)
    drifts: bool = False
    in_step: bool = False  # Whether threads are kept so even at busy locks.
    waits: RunningWaits | None = None
    parting: _Parting | None = None
    foreseen: dict[Change, None] = field(default_factory=dict)
    # By order and reading, the answers to those.
    forecasts: dict[tuple[str, Reading | None], Responses] = field(default_factory=dict)
    # By order, reading and change, the latest answers of small batches.
    answers: dict[tuple[str, Reading | None, Change], Responses] = field(default_factory=dict)
    # Likewise, those of larger batches that would be the same in any other.
    exact: dict[tuple[str, Reading | None, Change], Responses] = field(default_factory=dict)


@dataclass(frozen=True, eq=False, kw_only=True)
class PartwiseReplay(Replay):
    """What StreamedReplay does part by part."""

    run: LongRun
    _passes: Passes
    _learned: _Learned = field(default_factory=_Learned)

    def replays(self) -> Iterator[PartReplay]:
        """Those of the parts in the window."""
        yield from filter(None, map(self.part, range(len(self.run))))

    def part(self, number: int) -> PartReplay | None:
        """None if it lies outside the window."""
        return self._passes.replay(number, self.options, self._reading)

    def typical_part(self, share: float = 0.5) -> PartReplay:
        """The one in which half of the window's time has passed, or another share."""
        give_back_memory()  # The threads of earlier passes hold it, and this one goes on alone.
        middle = self._passes.survey.part_at(share, self.options.window)
        nearest = sorted(range(len(self.run)), key=lambda number: abs(number - middle))
        return next(filter(None, map(self.part, nearest)))

    def in_part(self, part: PartReplay, change: Change) -> Change:
        """`change` with its visits counted from that part's beginning."""
        return self._passes.in_part(part.number, change)

    def keep_in_step(self) -> None:
        """For an analysis of timelines. They go part by part, and all its answers have to agree."""
        if self._has_own_pace:
            self._learned.exact.clear()
        self._learned.in_step = True
        self._check_survey()

    def timelines(
        self,
        change: Change,
        beside: Change | None = None,
        prepare: Callable[[PartReplay], object] | None = None,
    ) -> Iterator[PartTimeline]:
        """Each part's in turn. Let go of one before asking for the next.

        Another change can be replayed `beside` it, which spares making the parts ready again.
        If that is one of the foreseen changes, they all are.
        `prepare` is shown each part first, in the thread that makes them ready.
        """
        foreseen, key = self._learned.foreseen, (self.options.order, self._reading)
        forecasts = beside in foreseen and key not in self._learned.forecasts
        others = [*foreseen] if forecasts else [beside] if beside else []
        frontier, other = self._frontier(1), RunningTimes(self._frontier(len(others)), others)
        both = self._batch(changes := [change, *others], self.is_sampled(changes))
        found = list[PartTimeline]()
        waits = self._learned.waits
        if waits and (self._reading or not waits.can_follow(change, self.options.order)):
            waits = None

        def make_ready(number: int) -> tuple[PartReplay, Change, float] | None:
            if (part := self.part(number)) is None:
                return None
            if prepare:
                prepare(part)
            own, *theirs = (self.in_part(part, each) for each in changes)
            contested = other.add(part, theirs) + [own] * (not part.order_is_fixed(own))
            if self._reading is None:
                self._passes.listen(number, part, both, [own, *theirs])
                machines = (each.machine or self.source for each in contested if not each.remedies)
                self._passes.contested.update(machines)
            return part, own, other.responses().run_time[others.index(beside)] if beside else 0.0

        def play(part: PartReplay, so_far: float, changes: Sequence[Resumed]) -> Array:
            timeline, exits = part.with_exits(changes[0])
            weight = self.run.weights[part.number]
            found.append(PartTimeline(part, changes[0], timeline, weight, so_far))
            return exits[None]

        with stage("Replaying parts", len(self.run)) as advance:
            for ready in one_ahead(map(make_ready, range(len(self.run))), self.options.threads):
                if ready:
                    part, own, so_far = ready
                    number, sharing = part.number, FullPlayer(part).sharing([own])
                    frontier.cross_once(
                        number, own, part.seams, sharing, partial(play, part, so_far)
                    )
                    frontier.forget(number)
                    if waits:
                        waits.add(part, [self.in_part(part, each) for each in waits.changes])
                    del part, ready
                    yield found.pop()
                advance(1)
        self._check_drift(frontier)
        self._check_drift(other.frontier)
        if forecasts:
            self._learned.forecasts[key] = other.responses()
        if waits:
            waits.is_complete = True
        if self._reading is None:
            self._learned.tried.update(trial_of(each, both.is_sampled) for each in changes)

    def foresee_waiting(self, changes: Sequence[Change], group_of_site: Array) -> None:
        """Then the `timelines` of the first change also find what `waiting_at` will be asked."""
        self._learned.waits = self._wait_sums(changes, group_of_site)

    def waiting_at(self, changes: Sequence[Change], group_of_site: Array) -> Responses:
        """With the waiting in calls summed by the group of their site. The last is that of none."""
        waits, known = self._wait_sums(changes, group_of_site), self._learned.waits
        if known and self._reading is None and known.answers(waits):
            return known.responses()
        with stage("Replaying parts", len(self.run)) as advance:
            for part in one_ahead(map(self.part, range(len(self.run))), self.options.threads):
                if part:
                    waits.add(part, [self.in_part(part, change) for change in changes])
                del part
                advance(1)
        return waits.responses()

    def _wait_sums(self, changes: Sequence[Change], group_of_site: Array) -> RunningWaits:
        if max(self.run.weights) > 1:
            raise WholeRunError("Idle time in parts that stand for others")
        frontier = self._frontier(len(changes))
        return RunningWaits(frontier, changes, group_of_site, self.options.order)

    def _batch(
        self, changes: Sequence[Change], is_sampled: bool, later: Sequence[Change] = ()
    ) -> Batch:
        keeps = self.options.engine != "simpy"
        return Batch(
            changes, self.options, self._reading, self.source, is_sampled, later, keeps=keeps
        )

    def _check_survey(self) -> None:
        if self._passes.survey.drifts and self.options.order != "recorded":
            prefer_whole(self.run)

    def _frontier(self, scenarios: int) -> Frontier:
        self._check_survey()
        return Frontier(self._passes.survey, scenarios, in_step=self._reading != DRIFTING)

    def _check_drift(self, frontier: Frontier) -> None:
        if (frontier.hindrance > NOTABLE_DRIFT * frontier.rank_finish.max(axis=1)).any():
            prefer_whole(self.run)
            self._learned.drifts = True

    def _casts(self, batch: Batch, first: int = 0) -> Iterator[tuple[int, list[Change], Cast]]:
        passes = self._passes
        for change in batch.changes:  # So that visits are counted once, and not by each thread.
            passes.in_part(0, change)

        def make_ready(number: int) -> tuple[int, list[Change], Cast]:
            changes = [passes.in_part(number, change) for change in batch.changes]
            return number, changes, passes.cast(number, batch, changes)

        with stage("Replaying parts", len(self.run) - first) as advance:
            jobs = min(self.options.threads, MOST_AT_ONCE)
            for ready in in_turn(make_ready, range(first, len(self.run)), jobs):
                yield ready
                del ready
                advance(1)

    def _prepare(self, changes: Sequence[Change], is_sampled: bool) -> None:
        if any(trial_of(each, is_sampled) not in self._learned.tried for each in changes):
            likely = replace(self, _reading=None)
            likely._evaluate(likely._batch(changes, is_sampled))

    @property
    def _has_own_pace(self) -> bool:
        """Whether to try a replay of all parts at once."""
        survey, options = self._passes.survey, self.options
        is_possible = options.order != "recorded" and options.engine != "simpy"
        is_possible &= not (survey.repeats_itself or self._reading == DRIFTING)
        return is_possible and survey.has_busy_lock and not self._learned.in_step

    def _evaluate(self, batch: Batch) -> Responses:
        try:
            found = self._at_own_pace(batch) if self._has_own_pace else self._in_step(batch)
        except NoStrandsError:
            self._learned.in_step = not self._learned.tried
            found = self._in_step(batch)
        if batch.reading is None:
            for is_sampled in {False, batch.is_sampled}:
                self._learned.tried.update(trial_of(each, is_sampled) for each in batch.changes)
        return found

    def _at_own_pace(self, batch: Batch) -> Responses:
        batch, factor = replace(batch, as_strands=True), 1.0
        if self.doubt is Doubt.WAKING:
            batch, factor = replace(batch, reading=None), wake_factor(Judge(batch.reading))
        casts = ((changes, cast) for _, changes, cast in self._casts(batch))
        file, jobs = self._passes.step_file, self.options.threads
        return at_own_pace(casts, file, self.run.ranks, jobs, factor)

    def _start_of(self, batch: Batch) -> tuple[int, Frontier]:
        """Another reading goes the likely one's way, up to the first part that leaves it open."""
        known, reading, count = self._learned.parting, batch.reading, len(batch.changes)
        if known and known[:2] == ([*batch.changes], batch.options.order):
            is_open = [reading in self._passes.open[number] for number in range(len(self.run))]
            if any(is_open) and not any(is_open[: known.number]):
                return known.number, known.frontier.first(count)
        return 0, self._frontier(count + len(batch.asides))

    def _in_step(self, batch: Batch) -> Responses:
        origin = [*range(len(batch.changes)), *(row for _, row in batch.asides)]
        (first, frontier), methods = self._start_of(batch), dict[Method, None]()
        may_part = batch.reading is None and not batch.keeps

        def play(number: int, player: Player, changes: Sequence[Resumed]) -> Array:
            try:
                responses = player.play(changes)
            except StalledError:  # Only the part's graph can say who is blocked.
                if part := self.part(number):
                    FullPlayer(part).play(changes)
                raise
            methods.update(dict.fromkeys(responses.methods))
            return responses.rank_finish

        for number, changes, cast in self._casts(batch, first):
            if may_part and self._passes.remakes(number):
                so_far, may_part = frontier.first(len(changes)), False
                self._learned.parting = _Parting(
                    [*batch.changes], batch.options.order, number, so_far
                )
            while cast:
                rows, player = cast.pop()
                own = [changes[origin[row]] for row in rows]
                sharing = player.sharing(own)
                frontier.cross(
                    number, rows, own, player.seams, sharing, partial(play, number, player)
                )
                del player
            frontier.forget(number)
        finish = frontier.rank_finish
        if batch.reading is None or self._has_own_pace:
            self._check_drift(frontier)
        return Responses(finish.max(axis=1), finish, finish[:, :0], least_exact(methods))


def trial_of(change: Change, is_sampled: bool) -> tuple[object, ...]:
    """Changes with the same one leave the same things in doubt."""
    return change.machine, change.remedies, is_sampled
