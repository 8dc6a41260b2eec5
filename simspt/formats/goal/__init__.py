"""GOAL, the text schedules of LogGOPSim: one dependency graph a rank."""

import re
from pathlib import Path

import numpy as np

from simspt.formats.streams import MAX_RANKS, Columns, line_chunks, scanned
from simspt.graph.draft import describe_cycle, find_cycle
from simspt.graph.graph import Graph
from simspt.graph.recording import Notes
from simspt.graph.sites import SiteTable
from simspt.graph.tables import (
    ANY,
    Contexts,
    EdgeKind,
    Edges,
    OpKind,
    Ops,
    Origins,
    Receives,
    RunKind,
    Sends,
    Threads,
)
from simspt.kernels import goal as syntax
from simspt.kernels.goal import AMOUNT, FIRST_COLLECTIVE_TAG, LINE, VERB
from simspt.support.arrays import NONE, Array, group_ids
from simspt.support.errors import InputError
from simspt.support.reading import line_error, quoted
from simspt.support.text import counted

_DTYPES = {"work": np.float64, "size": np.int64, "kind": np.uint8, "cpu": np.int16, "nic": np.int16}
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
    for line, text, rows in scanned(line_chunks(path), reader.scan, syntax.ROW_WIDTH):
        reader.feed(line, text, rows)
    return reader.finish()


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.ranks = 0
        self.state = np.zeros(syntax.STATE_WIDTH, np.int64)
        self.open_comment = 0  # The line on which it began.
        self.labels = np.full((1, 2), NONE, np.int64)
        self.first_line, self.text = 1, b""
        self.tables = [
            Columns(**{name: _DTYPES.get(name, np.int32) for name in names})
            for names in syntax.COLUMNS
        ]
        self.dealt = np.empty((len(self.tables), len(syntax.COLUMNS[0]), 0), np.int64)

    def scan(self, first_line: int, text: bytes, rows: Array) -> Array:
        content, tokens = np.frombuffer(text, np.uint8), np.zeros(syntax.MAX_TOKENS, np.int64)
        count, self.open_comment = syntax.scan(content, first_line, self.open_comment, tokens, rows)
        return rows[:count]

    def feed(self, first_line: int, text: bytes, rows: Array) -> None:
        self.first_line, self.text = first_line, text
        if len(rows) and not self.ranks:
            self._read_header(rows[0])
            rows = rows[1:]
        self._make_room(len(rows))
        filled = np.zeros(len(self.tables), np.int64)
        bad, fault = syntax.link(rows, self.state, self.labels, self.dealt, filled)
        if bad >= 0:
            raise self._explain(rows[bad, LINE], fault)
        for number, table in enumerate(self.tables):
            table.append(*self.dealt[number, : len(syntax.COLUMNS[number]), : filled[number]])

    def _read_header(self, row: Array) -> None:
        if row[VERB] != syntax.NUM_RANKS:
            raise line_error(self.path, row[LINE], "A GOAL file begins with 'num_ranks N'.")
        if not 0 < row[AMOUNT] <= MAX_RANKS:
            raise line_error(self.path, row[LINE], f"num_ranks must be from 1 to {MAX_RANKS:,}.")
        self.ranks = self.state[syntax.RANKS] = int(row[AMOUNT])

    def _make_room(self, more: int) -> None:
        if more > self.dealt.shape[2]:
            self.dealt = np.empty((*self.dealt.shape[:2], 2 * more + 8), np.int64)
        needed = 3 * (int(self.state[syntax.LABELS]) + more) // 2
        if needed >= len(self.labels):
            larger = np.full((1 << needed.bit_length(), 2), NONE, np.int64)
            if self.state[syntax.LABELS]:
                syntax.rehash(self.labels, larger, self.state[syntax.FIRST_OP])
            self.labels = larger

    def _explain(self, line: int, fault: int) -> InputError:
        text = self.text.split(b"\n")[line - self.first_line]
        rank = self.state[syntax.BLOCKS]
        last = f"With this num_ranks, the last is {self.ranks - 1}."
        problems = {
            syntax.MALFORMED: _advice(text),
            syntax.OUTSIDE_BLOCK: "stands outside any 'rank R { ... }' block.",
            syntax.LEFT_OPEN: f"comes before the block of rank {rank} is closed. Add a '}}'.",
            syntax.WRONG_RANK: f"comes where rank {rank} is due. Each needs a block, in order.",
            syntax.EXTRA_RANK: f"opens a rank that does not exist. {last}",
            syntax.NO_SUCH_PEER: f"names a rank that does not exist. {last}",
            syntax.REPEATED_LABEL: f"repeats a label of rank {rank}. Rename one of them.",
            syntax.UNKNOWN_FIRST: f"begins with a label that rank {rank} does not define above.",
            syntax.UNKNOWN_SECOND: f"ends with a label that rank {rank} does not define above.",
            syntax.BAD_TAG: f"needs a tag from 0 to {syntax.MAX_TAG:,}, or -1 in a receive.",
            syntax.BAD_UNIT: f"needs a cpu and a nic from 0 to {syntax.MAX_UNIT:,}.",
        }
        return line_error(self.path, line, f"{quoted(text)} {problems[fault]}")

    def _check_ending(self) -> None:
        last_line = self.first_line + self.text.count(b"\n") - 1
        rank = self.state[syntax.BLOCKS]
        if opened := self.open_comment:
            raise line_error(self.path, opened, "This comment is never closed. Add a '*/'.")
        if self.state[syntax.IN_BLOCK] or rank < self.ranks:
            place = "inside" if self.state[syntax.IN_BLOCK] else "before"
            problem = f"The file ends {place} the block of rank {rank}, of {self.ranks:,} ranks."
            raise line_error(self.path, last_line, f"{problem} Was it cut short?")
        if not self.state[syntax.OPS]:
            raise InputError(f"{self.path} holds no calc, send or recv.")

    def finish(self) -> Graph:
        self._check_ending()
        del self.labels, self.dealt
        ops, sends, receives, links = (table.finish() for table in self.tables)
        origins = Origins(ops.pop("line"), ops.pop("cpu"), ops.pop("nic"))
        edge_kinds = np.array([EdgeKind.AFTER_END, EdgeKind.AFTER_START], np.uint8)
        edges = Edges(kind=edge_kinds[links.pop("on_start")], **links)
        if cycle := find_cycle(edges, len(origins)):
            lines = [int(origins.line[op]) for op in cycle]
            chain = describe_cycle([f"line {line}" for line in lines])
            problem = f"Rank {ops['thread'][cycle[0]]} has a dependency cycle: {chain}."
            raise line_error(self.path, lines[0], f"{problem} Remove one of these dependencies.")
        sites = SiteTable()  # In the order of the verbs, which the `site` column holds.
        calc, _, _ = sites.add("region", "calc"), sites.call("send"), sites.call("recv")
        is_calc = ops["site"] == calc
        kind = np.where(is_calc, np.uint8(OpKind.COMPUTE), np.uint8(OpKind.MPI))
        receives |= {"any_source": receives["source"] == ANY, "any_tag": receives["tag"] == ANY}
        repairs = _shield_collectives(ops["thread"], sends, receives)
        return Graph(
            Threads(np.arange(self.ranks)),
            Ops(**ops, kind=kind, context=np.where(is_calc, np.int32(0), np.int32(NONE))),
            sites.freeze(),
            contexts=Contexts(np.array([calc])),
            sends=Sends(**sends, done=sends["post"]),
            receives=Receives(**receives, done=receives["post"]),
            edges=edges,
            origins=origins,
            kind=RunKind.SCHEDULE,
            notes=Notes(provenance={"format": "goal"}, repairs=repairs),
        )


def _shield_collectives(
    rank: Array, sends: dict[str, Array], receives: dict[str, Array]
) -> tuple[str, ...]:
    """Put the messages of Schedgen's collectives on a communicator of their own, as MPI does.

    This is done only where each has a receive that names its tag. A wildcard that took one would
    starve that receive, so no schedule that LogGOPSim can finish is changed.
    """
    if not (receives["tag"] == ANY).any() or not (sends["tag"] >= FIRST_COLLECTIVE_TAG).any():
        return ()
    dest = np.append(sends["dest"], rank[receives["post"]])
    tag = np.append(sends["tag"], receives["tag"])
    is_send = np.arange(len(tag)) < len(sends["tag"])
    group, _ = group_ids(dest, tag)
    spoken_for = np.bincount(group, np.where(is_send, 1, -1))[group] == 0
    shielded = spoken_for & (tag >= FIRST_COLLECTIVE_TAG) & np.isin(dest, dest[tag == ANY])
    sends["comm"], receives["comm"] = shielded[is_send], shielded[~is_send]
    repair = (
        f"Kept receives with tag -1 from taking {counted(int(sends['comm'].sum()), 'message')} "
        f"of collectives (tags from {FIRST_COLLECTIVE_TAG})."
    )
    return (repair,) if shielded.any() else ()


def _advice(text: bytes) -> str:
    if _TRIGGERED.match(text):
        return (
            "is from the Portals dialect of GOAL (put, append, counters), which simspt does not "
            "read. Use calc, send and recv."
        )
    if form := next((form for word, form in _FORMS.items() if word in text.lower()), None):
        return f"is not valid GOAL. Write {form}, in lower case and with whole numbers."
    return "is not valid GOAL. A statement is a calc, send, recv, requires or irequires."
