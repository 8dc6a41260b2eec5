"""What a recording's counts of page faults say about their cause."""

from collections import Counter

import numpy as np

from simspt.graph.graph import Graph
from simspt.graph.sites import PAGE_FAULTS
from simspt.support.arrays import NONE

_SLOWEST_TOUCH_NS = 10_000  # Of a new page.


def paging_site(graph: Graph) -> int:
    kinds = ((site.kind, site.name) for site in graph.sites)
    return next((n for n, kind in enumerate(kinds) if kind == ("function", PAGE_FAULTS)), NONE)


def fault_counts(graph: Graph) -> Counter[str]:
    """`all` and `major` faults, and the `peak_pages` that were held, summed over processes."""
    counts = graph.notes.provenance.get("page_faults")
    known = counts.items() if isinstance(counts, dict) else ()
    return Counter({key: count for key, count in known if isinstance(count, int) and count > 0})


def repeated_share(graph: Graph) -> float:
    """Of the faults: those beyond the peak's pages, which were freed before. NaN if not known."""
    counts = fault_counts(graph)
    touches: float = counts["all"]
    if not touches:
        return np.nan
    if touches < counts["peak_pages"] / 2:  # Huge pages make faults few, so only the time can tell.
        sampled = graph.samples.count[graph.samples.site == paging_site(graph)].sum()
        touches = max(touches, sampled * graph.notes.sample_period_ns / _SLOWEST_TOUCH_NS)
    return max(1 - counts["peak_pages"] / touches, 0)
