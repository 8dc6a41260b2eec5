"""Decoded slices, kept on disk until all are known, and then made the parts of one run."""

import pickle
import re
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from simspt.capture import merging
from simspt.capture.jobs import Job
from simspt.capture.messages import with_files_met_early
from simspt.capture.naming import CodeFiles, Namer
from simspt.capture.path_records import WrittenPaths
from simspt.capture.slices.decoding import DecodedSlice, PackedPart
from simspt.capture.slices.names import Numbering, RunNames
from simspt.graph.columns import Table
from simspt.graph.graph import Graph
from simspt.graph.parts import SHARED
from simspt.graph.recording import TABLES, Notes
from simspt.graph.run_files import write_recording
from simspt.graph.sites import Site
from simspt.graph.sspt import Packed, SsptWriter, packed, unpacked, writing_sspt
from simspt.graph.tables import RunKind
from simspt.graph.totals import Totals
from simspt.support.arrays import NONE, Array
from simspt.support.errors import SimsptError

_Chunks = Mapping[str, list[Packed]]
_AT_THE_END = ("abandoned_threads", "partial")  # Facts that only the last slice knows.
_NUMBER = re.compile(r"(?<!\S)\d[\d,]*(?= )")


class _Spool:
    """A file without a name, so that not even a kill leaves it behind. Only its writer reads it."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._file = folder, tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def keep(self, value: object) -> Callable[[], Any]:
        offset = self._file.seek(0, 2)
        try:
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise SimsptError(f"Cannot write in {self._folder}: {error.strerror}.") from error
        return partial(self._fetch, offset)

    def _fetch(self, offset: int) -> Any:
        self._file.seek(offset)
        return pickle.load(self._file)


@dataclass(frozen=True)
class MergedRun:
    """A long run that is ready to be saved. It offers what is needed to keep and describe it."""

    shared: Mapping[str, Table]
    sites: tuple[Site, ...]
    notes: Notes
    totals: Totals
    parts: Sequence[tuple[Callable[[], _Chunks], int]]  # Each with its count of echoes.
    repeats: tuple["MergedRun | Graph", ...] = ()

    @property
    def threads(self) -> Any:
        return self.shared["threads"]

    @property
    def ranks(self) -> int:
        return int(self.threads.rank[-1]) + 1

    def save(self, path: Path) -> None:
        with writing_sspt(path) as writer:
            for run in (self, *self.repeats):
                if isinstance(run, MergedRun):
                    run._write(writer)
                else:
                    write_recording(writer, run)

    def _write(self, writer: SsptWriter) -> None:
        for read, echoes in self.parts:
            for name, chunks in read().items():
                for chunk in chunks:
                    writer.append_packed(name, chunk)
            writer.end_part(echoes)
        for name, table in self.shared.items():
            writer.append(name, table)
        writer.end_recording(kind=RunKind.PROGRAM, sites=self.sites, notes=self.notes)


class Stitcher:
    """Takes the slices in order, and holds only their sums."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self._folder, self._spool = job, folder, _Spool(folder)
        self._names, self._sums = RunNames(), dict[str, Any]()
        self._kept: list[tuple[Callable[[], tuple[PackedPart, Numbering, Array]], int]] = []
        self._places: dict[tuple[int, float], int] = {}
        self._calls: set[str] = set()
        self._warnings: list[str] = []
        self._repairs: list[str] = []
        self._facts: dict[str, Any] = {}
        self._most_file_bytes = -1.0

    def add(self, piece: DecodedSlice) -> None:
        earlier = self._sums.get("own", 0 * piece.own)
        # A spin may name a waker in a burst that is long over. The call before that will do.
        places = [self._places.get(key, max(earlier[key[0]] - 1, 0)) for key in piece.echoes]
        self._places = {
            key: self._places.get(key, 0) if place == NONE else earlier[key[0]] + place
            for key, place in piece.places.items()
        }
        numbering = self._names.add(piece)
        if piece.own.any():
            kept = piece.part, numbering, np.array([*places, NONE], np.int64)
            self._kept.append((self._spool.keep(kept), len(places)))
            self._sums["totals"] = _added(self._sums.get("totals"), piece.totals)
        for name in ("own", "effort", "figures", "opaque_ns", "clocks"):
            self._sums[name] = _added(self._sums.get(name), getattr(piece, name))
        self._calls.update(piece.names)
        self._warnings += piece.notes.warnings
        self._repairs += piece.notes.repairs
        if (moved := piece.totals.counts["file_bytes"]) > self._most_file_bytes:
            self._most_file_bytes, self._facts = moved, dict(piece.notes.provenance)
        self._last = piece

    def finish(
        self, provenance: Mapping[str, Any], read: CodeFiles, paths: WrittenPaths
    ) -> MergedRun:
        sums, last = self._sums, self._last.notes
        draft = merging.draft_of(self._job, provenance, sums["effort"])
        namer = Namer(self._job.processes, draft.sites, read)
        shared = {"threads": self._last.threads, **self._names.name_all(namer, paths, draft)}
        totals = replace(sums["totals"], locks=np.arange(len(self._names.locks)))
        merging.add_last_notes(draft, namer, sorted(self._calls), sums["figures"], totals.ended)
        facts = {key: last.provenance[key] for key in _AT_THE_END if key in last.provenance}
        facts |= {key: self._facts[key] for key in ("storage",) if key in self._facts}
        warnings = _summed(self._warnings)
        first = [warnings.pop(warnings.index(last.warnings[0]))] if "partial" in facts else []
        is_untimed = self._job.processes[0].cpu_bursts
        notes = replace(
            last,
            provenance=draft.provenance | facts,
            warnings=(
                *first,
                *draft.warnings,
                *warnings,
                *merging.opaque_warning(sums["opaque_ns"]),
            ),
            repairs=tuple(_summed(self._repairs)),
            ignored=draft.ignored + Counter(last.ignored),
            span_ns=totals.ended - totals.began if is_untimed else None,
        )
        parts = [(partial(self._chunks, fetch), echoes) for fetch, echoes in self._kept]
        run = MergedRun(shared, draft.sites.freeze(), notes, totals, parts)
        return _with_one_clock(run, sums["clocks"], self._folder) if sums["clocks"] else run

    def _chunks(self, fetch: Callable[[], tuple[PackedPart, Numbering, Array]]) -> _Chunks:
        part, numbering, places = fetch()
        meanings, found = self._names.meanings(numbering) | {"echo": places}, {}
        for name, local in part.local.items():
            columns = {c: meanings[c].take(v) if c in meanings else v for c, v in local.items()}
            if name == "samples":
                function = meanings["function"][local["path"]]
                columns["site"] = np.where(
                    local["site"] == numbering.any_function, function, columns["site"]
                )
            pieces = zip_longest(part.chunks[name], packed(name, columns) if columns else ())
            found[name] = [
                one.beside(other) if one and other else one or other for one, other in pieces
            ]
        return found


def _with_one_clock(run: MergedRun, evidence: Any, folder: Path) -> MergedRun:
    from simspt.graph.repair.long_clocks import PartClocks

    clocks, spool = PartClocks(evidence, len(run.threads)), _Spool(folder)
    parts, repairs, totals = [], list[str](), None
    for read, echoes in run.parts:
        tables: dict[str, Any] = {name: _table(name, chunks) for name, chunks in read().items()}
        part = clocks.repaired(Graph(sites=run.sites, **tables, **run.shared))  # type: ignore[arg-type]
        part = with_files_met_early(part)
        own = {name: table for name, table in part.filled().items() if name not in SHARED}
        parts.append(
            (spool.keep({n: list(packed(n, t.columns())) for n, t in own.items()}), echoes)
        )
        repairs += part.notes.repairs
        totals = _added(totals, Totals.of(part))
    assert totals is not None
    first, warnings = clocks.notes(totals.ended - totals.began)
    notes = replace(
        run.notes,
        repairs=(*first, *_summed(repairs), *run.notes.repairs),
        warnings=(*run.notes.warnings, *warnings),
    )
    return replace(run, notes=notes, totals=totals, parts=parts)


def _table(name: str, chunks: Iterable[Packed]) -> Table:
    return TABLES[name].concatenate([TABLES[name](**unpacked(name, chunk)) for chunk in chunks])


def _added(total: Any, more: Any) -> Any:
    if total is None or more is None:
        return more if total is None else total
    return type(more)(*map(np.add, total, more)) if isinstance(more, tuple) else total + more


def _summed(texts: Iterable[str]) -> list[str]:
    """One sentence for those of several slices that differ only in their first count."""
    totals, examples = Counter[str](), dict[str, str]()
    for text in texts:
        count = _NUMBER.search(text)
        examples.setdefault(
            key := _NUMBER.sub("", text, 1) if count and count[0] != "1" else text, text
        )
        totals[key] += int(count[0].replace(",", "")) if count and count[0] != "1" else 0
    return [
        _NUMBER.sub(f"{n:,}", examples[key], 1) if n else examples[key] for key, n in totals.items()
    ]
