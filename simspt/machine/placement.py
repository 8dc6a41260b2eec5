"""Placement files: tables, host files and rankfiles that say which node each rank runs on."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from simspt.graph.program import MAX_RANKS
from simspt.support.errors import InputError
from simspt.support.rows import Header, Row, find_header, read_rows

_HOW = "Write a rank and its node on each line, as in: 0 node1"
_HOW_TO_LIST = "Write each host as in node1, node1:4, node1*4, node1 slots=4 or node[1-4]."
_HEADINGS = {
    "rank": re.compile(r"(mpi|world|global)?(rank|task|process|proc|pe)(s|id|no|number)?"),
    "node": re.compile(
        r"nid|(slurm)?(job|compute)?(node|host|machine|server)"
        r"(s|names?|id|no|number|index|list|file)?"
    ),
    "slots": re.compile(r"slots|count|ntasks|nprocs|ppn"),
}
_ALSO_HOSTS = ("server", "machine")  # Headings that are names of real hosts too.
# Also as spreadsheets, numpy.savetxt and `srun --label` print it.
_NUMBER = re.compile(r"[0-9]{1,9}(?:\.0|\.00|\.0{4,}|:)?|[0-9](?:\.[0-9]+)?[eE]\+0[0-8]")
_NO_NAME = re.compile(r"[0-9]*\.?[0-9]*|nan?|null|none", re.IGNORECASE)
_HOST = r"(?:[\w.-]{1,64}@)?(?P<host>\w[\w.-]{0,254})"
_NODE = re.compile(rf"{_HOST}|\+n(?P<index>[0-9]{{1,9}})", re.IGNORECASE)
_RANKFILE_LINE = re.compile(r"rank\s+([0-9]{1,9})\s*=\s*(\S+)(?:\s+slots?\s*=.*)?", re.IGNORECASE)
_ENTRIES = re.compile(r"(?:\[[0-9,-]*\]|[^,;])+")
_ENTRY = re.compile(rf"{_HOST}(?:\s*[:*]\s*(?P<count>[1-9][0-9]{{0,8}}))?(?P<options>\s.*)?")
_OPTION = re.compile(r"(?<!\s)\s++([\w-]+)\s*=\s*(\S+)")
_OTHER_OPTIONS = {"username", "user", "port", "ifhn", "binding"}
_HOST_RANGE = re.compile(r"(\w[\w.-]{0,254})\[([0-9,-]+)\]([\w.-]{0,254})")
_SPAN = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")

Node = int | str  # A number, or a host's name in lower case.


class Placement(NamedTuple):
    nodes: tuple[int, ...]  # By rank.
    doubt: str = ""  # The error to give if it matters whether the first host is a heading.


class _Share(NamedTuple):
    """So many consecutive ranks on one node."""

    row: Row
    node: Node
    ranks: int = 1


def read_placement(path: Path) -> Placement:
    """Named hosts are numbered in the order of their lowest ranks."""
    header, rows = find_header(read_rows(path, "a placement"), _role, _has_number)
    if (first := next(rows, None)) is None:
        raise InputError(f"{path} does not place rank 0, or any other. {_HOW}")
    rows = chain([first], rows)
    if header:
        shares = _table(header, rows)
    elif re.match(r"rank\s+[0-9]+\s*=", first.text, re.IGNORECASE):
        shares = _by_rank(map(_rankfile_line, rows))
    elif len(_filled(first)) > 1 and _has_number(first) and not re.search(r"=|\D[:*]", first.text):
        shares = _by_rank(_pairs(first, rows))
    else:
        return _host_placement(path, first, rows)
    return Placement(_numbered(path, shares)[0])


def hinges_on_heading(nodes: tuple[int, ...], ranks: int) -> bool:
    """Whether so many ranks would lie otherwise, and still fit, without the first line."""
    return len(nodes) > ranks and nodes[:ranks] != tuple(node - 1 for node in nodes[1 : ranks + 1])


def _host_placement(path: Path, first: Row, rows: Iterable[Row]) -> Placement:
    """Any word may head a list of hosts, unless it recurs or is numbered as the others are."""
    nodes, hosts = _numbered(path, _host_list(rows))
    word = first.text.strip('",; \t').lower()
    stem, *stems = (re.sub(r"[0-9]+", "0", str(host)) for host in hosts)
    is_host = hosts[0] != word or nodes.count(0) > 1 or stem in stems
    if is_host or not hinges_on_heading(nodes, len(nodes) - 1):
        return Placement(nodes)
    remedy = f"If it is a heading, delete it; if it is a host, write {word}:1."
    return Placement(nodes, str(first.error(f"{word} may be a heading or a host. {remedy}")))


def _role(heading: str) -> str | None:
    word = re.sub(r"[\W_]", "", heading).lower()
    return next((role for role, words in _HEADINGS.items() if words.fullmatch(word)), None)


def _filled(row: Row) -> list[str]:
    return [cell for cell in row.cells() if cell]


def _has_number(row: Row) -> bool:
    """Whether `row` is a number, alone or beside one other word."""
    if len(row.text) > 1000 or "[" in row.text:
        return False
    cells = _filled(row)
    return len(cells) <= 2 and any(map(_NUMBER.fullmatch, cells))


def _number(row: Row, cell: str) -> int:
    if not _NUMBER.fullmatch(cell) or not (number := float(cell.rstrip(":"))).is_integer():
        raise row.unreadable(_HOW)
    return int(number)


def _node(row: Row, cell: str) -> Node:
    if _NUMBER.fullmatch(cell):
        return _number(row, cell)
    if not (match := _NODE.fullmatch(cell)) or _NO_NAME.fullmatch(cell):
        raise row.unreadable("A node is a host's name, or a number of at most nine digits.")
    return match["host"].lower() if match["host"] else int(match["index"])


def _table(header: Header, rows: Iterable[Row]) -> Iterator[_Share]:
    if "node" not in header.columns:
        raise header.row.error("No column is headed node or host. Add one.")
    picked = ((row, header.pick(row)) for row in rows)
    if "rank" in header.columns:
        return _by_rank((row, cells["rank"], cells["node"]) for row, cells in picked)
    return (_Share(row, _node(row, c["node"]), _number(row, c["slots"])) for row, c in picked)


def _rankfile_line(row: Row) -> tuple[Row, str, str]:
    if not (match := _RANKFILE_LINE.fullmatch(row.text.strip())):
        raise row.unreadable("A rankfile has lines such as: rank 0=node1 slot=0")
    return row, match[1], match[2]


def _pairs(first: Row, rows: Iterable[Row]) -> Iterator[tuple[Row, str, str]]:
    """Without a header the rank comes first, unless a host's name does."""
    rank = 0 if _NUMBER.fullmatch(_filled(first)[0]) else 1
    for row in rows:
        if len(cells := _filled(row)) != 2:
            raise row.unreadable(_HOW)
        yield row, cells[rank], cells[1 - rank]


def _by_rank(entries: Iterable[tuple[Row, str, str]]) -> Iterator[_Share]:
    shares: dict[int, _Share] = {}
    for row, rank_cell, node_cell in entries:
        if (rank := _number(row, rank_cell)) in shares:
            raise InputError(
                f"{row.path}, line {row.line} places rank {rank} again. Keep one line, or if "
                f"{rank} counts a host's ranks, write HOST:{rank}."
            )
        shares[rank] = _Share(row, _node(row, node_cell))
    for rank in range(len(shares)):
        if rank not in shares:
            raise InputError(
                f"{row.path} has a gap: it does not place rank {rank}. Ranks count from 0. "
                "If its numbers count each host's ranks, write them as in node1:4."
            )
        yield shares[rank]


def _host_list(rows: Iterable[Row]) -> Iterator[_Share]:
    """Hosts in the order of ranks, as Slurm, MPICH and Open MPI list them."""
    heading = uncounted = with_slots = None
    for index, row in enumerate(rows):
        if index == 0 and _role(row.text) == "node" and row.text.strip() not in _ALSO_HOSTS:
            heading = row
            continue
        if heading and row.text == heading.text:
            raise heading.error(f"{row.text} may be a heading or a host. Write {row.text}:1.")
        entries = [entry for found in _ENTRIES.findall(row.text) if (entry := found.strip('" \t'))]
        for entry in entries:
            if ranged := _HOST_RANGE.fullmatch(entry):
                yield from _range(row, *ranged.groups())
                continue
            if not (match := _ENTRY.fullmatch(entry)) or _role(entry) == "rank":
                raise row.unreadable(_HOW_TO_LIST)
            if isinstance(node := _node(row, match["host"]), int) and len(entries) > 1:
                raise row.unreadable(f"{_HOW}, or name the columns in a header.")
            slots = _slots(row, match["options"] or "")
            if slots is not None:
                with_slots = row
            elif not match["count"]:
                uncounted = row
            yield _Share(row, node, int(match["count"] or 1) if slots is None else slots)
    if with_slots and uncounted:
        raise uncounted.error(
            "Open MPI gives a host without slots a rank for each core, and their number is not "
            "known here. Add slots=N."
        )


def _slots(row: Row, text: str) -> int | None:
    """What Open MPI's `slots=4` says, or else its `max_slots=4`."""
    options = {key.lower().replace("-", "_"): value for key, value in _OPTION.findall(text)}
    counts = [options.pop(key) for key in ("slots", "cpu", "count", "max_slots") if key in options]
    if _OPTION.sub("", text) or options.keys() - _OTHER_OPTIONS:
        raise row.unreadable(_HOW_TO_LIST)
    return _number(row, counts[0]) if counts else None


def _range(row: Row, prefix: str, spans: str, suffix: str) -> Iterator[_Share]:
    """Slurm's `node[01-04,07]`."""
    for span in spans.split(","):
        match = _SPAN.fullmatch(span)
        if not match or not (numbers := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise row.unreadable(_HOW_TO_LIST)
        _check_count(row, len(numbers))
        for number in numbers:
            yield _Share(row, f"{prefix}{number:0{len(match[1])}}{suffix}".lower())


def _numbered(path: Path, shares: Iterable[_Share]) -> tuple[tuple[int, ...], list[Node]]:
    """The node of each rank, and the hosts in the order of their lowest ranks."""
    numbers: dict[Node, int] = {}
    placement: list[int] = []
    for row, node, ranks in shares:
        if type(node) is not type(next(iter(numbers), node)):
            raise row.error("Some nodes have names and some numbers. Use one or the other.")
        _check_count(row, len(placement) + ranks)
        if ranks:
            number = numbers.setdefault(node, node if isinstance(node, int) else len(numbers))
            placement += [number] * ranks
    for host in numbers:
        if isinstance(host, str) and "." in host and (short := host.partition(".")[0]) in numbers:
            raise InputError(f"{path}: {short} and {host} may be one host. Name each in one way.")
    if not placement:
        raise InputError(f"{path} does not place rank 0, or any other. {_HOW}")
    return tuple(placement), list(numbers)


def _check_count(row: Row, ranks: int) -> None:
    if ranks > MAX_RANKS:
        raise row.error(f"The placement is over the limit of {MAX_RANKS:,} ranks.")
