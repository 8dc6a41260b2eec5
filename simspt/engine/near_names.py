"""What to suggest where a SITE matches nothing."""

import difflib
import re
from fnmatch import fnmatchcase
from pathlib import PurePath

from simspt.graph.graph import Graph
from simspt.graph.sites import DERIVED_KINDS, Site

_SOURCE_LINE = re.compile(r"(.+\.\w+):(\d{1,9})")
_NEAR_NAMES = 5


def near_names(graph: Graph, pattern: str) -> str:
    kind, colon, rest = pattern.partition(":")
    if colon and kind in DERIVED_KINDS:
        return _derived_advice([site for site in graph.sites if site.kind == kind], kind, rest)
    if colon and (meant := difflib.get_close_matches(kind.lower(), DERIVED_KINDS, 1, cutoff=0.7)):
        return f"Did you mean {meant[0]}:{rest}?"
    if len(graph.paths) and _SOURCE_LINE.fullmatch(pattern):
        return f"Write line:{pattern} for that line, or loop:{pattern} for its loop."
    names = [site.name for site in graph.stored_sites]
    functions = (site for site in graph.stored_sites if site.kind == "function")
    if any(fnmatchcase(site.module, pattern) for site in functions if site.module):
        return f"For all the code in that file, write module:{pattern}."
    if len(graph.paths) and all(end in names for end in pattern.split("/")):
        return f"For a function under one of its callers, write under:{pattern}."
    return _alike(names, pattern, "simspt sites")


def _derived_advice(sites: list[Site], kind: str, rest: str) -> str:
    names = [site.name.removeprefix(f"{kind}:") for site in sites]
    listing = f"simspt sites --kind {kind}"
    caller, slash, callee = rest.partition("/")
    if kind == "under" and slash:
        lacking = [end for end in (caller, callee) if not any(fnmatchcase(n, end) for n in names)]
        if not lacking:
            return f"No sample of {callee} has {caller} among its callers."
        if "/" in callee:
            return "Name one caller and one callee, as in under:solve/dgemm_."
        rest = lacking[0]
    if place := _SOURCE_LINE.fullmatch(rest):
        file, line = PurePath(place[1]).name, int(place[2])
        in_file = [site for site in sites if site.line and PurePath(site.file or "").name == file]
        if near := sorted(in_file, key=lambda site: abs((site.line or 0) - line))[:_NEAR_NAMES]:
            nearest = ", ".join(site.name for site in near)
            return f"The nearest with samples: {nearest}. For all of them, see {listing}."
    if kind != "module" and (held := [site.name for site in sites if site.function == rest]):
        return f"In {rest}: {', '.join(held[:_NEAR_NAMES])}. For all of them, see {listing}."
    return _alike(names, rest, listing, f"{kind}:")


def _alike(names: list[str], pattern: str, command: str, prefix: str = "") -> str:
    names = list(dict.fromkeys(names))
    if "@" in pattern and any(fnmatchcase(name, pattern.rpartition("@")[0]) for name in names):
        return "Write ranks as in SITE@0,4-7 and a visit as in SITE@3:17."
    word = pattern.strip("*").lower()
    near = [name for name in names if word in name.lower()]
    near = near or difflib.get_close_matches(pattern.strip("*"), names, _NEAR_NAMES, cutoff=0.3)
    shown = ", ".join(prefix + name for name in (near or names)[:_NEAR_NAMES])
    return f"Near names: {shown}. For all of them, see {command}." if shown else "It has none."
