"""Recordings written by hand, call by call. Times are in microseconds."""

from collections import defaultdict

from simspt.graph.draft import assemble
from simspt.graph.recording import TABLES, Notes
from simspt.graph.sites import SiteTable
from simspt.graph.tables import CollectiveKind, OpKind, Threads

US = 1000.0


class Recording:
    def __init__(self, ranks=2, **notes):
        self.notes = Notes(**notes)
        self.ranks, self.sites, self.rows = ranks, SiteTable(), defaultdict(list)
        self.now = [0.0] * ranks
        for rank in range(ranks):
            self.call(rank, "Comm_rank", kind=OpKind.LOCAL)

    def call(self, rank, name, until=0, visits=1, kind=OpKind.MPI, **work):
        """Run each function for its time, and then make a call that lasts `until` then."""
        op, start = len(self.rows["ops"]), self.now[rank] + sum(work.values())
        self.now[rank] = max(start, until) + 1
        site = self.sites.call(name if kind is OpKind.SYNC else f"MPI_{name}")
        times = {"start": start * US, "end": self.now[rank] * US}
        self.add("ops", thread=rank, kind=kind, site=site, visits=visits, **times)
        for function, time in work.items():
            site = self.sites.add("function", function)
            self.add("samples", op=op, site=site, count=max(round(time), 1))
        return op

    def add(self, table, **row):
        self.rows[table].append(row)

    def collective(self, kind, size, posts, dones=None, root=None):
        number = len(self.rows["members"]) // self.ranks
        for rank, (post, done) in enumerate(zip(posts, dones or posts, strict=True)):
            row = {"kind": CollectiveKind[kind], "size": size, "is_root": rank == root}
            self.add("members", collective=number, post=post, done=done, **row)

    def barrier(self, *work):
        work = work or [{}] * self.ranks
        last = max(now + sum(each.values()) for now, each in zip(self.now, work, strict=True))
        calls = [self.call(rank, "Barrier", last, **each) for rank, each in enumerate(work)]
        self.collective("BARRIER", 0, calls)

    def graph(self):
        parts = {name: TABLES[name].from_rows(rows) for name, rows in self.rows.items()}
        threads = Threads(list(range(self.ranks)))
        return assemble(
            threads, parts.pop("ops"), sites=self.sites.freeze(), notes=self.notes, **parts
        )
