"""Finding the collectives, sends and receives among a trace's activities."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from simspt.formats.gpu.activities import HOST_CODE, Category, GpuTrace
from simspt.formats.gpu.lanes import CallTree
from simspt.formats.gpu.ranks.descriptions import CallDescription, describe, kind_named
from simspt.formats.gpu.ranks.gloo import GLOO_CALLS, POSTS, gloo_posts
from simspt.formats.gpu.runtime import GRAPH_LAUNCHES
from simspt.graph.columns import Table, column
from simspt.graph.tables import CollectiveKind
from simspt.support.arrays import NONE, Array, among, lookup

# A kernel's own name: what its template or its parameters mention does not count.
_NAME = r"(?i)(?:[^<(]|\(anonymous namespace\))*?(?:{}).*"
_NCCL_KERNELS = _NAME.format(
    r"[nr]ccl(Dev|Symk?Dev|Generic)?Kernel|nccl\w+Kernel_|rccl_main_kernel|msccl|^Generic\b"
)
_OTHER_KERNELS = _NAME.format(
    r"(one|two)_?shot_?all_?reduce|multimem_\w*(reduce|gather|broadcast)|cross_device_reduce"
    r"|symmetric_memory::barrier|all_?reduce_?(fusion|prototype)|allToAllV|nvshmem"
    r"|barrier_on_stream|(deep_|dpsk::)ep::\w+::(cached_)?(notify|dispatch|combine)"
    r"|Ep(Dispatch|Combine)\w*Kernel|\b(dispatch|combine)Kernel\b"
)
_FACTS = "kind", "size", "ranks", "sequence", "other_end", "place"


class Backend(IntEnum):
    NCCL = 0
    GLOO = 1
    OTHER = 2  # Kernels that use symmetric memory, or that dispatch to experts.


@dataclass(frozen=True, eq=False)
class GroupCalls(Table):
    """The activities that communicate, by rank and in the order in which they were issued."""

    activity: Array = column(np.int64)
    post: Array = column(np.int64)  # The operator that handed it to gloo, or NONE.
    backend: Array = column(Backend)
    # The rest is as in `CallDescription`, but a group has a number.
    kind: Array = column(np.int8)
    size: Array = column(np.int64)
    group: Array = column(np.int32)
    ranks: Array = column(np.int32)
    sequence: Array = column(np.int64)
    other_end: Array = column(np.int32)
    place: Array = column(np.int32)


@dataclass(frozen=True, eq=False)
class PeerCalls(Table):
    """Sends and receives, in the order of their calls. One kernel may run a batch of them."""

    call: Array = column(np.int64)  # A row of `GroupCalls`.
    sends: Array = column(np.bool_)
    peer: Array = column(np.int32)  # By the job's ranks, or NONE.
    size: Array = column(np.int64)
    group: Array = column(np.int32)
    tag: Array = column(np.int32)


def communicates(trace: GpuTrace) -> Array:
    """True for the kernels that do."""
    return trace.named(_NCCL_KERNELS, Category.KERNEL) | trace.named(
        _OTHER_KERNELS, Category.KERNEL
    )


def find_calls(tree: CallTree, launch: Array) -> tuple[GroupCalls, PeerCalls]:
    """`launch` is by activity."""
    trace, each = tree.trace, tree.trace.activities
    by_nccl = trace.named(_NCCL_KERNELS, Category.KERNEL)
    by_gloo = trace.named(GLOO_CALLS, *HOST_CODE)
    activity = np.flatnonzero(communicates(trace) | by_gloo)
    if not len(activity):
        return GroupCalls.empty(), PeerCalls.empty()
    wrappers = _Wrappers(tree)
    post = np.full(len(activity), NONE)
    post[by_gloo[activity]] = gloo_posts(tree, activity[by_gloo[activity]], wrappers.of_nccl)
    # Kernels of one group run in the order of their launches, and gloo's workers may overtake.
    issued = each.start[np.where(post == NONE, activity, post)]
    order = np.lexsort((each.start[activity], issued, trace.rank[activity]))
    activity, post = activity[order], post[order]
    told = wrappers.descriptions(activity, *wrappers.around(launch[activity]), post)

    groups: dict[Hashable, int] = {None: NONE}
    by_name = [kind_named(trace.names[name]) for name in each.name[activity].tolist()]
    facts = {name: np.array([getattr(one, name) for one in told]) for name in _FACTS}
    facts["kind"] = np.where(facts["kind"] == NONE, by_name, facts["kind"])
    calls = GroupCalls(
        activity=activity,
        post=post,
        backend=np.select(
            [by_nccl[activity], by_gloo[activity]], [Backend.NCCL, Backend.GLOO], Backend.OTHER
        ),
        group=np.array([groups.setdefault(one.group, len(groups)) for one in told]),
        **facts,
    )
    messages = wrappers.batched(calls, launch[activity])
    batched = {call for call, _ in messages}
    messages += [
        (call, one)
        for call, one in enumerate(told)
        if one.sends is not None and call not in batched
    ]
    peers = _peer_calls(sorted(messages, key=lambda message: message[0]), groups)
    kind = np.where(among(len(calls), peers.call), CollectiveKind.BCAST, calls.kind)
    return _with_groups_of_streams(trace, replace(calls, kind=kind), launch), peers


class _Wrappers:
    """The host activities that PyTorch puts around a launch, from the most telling on."""

    def __init__(self, tree: CallTree) -> None:
        self._tree, trace = tree, tree.trace
        self._layers = [
            trace.named(pattern, *HOST_CODE)
            for pattern in ("record_param_comms", "nccl:.*", f"{POSTS}|symm_mem::.*")
        ]
        self._inner = np.flatnonzero(self._layers[0] | self._layers[1])
        self._operator = tree.innermost(self._inner, self._layers[2])
        self.of_nccl = among(len(trace.activities), self._operator)

    def around(self, launch: Array) -> list[Array]:
        return [self._tree.innermost(launch, layer) for layer in self._layers]

    def descriptions(self, *layers: Array) -> list[CallDescription]:
        """For each row of these columns of activities. Steps repeat, so most rows are alike."""
        trace, each, known = self._tree.trace, self._tree.trace.activities, {}
        keys = [
            lookup(of, layer).tolist() for layer in layers for of in (each.name, each.arguments)
        ]
        found = []
        for row, key in enumerate(zip(*keys, strict=True)):
            if key not in known:
                known[key] = describe(trace, *(layer[row] for layer in layers))
            found.append(known[key])
        return found

    def batched(self, calls: GroupCalls, launch: Array) -> list[tuple[int, CallDescription]]:
        """NCCL's sends and receives. Each runs in the next kernel that its thread launches."""
        trace, lane = self._tree.trace, self._tree.trace.activities.lane
        rows = np.flatnonzero((calls.backend == Backend.NCCL) & (launch != NONE))
        rows = rows[np.argsort(launch[rows], kind="stable")]
        is_message = trace.named(r"c10d::(send|recv_)", *HOST_CODE)
        posts = np.flatnonzero(is_message & ~among(len(lane), calls.post))
        call = lookup(np.append(rows, NONE), np.searchsorted(launch[rows], posts))
        runs = (call != NONE) & (lane[launch[call]] == lane[posts]) & (calls.kind[call] == NONE)
        layers = np.full((2, len(lane) + 1), NONE, np.int32)
        for inside, layer in zip(layers, self._layers, strict=False):
            own = np.flatnonzero(layer[self._inner])[::-1]  # So that the first stays.
            inside[self._operator[own]] = self._inner[own]
        told = self.descriptions(*layers[:, posts[runs]], posts[runs])
        return list(zip(call[runs].tolist(), told, strict=True))


def _peer_calls(
    messages: list[tuple[int, CallDescription]], groups: dict[Hashable, int]
) -> PeerCalls:
    """Where the group is unknown, a peer's place is first tried as its rank in the job."""
    rows = [
        {
            "call": call,
            "sends": one.sends,
            "peer": one.place if one.other_end == NONE and not one.group else one.other_end,
            "size": one.size,
            "group": groups.setdefault(one.group, len(groups)),
            "tag": one.tag,
        }
        for call, one in messages
    ]
    return PeerCalls.from_rows(rows)


def _with_groups_of_streams(trace: GpuTrace, calls: GroupCalls, launch: Array) -> GroupCalls:
    """A group has its own stream or threads. That tells of calls that say nothing.

    A graph, however, puts the kernels of any group on any stream.
    """
    in_graph = lookup(trace.named(GRAPH_LAUNCHES, Category.RUNTIME), launch[calls.activity], False)
    lane = 3 * trace.activities.lane[calls.activity] + calls.backend
    filled = {}
    for name in ("group", "ranks"):
        values = getattr(calls, name)
        known = values != NONE
        least, most = np.full((2, lane.max() + 1), [[np.iinfo(np.int32).max], [NONE]])
        np.minimum.at(least, lane[known], values[known])
        np.maximum.at(most, lane[known], values[known])
        filled[name] = np.where(~known & ~in_graph & (least == most)[lane], most[lane], values)
    return replace(calls, **filled)
