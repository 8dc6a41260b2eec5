"""From the addresses of call paths to the table of frames, and the function that is charged."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from simspt.capture import path_records
from simspt.capture.frames import Level, as_left, levels_at
from simspt.capture.naming import CodePoint, Namer
from simspt.capture.path_records import AddressTree
from simspt.capture.records import PATH_HAS_LEAF
from simspt.capture.tail_calls import TailCalls
from simspt.capture.trace import Trace
from simspt.graph.profile_tables import CallPaths
from simspt.graph.sites import UNKNOWN_CALLERS, Site, SiteTable
from simspt.support.arrays import NONE, Array, group_ids, lookup
from simspt.support.text import legible

_SLIGHT = 1e-3  # Of a sample.


class _PathRow(NamedTuple):
    site: int
    parent: int
    line: int
    address: int
    is_loop: bool


class _End(NamedTuple):
    """Where a path has got to."""

    row: int
    named: int  # The site of its innermost frame that has a name, or NONE.
    group: int  # That of its last frame, if that has no name.


class PathBuilder:
    def __init__(self, namer: Namer) -> None:
        self._namer, self.sites = namer, namer.sites
        self._rows: dict[_PathRow, int] = {}
        self._pieces: defaultdict[int, dict[tuple[int, ...], str]] = defaultdict(dict)
        self._parents: list[int] = []
        self._groups: dict[tuple[str | None, int], int] = {}

    def table(self) -> CallPaths:
        columns = np.array(list(self._rows), np.int64).reshape(-1, len(_PathRow._fields)).T
        return CallPaths(**dict(zip(_PathRow._fields, columns, strict=True)))

    def of_samples(self, trace: Trace) -> tuple[Array, Array]:
        """By sample: the function that is charged it, and its innermost row."""
        return self.of_run(trace, np.zeros(len(trace.calls.kind), bool))[:2]

    def of_run(self, trace: Trace, is_call: Array) -> tuple[Array, Array, Array]:
        """The same, and the row of each operation that `is_call` and has a path."""
        samples, op_rank = trace.samples, trace.op_rank
        sampled = op_rank[trace.sample_op], samples["address"], samples["path"]
        alike, first = group_ids(*sampled)
        ops = np.flatnonzero(is_call & (trace.calls.path != 0))
        same, calls = group_ids(*(called := (op_rank[ops], trace.calls.path[ops])))
        site, row, call_row = self.of_distinct(
            trace,
            np.array([each[first] for each in sampled]),
            np.bincount(alike),
            np.array([each[calls] for each in called]),
        )
        by_op = np.full(len(is_call), NONE, np.int32)
        by_op[ops] = call_row[same]
        return site[alike], row[alike], by_op

    def of_distinct(
        self, written: path_records.WrittenPaths, samples: Array, count: Array, calls: Array
    ) -> tuple[Array, Array, Array]:
        """From the rank, address and path of `samples`, and the rank and path of `calls`."""
        (rank, address, path), none = samples.copy(), 0 * calls[0]
        tree, leaf = path_records.address_tree(
            written,
            np.append(rank, calls[0]),
            np.append(path, calls[1] | PATH_HAS_LEAF),
            np.append(address, none),
        )
        # A stub belongs to the call that goes through it.
        caller = lookup(tree.parent, leaf[: len(rank)])
        in_stub = np.flatnonzero(self._are_stubs(rank, address) & (caller >= 0))
        leaf[in_stub], address[in_stub] = caller[in_stub], tree.address[caller[in_stub]]
        site, row = self._resolved(*_in_use(tree, leaf), rank, address, np.append(count, none))
        return site, row[: len(rank)], row[len(rank) :]

    def _resolved(
        self, tree: AddressTree, leaf: Array, rank: Array, address: Array, count: Array
    ) -> tuple[Array, Array]:
        """The site of each charged `address`, and the row of each leaf. Theirs come first."""
        everywhere = np.append(tree.rank, rank), np.append(tree.address, address)
        places, place = self._namer.places(*everywhere)
        place, charged = np.split(place, [len(tree.rank)])
        number, example = path_records.merged(tree.parent, place)
        parent, place = _renumbered(number, tree.parent[example]), place[example]
        leaf = _renumbered(number, leaf)
        # A function that only makes calls comes last in the search for loops.
        weight = np.bincount(place, _inclusive(parent, leaf, count + _SLIGHT), len(places))
        left, parent, place, number = TailCalls(self._namer.code_of).restored(places, parent, place)
        leaf = _renumbered(number, leaf)
        levels = levels_at(self._namer, [*places, *left], np.append(weight, np.zeros(len(left))))
        levels[len(places) :] = map(as_left, levels[len(places) :])

        # Functions with samples are named first, so that no mere caller lengthens their names.
        codes, which = self._namer.function_codes(rank, address)
        is_named = np.array([not code.is_nameless for code in codes], bool)
        named = [code for code in codes if not code.is_nameless]
        site = np.full(len(codes), NONE)
        site[is_named] = self._namer.add("function", named)
        ends = self._add_rows(parent, place, levels, named)
        site, nameless = site[which], np.flatnonzero(~is_named[which])
        for each in nameless.tolist():
            node = leaf[each]
            while node >= 0 and place[node] != charged[each]:
                node = parent[node]
            node = node if node >= 0 else leaf[each]  # OpenMP's runtime is on no path.
            code = levels[charged[each]][-1].function
            site[each] = self._group(code, ends[node].named if node >= 0 else NONE)
        self._give_pieces(site[nameless], [levels[at] for at in charged[nameless]])
        row = lookup(np.array([end.row for end in ends], np.int64), leaf)
        if (leaf == path_records.LOST).any():
            row[leaf == path_records.LOST] = self._root(path_records.LOST).row
        return site, row

    def _are_stubs(self, rank: Array, address: Array) -> Array:
        places, place = self._namer.places(rank, address)
        found = [not isinstance(at, CodePoint) and at[0].is_stub(at[1]) for at in places]
        return np.array(found, bool)[place]

    def _add_rows(
        self, parent: Array, place: Array, levels: list[list[Level]], sampled: list[CodePoint]
    ) -> list[_End]:
        used = {level for at in set(place.tolist()) for level in levels[at]}
        own = [level for level in used if level.is_loop or not level.function.is_nameless]
        own.sort(key=lambda level: (level.address, level.line, level.function.function))
        found = self._namer.add("function", [level.function for level in own] + sampled).tolist()
        site_of = {
            level: self._in_file(level, site) for level, site in zip(own, found, strict=False)
        }
        steps = [[(site_of.get(level, NONE), level) for level in each] for each in levels]
        ends: list[_End] = []
        for above, at in zip(parent.tolist(), place.tolist(), strict=True):
            row, named, group = ends[above] if above >= 0 else self._root(above)
            for site, (function, _, line, address, is_loop) in steps[at]:
                if site == NONE:
                    site = self._group(function, named)
                    # Nameless functions that call each other are one frame.
                    row = self._parents[row] if group == site else row
                named = site if not (function.is_nameless or is_loop) else named
                group = site if function.is_nameless and not is_loop else NONE
                row = self._row(_PathRow(site, row, line, address, is_loop))
            ends.append(_End(row, named, group))
        return ends

    def _row(self, row: _PathRow) -> int:
        if row not in self._rows:
            self._rows[row] = len(self._rows)
            self._parents.append(row.parent)
        return self._rows[row]

    def _root(self, which: int) -> _End:
        if which == NONE:
            return _End(NONE, NONE, NONE)
        site = self.sites.add("function", UNKNOWN_CALLERS, function=UNKNOWN_CALLERS)
        return _End(self._row(_PathRow(site, NONE, NONE, NONE, False)), NONE, NONE)

    def _in_file(self, level: Level, site: int) -> int:
        """A line is of its site's file. Static functions of one name, and #include, give others."""
        known = self.sites[site]
        if level.line == NONE or not level.file or legible(level.file) == known.file:
            return site
        return self.sites.add(
            "function",
            known.name,
            key=f"{known.module} {known.function} in {level.file}",
            function=known.function,
            file=level.file,
            module=known.module,
        )

    def _group(self, code: CodePoint, caller: int) -> int:
        if (code.module, caller) not in self._groups:
            above = self.sites[caller] if caller != NONE else None
            self._groups[code.module, caller] = add_nameless(self.sites, code.module, above)
        return self._groups[code.module, caller]

    def _give_pieces(self, groups: Array, levels: list[list[Level]]) -> None:
        for group, (*_, own) in zip(groups.tolist(), levels, strict=True):
            self._pieces[group][own.function.addresses] = own.function.function
        for group, names in self._pieces.items():
            addresses = [at for piece in sorted(names) for at in piece]
            self.sites.amend(group, addresses=addresses, aliases=sorted(names.values()))


def add_nameless(sites: SiteTable, module: str | None, above: Site | None) -> int:
    """The site of a file's nameless code under a function that has a name."""
    name = f"{module} under {above.name}" if above else f"{module} (unnamed code)"
    key = f"{module} under {above and above.module} {above and above.function}"
    return sites.add("function", name, key=key, function=name, module=module)


def _renumbered(number: Array, nodes: Array) -> Array:
    return np.where(nodes < 0, nodes, lookup(number, np.maximum(nodes, NONE)))


def _in_use(tree: AddressTree, leaf: Array) -> tuple[AddressTree, Array]:
    """Without the paths of samples that were left out, and of regions that had none."""
    used, level = np.zeros(len(tree.parent), bool), leaf
    while len(level := level[(level >= 0) & ~lookup(used, level, True)]):
        used[level] = True
        level = np.unique(tree.parent[level])
    number = np.cumsum(used) - 1
    kept = tree.rank[used], tree.address[used], _renumbered(number, tree.parent[used])
    return AddressTree(*kept), _renumbered(number, leaf)


def _inclusive(parent: Array, leaf: Array, count: Array) -> Array:
    """By node, the samples at it and below it. Callers come first."""
    total = np.bincount(leaf[leaf >= 0], count[leaf >= 0], len(parent)).tolist()
    for node, above in reversed(list(enumerate(parent.tolist()))):
        if above >= 0:
            total[above] += total[node]
    return np.array(total)
