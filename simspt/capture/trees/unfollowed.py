"""Children that the probe could not get into. A call that is not modelled stands in for each."""

from collections import defaultdict
from pathlib import Path
from shutil import which

import numpy as np

from simspt.capture.obstacles import obstacle
from simspt.capture.trees.events import Deed, TreeEvents
from simspt.capture.trees.lives import Life, Lives
from simspt.capture.trees.wiring import Wiring
from simspt.graph.sites import SiteTable
from simspt.graph.tables import OpKind
from simspt.support.arrays import NONE, Array, among
from simspt.support.units import format_time

_NOTABLE_NS = 2e6  # A program that could not be started takes less, as does a call that is ready.
_CALLS_BEFORE_REAP = 4


def stand_in_for_unfollowed(
    events: TreeEvents, lives: Lives, wiring: Wiring, sites: SiteTable
) -> list[str]:
    """Each such life gets the first and last operations of its stand-in. Returns the warnings."""
    calls = events.calls
    lasted: defaultdict[str, float] = defaultdict(float)
    is_poll = among(len(calls.kind), events.deeds(Deed.READY).op)
    unexplained = among(len(calls.kind), events.deeds(Deed.CHANNEL, Deed.READY).op)
    unexplained &= (calls.kind == OpKind.SYNC) & (calls.end - wiring.ready() > _NOTABLE_NS)
    suspects = np.flatnonzero(unexplained)
    for number, life in enumerate(lives.all):
        if not life.unfollowed:
            continue
        cause = life.last if life.programs else life.spawn
        noticed = _noticed(events, life, is_poll)
        began = calls.start[cause]
        ended = max(calls.end[noticed] if noticed != NONE else calls.end.max(), began)
        lasted[life.unfollowed] += ended - began
        # They may have waited for it at a pipe.
        beside = suspects[(calls.end[suspects] > began) & (calls.start[suspects] < ended)]
        wiring.kind[beside] = OpKind.UNMODELLED
        if noticed == NONE:
            continue
        name = Path(life.unfollowed).name
        thread, first = wiring.add_thread(number, cause)
        site = sites.add("call", f"[{name}, not followed]", call=name)
        wiring.add_op(thread, OpKind.UNMODELLED, began, ended, site)
        life.last = wiring.add_op(thread, OpKind.COMPUTE, ended, ended)
        life.first = life.first if life.programs else first
        wiring.link(life.last, noticed)
        wiring.link(life.last, life.reap)
        wiring.kind[noticed] = calls.kind[noticed]
    return [_warning(program, time) for program, time in lasted.items() if time > _NOTABLE_NS]


def _noticed(events: TreeEvents, life: Life, is_poll: Array) -> int:
    """The call that waited for its end: the one that reaped it, or a poll just before that."""
    calls, reap = events.calls, life.reap
    if reap == NONE or calls.end[reap] - calls.start[reap] > _NOTABLE_NS:
        return reap
    before = range(reap - 1, max(reap - _CALLS_BEFORE_REAP, life.spawn), -1)
    return next((op for op in before if is_poll[op]), reap)


def _warning(program: str, time_ns: float) -> str:
    cause = obstacle(Path(which(program) or program))
    return (
        f"{program} ran for up to {format_time(time_ns)} out of the probe's sight. It keeps that "
        f"time, and the bounds allow that it was only waiting. {cause or ''}".strip()
    )
