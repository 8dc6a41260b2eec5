"""Which code causes a run's page faults, and what would remove them."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from simspt.graph.graph import Graph
from simspt.graph.paging import fault_counts, paging_site, repeated_share
from simspt.graph.sites import Site
from simspt.support.arrays import NONE, lookup
from simspt.support.text import listed, shorten

KEEP_MEMORY = "MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=-1"

_MOST_CAUSES, _NOTABLE_CAUSE = 3, 0.05
_OFTEN = 0.3  # Of the faults.
_FROM_DISK = 0.01  # Of the faults. Each of those takes a hundred times as long.
_RUNTIMES = re.compile(r"(libc|libm|libstdc\+\+|libc\+\+|libgfortran|ld)[-.]|libsimspt")
_SYSTEM_HEADERS = ("/usr/include/", "/usr/lib/gcc/", "/usr/lib/llvm")


class Paging(NamedTuple):
    site: int
    causes: list[tuple[str, float]]  # Functions with their shares of the time, the largest first.
    repeated: float  # The share that is of memory which the process had held before. May be NaN.
    from_disk: bool

    @property
    def is_avoidable(self) -> bool:
        """By an allocator that keeps what is freed."""
        return self.repeated >= _OFTEN and not self.from_disk

    @property
    def where(self) -> str:
        """A sentence, or none where the recording has no call paths."""
        causes = [f"{shorten(name, 48)} ({share:.0%})" for name, share in self.causes]
        return f" They come mostly from {listed(causes)}." if causes else ""

    @property
    def remedy(self) -> str:
        if self.from_disk:
            return "Many pages came from disk: use less memory, or read mapped files ahead."
        if self.is_avoidable:
            return (
                f"Memory is freed and then allocated again, which causes {self.repeated:.0%} of "
                f"them. Reuse the buffers, or let glibc keep freed memory: {KEEP_MEMORY}."
            )
        huge_pages = "try huge pages: GLIBC_TUNABLES=glibc.malloc.hugetlb=1."
        if np.isnan(self.repeated):
            return (
                f"If memory is freed and allocated again, try {KEEP_MEMORY}. If not, {huge_pages}"
            )
        return f"Most are first touches of new memory. Allocate less, or {huge_pages}"


def find_paging(recordings: Sequence[Graph]) -> Paging | None:
    """The recordings must have one table of sites. The counts of faults are those of the first."""
    if (site := paging_site(recordings[0])) == NONE:
        return None
    causes = sum((_causes(graph, site) for graph in recordings), Counter[str]())
    total = sum(int(graph.samples.count[graph.samples.site == site].sum()) for graph in recordings)
    leading = [(name, count / total) for name, count in causes.most_common(_MOST_CAUSES)]
    counts = fault_counts(recordings[0])
    return Paging(
        site=site,
        causes=[cause for cause in leading if cause[1] >= _NOTABLE_CAUSE],
        repeated=repeated_share(recordings[0]),
        from_disk=counts["major"] > _FROM_DISK * counts["all"],
    )


def _causes(graph: Graph, site: int) -> Counter[str]:
    """Samples by the innermost function that is the program's own."""
    samples, paths = graph.samples.take(graph.samples.site == site), graph.paths
    if not len(paths):
        return Counter()
    is_passed = np.array([*map(_is_borrowed, graph.sites)])[paths.site] | paths.is_loop
    frame = samples.path.copy()
    while (climbs := lookup(is_passed & (paths.parent != NONE), frame, False)).any():
        frame[climbs] = paths.parent[frame[climbs]]
    counts = np.bincount(paths.site[frame[frame != NONE]], samples.count[frame != NONE])
    causes = Counter[str]()
    for each in np.flatnonzero(counts):
        causes[graph.sites[each].name] += int(counts[each])
    return causes


def _is_borrowed(site: Site) -> bool:
    return bool(_RUNTIMES.match(site.module or "")) or (site.file or "").startswith(_SYSTEM_HEADERS)
