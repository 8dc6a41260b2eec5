"""All the code of a subtree, loop or line. Samples show only some of it, so the binary is read."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from simspt.capture.machine_code import MachineCode
from simspt.capture.symbols import SourcePlace, Symbols
from simspt.graph.graph import Graph
from simspt.graph.places import PlaceNames, file_in
from simspt.graph.profile_tables import CallPaths
from simspt.graph.sites import Site
from simspt.support.arrays import NONE, among, lookup, ranges
from simspt.support.errors import InputError
from simspt.support.text import legible

_MOST_BYTES_TO_ASK = 400_000


@dataclass(frozen=True)
class Extent:
    """Some code in one file. Python's has no addresses, but a function or a running line."""

    module: str = ""
    addresses: tuple[int, ...] = ()
    function: str = ""
    file: str = ""
    line: int = 0

    @classmethod
    def of(cls, site: Site) -> "Extent":
        function = site.name if site.kind == "region" else site.function or ""
        file = Path(site.file or "").name
        return cls(site.module or "", site.addresses, function, file, site.line or 0)


def united(extents: Iterable[Extent]) -> list[Extent]:
    """One for each binary, whose pieces are sorted and apart."""
    pieces, others = defaultdict[str, list[tuple[int, int]]](list), dict[Extent, None]()
    for extent in extents:
        if at := extent.addresses:
            pieces[extent.module] += zip(at[::2], at[1::2], strict=True)
        else:
            others[extent] = None
    return [*(Extent(module, _joined(found)) for module, found in pieces.items()), *others]


def _joined(pieces: Iterable[tuple[int, int]]) -> tuple[int, ...]:
    ends: list[int] = []
    for start, end in sorted(pieces):
        if ends and start <= ends[-1]:
            ends[-1] = max(ends[-1], end)
        else:
            ends += start, end
    return tuple(ends)


class CodeFinder:
    """It reads the whole of each function in which some recording saw a part of the site."""

    def __init__(self, recordings: Sequence[Graph]) -> None:
        self._sites = recordings[0].sites
        self._files = {
            name: (str(found.get("path", "")), str(found.get("build_id") or ""))
            for graph in recordings
            for name, found in graph.notes.provenance.get("modules", {}).items()
        }
        self._sampled = {s for graph in recordings for s in np.unique(graph.samples.site).tolist()}
        self._loops, self._lines = (PlaceNames.of(kind, recordings) for kind in ("loop", "line"))
        self._symbols, self._code = cache(self._read), cache(MachineCode)
        # By the name of a function, loop or line: each function that holds it, and where.
        self._seen = defaultdict[str, defaultdict[int, set[int]]](lambda: defaultdict(set))
        self._callers = defaultdict[int, set[int]](set)
        self._stand_ins = defaultdict[str, set[Extent]](set)
        for paths in (graph.paths for graph in recordings):
            self._note_hidden_code(paths)
            callers: list[int] = []  # By row: the function of the nearest frame.
            columns = paths.site, paths.parent, paths.line, paths.address, paths.is_loop
            for site, parent, line, at, is_loop in zip(*(c.tolist() for c in columns), strict=True):
                holder = self._sites[site]
                names = (
                    [self._loops.of_row(holder, line, at)] if is_loop else [f"under:{holder.name}"]
                )
                if holder.file and line > 0 and not is_loop:
                    names.append(self._lines.name(holder.file, line))
                for name in names:
                    self._seen[name][site].add(at)
                caller = callers[parent] if parent != NONE else NONE
                callers.append(caller if is_loop else site)
                if not is_loop and caller not in (NONE, site):
                    self._callers[site].add(caller)

    def _note_hidden_code(self, paths: CallPaths) -> None:
        """A loop in Python is seen by its lines, and a function that ends in a tail call by the
        instructions that called it."""
        is_start = (paths.line == NONE) & (paths.address != NONE) & ~paths.is_loop
        for row in np.flatnonzero(is_start).tolist():
            is_start[row] = paths.address[row] in self._sites[paths.site[row]].addresses[::2]
        goes_on = lookup(paths.address, paths.parent) != paths.address
        is_left = is_start & among(len(paths), paths.parent[goes_on])
        for row in np.flatnonzero(is_left).tolist():
            caller = paths.parent[row]
            while caller != NONE and (is_left[caller] or paths.is_loop[caller]):
                caller = paths.parent[caller]
            if caller != NONE and (at := int(paths.address[caller])) != NONE:
                call = Extent(self._sites[paths.site[caller]].module or "", (at, at + 1))
                self._stand_ins[f"under:{self._sites[paths.site[row]].name}"].add(call)
        for row in np.flatnonzero((paths.address == NONE) & ~paths.is_loop).tolist():
            holder, loop = self._sites[paths.site[row]], paths.parent[row]
            line = replace(Extent.of(holder), function="", line=int(paths.line[row]))
            while loop != NONE and paths.is_loop[loop]:
                self._stand_ins[self._loops.of_row(holder, int(paths.line[loop]), NONE)].add(line)
                loop = paths.parent[loop]

    def module(self, site: Site) -> list[Extent]:
        """The injector finds a binary's code itself, so any piece will do."""
        functions = [s for s in self._sites if s.kind == "function" and s.module == site.module]
        if site.module in self._files:
            return [Extent(site.module or "", (0, 0))]
        return [Extent(file=Path(s.file).name) for s in functions if s.file][:1]

    def function(self, index: int) -> list[Extent]:
        """With its inlined copies, and the bodies that OpenMP has outlined from it."""
        site = self._sites[index]
        found = [Extent.of(site)] if site.addresses else []
        found += self._stand_ins[f"under:{site.name}"]
        for holder, seen in self._seen[f"under:{site.name}"].items():
            function = self._sites[holder]
            if max(seen) != NONE:
                name = function.function
                found += self._scan(function, seen, lambda p, n=name: p.function in (n, None))  # type: ignore[misc]
            elif function.file and function.line:
                found.append(Extent.of(function))
        return united(found)

    def named_callers(self, index: int) -> list[Extent]:
        """For nameless code that another site has too, the functions that tell it apart."""
        site = self._sites[index]
        pieces = set(site.addresses[::2])
        others = (self._sites[other] for other in self._sampled - {index})
        if not any(s.module == site.module and pieces & {*s.addresses[::2]} for s in others):
            return []
        return united(each for caller in self._callers[index] for each in self.function(caller))

    def line(self, site: Site) -> list[Extent]:
        def is_on_it(place: SourcePlace) -> bool:
            return self._lines.name(place.file or "", place.line or 0) == site.name

        found = []
        for holder, seen in self._seen[site.name].items():
            if max(seen) == NONE:
                found.append(Extent(site.module or "", file=file_in(site), line=site.line or 0))
            else:
                found += self._scan(self._sites[holder], seen, is_on_it)
        return united(found)

    def loop(self, site: Site) -> list[Extent]:
        """With the copies that a compiler has made of it."""
        from simspt.capture.control_flow import head_places, loops_of

        if lines := self._stand_ins[site.name]:
            return sorted((replace(line, file=file_in(site)) for line in lines), key=astuple)
        found = []
        for holder, heads in self._seen[site.name].items():
            symbols = self._symbols(self._sites[holder].module)
            code = self._code(symbols.path, symbols.build_id)
            loops = [loop for piece in _pieces(symbols, heads) for loop in loops_of(code, piece)]
            for loop, (file, line, *_) in zip(loops, head_places(symbols, loops), strict=True):
                is_copy = site.line and line == site.line and legible(file) == site.file
                if loop.head in heads or is_copy:
                    found.append(Extent(self._sites[holder].module or "", loop.pieces))
        return united(found)

    def _scan(
        self, holder: Site, seen: set[int], wanted: Callable[[SourcePlace], bool]
    ) -> Iterator[Extent]:
        """The code in whose frames, inlined or not, there is a `wanted` place."""
        symbols, module = self._symbols(holder.module), holder.module or ""
        pieces = np.array(_pieces(symbols, seen), np.int64).reshape(-1, 2)
        # Where only the function matters, its first byte speaks for all.
        firsts = symbols.frames(pieces[:, 0])
        is_whole = np.array([wanted(replace(f[0], line=None)) for f in firsts], bool)
        yield from (Extent(module, tuple(piece)) for piece in pieces[is_whole].tolist())
        start, end = pieces[~is_whole].T
        step = 1 + int((end - start).sum()) // _MOST_BYTES_TO_ASK
        addresses = np.union1d(ranges(start, end - start)[::step], [*seen - {NONE}] * len(start))
        for at, frames in zip(addresses.tolist(), symbols.frames(addresses), strict=True):
            if any(map(wanted, frames)):
                yield Extent(module, (at, at + step))

    def _read(self, module: str | None) -> Symbols:
        path, build_id = self._files.get(module or "", ("", ""))
        if not (symbols := Symbols(path, build_id)).is_recorded_file:
            raise InputError(
                f"{path or module} is missing here or was rebuilt since the recording, so its "
                "loops, lines and subtrees cannot be found. Record the program again."
            )
        return symbols


def _pieces(symbols: Symbols, addresses: set[int]) -> list[tuple[int, int]]:
    functions = symbols.functions
    holding = np.unique(functions.containing(np.array(sorted(addresses), np.int64)))
    return [(int(functions.start[i]), int(functions.end[i])) for i in holding[holding >= 0]]
