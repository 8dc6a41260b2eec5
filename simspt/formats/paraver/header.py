"""The first line of a .prv file: its length, its unit of time, and its tasks."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from simspt.formats.streams import MAX_RANKS
from simspt.support.arrays import Array
from simspt.support.reading import decode, line_error, quoted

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
class Header:
    """Tasks and threads are numbered from 0 over all applications."""

    date: str
    end: int  # In the file's unit.
    unit: int  # In nanoseconds.
    first_task: Array  # By application, and lastly the count.
    first_thread: Array  # By task, likewise.
    node: Array  # By task.


def parse_header(path: Path, line: int, raw: bytes) -> Header:
    text = decode(raw).strip()
    preamble = _PREAMBLE.match(text)
    if not preamble:
        problem = "is no Paraver header: '#Paraver (date):time:nodes:applications:tasks(...)'."
        raise line_error(path, line, f"{quoted(raw)} {problem}")
    if preamble["unit"] not in _UNITS:
        raise line_error(path, line, f"The unit {quoted(preamble['unit'])} is not ns, us or ms.")
    end, unit = int(preamble["end"]), _UNITS[preamble["unit"]]
    if not 0 < end * unit < _LATEST:
        raise line_error(path, line, "The header's end time is impossible. Merge the trace again.")
    applications, at = [], preamble.end()
    while found := _APPLICATION.match(text, at):
        applications.append(_tasks(path, line, int(found[1]), found[2]))
        at = found.end()
    if text[at:].strip(":") or not 0 < len(applications) == int(preamble["applications"]):
        problem = f"The header's list of applications is damaged or cut short at column {at + 1}."
        raise line_error(path, line, problem)
    threads, node = np.concatenate(applications).T
    if threads.min() < 1 or threads.sum() > MAX_THREADS:
        problem = f"Each task needs a thread, and the limit in all is {MAX_THREADS:,}."
        raise line_error(path, line, problem)
    first_task = np.cumsum([0, *map(len, applications)])
    return Header(preamble["date"], end, unit, first_task, np.append(0, threads.cumsum()), node - 1)


def _tasks(path: Path, line: int, claimed: int, listing: str) -> Array:
    """A row of threads and node for each task."""
    if not 0 < claimed <= MAX_RANKS:
        raise line_error(path, line, f"An application must have from 1 to {MAX_RANKS:,} tasks.")
    numbers = re.findall(r"\d+", listing)
    if len(numbers) != 2 * claimed:
        problem = f"The header claims {claimed:,} tasks but lists {len(numbers) // 2:,}."
        raise line_error(path, line, problem)
    return np.array(numbers, np.int64).reshape(-1, 2)
