"""Modules, subtrees, loops and lines: sites that follow from the samples, and are in no file."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from simspt.graph.graph import Graph
from simspt.graph.places import PlaceNames
from simspt.graph.profile_tables import CallPaths
from simspt.graph.sites import Site, SiteKind, SiteTable, digest_of
from simspt.graph.stacks import Stacks, key_of
from simspt.support.arrays import NONE, Array, among, group_ids, lookup, starts_run
from simspt.support.errors import InputError

UNDER_ID = re.compile(r"u[0-9a-f]{6,}")
NEARLY_ALL = 0.8  # Of the samples. A subtree with so many is the program, and no part of it.
_MOST_PAIRS = 20_000
_SYSTEM_HEADERS = ("/usr/include/", "/usr/lib/", "/rustc/")


class _Frames(NamedTuple):
    """Rows sorted by stack, and in each from the inside out."""

    stack: Array
    site: Array

    def where(self, chosen: Array) -> "_Frames":
        return _Frames(self.stack[chosen], self.site[chosen])

    def innermost(self, stacks: int) -> Array:
        found, first = np.full(stacks, NONE), self.where(starts_run(self.stack))
        found[first.stack] = first.site
        return found


def with_derived_sites(recordings: Sequence[Graph], patterns: Collection[str] = ()) -> list[Graph]:
    """The recordings, which share their sites, with all derived ones after those.

    There are too many of the form `under:a/b`, so only those that `patterns` name are made.
    """
    stored = recordings[0].sites
    table, functions = SiteTable(stored), dict[int, tuple[int, ...]]()
    names = {kind: PlaceNames.of(kind, recordings) for kind in ("loop", "line")}
    derivations = [_Derivation(graph, table, functions, names) for graph in recordings]
    first_pair = len(table.freeze())
    singles = {name for site in table.freeze()[len(stored) :] for name in (site.id, site.name)}
    pairs = {
        pattern: sorted({site for each in derivations for site in each.add_pairs(pattern)})
        for pattern in sorted(patterns)
        if names_pairs(pattern) and pattern not in singles
    }
    sites = table.freeze()[len(stored) :]
    return [
        with_stacks(graph, each.stacks(sites, first_pair, pairs))
        for graph, each in zip(recordings, derivations, strict=True)
    ]


def with_stacks(graph: Graph, stacks: Stacks | None) -> Graph:
    if stacks is None:
        return graph
    return replace(graph, sites=graph.sites + stacks.sites, stacks=stacks)


def names_pairs(pattern: str) -> bool:
    return bool(UNDER_ID.fullmatch(pattern)) or (pattern.startswith("under:") and "/" in pattern)


def callers_only(recordings: Sequence[Graph]) -> Array:
    """True for the functions that are on call paths, and never run code of their own."""
    sites = len(recordings[0].sites)
    on_path = among(sites, *(graph.paths.site for graph in recordings))
    is_function = np.array([site.kind == "function" for site in recordings[0].sites], bool)
    is_sampled = among(sites, *(graph.samples.site for graph in recordings))
    return np.asarray(on_path & is_function & ~is_sampled)


def samples_under(graph: Graph, functions: Sequence[int]) -> int:
    """How many samples have one of these on their path, or as their own function."""
    paths, samples, is_named = graph.paths, graph.samples, among(len(graph.sites), np.r_[functions])
    inside, above = is_named[paths.site], paths.parent
    while (above != NONE).any():  # Each turn doubles the height that `inside` covers.
        inside, above = inside | lookup(inside, above, False), lookup(above, above)
    return int(samples.count[lookup(inside, samples.path, False) | is_named[samples.site]].sum())


class _Derivation:
    """The sites of one recording, which it adds to a table that all recordings share."""

    def __init__(
        self,
        graph: Graph,
        table: SiteTable,
        functions: dict[int, tuple[int, ...]],
        names: dict[str, PlaceNames],
    ) -> None:
        self._names = names
        self._stored, self._table, self._functions = graph.sites, table, functions
        paths, samples = graph.paths, graph.samples
        self._keys, first, key = np.unique(key_of(samples), True, True)
        path = lookup(_first_alike(paths), samples.path[first])
        self._stack_of_key, example = group_ids(path, samples.site[first])
        self._path, self._function = path[example], samples.site[first[example]]
        stacks = len(example)
        stack, row = _climbed(paths, self._path)
        is_loop = paths.is_loop[row]

        own = _Frames(np.arange(stacks), self._function)
        self._calls = _Frames(stack, paths.site[row]).where(~is_loop)
        modules = self._added(own._replace(site=self._running()), self._module)
        # What is charged a sample may be on no path, as page faults are not.
        is_on_path = among(stacks, stack[~is_loop & (paths.site[row] == self._function[stack])])
        self._calls = _joined([own.where(~is_on_path & bool(len(paths))), self._calls])
        under = self._added(self._calls, self._under)
        rows = _Frames(stack, row)
        loops = self._added(rows.where(is_loop), lambda at: self._in_source("loop", paths, at))
        lines = self._added(rows.where(~is_loop), lambda at: self._in_source("line", paths, at))
        self._members = [modules, under, loops, lines]

        is_own = [not (site.file or "").startswith(_SYSTEM_HEADERS) for site in table.freeze()]
        own_line = lines.where(np.array(is_own, bool)[lines.site]).innermost(stacks)
        count = np.bincount(self._stack_of_key[key], samples.count, stacks)
        self._innermost = {
            "module": modules.innermost(stacks),
            "under": _largest_parts(under, count),
            "loop": loops.innermost(stacks),
            "line": np.where(own_line == NONE, lines.innermost(stacks), own_line),
        }

    def stacks(
        self, sites: tuple[Site, ...], first_pair: int, pairs: dict[str, list[int]]
    ) -> Stacks:
        stack, site = _once_each(_Frames(*map(np.concatenate, zip(*self._members, strict=True))))
        return Stacks(
            sites=sites,
            first_site=len(self._stored),
            first_pair=first_pair,
            pairs=pairs,
            functions=self._functions,
            keys=self._keys,
            stack_of_key=self._stack_of_key,
            function=self._function,
            path=self._path,
            innermost=self._innermost,
            stack=stack,
            site=site,
        )

    def add_pairs(self, pattern: str) -> list[int]:
        """The sites `under:a/b` that a name, a glob or an id stands for."""
        stack, caller, callee = map(np.concatenate, zip(*self._pairs(pattern), strict=True))
        pair, first = group_ids(caller, callee)
        ends = list(zip(caller[first].tolist(), callee[first].tolist(), strict=True))
        is_wanted = np.ones(len(ends), bool)
        if UNDER_ID.fullmatch(pattern):
            ids = (digest_of("under", self._under_name(*each)) for each in ends)
            is_wanted[:] = [digest.startswith(pattern) for digest in ids]
        if is_wanted.sum() > _MOST_PAIRS:
            raise InputError(f"{pattern} matches over {_MOST_PAIRS:,} sites. Name the caller.")
        sites = np.full(len(ends), NONE)
        sites[is_wanted] = [self._under(*ends[each]) for each in np.flatnonzero(is_wanted)]
        self._members.append(_Frames(stack, sites[pair]).where(is_wanted[pair]))
        return list(sites[is_wanted].tolist())

    def _pairs(self, pattern: str) -> Iterator[tuple[Array, Array, Array]]:
        """Stacks, callers and callees. A name may hold a slash too, so each one is tried."""
        stack, function = self._calls
        yield stack[:0], function[:0], function[:0]
        text = "*/*" if UNDER_ID.fullmatch(pattern) else pattern.removeprefix("under:")
        for slash in (at for at, letter in enumerate(text) if letter == "/"):
            is_caller = self._matching(text[:slash])[function]
            inner = np.flatnonzero(self._matching(text[slash + 1 :])[function])
            outer = inner
            while len(inner):
                goes_on = np.append(stack, NONE)[outer + 1] == stack[inner]
                inner, outer = inner[goes_on], outer[goes_on] + 1
                found = is_caller[outer]
                yield stack[inner[found]], function[outer[found]], function[inner[found]]

    def _matching(self, pattern: str) -> Array:
        names = [site.names if site.kind == "function" else () for site in self._stored]
        if any(exact := [pattern in own for own in names]):
            return np.array(exact, bool)
        return np.array([any(fnmatchcase(n, pattern) for n in own) for own in names], bool)

    def _running(self) -> Array:
        """By stack, the function whose code ran. The one that is charged may be a caller of it, as
        for libm or for an extension of Python."""
        names = ["", *(site.module or "" for site in self._stored)]  # So that 0 is no module.
        module, charged = np.unique(names, return_inverse=True)[1][1:], self._function
        stack, function = self._calls
        is_on_path = among(len(charged), stack[module[function] == module[charged[stack]]])
        leaf = self._calls.innermost(len(charged))
        is_passed_on = is_on_path & (module[charged] > 0) & (lookup(module, leaf, 0) > 0)
        return np.where(is_passed_on, leaf, charged)

    @staticmethod
    def _added(frames: _Frames, add: Callable[[int], int]) -> _Frames:
        """`frames`, each with the site that `add` makes of it, if any. Outer ones come first."""
        which, first = group_ids(frames.site)
        ends = np.searchsorted(frames.stack, frames.stack[first], "right")
        order, site = np.argsort(ends - first, kind="stable"), np.zeros(len(first), np.int64)
        site[order] = [*map(add, frames.site[first[order]].tolist())]
        return _Frames(frames.stack, site[which]).where(site[which] != NONE)

    def _module(self, function: int) -> int:
        if not (module := self._stored[function].module):
            return NONE
        return self._table.add("module", f"module:{module}", module=module)

    def _under_name(self, *functions: int) -> str:
        return "under:" + "/".join(self._stored[function].name for function in functions)

    def _under(self, *functions: int) -> int:
        last = self._stored[functions[-1]]
        aliases = [f"under:{alias}" for alias in last.aliases if len(functions) == 1]
        name = self._under_name(*functions)
        site = self._table.add("under", name, aliases=aliases, **_place(last, last.line))
        self._functions[site] = functions
        return site

    def _in_source(self, kind: SiteKind, paths: CallPaths, row: int) -> int:
        holder, line, names = self._stored[paths.site[row]], int(paths.line[row]), self._names[kind]
        short = names.short_name(holder.file, line) if holder.file and line > 0 else None
        if kind == "line" and not short:
            return NONE
        name = names.of_row(holder, line, int(paths.address[row]))
        aliases = [short] if short and short != name else []
        return self._table.add(kind, name, aliases=aliases, **_place(holder, max(line, 0) or None))


def _place(function: Site, line: int | None) -> dict[str, Any]:
    name = function.function or function.name
    return {"function": name, "file": function.file, "line": line, "module": function.module}


def _first_alike(paths: CallPaths) -> Array:
    """For each row, the first whose path differs from its own only by addresses within lines."""
    address = np.where(paths.is_loop & (paths.line <= 0), paths.address, 0)
    places = group_ids(paths.site, paths.line, paths.is_loop, address)[0].tolist()
    first: dict[tuple[int, int], int] = {}
    alike = [NONE] * (len(paths) + 1)
    for row, (parent, place) in enumerate(zip(paths.parent.tolist(), places, strict=True)):
        alike[row] = first.setdefault((alike[parent], place), row)
    return np.array(alike[:-1], np.int64)


def _climbed(paths: CallPaths, innermost: Array) -> _Frames:
    """The rows of each of these paths."""
    levels = [_Frames(np.arange(len(innermost)), innermost).where(innermost != NONE)]
    while len((last := levels[-1]).stack):
        parent = paths.parent[last.site]
        levels.append(_Frames(last.stack, parent).where(parent != NONE))
    return _joined(levels)


def _joined(inner_first: Sequence[_Frames]) -> _Frames:
    frames = _Frames(*map(np.concatenate, zip(*inner_first, strict=True)))
    return frames.where(np.argsort(frames.stack, kind="stable"))


def _once_each(frames: _Frames) -> _Frames:
    return frames.where(group_ids(*frames)[1])


def _largest_parts(under: _Frames, count: Array) -> Array:
    """By stack, its outermost subtree that is not nearly the whole program."""
    stack, site = _once_each(under)
    is_part = np.bincount(site, count[stack])[under.site] < NEARLY_ALL * count.sum()
    outermost = under.where(np.flatnonzero(is_part)[::-1]).innermost(len(count))
    return np.where(outermost == NONE, under.innermost(len(count)), outermost)
