"""A .prv file's header, and its records as columns for the one application that is replayed."""

import re
from dataclasses import dataclass, replace
from functools import reduce
from itertools import chain
from operator import or_
from pathlib import Path

import numpy as np

from simspt.formats.paraver.vocabulary import CHANNEL_OF, MPI_TYPES, READINGS, Type
from simspt.formats.streams import MAX_RANKS, Columns, line_chunks, scanned
from simspt.graph.columns import Table, column
from simspt.graph.draft import Draft
from simspt.graph.tables import Threads
from simspt.kernels import paraver as scanner
from simspt.support.arrays import Array
from simspt.support.errors import InputError
from simspt.support.reading import decode, line_error, located, quoted
from simspt.support.text import counted, percent

_DEFINITION = re.compile(rb"#.*|[ci](?::-?\d{1,18}){3,}+\s*")
_FAULTS = {
    scanner.MALFORMED: "is no Paraver record. The file is damaged or cut short: copy it again.",
    scanner.NO_SUCH_THREAD: "names a task or thread that the header lacks. They count from 1.",
    scanner.BAD_TIME: "has a time that runs backwards or lies beyond the header's end.",
}

MAX_THREADS = 2**26
_UNITS = {"ns": 1, "us": 1000, "ms": 10**6, None: 1000}
_LATEST = 2**62
_PREAMBLE = re.compile(
    r"#Paraver ?\((?P<date>[^)]*)\):(?P<end>\d{1,19})(?:_(?P<unit>\w+))?"
    r":\d+(?:\([\d,]*\))?:(?P<applications>\d{1,9})",
    re.ASCII,
)
# A count of communicators may follow each application, or only the last.
_APPLICATION = re.compile(r"[:,](\d{1,18})\(((?:\d{1,9}:\d{1,9},?)*+)\)(?:,\d++(?!\())?", re.ASCII)


@dataclass(frozen=True)
class PrvHeader:
    """Tasks and threads are numbered from 0 over all applications."""

    date: str
    end: int  # In the file's unit.
    unit: int  # In nanoseconds.
    first_task: Array  # By application, and lastly the count.
    first_thread: Array  # By task, likewise.
    node: Array  # By task.


@dataclass(frozen=True, eq=False)
class States(Table):
    thread: Array = column(np.int32)
    begin: Array = column(np.int64)
    end: Array = column(np.int64)
    state: Array = column(np.int32)


@dataclass(frozen=True, eq=False)
class Events(Table):
    """Events. `channel` numbers the types that are kept."""

    thread: Array = column(np.int32)
    time: Array = column(np.int64)
    channel: Array = column(np.uint8)
    value: Array = column(np.int64)

    def of(self, *types: Type) -> Array:
        return np.asarray(reduce(or_, (self.channel == CHANNEL_OF[kind] for kind in types)))


@dataclass(frozen=True, eq=False)
class Communications(Table):
    """Messages, which the trace has already matched."""

    thread: Array = column(np.int32)
    sent: Array = column(np.int64)
    size: Array = column(np.int64)
    receiver: Array = column(np.int32)
    posted: Array = column(np.int64)
    received: Array = column(np.int64)
    tag: Array = column(np.int32)


@dataclass(frozen=True)
class Records:
    """Times are nanoseconds, and threads are rows of `threads`."""

    header: PrvHeader
    threads: Threads
    states: States
    events: Events
    readings: Events  # Of hardware counters.
    links: Communications
    communicators: dict[int, list[int]]
    other_types: dict[int, int]  # How many events of each type were not kept.


def read_records(path: Path, draft: Draft) -> Records:
    chunks = line_chunks(path)
    line, text = next(chunks, (1, b"\n"))
    line += text.count(b"\n", 0, len(text) - len(text.lstrip()))
    first, _, rest = text.lstrip().partition(b"\n")
    with located(f"{path}, line {line}"):
        collector = _Collector(path, _parse_header(first))
    chunks = chain([(line + 1, rest)], chunks)
    for first_line, lines, rows in scanned(chunks, collector.scan, scanner.ROW_WIDTH):
        collector.feed(first_line, lines, rows)
    return _one_application(collector.finish(draft), draft)


def _parse_header(raw: bytes) -> PrvHeader:
    text = decode(raw).strip()
    preamble = _PREAMBLE.match(text)
    if not preamble:
        problem = "is no Paraver header: '#Paraver (date):time:nodes:applications:tasks(...)'."
        raise InputError(f"{quoted(raw)} {problem}")
    if preamble["unit"] not in _UNITS:
        raise InputError(f"The unit {quoted(preamble['unit'])} is not ns, us or ms.")
    end, unit = int(preamble["end"]), _UNITS[preamble["unit"]]
    if not 0 < end * unit < _LATEST:
        raise InputError("The header's end time is impossible. Merge the trace again.")
    applications, at = [], preamble.end()
    while found := _APPLICATION.match(text, at):
        applications.append(_tasks(int(found[1]), found[2]))
        at = found.end()
    if text[at:].strip(":") or not 0 < len(applications) == int(preamble["applications"]):
        problem = f"The header's list of applications is damaged or cut short at column {at + 1}."
        raise InputError(problem)
    threads, node = np.concatenate(applications).T
    if threads.min() < 1 or threads.sum() > MAX_THREADS:
        raise InputError(f"Each task needs a thread, and the limit in all is {MAX_THREADS:,}.")
    first_task = np.cumsum([0, *map(len, applications)])
    first_thread = np.append(0, threads.cumsum())
    return PrvHeader(preamble["date"], end, unit, first_task, first_thread, node - 1)


def _tasks(claimed: int, listing: str) -> Array:
    """A row of threads and node for each task."""
    if not 0 < claimed <= MAX_RANKS:
        raise InputError(f"An application must have from 1 to {MAX_RANKS:,} tasks.")
    numbers = re.findall(r"\d+", listing)
    if len(numbers) != 2 * claimed:
        raise InputError(f"The header claims {claimed:,} tasks but lists {len(numbers) // 2:,}.")
    return np.array(numbers, np.int64).reshape(-1, 2)


def _columns_of(table: type[Table]) -> Columns:
    return Columns(**{name: values.dtype for name, values in table.empty().columns().items()})


class _Collector:
    def __init__(self, path: Path, header: PrvHeader) -> None:
        self.path, self.header = path, header
        self.last_line, self.was_cut = 1, False
        self.latest = header.end + header.end // 100  # Later than this, a record is garbled.
        self.states, self.events, self.links = map(_columns_of, (States, Events, Communications))
        self.readings = _columns_of(Events)
        self.communicators: dict[int, list[int]] = {}
        self.types = np.tile((-1, -1, 0), (scanner.TYPE_SLOTS + 1, 1))
        for event_type, channel in CHANNEL_OF.items():
            self.types[event_type % scanner.TYPE_SLOTS, :2] = event_type, channel

    def scan(self, first_line: int, text: bytes, rows: Array) -> Array:
        header, fields = self.header, np.empty(len(text) // 2 + 16, np.int64)
        count, fault, lines = scanner.scan(
            np.frombuffer(text, np.uint8),
            header.first_task,
            header.first_thread,
            self.latest,
            self.types,
            fields,
            rows,
        )
        if fault:
            record = quoted(text.split(b"\n")[lines])
            raise line_error(self.path, first_line + lines, f"{record} {_FAULTS[fault]}")
        self.last_line = first_line + lines - 1
        return rows[:count]

    def feed(self, first_line: int, text: bytes, rows: Array) -> None:
        kind = rows[:, 0].astype(np.uint8)
        states, events, links, global_ops, texts = (
            rows.compress(kind == wanted, axis=0).T[1:]
            for wanted in range(scanner.STATE, scanner.TEXT + 1)
        )
        for at, line in texts[:2].T.tolist():
            self._define(text[at : text.index(b"\n", at)], first_line + line)
        self.states.append(*states)
        is_reading = Events(*events).of(*READINGS)
        self.events.append(*events[:, ~is_reading])
        self.readings.append(*events[:, is_reading])
        (thread, sent, _, size), (receiver, posted, received, tag) = links[:, ::2], links[:, 1::2]
        self.links.append(thread, sent, size, receiver, posted, received, tag)
        # Old traces have a record for what later became three events.
        (thread, time, communicator, sent), received = global_ops[:, ::2], global_ops[3, 1::2]
        details = {Type.COMMUNICATOR: communicator, Type.SENT: sent, Type.RECEIVED: received}
        for detail, value in details.items():
            self.events.append(thread, time, np.array(CHANNEL_OF[detail]), value)

    def _define(self, text: bytes, line: int) -> None:
        if not _DEFINITION.fullmatch(text):
            raise line_error(self.path, line, f"{quoted(text)} {_FAULTS[scanner.MALFORMED]}")
        self.was_cut |= b":CUTTER:" in text
        if text.startswith(b"c"):  # Its application number is often wrong.
            _, number, _, *tasks = map(int, text.split(b":")[1:])
            self.communicators.setdefault(number, [task - 1 for task in tasks])

    def _tables(self) -> tuple[States, Events, Communications]:
        """A cut leaves states and messages that outlast it, but only a fast clock leaves events."""
        states, events, links = self.states.finish(), self.events.finish(), self.links.finish()
        end = min(events["time"].max(initial=self.header.end), self.latest)
        link_times = links["sent"], links["posted"], links["received"]
        for times in (events["time"], states["begin"], states["end"], *link_times):
            np.minimum(times, end, out=times)
            times *= self.header.unit
        return States(**states), Events(**events), Communications(**links)

    def finish(self, draft: Draft) -> Records:
        states, events, links = self._tables()
        if not len(states) + len(events) + len(links):
            raise InputError(f"{self.path} has a header but no records. Was it cut short?")
        self._check_ending(states, events, draft)
        is_other = (self.types[:, scanner.CHANNEL] < 0) & (self.types[:, scanner.SEEN] > 0)
        counts = dict(sorted(self.types[is_other][:, [scanner.TYPE, scanner.SEEN]].tolist()))
        readings = self.readings.finish()
        readings["time"] *= self.header.unit
        tables = states, events, Events(**readings), links
        return Records(self.header, Threads.empty(), *tables, self.communicators, counts)

    def _check_ending(self, states: States, events: Events, draft: Draft) -> None:
        end, last_event = self.header.end * self.header.unit, events.time.max(initial=0)
        reached = max(last_event, states.end.max(initial=0)) / end
        marks = events.value[events.of(Type.APPLICATION)]
        unfinished = 2 * np.count_nonzero(marks) > len(marks) and last_event < end
        problem = f"The records stop at {percent(min(reached, 0.999))} of the header's end time."
        if (self.was_cut and reached < 0.99) or (unfinished and not self.was_cut):
            raise line_error(self.path, self.last_line, f"{problem} Copy or merge the trace again.")
        if reached < 0.99:
            draft.warnings.append(f"{problem} The trace may have been cut short.")


def _one_application(records: Records, draft: Draft) -> Records:
    """Keep the application with the most MPI calls, and of its threads those that do anything."""
    header, states, events, links = records.header, records.states, records.events, records.links
    bounds = header.first_thread[header.first_task]
    callers = events.thread[events.of(*MPI_TYPES) if len(bounds) > 2 else slice(0)]
    calls = np.bincount(np.searchsorted(bounds, callers, "right") - 1, minlength=len(bounds) - 1)
    chosen = int(calls.argmax())
    if np.count_nonzero(calls) > 1:
        draft.warnings.append(
            f"Several applications in this trace call MPI. Only number {chosen + 1} is replayed."
        )
    first, last = header.first_task[chosen : chosen + 2]
    mains = header.first_thread[first:last]
    seen = np.zeros(bounds[-1], bool)
    seen[states.thread] = seen[events.thread] = True
    if len(silent := np.flatnonzero(~seen[mains])):
        draft.warnings.append(
            f"The trace has no records of {counted(len(silent), 'rank')}, from rank {silent[0]}. "
            "Predictions miss what the others waited for; merge the trace again with all its ranks."
        )
    seen[mains] = seen[links.thread] = seen[links.receiver] = True
    kept = bounds[chosen] + np.flatnonzero(seen[bounds[chosen] : bounds[chosen + 1]])
    rank = np.searchsorted(mains, kept, "right") - 1
    records = replace(records, threads=Threads(rank, header.node[first + rank]))
    if len(kept) == bounds[-1]:
        return records
    number = np.zeros(bounds[-1], np.int32)  # From 1, so that the unused part stays untouched.
    number[kept] = np.arange(1, len(kept) + 1)
    total = len(states) + len(events) + len(links)
    states, events = states.take(number[states.thread] > 0), events.take(number[events.thread] > 0)
    links = links.take((number[links.thread] > 0) & (number[links.receiver] > 0))
    if dropped := total - len(states) - len(events) - len(links):
        draft.ignored["records of other applications"] = dropped
    readings = records.readings.take(number[records.readings.thread] > 0)
    return replace(
        records,
        readings=replace(readings, thread=number[readings.thread] - 1),
        states=replace(states, thread=number[states.thread] - 1),
        events=replace(events, thread=number[events.thread] - 1),
        links=replace(links, thread=number[links.thread] - 1, receiver=number[links.receiver] - 1),
    )
