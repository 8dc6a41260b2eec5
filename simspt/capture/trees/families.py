"""Which processes belong together as one run, as far as their logs tell."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from simspt.capture.records import Process

_BRIEF_NS = 50e6  # What a script does in so short a time only sets the stage.


def trees_among(processes: Sequence[Process]) -> list[list[Process]]:
    """The processes of each run as they began. A script that only launches is left out."""
    processes = sorted(processes, key=lambda process: process.began_ns)
    _find_parents(processes)
    return [part for tree in _grouped(processes) for part in _without_script(tree)]


def _find_parents(processes: Sequence[Process]) -> None:
    """A program's parent is the one that it replaced, or else the one that started it."""
    owners: defaultdict[tuple[str, int], list[Process]] = defaultdict(list)
    starters: defaultdict[tuple[str, int], list[Process]] = defaultdict(list)
    for process in processes:
        owners[process.clock, process.pid].append(process)
        for pid in process.runs:
            starters[process.clock, pid].append(process)
        process.unfollowed = dict(process.runs)
        if process.exited:  # So its exec failed.
            process.unfollowed.pop(process.pid, None)
    by_stem = {process.log.stem: process for process in processes}
    for process in processes:
        own, above = (process.clock, process.pid), (process.clock, process.parent_pid)
        starter = None if process.forked_from else _latest(starters[own], process)
        if starter:
            starter.unfollowed.pop(process.pid, None)
        process.parent = (
            by_stem.get(process.forked_from)
            or starter
            or _latest(owners[above], process)
            or _latest(starters[above], process)
        )


def _latest(candidates: list[Process], before: Process) -> Process | None:
    earlier = bisect_right(candidates, before.began_ns - 1, key=lambda process: process.began_ns)
    return candidates[earlier - 1] if earlier else None


def _grouped(processes: Sequence[Process]) -> list[list[Process]]:
    """Under each of those whose parent is not among them."""
    trees: list[list[Process]] = []
    home: dict[Process | None, list[Process]] = {}
    for process in processes:
        if process.parent not in home:
            trees.append([])
        home[process] = home.get(process.parent, trees[-1])
        home[process].append(process)
    return trees


def _without_script(tree: list[Process]) -> Iterator[list[Process]]:
    script: set[Process | None] = {tree[0].parent}
    for process in tree:
        if process.wrapper and process.parent in script:
            script.add(process)
    shells = [process for process in tree if process in script]
    programs = _grouped([process for process in tree if process not in script])
    meant = [program for program in programs if len(programs) == 1 or program[0].parallel]
    besides = sum(shell.cpu_ns or 0 for shell in shells)
    besides += sum(_length_ns(program) for program in programs if program not in meant)
    is_blind = any(shell.unfollowed for shell in shells)
    in_turn = all(a[0].began_ns + _length_ns(a) <= b[0].began_ns for a, b in pairwise(programs))
    if not shells or (meant and in_turn and besides < _BRIEF_NS and not is_blind):
        yield from meant
    elif programs and not (is_blind and _do_little(tree)):
        yield tree


def _length_ns(tree: list[Process]) -> int:
    return max(process.ended_ns or process.began_ns for process in tree) - tree[0].began_ns


def _do_little(tree: list[Process]) -> bool:
    is_serial = not any(process.parallel for process in tree)
    return is_serial and sum(process.cpu_ns or 0 for process in tree) < _BRIEF_NS


def last_program(tree: Sequence[Process]) -> Process:
    """What the first process had become, by exec, when it ended."""
    last = tree[0]
    for process in tree:
        if process.parent is last and process.pid == last.pid:
            last = process
    return last
