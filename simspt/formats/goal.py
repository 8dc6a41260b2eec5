"""GOAL, the text schedules of LogGOPSim: one dependency graph a rank."""

import re
from pathlib import Path

import numpy as np

from simspt.arrays import Array
from simspt.errors import InputError
from simspt.formats import goal_syntax as syntax
from simspt.formats.cycles import describe_cycle, find_cycle
from simspt.formats.goal_syntax import AMOUNT, CPU, LABEL, LINE, NIC, PEER, TAG, VERB
from simspt.formats.streams import MAX_RANKS, Columns, line_chunks, line_error, quoted
from simspt.graph.graph import Graph, Notes
from simspt.graph.sites import SiteTable
from simspt.graph.tables import (
    ANY,
    NONE,
    Contexts,
    EdgeKind,
    Edges,
    OpKind,
    Ops,
    Origins,
    Receives,
    Sends,
    Threads,
)

MAX_TAG = 2**32 - 2  # LogGOPSim's tags are unsigned. Those from 2**31 are stored as negative.
MAX_UNIT = 2**15 - 1

_TRIGGERED = re.compile(rb"\s*(\w+\s*:\s*)?(t?put|t?get|t?append|gem5|ct_\w+|t?ct\w*)\s")
_FORMS = {
    b"calc": "'label: calc 100 [cpu 0]'",
    b"send": "'label: send 8b to 1 [tag 0] [cpu 0] [nic 0]'",
    b"recv": "'label: recv 8b from 0 [tag 0] [cpu 0] [nic 0]'",
    b"requires": "'a requires b', one dependency a line",
    b"num_ranks": "'num_ranks 2' once, at the top",
    b"rank": "'rank 0 {' on a line of its own",
}


def read_goal(path: Path) -> Graph:
    reader = _Reader(path)
    for line, text in line_chunks(path):
        reader.feed(line, text)
    return reader.finish()


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ranks = 0
        self.state = np.zeros(syntax.STATE_WIDTH, np.int64)
        self.labels = np.full((1, 2), NONE, np.int64)
        self.first_line, self.text = 1, b""
        self.ops = Columns(thread=np.int32, site=np.int32, work=np.float64)
        self.origins = Columns(line=np.int32, cpu=np.int16, nic=np.int16)
        self.sends = Columns(post=np.int32, dest=np.int32, size=np.int64, tag=np.int32)
        self.receives = Columns(post=np.int32, source=np.int32, tag=np.int32)
        self.edges = Columns(source=np.int32, target=np.int32, kind=np.uint8)

    def feed(self, first_line: int, text: bytes) -> None:
        self.first_line, self.text = first_line, text
        rows = np.empty((len(text) // 2, syntax.ROW_WIDTH), np.int64)  # Mostly never touched.
        tokens = np.zeros(syntax.MAX_TOKENS, np.int64)
        count = syntax.scan(np.frombuffer(text, np.uint8), first_line, self.state, tokens, rows)
        rows = rows[:count]
        if count and not self.ranks:
            self._read_header(rows[0])
            rows = rows[1:]
        first_op = int(self.state[syntax.OPS])
        self._make_room_for_labels(len(rows))
        if (bad := syntax.link(rows, self.state, self.labels)) >= 0:
            raise self._explain(rows[bad])
        if self.state[syntax.BLOCKS] + self.state[syntax.IN_BLOCK] > self.ranks:
            extra = (rows[:, VERB] == syntax.OPEN) & (rows[:, AMOUNT] >= self.ranks)
            self._refuse(rows, extra, f"This block is one too many for num_ranks {self.ranks}.")
        self._store(rows, first_op)

    def _read_header(self, row: Array) -> None:
        if row[VERB] != syntax.NUM_RANKS:
            raise line_error(self.path, row[LINE], "A GOAL file begins with 'num_ranks N'.")
        if not 0 < row[AMOUNT] <= MAX_RANKS:
            raise line_error(self.path, row[LINE], f"num_ranks must be from 1 to {MAX_RANKS:,}.")
        self.ranks = int(row[AMOUNT])

    def _make_room_for_labels(self, more: int) -> None:
        needed = 3 * (int(self.state[syntax.LABELS]) + more) // 2
        if needed >= len(self.labels):
            larger = np.full((1 << needed.bit_length(), 2), NONE, np.int64)
            if self.state[syntax.LABELS]:
                syntax.rehash(self.labels, larger, self.state[syntax.FIRST_OP])
            self.labels = larger

    def _store(self, rows: Array, first_op: int) -> None:
        verb = rows[:, VERB].astype(np.uint8)
        ops = rows.compress(verb <= syntax.RECV, axis=0)
        links = rows.compress((verb == syntax.REQUIRES) | (verb == syntax.IREQUIRES), axis=0)
        verb = ops[:, VERB].astype(np.uint8)
        too_high = np.maximum(ops[:, CPU], ops[:, NIC]) > MAX_UNIT
        self._refuse(ops, too_high, f"cpu and nic must be at most {MAX_UNIT:,}.")
        self.ops.append(
            thread=ops[:, LABEL], site=verb, work=ops[:, AMOUNT] * (verb == syntax.CALC)
        )
        self.origins.append(line=ops[:, LINE], cpu=ops[:, CPU], nic=ops[:, NIC])
        post, sends = self._messages(ops, verb == syntax.SEND, first_op)
        self._refuse(sends, sends[:, TAG] == ANY, "Only a receive may have tag -1.")
        self.sends.append(post=post, dest=sends[:, PEER], size=sends[:, AMOUNT], tag=sends[:, TAG])
        post, receives = self._messages(ops, verb == syntax.RECV, first_op)
        self.receives.append(post=post, source=receives[:, PEER], tag=receives[:, TAG])
        kind = np.where(links[:, VERB] == syntax.REQUIRES, EdgeKind.AFTER_END, EdgeKind.AFTER_START)
        self.edges.append(source=links[:, AMOUNT], target=links[:, LABEL], kind=kind)

    def _messages(self, ops: Array, chosen: Array, first_op: int) -> tuple[Array, Array]:
        index = np.flatnonzero(chosen)
        rows = ops.take(index, axis=0)
        problem = f"That rank does not exist: with this num_ranks, the last is {self.ranks - 1}."
        self._refuse(rows, rows[:, PEER] >= self.ranks, problem)
        self._refuse(rows, rows[:, TAG] > MAX_TAG, f"A tag must be at most {MAX_TAG:,}.")
        return first_op + index, rows

    def _refuse(self, rows: Array, bad: Array, problem: str) -> None:
        if bad.any():
            raise line_error(self.path, rows[bad.argmax(), LINE], problem)

    def _explain(self, row: Array) -> InputError:
        text = self.text.split(b"\n")[row[LINE] - self.first_line]
        rank = self.state[syntax.BLOCKS]
        undefined = "first" if row[LABEL] == NONE else "second"
        problems = {
            syntax.MALFORMED: _advice(text),
            syntax.OUTSIDE_BLOCK: "stands outside any 'rank R { ... }' block.",
            syntax.LEFT_OPEN: f"comes before the block of rank {rank} is closed. Add a '}}'.",
            syntax.WRONG_RANK: f"comes where rank {rank} is due. Each needs a block, in order.",
            syntax.REPEATED_LABEL: f"repeats a label of rank {rank}. Rename one of them.",
            syntax.UNKNOWN_LABEL: f"names a {undefined} label that rank {rank} has not defined "
            "above it.",
        }
        return line_error(self.path, row[LINE], f"{quoted(text)} {problems[row[VERB]]}")

    def _check_ending(self) -> None:
        last_line = self.first_line + self.text.count(b"\n") - 1
        rank = self.state[syntax.BLOCKS]
        if opened := self.state[syntax.IN_COMMENT]:
            raise line_error(self.path, opened, "This comment is never closed. Add a '*/'.")
        if self.state[syntax.IN_BLOCK] or rank < self.ranks:
            place = "inside" if self.state[syntax.IN_BLOCK] else "before"
            problem = f"The file ends {place} the block of rank {rank}, of {self.ranks:,} ranks."
            raise line_error(self.path, last_line, f"{problem} Was it cut short?")
        if not self.state[syntax.OPS]:
            raise InputError(f"{self.path} holds no calc, send or recv.")

    def finish(self) -> Graph:
        self._check_ending()
        del self.labels
        origins, edges = Origins(**self.origins.finish()), Edges(**self.edges.finish())
        ops, sends, receives = self.ops.finish(), self.sends.finish(), self.receives.finish()
        if cycle := find_cycle(edges, len(origins)):
            lines = [int(origins.line[op]) for op in cycle]
            chain = describe_cycle([f"line {line}" for line in lines])
            problem = f"Rank {ops['thread'][cycle[0]]} has a dependency cycle: {chain}."
            raise line_error(self.path, lines[0], f"{problem} Remove one of these dependencies.")
        sites = SiteTable()  # In the order of the verbs, which the `site` column holds.
        calc, _, _ = sites.add("region", "calc"), sites.call("send"), sites.call("recv")
        is_calc = ops["site"] == calc
        kind = np.where(is_calc, np.uint8(OpKind.COMPUTE), np.uint8(OpKind.MPI))
        any_source, any_tag = receives["source"] == ANY, receives["tag"] == ANY
        return Graph(
            Threads(np.arange(self.ranks)),
            Ops(**ops, kind=kind, context=np.where(is_calc, np.int32(0), np.int32(NONE))),
            sites.freeze(),
            contexts=Contexts(np.array([calc])),
            sends=Sends(**sends, done=sends["post"]),
            receives=Receives(
                **receives, done=receives["post"], any_source=any_source, any_tag=any_tag
            ),
            edges=edges,
            origins=origins,
            ordered=False,
            notes=Notes(provenance={"format": "goal"}),
        )


def _advice(text: bytes) -> str:
    if _TRIGGERED.match(text):
        return (
            "is from the Portals dialect of GOAL (put, append, counters), which simspt does not "
            "read. Use calc, send and recv."
        )
    form = next((form for word, form in _FORMS.items() if word in text.lower()), None)
    if form:
        return f"is not valid GOAL. Write {form}, in lower case and with whole numbers."
    return "is not valid GOAL. A statement is a calc, send, recv, requires or irequires."
