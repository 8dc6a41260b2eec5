"""The journal of an experiment: its plan on the first line, then a line for each finished run."""

import fcntl
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, is_dataclass
from pathlib import Path
from typing import IO, Any, cast, get_args, get_origin, get_type_hints

from simspt.errors import InputError
from simspt.files import check_writable
from simspt.lab.experiment import Plan, Slot

FORMAT, VERSION = "simspt-journal", 1


@dataclass
class Journal:
    plan: Plan
    times: dict[Slot, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add(self, slot: Slot, time_s: float, warnings: list[str]) -> None:
        self.times[slot] = time_s
        self.warnings += [warning for warning in warnings if warning not in self.warnings]


Recorder = Callable[[Slot, float, list[str]], None]


def header(plan: Plan) -> bytes:
    return _line({"format": FORMAT, "version": VERSION, "plan": asdict(plan)})


def read_journal(path: Path) -> Journal:
    try:
        return _parse(path, path.read_bytes())[0]
    except OSError as error:
        raise InputError(f"Cannot read the journal {path}: {error.strerror}.") from None


@contextmanager
def keeping(path: Path, plan: Plan) -> Iterator[tuple[Journal, Recorder]]:
    """Begin the journal of `plan`, or take it up again. Yields it and a function to add a run."""
    check_writable(path)
    with path.open("a+b") as file:
        _claim(path, file)
        journal = _resume(path, file, plan)

        def record(slot: Slot, time_s: float, warnings: list[str]) -> None:
            run = {"round": slot[0], "treatment": slot[1], "time_s": time_s, "warnings": warnings}
            _append(file, _line(run))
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
    file.seek(0)
    if not (content := file.read()):
        _append(file, header(plan))
        return Journal(plan)
    journal, length = _parse(path, content)
    if journal.plan.fingerprint != plan.fingerprint:
        raise InputError(
            f"{path} is the journal of another command, recording or what-if. "
            "Name a new --journal, or read this one with --from."
        )
    file.truncate(length)
    if not content[:length].endswith(b"\n"):
        _append(file, b"\n")
    return journal


def _parse(path: Path, content: bytes) -> tuple[Journal, int]:
    """The journal, and how many bytes of it are sound."""
    first, *lines = content.splitlines(keepends=True) or [b""]
    journal = Journal(_read_plan(path, first))
    for number, line in enumerate(lines, start=2):
        try:
            if line.strip():
                _read_run(journal, json.loads(line))
        except (ValueError, KeyError, TypeError):
            if line.endswith(b"\n"):
                raise InputError(
                    f"{path}, line {number}: not a new run of this plan. "
                    "Delete the line, and that run is done again."
                ) from None
            journal.warnings.append(f"The last line of {path} was cut short, and is left out.")
            return journal, len(content) - len(line)
    return journal, len(content)


def _read_plan(path: Path, line: bytes) -> Plan:
    try:
        fields = json.loads(line)
        if fields["format"] == FORMAT and fields["version"] <= VERSION:
            return cast(Plan, _rebuilt(Plan, fields["plan"]))
        is_newer = fields["format"] == FORMAT
    except (ValueError, KeyError, TypeError):
        is_newer = False
    if is_newer:
        raise InputError(f"{path} is a journal of version {fields['version']}. Upgrade simspt.")
    raise InputError(f"{path}, line 1: no verify plan, or a damaged one. Name another file.")


def _rebuilt(kind: Any, value: Any) -> Any:
    """`value`, which is from JSON, as the dataclass, list or plain type `kind`."""
    if is_dataclass(kind) and isinstance(kind, type):
        # A field with a default may be missing from an older journal.
        hints = {name: hint for name, hint in get_type_hints(kind).items() if name in value}
        return kind(**{name: _rebuilt(hint, value[name]) for name, hint in hints.items()})
    if get_origin(kind) is list:
        return [_rebuilt(get_args(kind)[0], item) for item in _rebuilt(list, value)]
    if isinstance(value, kind) or (type(value) is int and isinstance(0.0, kind)):
        return value
    raise TypeError


def _read_run(journal: Journal, run: dict[str, Any]) -> None:
    slot, time_s = (int(run["round"]), int(run["treatment"])), float(run["time_s"])
    is_planned = slot[0] >= 0 and 0 <= slot[1] < len(journal.plan.treatments)
    if not is_planned or slot in journal.times or not 0 < time_s < math.inf:
        raise ValueError
    journal.add(slot, time_s, [str(warning) for warning in run["warnings"]])


def _line(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode() + b"\n"


def _append(file: IO[bytes], line: bytes) -> None:
    file.write(line)
    file.flush()
    os.fsync(file.fileno())
