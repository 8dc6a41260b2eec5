"""`inspect`: the code points that are likely to limit a program, from its machine code alone."""

from dataclasses import dataclass, field

import pandas as pd

from simspt.analysis.inspect.binaries import binaries_of
from simspt.analysis.inspect.call_graph import CallGraph
from simspt.analysis.inspect.estimate import StaticProfile
from simspt.analysis.inspect.factors import Ranking, Suspect
from simspt.analysis.inspect.labels import Labeller
from simspt.analysis.inspect.reasons import reasons
from simspt.analysis.inspect.symbols import FunctionIndex
from simspt.analysis.results import Result
from simspt.graph.graph import site_frame
from simspt.graph.sites import Site
from simspt.support.errors import InputError, suggestion
from simspt.support.files import PathLike
from simspt.support.text import legible

KINDS = ("function", "loop", "lock")
_AHEAD_OF_LOOPS = 20  # A loop mostly repeats its function, so it must not displace another.


@dataclass(frozen=True, eq=False, kw_only=True)
class Inspection(Result):
    binary: str
    libraries: list[str]  # Those that were read with it.
    functions: int
    calls: int  # Pairs of a caller and a known callee.
    loops: int  # In the machine code, where a compiler may have made several of one.
    factors: pd.DataFrame
    synchronisations: pd.DataFrame
    _sites: tuple[Site, ...] = field(default=(), repr=False)  # Of `factors`, row by row.
    _modules: dict[str, dict[str, str]] = field(default_factory=dict, repr=False)


def inspect(binary: PathLike, *, kind: str | None = None, libraries: bool = True) -> Inspection:
    """Rank the likely factors of a program or a shared library, without running it.

    A `score` is a rough guess at a share of the work, which is good only for ordering.
    """
    if kind is not None and kind not in KINDS:
        raise InputError(f"inspect ranks no sites of the kind {kind!r}. {suggestion(kind, KINDS)}")
    binaries, warnings = binaries_of(binary, libraries)
    return inspection_of(StaticProfile(CallGraph(FunctionIndex(binaries))), kind, warnings)


def inspection_of(estimate: StaticProfile, kind: str | None, warnings: list[str]) -> Inspection:
    graph, binaries = estimate.graph, estimate.graph.index.binaries
    labels = Labeller(binaries)
    ranking, suspects = Ranking(estimate, labels), []
    if kind in (None, "function"):
        suspects += ranking.functions()
    if kind in (None, "lock"):
        suspects += ranking.locks()
    if kind in (None, "loop"):
        ahead = sorted((each.score for each in suspects), reverse=True)[:_AHEAD_OF_LOOPS]
        weight = min(filter(None, ahead), default=1.0)
        suspects += [each._replace(score=each.score * weight) for each in ranking.loops()]
    suspects.sort(key=lambda each: -each.score)
    factors = _frame(estimate, suspects).assign(
        score=[each.score for each in suspects], reason=reasons(estimate, labels, suspects)
    )
    calls = _frame(estimate, ranking.synchronisations())
    place = ["loop_depth", "function", "module", "file", "line"]
    return Inspection(
        binary=legible(binaries[0].code.path),
        libraries=legible([each.code.path for each in binaries[1:]]),
        functions=len(graph.routines),
        calls=graph.direct.number_of_edges(),
        loops=sum(len(each.loops) for each in graph.routines.values()),
        factors=factors[["id", "name", "kind", "score", "reason", *place]],
        synchronisations=calls[["id", "name", "call", *place]],
        _sites=tuple(each.site for each in suspects),
        _modules=labels.namer.modules(),
        warnings=[*warnings, *labels.namer.warnings()],
    )


def _frame(estimate: StaticProfile, suspects: list[Suspect]) -> pd.DataFrame:
    depths = [estimate.depth(each.spot.routine, each.spot.block) for each in suspects]
    return site_frame([each.site for each in suspects]).assign(loop_depth=depths)
