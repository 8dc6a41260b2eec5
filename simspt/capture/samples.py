"""The table of samples, with their call paths and those of calls."""

import numpy as np

from simspt.capture.call_paths import PathBuilder
from simspt.capture.system_time import in_system, with_page_faults, with_system_samples
from simspt.capture.trace import Trace, is_timed
from simspt.graph.draft import Draft
from simspt.graph.profile_tables import CallPaths, Samples
from simspt.graph.sites import UNKNOWN_CALLERS, SiteTable
from simspt.support.arrays import NONE, Array, group_ids, lookup
from simspt.support.text import percent

_NOTABLE, _FEW_SAMPLES = 0.02, 10


def add_samples(trace: Trace, paths: PathBuilder, draft: Draft) -> Array:
    """Returns the path of each operation."""
    trace = with_system_samples(trace)
    site, path, call_path = paths.of_run(trace, trace.calls.caller != 0)
    draft.add(samples := _samples(trace, site, path, draft.sites))
    note_incomplete(draft, paths.table(), samples)
    return call_path


def _samples(trace: Trace, site: Array, path: Array, sites: SiteTable) -> Samples:
    """A sleep counts as the samples that it would have had. Rounding carries over to the next."""
    op, weight = trace.sample_op, trace.samples["weight"]
    period = max(trace.processes[0].sample_period_ns, 1)
    site, is_system = with_page_faults(site, trace.samples, sites), in_system(trace.samples)
    group, first = group_ids(site, is_system, op, path)
    total = np.bincount(group, weight)
    count = np.diff((np.cumsum(total) + period // 2) // period, prepend=0)
    untaken = np.bincount(group, ~is_timed(trace.samples) * np.maximum(weight // period - 1, 0))
    at = np.bincount(group, weight * trace.sample_at) / np.maximum(total, 1)
    samples = Samples(
        op=op[first],
        site=site[first],
        count=count,
        path=path[first],
        in_system=is_system[first],
        place=np.clip(at / np.maximum(trace.calls.work[op[first]], 1), 0, 1),
        taken=np.where(untaken > 0, count - untaken, 0),
    ).take(count > 0)
    return samples.take(np.argsort(samples.op, kind="stable"))


def note_incomplete(draft: Draft, paths: CallPaths, samples: Samples) -> None:
    """Count the samples whose paths lack their outer frames."""
    root = np.where(paths.parent == NONE, np.arange(len(paths)), paths.parent)
    while (root != (higher := root[root])).any():
        root = higher
    is_unknown = np.array([site.name == UNKNOWN_CALLERS for site in draft.sites.freeze()], bool)
    is_lost = lookup(is_unknown[paths.site[root]], samples.path, False)
    draft.provenance["incomplete_paths"] = int(samples.count[is_lost].sum())
    # No sample finds a thread while it is blocked, so such time is expected to have no callers.
    lost, taken = (samples.count[~samples.in_system & rows].sum() for rows in (is_lost, True))
    if lost > max(_NOTABLE * taken, _FEW_SAMPLES):
        draft.warnings.append(
            f"The call paths of {percent(lost, taken)} of the samples could not be followed to "
            f"their start, so they count under {UNKNOWN_CALLERS} and not under their outer callers."
        )
