"""From addresses to the loops around them, in Python or in machine code."""

from functools import cache

import numpy as np

from simspt.capture.naming import Namer
from simspt.capture.records import PYTHON_ADDRESS, PYTHON_LINE_SHIFT, PythonPlace
from simspt.capture.trace import Trace
from simspt.capture.wait_loops.machine_loops import MachineLoops
from simspt.capture.wait_loops.python_source import PythonSources
from simspt.capture.wait_loops.repeats import LoopExit
from simspt.support.arrays import Array, group_ids

_MOST_PLACES = 40  # In one file.


class LoopExits:
    def __init__(self, trace: Trace, namer: Namer) -> None:
        self._processes, self._namer = trace.processes, namer
        self._sources, self._loops = PythonSources(), cache(MachineLoops)
        self._read, self._numbers = cache(self._sources.exit_of), dict[object, int]()

    def at(self, rank: Array, address: Array, *, naps: bool) -> tuple[Array, Array]:
        """For each address, a number for its loop, and a `LoopExit`."""
        group, first = group_ids(rank, address)
        rank, address, uses = rank[first], address[first], np.bincount(group)
        exits, loops = np.full(len(first), LoopExit.UNKNOWN), dict[int, object]()
        for row in np.flatnonzero(address < 0).tolist():
            if place := self._place(rank[row], address[row]):
                loops[row], exits[row] = (place.file, place.function), self._read(place, naps=naps)
        # The interpreter's own loops say nothing about the program's.
        is_native = np.array([not process.python for process in self._processes])[rank]
        native = np.flatnonzero(is_native & (address > 0))
        for code, rows, offset in self._namer.machine_code(rank[native], address[native]):
            distinct, index = np.unique(offset, return_inverse=True)
            for each in np.argsort(-np.bincount(index, uses[native[rows]]))[:_MOST_PLACES]:
                head, found = self._loops(code).exit_of(int(distinct[each]), naps=naps)
                for row in native[rows[index == each]].tolist():
                    loops[row], exits[row] = (code.path, head), found
        numbers = self._numbers
        keys = (loops.get(row, at) for row, at in enumerate(address.tolist()))
        number = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int64)
        return number[group], exits[group]

    def decide_loops(self, rank: Array, caller: Array) -> Array:
        """For each line of Python, whether it is part of a test that can end a loop."""
        group, first = group_ids(rank, caller)
        places = map(self._place, rank[first], caller[first])
        decides = [bool(place and self._sources.decides_a_loop(place)) for place in places]
        return np.asarray(np.array(decides, bool)[group])

    def _place(self, rank: int, address: int) -> PythonPlace | None:
        """With the running line, where a frame has that."""
        line, number = divmod(int(address) + PYTHON_ADDRESS, 1 << PYTHON_LINE_SHIFT)
        place = self._processes[rank].python.get(number) if address < 0 else None
        return place and place._replace(line=line or place.line)
