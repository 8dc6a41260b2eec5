"""How far the findings can be trusted: what was measured, what was guessed, what was checked."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from simspt.analysis.races import Races
from simspt.graph.graph import Graph
from simspt.graph.tables import OpKind
from simspt.lab.verify import Verification, verify
from simspt.support.errors import Caveat, InputError, Topic
from simspt.support.files import PathLike
from simspt.support.reading import parse_nested, read_text
from simspt.support.text import counted, listed, percent
from simspt.support.units import LONGEST_NS, NS_PER_S, format_seconds, format_time
from simspt.views.advice import advised
from simspt.views.page.sliders import uses_network
from simspt.views.page.study import Study

_VERDICTS = ("confirmed", "refuted", "inconclusive")
_LARGEST_FILE = 2**24
_CLOSE = 0.02  # Of the run time.


class Point(NamedTuple):
    topic: str
    is_sound: bool
    text: str


class Check(NamedTuple):
    what: str
    predicted_s: float
    measured_s: float
    low_s: float
    high_s: float
    verdict: str


class Checks(NamedTuple):
    runs: int
    baseline_s: float
    rows: list[Check]
    warnings: list[str]


def read_checks(given: Verification | PathLike) -> Checks:
    """From a result of `verify`, its JSON, its journal or its job's folder."""
    try:
        found = given.to_dict() if isinstance(given, Verification) else _read(Path(given))
        rows = [_check(row) for row in found["rows"]]
        warnings = list(map(str, found["warnings"]))
        return Checks(int(found["runs"]), _seconds(found["baseline_s"]), rows, warnings)
    except OSError as error:
        raise InputError(f"Cannot read {given}: {error.strerror}.") from error
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, OverflowError) as error:
        raise InputError(
            f"{given} is no result of verify. Give the output of verify --json, or a journal."
        ) from error


def _read(path: Path) -> Any:
    if path.is_dir() or path.suffix == ".jsonl":
        return verify(from_=path).to_dict()
    return parse_nested(json.loads, read_text(path, "a result of verify", _LARGEST_FILE), path)


def _check(row: Any) -> Check:
    low, high = row["interval_s"]
    times = (row["predicted_effect_s"], row["measured_effect_s"], low, high)
    if row["verdict"] not in _VERDICTS:
        raise ValueError(row["verdict"])
    predicted, measured, low, high = (math.nan if t is None else _seconds(t) for t in times)
    return Check(str(row["what"]), predicted, measured, low, high, row["verdict"])


def _seconds(time: Any) -> float:
    if abs(seconds := float(time)) > LONGEST_NS / NS_PER_S:
        raise ValueError(time)
    return seconds


def trust(study: Study, checks: Checks | None) -> list[Point]:
    """The doubtful points come first."""
    graph = study.replay.graph
    caveats = [advised(w) for w in study.warnings if not _is_about_order(w)]
    points = [
        _real_runs(study, checks),
        _replay(study),
        _order(study),
        *_coverage(graph),
        *_machine(study),
        *(Point("Caveat", False, caveat) for caveat in caveats),
    ]
    return sorted(points, key=lambda point: point.is_sound)


def _real_runs(study: Study, checks: Checks | None) -> Point:
    if not (checks and checks.runs):
        return Point("Real runs", False, "No prediction here has been checked by a real run.")
    verdicts = [row.verdict for row in checks.rows]
    tally = listed([f"{verdicts.count(v)} {v}" for v in _VERDICTS if v in verdicts] or ["none"])
    sentences = [f"Predictions checked in {counted(checks.runs, 'real run')}: {tally}."]
    if not math.isclose(checks.baseline_s, study.baseline_s, rel_tol=1e-3):
        sentences.append(
            f"They come from another recording or window, of {format_seconds(checks.baseline_s)}."
        )
    sentences += checks.warnings
    return Point(
        "Real runs", {*verdicts} == {"confirmed"} and not sentences[1:], " ".join(sentences)
    )


def _replay(study: Study) -> Point:
    graph, replayed = study.replay.graph, study.timelines[0]["runTime"]
    if not graph.timed:
        text = "The input has no timestamps, so nothing measured checks the replayed times."
        return Point("Replay", False, text)
    which = "typical recording" if study.recordings > 1 else "recording"
    measured = float(graph.ops.end.max() - graph.work_start.min())
    text = (
        f"The {which} took {format_time(measured, 4)}, and its replay takes "
        f"{format_time(replayed, 4)}. They are meant to agree, so this tests no what-if."
    )
    return Point("Replay", abs(replayed - measured) <= _CLOSE * measured, text)


def _is_about_order(warning: str) -> bool:
    return isinstance(warning, Caveat) and warning.topic is Topic.ORDER


def _order(study: Study) -> Point:
    if doubts := [w for w in study.warnings if _is_about_order(w)]:
        return Point("Stability", False, " ".join(doubts))
    if not Races(study.replay.graph).exist:
        return Point("Stability", True, "Timing decides no match of a message and no lock's owner.")
    if study.screening is None:
        return Point("Stability", False, "The order can depend on timing: see simspt stability.")
    text = (
        "Timing could decide some matches or lock grants, but none changed when it was perturbed."
    )
    return Point("Stability", True, text)


def _coverage(graph: Graph) -> Iterator[Point]:
    if not graph.timed:
        return
    ops, is_unmodelled = graph.ops, graph.ops.kind == OpKind.UNMODELLED
    if not is_unmodelled.any():
        yield Point("Unmodelled time", True, "None: every recorded call is modelled.")
        return
    in_calls = ops.end - ops.start
    part, whole = in_calls[is_unmodelled].sum(), in_calls.sum() + ops.work.sum()
    text = f"{percent(part, whole)} of processor time is in calls that keep their recorded length."
    yield Point("Unmodelled time", bool(part <= _CLOSE * whole), text)


def _machine(study: Study) -> Iterator[Point]:
    replay = study.replay
    if not uses_network(replay.graph):
        return
    is_estimate = replay.source_is_estimate
    is_assumed = bool(replay.source.notes) or replay.source.nominal
    sentences = [
        f"The baseline's network is {replay.describe_source()}.",
        *map(advised, replay.source.notes),
    ]
    if is_estimate:
        sentences.append("Figures for other networks rest on that; simspt calibrate measures it.")
    yield Point("Machine", not (is_estimate or is_assumed), " ".join(sentences))
