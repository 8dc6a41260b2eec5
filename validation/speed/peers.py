"""simspt and the peers in turns on the same schedules."""

import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import product
from pathlib import Path

from validation.accuracy.tables import table
from validation.speed import loops, rivals
from validation.speed.findings import Findings, Setup, Target, megabytes
from validation.speed.measuring import Timing, in_turns, simspt, worker
from validation.speed.schedules import PATTERNS, Schedule, write_goal

Results = dict[Schedule, dict[str, Timing]]

SMALL, MEDIUM, LARGE = 10**5, 10**6, 10**7
_USUAL_LARGE = {("stencil", 64), ("wavefront", 1024), ("all-to-all", 64), ("master-worker", 64)}
_PEER_LIMIT_S = 12
_CASE_BUDGET_S = 13  # Half of it for the small ones.


def study(setup: Setup) -> Findings:
    results: Results = {}
    _race(Schedule("stencil", 64, 1), setup._replace(quick=True, full=False))  # Warms the caches.
    for schedule in _cases(setup):
        print(f"{_name(schedule)}, {schedule.operations:,} operations", file=sys.stderr)
        results[schedule] = _race(schedule, setup)
    missing = [peer for peer in rivals.PROGRAMS if not rivals.is_installed(peer)]
    note = f"Not found on PATH: {', '.join(missing)}." if missing else "Every peer was found."
    largest = {s: race for s, race in results.items() if s.size == max(s.size for s in results)}
    text = [_whole_processes(results), _loops(results), _memory(results), _wins(results), note]
    targets = [
        _text_to_answer(largest),
        _loop_rate(results),
        _agreement(results),
        _bytes_an_operation(largest),
    ]
    return Findings("\n\n".join(text), targets)


def _cases(setup: Setup) -> Iterator[Schedule]:
    if setup.quick:
        yield from (Schedule(pattern, 64, SMALL // 5) for pattern in PATTERNS)
        return
    for size, pattern, ranks in product((SMALL, MEDIUM, LARGE), PATTERNS, (64, 1024)):
        schedule = Schedule(pattern, ranks, size)
        is_usual = size < LARGE or (pattern, ranks) in _USUAL_LARGE
        # One all-to-all of 1,024 ranks is already two million operations.
        if (is_usual or setup.full) and schedule.operations < 3 * size:
            yield schedule


def _race(schedule: Schedule, setup: Setup) -> dict[str, Timing]:
    limit_s = 600 if setup.full else _PEER_LIMIT_S * (3 if schedule.size == LARGE else 1)
    with tempfile.TemporaryDirectory(dir=setup.folder) as scratch, worker() as inside:
        goal = write_goal(schedule, Path(scratch, "schedule.goal"))

        def loop(general: bool) -> Timing:
            return inside.submit(loops.timed, goal, general).result()

        contestants = {"simspt": partial(_predict, goal)}
        if rivals.is_installed("LogGOPSim"):
            contestants["txt2bin"] = partial(rivals.txt2bin, goal)
            contestants["LogGOPSim"] = partial(rivals.loggopsim, goal, limit_s)
        # At the smallest size, LogGOPSim's time is much of it start-up.
        if schedule.size != SMALL:
            contestants["loop"] = partial(loop, general=False)
            if schedule.size < LARGE or setup.full:
                contestants["general loop"] = partial(loop, general=True)
        if schedule.size <= SMALL or schedule == Schedule("stencil", 64, MEDIUM) or setup.full:
            for peer, prepare in (("Dimemas", rivals.dimemas), ("SimGrid", rivals.simgrid)):
                if rivals.is_installed(peer):
                    contestants[peer] = prepare(schedule, Path(scratch), limit_s)
        budget_s = _CASE_BUDGET_S / (2 if schedule.size == SMALL else 1)
        race = in_turns(contestants, setup.budget_s(budget_s))
    for peer in ("Dimemas", "SimGrid"):
        # Their network models differ from LogGOPS, but not by this much.
        answer = peer in race and race[peer].answer
        if answer and not 1 / 30 < answer * 1e9 / race["simspt"].answer < 30:
            raise RuntimeError(f"{peer} answers {answer} s, so it cannot have run the schedule.")
    return race


def _predict(goal: Path) -> Timing:
    timing = simspt("predict", goal)
    return timing._replace(answer=round(timing.answer["predicted_s"] * 1e9))


def _name(schedule: Schedule) -> str:
    return f"{schedule.pattern}, {schedule.ranks:,} ranks"


def _both_steps(race: dict[str, Timing]) -> Timing | None:
    if "LogGOPSim" not in race:
        return None
    return race["LogGOPSim"]._replace(seconds=race["txt2bin"].seconds + race["LogGOPSim"].seconds)


def _seconds(timing: Timing | None) -> str:
    return f"{'>' * timing.stopped}{timing.seconds:.2f}" if timing else ""


def _ratio(peer: Timing | None, ours: Timing | None) -> str:
    return f"{'>' * peer.stopped}{peer.seconds / ours.seconds:.2f}×" if peer and ours else ""


def _whole_processes(results: Results) -> str:
    rows = []
    for schedule, race in results.items():
        others = _both_steps(race), race.get("Dimemas"), race.get("SimGrid")
        cells = (p and f"{_seconds(p)} ({_ratio(p, race['simspt'])})" for p in others)
        own = _name(schedule), f"{schedule.operations:,}", _seconds(race["simspt"])
        rows.append([*own, *(cell or "" for cell in cells)])
    headers = "Schedule", "Operations", "simspt", "txt2bin + LogGOPSim", "Dimemas", "SimGrid"
    intro = "Seconds from text to answer, and each peer's time over simspt's:"
    return f"{intro}\n\n{table(headers, rows, '<>>>>>')}"


def _loops(results: Results) -> str:
    def rate(schedule: Schedule, timing: Timing | None) -> str:
        if not timing:
            return ""
        return f"{'<' * timing.stopped}{schedule.operations / timing.seconds / 1e6:.2f}"

    rows = []
    for schedule, race in results.items():
        if "loop" in race:
            peer = race.get("LogGOPSim")
            row = [_name(schedule), f"{schedule.operations:,}", rate(schedule, peer)]
            for ours in (race["loop"], race.get("general loop")):
                row += [rate(schedule, ours), _ratio(peer, ours)]
            rows.append(row)
    headers = "Schedule", "Operations", "LogGOPSim", "Schedule loop", "Ratio", "General loop"
    intro = "Millions of operations a second in the event loop alone:"
    return f"{intro}\n\n{table([*headers, 'Ratio'], rows, '<>>>>>>')}"


def _memory(results: Results) -> str:
    programs = "simspt", "txt2bin", "LogGOPSim", "Dimemas", "SimGrid"
    rows = [
        [_name(schedule), f"{schedule.operations:,}"]
        + [megabytes(race[name].peak_bytes) if name in race else "" for name in programs]
        for schedule, race in results.items()
    ]
    return f"Peak memory in MB:\n\n{table(['Schedule', 'Operations', *programs], rows, '<>>>>>>')}"


def _wins(results: Results) -> str:
    """Where a peer is ahead of simspt as a whole process."""
    lines = []
    for name, pick in (
        ("txt2bin + LogGOPSim", _both_steps),
        ("LogGOPSim, on a schedule that is already converted,", lambda r: r.get("LogGOPSim")),
        ("Dimemas", lambda race: race.get("Dimemas")),
        ("SimGrid", lambda race: race.get("SimGrid")),
    ):
        raced = {s: (pick(race), race["simspt"]) for s, race in results.items() if pick(race)}
        won = [s.operations for s, (peer, ours) in raced.items() if peer.seconds < ours.seconds]
        if won:
            lines.append(
                f"- {name} finishes before simspt in {len(won)} of {len(raced)} cases, "
                f"the largest with {max(won):,} operations."
            )
    return "\n".join(["Where a peer wins:\n", *lines]) if lines else "No peer finished first."


def _range(ratios: dict[Schedule, float]) -> str:
    worst = min(ratios, key=ratios.get)
    return f"{ratios[worst]:.2f}× ({_name(worst)}) to {max(ratios.values()):.1f}×"


def _text_to_answer(largest: Results) -> Target:
    target = Target("GOAL text to answer, 1e7 operations", "2× txt2bin + LogGOPSim")
    if not rivals.is_installed("LogGOPSim"):
        return target
    ratios = {s: _both_steps(race).seconds / race["simspt"].seconds for s, race in largest.items()}
    return target._replace(measured=_range(ratios), met=min(ratios.values()) >= 2)


def _loop_rate(results: Results) -> Target:
    target = Target("The event loop alone, one core", "1.5× LogGOPSim on every pattern")
    if not rivals.is_installed("LogGOPSim"):
        return target
    short, general = (
        {s: r["LogGOPSim"].seconds / r[loop].seconds for s, r in results.items() if loop in r}
        for loop in ("loop", "general loop")
    )
    measured = f"{_range(short)}; the general loop {_range(general)}"
    return target._replace(measured=measured, met=min(short.values()) >= 1.5)


def _agreement(results: Results) -> Target:
    target = Target("The finish time of each schedule", "LogGOPSim's, to the nanosecond")
    if not rivals.is_installed("LogGOPSim"):
        return target
    finished = {s: race for s, race in results.items() if not race["LogGOPSim"].stopped}
    ours = "simspt", "loop", "general loop"
    different = [
        _name(schedule)
        for schedule, race in finished.items()
        if any(race[name].answer != race["LogGOPSim"].answer for name in ours if name in race)
    ]
    measured = f"equal in {len(finished) - len(different)} of the {len(finished)} that it finished"
    measured += "".join(f"; not {name}" for name in different)
    return target._replace(measured=measured, met=bool(finished) and not different)


def _bytes_an_operation(largest: Results) -> Target:
    each = [race["simspt"].peak_bytes / schedule.operations for schedule, race in largest.items()]
    return Target(
        "Peak memory of `predict`, 1e7 operations",
        "150 bytes an operation",
        f"{min(each):.0f} to {max(each):.0f} bytes",
        max(each) <= 150,
    )
