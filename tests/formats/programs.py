"""Seeded random programs, and a writer of Paraver text that shares no code with the reader."""

import random

from simspt import GraphBuilder, Machine, convert, load
from simspt.graph.tables import CollectiveKind, OpKind

NETWORK = Machine(latency="3us", bandwidth="1GB/s", eager_limit="1MiB", overhead="1us")
_CALLS = {"Send": 1, "Recv": 2, "Isend": 3, "Irecv": 4, "Wait": 5, "Waitall": 6}
_COLLECTIVES = {CollectiveKind.BCAST: 7, CollectiveKind.BARRIER: 8, CollectiveKind.ALLREDUCE: 10}


def random_program(seed, broadcasts=True):
    rng = random.Random(seed)
    ranks = rng.randint(2, 5)
    program = GraphBuilder(ranks)
    for _ in range(25):
        for rank in range(ranks):
            with program.region(rank, "step"):
                program.compute(rank, f"{rng.randint(1, 500)}us", name=rng.choice(["a", "b"]))
        source, dest = rng.sample(range(ranks), 2)
        size, tag, choice = rng.randint(1, 9000), rng.randint(0, 2), rng.random()
        if choice < 0.4:
            program.send(source, dest, size, tag)
            program.recv(dest, source, tag)
        elif choice < 0.7:
            sending, receiving = (
                program.isend(source, dest, size, tag),
                program.irecv(dest, source, tag),
            )
            program.compute(dest, f"{rng.randint(1, 300)}us")
            program.wait(source, sending)
            program.wait(dest, receiving)
        elif choice < 0.8 and broadcasts:
            program.collective("bcast", size=size, root=source)
        else:
            program.collective(rng.choice(["allreduce", "barrier"]), size=size)
    return program.build()


def timed_program(seed, folder):
    convert(random_program(seed), folder / "timed.sspt", machine=NETWORK)
    return load(folder / "timed.sspt")


def header(end, tasks=2, threads=1):
    listing = ",".join([f"{threads}:1"] * tasks)
    return f"#Paraver (01/02/2025 at 10:30):{end}_ns:1({tasks * threads}):1:{tasks}({listing}),0\n"


def paraver_text(graph, shift=None):
    """The MPI calls of a timed graph as Extrae writes them. `shift` is added to a rank's clock."""
    ops, members = graph.ops, graph.members
    offset = [(shift or {}).get(rank, 0) for rank in graph.op_rank]
    start, end = (
        [round(t + o) for t, o in zip(times, offset, strict=True)] for times in (ops.start, ops.end)
    )
    who = [f"{rank + 1}:1:{rank + 1}:1" for rank in graph.op_rank]
    member_of = {op: row for row, op in enumerate(members.post)}
    lines = []
    for op in range(len(ops)):
        begin = offset[op] if graph.opens_thread[op] else end[op - 1]
        lines.append((begin, f"1:{who[op]}:{begin}:{start[op]}:1"))
        if ops.kind[op] != OpKind.MPI:
            continue
        if (row := member_of.get(op)) is None:
            kind, entry = 50000001, _CALLS[graph.sites[ops.site[op]].call.removeprefix("MPI_")]
        else:
            kind, size = 50000002, members.size[row]
            entry = f"{_COLLECTIVES[members.kind[row]]}:50100001:{size}:50100002:{size}:50100004:1"
            entry += ":50100003:1" * int(members.is_root[row])
        lines.append((start[op], f"1:{who[op]}:{start[op]}:{end[op]}:15"))
        lines.append((start[op], f"2:{who[op]}:{start[op]}:{kind}:{entry}"))
        lines.append((end[op], f"2:{who[op]}:{end[op]}:{kind}:0"))
    sends, receives = graph.sends, graph.receives
    for send, post, done in zip(receives.send, receives.post, receives.done, strict=True):
        op, posted = sends.post[send], start[post] if post == done else end[post]
        sender, receiver = f"{who[op]}:{start[op]}:{end[op]}", f"{who[done]}:{posted}:{end[done]}"
        lines.append((end[op], f"3:{sender}:{receiver}:{sends.size[send]}:{sends.tag[send]}"))
    lines.sort(key=lambda line: line[0])
    return header(max(end), graph.ranks) + "".join(f"{text}\n" for _, text in lines)
