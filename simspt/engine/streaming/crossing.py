"""Taking scenarios through a part that is at hand, and adding up what they wait in each."""

from collections.abc import Collection, Sequence

import numpy as np

from simspt.engine.run import Evaluator, Method, Outputs, Responses
from simspt.engine.scenario import Change
from simspt.engine.streaming.frontier import Frontier
from simspt.engine.streaming.part_replay import PartReplay, Resumed
from simspt.engine.streaming.players import FullPlayer
from simspt.support.arrays import Array


def cross_part(
    frontier: Frontier,
    part: PartReplay,
    changes: list[Change],
    groups: Array | None = None,
    rows: Array | None = None,
) -> Responses:
    """The changes share a DAG. Returns what the part gave in its last repetition."""
    found: list[Responses] = []

    def play(resumed: Sequence[Resumed]) -> Array:
        found[:] = [part.responses(resumed, Outputs(True, groups))]
        return found[0].rank_finish

    rows, sharing = (
        np.arange(len(changes)) if rows is None else rows,
        FullPlayer(part).sharing(changes),
    )
    frontier.cross(part.number, rows, changes, part.seams, sharing, play)
    return found[0]


class RunningTimes:
    """The run time under some changes, which need not share a DAG. Parts come in turn."""

    def __init__(self, frontier: Frontier, changes: Sequence[Change]) -> None:
        self.frontier, self.changes = frontier, [*changes]
        self._methods: dict[Method, None] = {}

    def add(self, part: PartReplay, changes: list[Change]) -> list[Change]:
        """`changes` have their visits counted in that part. Returns those with no fixed order."""
        shape, contested = part.batches(changes), []
        for rows in (np.flatnonzero(shape == each) for each in np.unique(shape)):
            alike = [changes[row] for row in rows]
            found = cross_part(self.frontier, part, alike, rows=rows)
            self._methods.update(dict.fromkeys(found.methods))
            contested += [each for each in alike if not part.order_is_fixed(each)]
        self.frontier.forget(part.number)
        return contested

    def responses(self) -> Responses:
        finish = self.frontier.rank_finish
        return Responses(finish.max(axis=1), finish, finish[:, :0], least_exact(self._methods))


class RunningWaits:
    """The waiting under each change, by the group of the call's site. Parts come in turn."""

    def __init__(
        self, frontier: Frontier, changes: Sequence[Change], group_of_site: Array, order: str
    ) -> None:
        self.changes, self.is_complete = [*changes], False
        self._frontier, self._group_of_site, self._order = frontier, group_of_site, order
        self._waiting = np.zeros((len(changes), int(group_of_site.max()) + 1))
        self._methods: dict[Method, None] = {}

    def can_follow(self, change: Change, order: str) -> bool:
        """Whether it has yet to begin, and needs the DAGs of that change."""
        return not self._methods and (change, order) == (self.changes[0], self._order)

    def answers(self, other: "RunningWaits") -> bool:
        is_alike = (self.changes, self._order) == (other.changes, other._order)
        return (
            self.is_complete
            and is_alike
            and np.array_equal(self._group_of_site, other._group_of_site)
        )

    def add(self, part: PartReplay, changes: list[Change]) -> None:
        """`changes` have their visits counted in that part."""
        found = cross_part(self._frontier, part, changes, self._group_of_site[part.graph.ops.site])
        self._waiting[:, : found.waiting.shape[1]] += found.waiting
        self._methods.update(dict.fromkeys(found.methods))
        self._frontier.forget(part.number)

    def responses(self) -> Responses:
        finish = self._frontier.rank_finish
        return Responses(finish.max(axis=1), finish, self._waiting, least_exact(self._methods))


def least_exact(methods: Collection[Method]) -> tuple[Method, ...]:
    """Each part has spot checks of its own, and the worst stands for all."""
    frozen = [each for each in methods if each.evaluator is Evaluator.FROZEN_TAPE]
    worst = sorted(frozen, key=lambda each: each.error or 0)[-1:]
    return (*(each for each in methods if each not in frozen), *worst)
