"""The sites, paths, regions and locks of all slices, named together as those of one run."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from simspt.capture.call_paths import PathBuilder
from simspt.capture.naming import Namer
from simspt.capture.path_records import WrittenPaths
from simspt.capture.samples import note_incomplete
from simspt.capture.slices.decoding import DecodedSlice
from simspt.capture.slices.placeholders import Caller
from simspt.capture.threads import RegionTree
from simspt.graph.columns import Table
from simspt.graph.draft import Draft
from simspt.graph.profile_tables import Samples
from simspt.graph.sites import PAGE_FAULTS, SITE_KINDS, SiteKind
from simspt.graph.tables import Contexts
from simspt.support.arrays import NONE, Array

_PathKey = tuple[int, ...]  # A rank, a sample's address and a path; or a rank and a call's path.


class _Stated(NamedTuple):
    """A site whose name is all there is to it."""

    kind: SiteKind
    name: str


@dataclass(frozen=True)
class Numbering:
    """For each of a slice's own numbers, the place among the keys of the run, or NONE."""

    sites: Array
    any_function: int
    paths: Array
    contexts: Array
    locks: Array


class RunNames:
    """Collects the distinct keys slice by slice, and so grows only with the program's code."""

    def __init__(self) -> None:
        self._sites: dict[Caller | _Stated | _PathKey, int] = {}
        self._paths: dict[_PathKey, int] = {}
        self.locks: dict[tuple[int, ...], int] = {}
        self._records = np.zeros(0)  # By path: how many samples were taken there,
        self._counts = np.zeros((2, 0))  # and what they count for, outside the system and in it.
        self._regions = RegionTree()

    def add(self, piece: DecodedSlice) -> Numbering:
        keys = [*map(tuple, piece.sample_paths.T.tolist() + piece.call_paths.T.tolist())]
        paths = _numbers(self._paths, keys)
        like = _numbers(self._paths, piece.like_sample.values())
        if (more := len(self._paths) - len(self._records)) > 0:
            room = (0, max(more, len(self._records)))
            self._records, self._counts = (
                np.pad(self._records, room),
                np.pad(self._counts, [(0, 0), room]),
            )
        self._records[paths[: len(piece.sample_counts)]] += piece.sample_counts
        self._records[like] = np.maximum(self._records[like], 1)
        if samples := piece.part.local.get("samples"):
            where = samples["in_system"].astype(int), paths[samples["path"]]
            np.add.at(self._counts, where, samples["count"])

        stated = {
            number: _Stated(site.kind, site.name)
            for number, site in enumerate(piece.sites)
            if site.kind == "region" or site.name == PAGE_FAULTS
        }
        meant = {**stated, **piece.like_sample, **piece.callers}
        sites = np.full(len(piece.sites), NONE)
        sites[list(meant)] = _numbers(self._sites, meant.values())
        contexts: list[int] = []
        for parent, site in zip(
            piece.contexts.parent.tolist(), sites[piece.contexts.site].tolist(), strict=True
        ):
            contexts.append(
                self._regions.opened(NONE if parent == NONE else contexts[parent], site)
            )
        locks = _numbers(self.locks, map(tuple, piece.locks.tolist()))
        return Numbering(sites, piece.any_function, paths, np.array(contexts, int), locks)

    def name_all(self, namer: Namer, written: WrittenPaths, draft: Draft) -> dict[str, Table]:
        """Returns the tables of paths and of contexts."""
        self._site = np.full(len(self._sites) + 1, NONE, np.int32)
        self._name_callers(namer, "call")
        of_sample = np.array([len(key) == 3 for key in self._paths], bool)
        samples, calls = (
            np.array([key for key in self._paths if len(key) == size], np.int64).reshape(-1, size).T
            for size in (3, 2)
        )
        self._function, self._row = np.full((2, len(of_sample) + 1), NONE, np.int32)
        sampled, builder = np.flatnonzero(of_sample), PathBuilder(namer)
        found = builder.of_distinct(written, samples, self._records[sampled], calls)
        self._function[sampled], self._row[sampled], self._row[np.flatnonzero(~of_sample)] = found
        for key, number in self._sites.items():
            if isinstance(key, _Stated):
                self._site[number] = namer.sites.add(*key)
            elif not isinstance(key, Caller):
                self._site[number] = self._function[self._paths[key]]
        for kind in SITE_KINDS:
            if kind != "call":
                self._name_callers(namer, kind)
        in_system, path = np.nonzero(self._counts)
        count = self._counts[in_system, path]
        counted = Samples(0 * path, 0 * path, count, self._row[path], in_system)
        note_incomplete(draft, table := builder.table(), counted)
        return {"paths": table, "contexts": self._named_contexts()}

    def _named_contexts(self) -> Contexts:
        """Regions that were opened at several addresses may turn out to be one."""
        tree, named = RegionTree(), list[int]()
        for parent, key in self._regions.nodes:
            named.append(
                tree.opened(NONE if parent == NONE else named[parent], int(self._site[key]))
            )
        self._context = np.array([*named, NONE], np.int32)
        parents, sites = np.array(tree.nodes, np.int32).reshape(-1, 2).T
        return Contexts(sites, parents)

    def _name_callers(self, namer: Namer, kind: SiteKind) -> None:
        found = {k: n for k, n in self._sites.items() if isinstance(k, Caller) and k.kind == kind}
        if found:
            _, rank, address, call = map(np.array, zip(*found, strict=True))
            calls, name = np.unique(call, return_inverse=True)
            self._site[list(found.values())] = namer.callers(
                kind, rank, address, calls.tolist(), name
            )

    def meanings(self, numbering: Numbering) -> dict[str, Array]:
        """For each thing that a slice numbers, the run's numbers. Each ends in NONE, for NONE."""
        site, path = self._site[np.append(numbering.sites, NONE)], np.append(numbering.paths, NONE)
        return {
            "site": site,
            "path": self._row[path],
            "function": self._function[path],
            "context": self._context[np.append(numbering.contexts, NONE)],
            "lock": numbering.locks.astype(np.int32),
        }


def _numbers(known: dict[Any, int], keys: Iterable[object]) -> Array:
    return np.array([known.setdefault(key, len(known)) for key in keys], np.int64)
