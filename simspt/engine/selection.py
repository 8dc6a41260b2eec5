"""Finding what a SITE option means in one run."""

import difflib
import re
from fnmatch import fnmatchcase

from simspt.engine.scenario import Target
from simspt.errors import InputError
from simspt.graph.graph import Graph
from simspt.graph.sites import Site

_LIMITED = re.compile(r"(.+)@(\d+(?:-\d+)?(?:, ?\d+(?:-\d+)?)*)(?::(\d+))?", re.ASCII | re.DOTALL)
_NEAR_NAMES = 5


def select(graph: Graph, text: str) -> list[Target]:
    """The sites that an id, a name or a glob stands for, with any `@ranks:visit` after it."""
    pattern, ranks, visit = text, None, None
    limited = _LIMITED.fullmatch(text)
    if limited and not _named(graph.sites, text):
        pattern, ranks = limited[1], _ranks(limited[2], graph.ranks, text)
        visit = int(limited[3]) if limited[3] else None
    found = _named(graph.sites, pattern) or [
        index for index, site in enumerate(graph.sites) if fnmatchcase(site.name, pattern)
    ]
    if not found:
        raise InputError(f"No site matches {pattern}. {_advice(graph.sites, pattern)}")
    return [Target(site, ranks, visit, text if len(found) > 1 else None) for site in found]


def _named(sites: tuple[Site, ...], name: str) -> list[int]:
    by_id = [index for index, site in enumerate(sites) if site.id == name]
    return by_id or [index for index, site in enumerate(sites) if site.name == name]


def _ranks(text: str, rank_count: int, option: str) -> tuple[int, ...]:
    ranks: set[int] = set()
    for part in text.split(","):
        first, _, last = part.partition("-")
        low, high = int(first), int(last or first)
        if low > high:
            raise InputError(f"{option}: the ranks {part} run backwards. Write {high}-{low}.")
        if high >= rank_count:
            raise InputError(f"{option}: there is no rank {high}; the last is {rank_count - 1}.")
        ranks.update(range(low, high + 1))
    return tuple(sorted(ranks))


def _advice(sites: tuple[Site, ...], pattern: str) -> str:
    names = list(dict.fromkeys(site.name for site in sites))
    if "@" in pattern and any(fnmatchcase(name, pattern.rpartition("@")[0]) for name in names):
        return "Write ranks as in SITE@0,4-7 and a visit as in SITE@3:17."
    word = pattern.strip("*").lower()
    near = [name for name in names if word in name.lower()]
    near = near or difflib.get_close_matches(pattern.strip("*"), names, _NEAR_NAMES, cutoff=0.3)
    listing = "For all of them, see simspt sites."
    near = near or names
    return f"Near names: {', '.join(near[:_NEAR_NAMES])}. {listing}" if near else "It has none."
