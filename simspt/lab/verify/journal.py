"""The journal of an experiment: its plan on the first line, then a line for each finished run."""

import fcntl
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, is_dataclass
from functools import cache
from pathlib import Path
from typing import IO, Any, cast, get_args, get_origin, get_type_hints

from simspt.lab.verify.experiment import Plan, Slot
from simspt.support.errors import InputError
from simspt.support.files import check_writable, is_stream
from simspt.support.masking import masked
from simspt.support.reading import decode, parse_nested, read_bytes
from simspt.support.units import format_size

FORMAT, VERSION = "simspt-journal", 1
MAX_SIZE = 64 << 20

_LARGEST_NUMBER = 2**128  # Far from where floats overflow, and room for any seed.


@dataclass
class Journal:
    plan: Plan
    times: dict[Slot, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add(self, slot: Slot, time_s: float, warnings: list[str]) -> None:
        self.times[slot] = time_s
        self.warnings += [warning for warning in warnings if warning not in self.warnings]


@dataclass(frozen=True)
class _RunLine:
    round: int
    treatment: int
    time_s: float
    warnings: list[str]


Recorder = Callable[[Slot, float, list[str]], None]


def header(plan: Plan) -> bytes:
    fields = asdict(plan) | {"command": masked(plan.command)}
    return _line({"format": FORMAT, "version": VERSION, "plan": fields})


def read_journal(path: Path) -> Journal:
    return _parse(path, _read(path))[0]


def _read(path: Path) -> bytes:
    return read_bytes(path, "a verify journal", MAX_SIZE)


@contextmanager
def keeping(path: Path, plan: Plan) -> Iterator[tuple[Journal, Recorder]]:
    """Begin the journal of `plan`, or take it up again. Yields it and a function to add a run."""
    if is_stream(path):
        raise InputError(
            f"{path} is a device or a pipe. Name a plain file as the journal, "
            f"within the limit of {format_size(MAX_SIZE)}."
        )
    check_writable(path)
    with path.open("a+b") as file:
        _claim(path, file)
        journal = _resume(path, file, plan)

        def record(slot: Slot, time_s: float, warnings: list[str]) -> None:
            _append(file, _line(asdict(_RunLine(*slot, time_s, warnings))))
            journal.add(slot, time_s, warnings)

        try:
            yield journal, record
        finally:
            if not journal.times:  # Nothing to keep, and the next try may need another plan.
                path.unlink()


def _claim(path: Path, file: IO[bytes]) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(f"Another verify is writing {path}. Wait for it to end.") from None
    except OSError:
        pass  # Some cluster file systems have no locks.


def _resume(path: Path, file: IO[bytes], plan: Plan) -> Journal:
    if not (content := _read(path)):
        _append(file, header(plan))
        return Journal(plan)
    journal, sound = _parse(path, content)
    if not plan.continues(journal.plan):
        raise InputError(
            f"{path} is the journal of another command, recording or what-if. "
            "Name a new --journal, or read this one with --from."
        )
    kept = len(sound) if content.startswith(sound) else 0  # An editor may have re-encoded it.
    file.truncate(kept)
    _append(file, sound[kept:] + b"\n" * (not sound.endswith(b"\n")))
    return journal


def _parse(path: Path, content: bytes) -> tuple[Journal, bytes]:
    """The journal, and the part of it that is sound, in UTF-8."""
    lines = decode(content).encode().splitlines(keepends=True)
    filled = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    (number, first), *runs = filled or [(1, b"")]
    journal = Journal(_read_plan(path, number, first))
    for number, line in runs:
        fields = _fields(path, number, line)
        if fields is None and not line.endswith((b"\n", b"\r")):
            journal.warnings.append(f"The last line of {path} was cut short, and is left out.")
            return journal, b"".join(lines[:-1])
        try:
            _add_run(journal, _rebuilt(_RunLine, fields))
        except (ValueError, TypeError):
            raise InputError(
                f"{path}, line {number}: not a new run of this plan. "
                "Delete the line, and that run is done again."
            ) from None
    return journal, b"".join(lines)


def _fields(path: Path, number: int, line: bytes) -> Any:
    """None if the line is not JSON."""
    try:
        return parse_nested(json.loads, line.decode(), f"{path}, line {number},")
    except InputError:
        raise
    except ValueError:
        return None


def _read_plan(path: Path, number: int, line: bytes) -> Plan:
    fields = _fields(path, number, line)
    try:
        if fields["format"] == FORMAT and fields["version"] <= VERSION:
            return cast(Plan, _rebuilt(Plan, fields["plan"]))
        is_newer = fields["format"] == FORMAT
    except (ValueError, KeyError, TypeError):
        is_newer = False
    if is_newer:
        raise InputError(f"{path} is a journal of version {fields['version']}. Upgrade simspt.")
    raise InputError(f"{path}, line {number}: no verify plan, or a damaged one. Name another file.")


_hints = cache(get_type_hints)


def _rebuilt(kind: Any, value: Any) -> Any:
    """`value`, which is from JSON, as the dataclass, list or plain type `kind`."""
    if is_dataclass(kind) and isinstance(kind, type):
        # A field with a default may be missing from an older journal.
        hints = {name: hint for name, hint in _hints(kind).items() if name in value}
        return kind(**{name: _rebuilt(hint, value[name]) for name, hint in hints.items()})
    if get_origin(kind) is list:
        return [_rebuilt(get_args(kind)[0], item) for item in _rebuilt(list, value)]
    if type(value) is bool and kind is not bool:
        raise TypeError
    if type(value) in (int, float) and not abs(value) < _LARGEST_NUMBER:
        raise ValueError
    if isinstance(value, kind) or (type(value) is int and isinstance(0.0, kind)):
        return value
    raise TypeError


def _add_run(journal: Journal, run: _RunLine) -> None:
    slot = run.round, run.treatment
    is_planned = run.round >= 0 and 0 <= run.treatment < len(journal.plan.treatments)
    if not is_planned or slot in journal.times or run.time_s <= 0:
        raise ValueError
    journal.add(slot, run.time_s, run.warnings)


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def _append(file: IO[bytes], line: bytes) -> None:
    file.write(line)
    file.flush()
    os.fsync(file.fileno())
