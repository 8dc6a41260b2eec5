"""The sites of a program's code, named by the rules that name those of a recording."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from simspt.analysis.inspect.binaries import SPAN, Binary
from simspt.capture.control_flow import Loop, head_places
from simspt.capture.naming import Namer
from simspt.capture.records import Module, Process
from simspt.capture.symbols import Symbols
from simspt.graph.sites import Site, SiteKind, SiteTable, loop_name


class Labeller:
    """Addresses are those of one imagined process, which has loaded each file at its base."""

    def __init__(self, binaries: Sequence[Binary]) -> None:
        self._binaries, self._table = binaries, SiteTable()
        modules = [
            Module(each.base, each.base + SPAN, each.base, each.code.build_id, each.code.path)
            for each in binaries
        ]
        self.namer = Namer([Process(log=Path(), thread_files=[], modules=modules)], self._table)

    def functions(self, addresses: Sequence[int]) -> list[Site]:
        at = np.array(addresses, np.int64)
        return self._sites(self.namer.functions(0 * at, at).tolist() if len(at) else [])

    def callers(self, kind: SiteKind, returns: Sequence[int], calls: Sequence[str]) -> list[Site]:
        if not returns:
            return []
        at, (names, which) = np.array(returns, np.int64), np.unique(calls, return_inverse=True)
        return self._sites(self.namer.callers(kind, 0 * at, at, names.tolist(), which).tolist())

    def loops(self, loops: Sequence[tuple[Binary, Loop]]) -> list[Site]:
        """The copies of one loop come out with the same id, each with its own addresses."""
        holders = self.functions([binary.base + loop.head for binary, loop in loops])
        found: dict[int, Site] = {}
        for binary in self._binaries:
            if not (rows := [row for row, (own, _) in enumerate(loops) if own is binary]):
                continue
            symbols = Symbols(binary.code.path, binary.code.build_id)
            places = head_places(symbols, [loops[row][1] for row in rows])
            for row, (file, line, _, offset) in zip(rows, places, strict=True):
                name = loop_name(file, line, holders[row].name, offset)
                alone = SiteTable()
                alone.add(
                    "loop",
                    name,
                    function=holders[row].function,
                    file=file,
                    line=line,
                    module=binary.name,
                    addresses=loops[row][1].pieces,
                )
                (found[row],) = alone.freeze()
        return [found[row] for row in range(len(loops))]

    def _sites(self, indices: list[int]) -> list[Site]:
        sites = self._table.freeze()
        return [sites[index] for index in indices]
