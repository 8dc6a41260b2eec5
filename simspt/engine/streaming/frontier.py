"""What replay carries from one part to the next, for each scenario of a batch."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial

import numpy as np

from simspt.engine.scenario import Change
from simspt.engine.streaming.part_replay import Resumed, Seams
from simspt.engine.streaming.players import Sharing
from simspt.engine.streaming.survey import Survey
from simspt.support.arrays import NONE, Array

_LEAD = 0.005  # Of a part's length: how far threads that compete may get ahead of each other.
_STEADY = 1e-9  # Of a repetition's length.
_ROUNDING = 1e-14

# From each change with its gates to the finish times of the ranks and of the seams.
Play = Callable[[Sequence[Resumed]], Array]


class Frontier:
    """Arrays have a row for each scenario. Time counts from the window's start."""

    def __init__(self, survey: Survey, scenarios: int, *, in_step: bool = True) -> None:
        self._survey, self._in_step = survey, in_step
        threads = len(survey.run.threads)
        self.threads = np.full((scenarios, threads), np.nan)  # When each ended its last part.
        self.rank_finish = np.zeros((scenarios, survey.run.ranks))
        self.links = np.zeros((scenarios, 0))  # None of them can be free before this.
        self._calls: dict[int, Array] = {}  # The entries into those that later parts echo.
        self._origin = np.nan  # In the recording.
        self._length = np.zeros(scenarios)  # Of the last part.
        self._skew = np.zeros((scenarios, threads))
        self._held_back = np.zeros((scenarios, threads))
        # The most that a thread had been held back when it came to be the last to end a part.
        self.hindrance = np.zeros(scenarios)

    def cross(
        self,
        number: int,
        rows: Array,
        changes: Sequence[Change],
        seams: Seams,
        sharing: Sharing,
        play: Play,
    ) -> None:
        """Take those scenarios through a part, as often as its weight says."""
        self._admit(seams, sharing)

        def once() -> None:
            self._keep_in_step(rows, seams, sharing)
            self._play(rows, changes, seams, sharing, play)

        weight = self._survey.run.weights[number]
        if weight == 1:
            once()
        else:
            self._repeat(rows, weight, once)
        self._note_hindrance(rows, seams)
        if number == 0 and self._survey.repeats_itself:
            own = self.threads[rows]
            self._skew[rows] = np.nan_to_num(np.nanmax(own, axis=1, keepdims=True) - own)

    def cross_once(
        self, number: int, change: Change, seams: Seams, sharing: Sharing, play: Play
    ) -> None:
        """For one scenario, in the run's own time. Further repetitions take as long as this one."""
        rows = np.zeros(1, int)
        self._admit(seams, sharing)
        self._keep_in_step(rows, seams, sharing)
        self._play(rows, [change], seams, sharing, play, is_relative=False)
        self._note_hindrance(rows, seams)
        more = (self._survey.run.weights[number] - 1) * self._length[:, None]
        self.threads[:, seams.threads] += more
        self.rank_finish[:, self._survey.run.threads.rank[seams.threads]] += more

    def first(self, scenarios: int) -> "Frontier":
        """A copy for the first so many."""
        other = copy(self)
        vars(other).update({name: each[:scenarios] for name, each in self._saved().items()})
        other._calls = {key: time[:scenarios].copy() for key, time in self._calls.items()}
        return other

    def forget(self, number: int) -> None:
        """The calls that no part after this one echoes."""
        last = self._survey.last_echo
        self._calls = {key: time for key, time in self._calls.items() if last[key] > number}

    def _admit(self, seams: Seams, sharing: Sharing) -> None:
        """Threads that nothing starts begin as they did in the recording."""
        thread, began = (each[seams.resumed != NONE] for each in (seams.resumed, seams.began))
        if np.isnan(self._origin) and len(began):
            self._origin = began.min()
        known = self.threads[:, thread]
        self.threads[:, thread] = np.where(np.isnan(known), (began - self._origin).clip(0), known)
        if (more := sharing.busy.shape[1] - self.links.shape[1]) > 0:
            self.links = np.pad(self.links, ((0, 0), (0, more)))

    def _keep_in_step(self, rows: Array, seams: Seams, sharing: Sharing) -> None:
        """A thread meets its rivals only within a part, so it must not leave them behind.

        Otherwise it would have a lock or a core to itself, at a time when they are using it too.
        """
        competes = seams.resumed != NONE
        if not sharing.has_flows:
            competes &= seams.locks_much[seams.resumed] & sharing.has_locks
        if not (self._in_step and competes.any()):
            return
        thread, began = seams.resumed[competes], seams.began[competes] - self._origin
        crowd = self._survey.run.threads.rank[thread] * (not sharing.has_flows)
        opens = np.flatnonzero(np.diff(crowd, prepend=NONE))
        crowd, cells = np.searchsorted(crowd[opens], crowd), np.ix_(rows, thread)
        own = self.threads[cells]
        latest = np.maximum.reduceat(own, opens, axis=1)[:, crowd]
        recorded = np.maximum.reduceat(began, opens)[crowd]
        lag = (recorded - began) * np.maximum(latest / np.maximum(recorded, 1), 1)
        lead = lag + self._skew[cells] + _LEAD * self._length[rows, None]
        self.threads[cells] = np.maximum(own, latest - lead)
        self._held_back[cells] += self.threads[cells] - own

    def _note_hindrance(self, rows: Array, seams: Seams) -> None:
        cells = np.ix_(rows, seams.threads)
        ends, held_back = self.threads[cells], self._held_back[cells]
        is_last = ends == ends.max(axis=1, keepdims=True, initial=0)
        hindered = (held_back * is_last).max(axis=1, initial=0)
        self.hindrance[rows] = np.maximum(self.hindrance[rows], hindered)

    def _play(
        self,
        rows: Array,
        changes: Sequence[Change],
        seams: Seams,
        sharing: Sharing,
        play: Play,
        *,
        is_relative: bool = True,
    ) -> None:
        resumes, ranks = seams.resumed != NONE, self.rank_finish.shape[1]
        gates = np.zeros((len(rows), len(resumes)))
        gates[:, resumes] = self.threads[np.ix_(rows, seams.resumed[resumes])]
        for column, key in zip(np.flatnonzero(~resumes), seams.echoes[~resumes], strict=True):
            gates[:, column] = self._calls[key][rows] if key in self._calls else 0.0
        # Counting from the part's beginning keeps the evaluators' tolerances to its own length.
        earliest = gates[:, resumes].min(axis=1, initial=np.inf, keepdims=True)
        earliest[np.isinf(earliest)] = 0
        origin = gates.min(axis=1, keepdims=True) * is_relative if gates.size else earliest
        links = np.ix_(rows, np.arange(sharing.busy.shape[1]))
        times = ((each - origin).clip(0) for each in (gates, self.links[links]))
        is_apart = not self._in_step and sharing.has_locks and bool(seams.locks_much.any())
        found = play([*map(partial(Resumed.of, is_apart=is_apart), changes, *times)])
        finish, ends, entries = np.split(found + origin, [ranks, ranks + len(seams.threads)], 1)

        before = gates[:, resumes].max(axis=1, initial=0)
        self._length[rows] = (ends.max(axis=1, initial=0) - before).clip(0)
        self.threads[np.ix_(rows, seams.threads)] = ends
        finish *= found[:, :ranks] > 0
        self.rank_finish[rows] = np.maximum(self.rank_finish[rows], finish)
        self.links[links] = np.maximum(self.links[links], earliest) + sharing.busy
        for key, entry in zip(seams.echoed.tolist(), entries.T, strict=True):
            self._calls.setdefault(key, np.zeros(len(self.threads)))[rows] = entry

    def _repeat(self, rows: Array, weight: float, once: Callable[[], None]) -> None:
        """Once two repetitions have moved the frontier alike, many are skipped.

        The one after them must move it alike again. In a fixed order times are convex in the
        frontier, so all those between then did too.
        """

        def step() -> Array:
            before = self._state(rows)
            once()
            return self._state(rows) - before

        def is_like(one: Array, other: Array) -> bool:
            allowed = _STEADY * one.max(axis=1) + _ROUNDING * self._state(rows).max(axis=1)
            return bool((np.abs(one - other).max(axis=1) <= allowed).all())

        moved, left, is_steady, most = step(), weight - 1, False, weight
        while left >= 1:
            skipped = int(min(left - 1, most)) * is_steady
            saved = self._saved()
            self._move(rows, skipped * moved)
            next_move = step()
            is_steady, was_steady = is_like(moved, next_move), is_steady
            if skipped and not is_steady:
                vars(self).update(saved)
                is_steady, most = was_steady, skipped // 2
            else:
                moved, left = next_move, left - skipped - 1
        self._move(rows, left * moved)

    def _saved(self) -> dict[str, Array]:
        return {name: copy(v) for name, v in vars(self).items() if isinstance(v, np.ndarray)}

    def _state(self, rows: Array) -> Array:
        return np.asarray(np.nan_to_num(np.hstack([each[rows] for each in self._moving])))

    def _move(self, rows: Array, by: Array) -> None:
        widths = np.cumsum([each.shape[1] for each in self._moving])
        for each, change in zip(self._moving, np.split(by, widths[:-1], axis=1), strict=True):
            each[rows] += change

    @property
    def _moving(self) -> tuple[Array, ...]:
        return self.threads, self.rank_finish, self.links, self._held_back
