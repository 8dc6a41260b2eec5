"""Writes small archives with the OTF2 library, laid out as Score-P lays them out."""

from contextlib import contextmanager

import _otf2
import otf2
from otf2.enums import GroupType, Paradigm, RegionRole

US = 1000  # Ticks are nanoseconds.
EPOCH = 2**61  # Too large for a float to hold to the nanosecond.


class Thread:
    """Times are in microseconds. `clock` turns true nanoseconds into this thread's."""

    def __init__(self, archive, location, clock):
        self.archive, self.location, self.clock = archive, location, clock
        self.writer = archive.trace.event_writer_from_location(location)

    def ticks(self, time):
        return EPOCH + round(self.clock(time * US))

    def record(self, time, name, *fields):
        """`name` is as in the library's OTF2_EvtWriter functions."""
        fields = [getattr(field, "_ref", field) for field in fields]
        getattr(_otf2, f"EvtWriter_{name}")(self.writer.handle, None, self.ticks(time), *fields)
        self.location._number_of_events_written += 1
        self.archive.trace._update_timestamps(self.ticks(time))

    def enter(self, time, name, role="FUNCTION"):
        self.record(time, "Enter", self.archive.region(name, role))

    def leave(self, time, name):
        self.record(time, "Leave", self.archive.region(name))

    def call(self, start, end, name, *records, role="FUNCTION"):
        self.enter(start, name, role)
        for record in records:
            self.record(end, *record)
        self.leave(end, name)

    def send(self, start, end, dest, size=8, tag=0, comm=None):
        self.call(start, end, "MPI_Send", ("MpiSend", dest, comm or self.archive.world, tag, size))

    def recv(self, start, end, source, size=8, tag=0, comm=None):
        record = ("MpiRecv", source, comm or self.archive.world, tag, size)
        self.call(start, end, "MPI_Recv", record)

    def collective(self, start, end, name, sent=0, received=0, root=2**32 - 1, comm=None):
        operation = getattr(_otf2.CollectiveOp, name.upper())
        record = ("MpiCollectiveEnd", operation, comm or self.archive.world, root, sent, received)
        self.call(start, end, f"MPI_{name.capitalize()}", ("MpiCollectiveBegin",), record)


class Archive:
    def __init__(self, trace, ranks, clocks):
        self.trace, self.define, self._regions = trace, trace.definitions, {}
        node = self.define.system_tree_node("node")
        self._processes = [
            self.define.location_group(f"rank {rank}", system_tree_parent=node)
            for rank in range(ranks)
        ]
        self._clocks = clocks
        self.ranks = [self.thread(rank, "main") for rank in range(ranks)]
        self.define.group(
            "locations",
            group_type=GroupType.COMM_LOCATIONS,
            paradigm=Paradigm.MPI,
            members=[thread.location for thread in self.ranks],
        )
        self.world = self.communicator(*range(ranks))

    def thread(self, rank, name):
        location = self.define.location(name, group=self._processes[rank])
        return Thread(self, location, self._clocks.get(rank, lambda time: time))

    def group(self, *ranks):
        kind = GroupType.COMM_GROUP
        return self.define.group(str(ranks), group_type=kind, paradigm=Paradigm.MPI, members=ranks)

    def communicator(self, *ranks):
        return self.define.comm(str(ranks), group=self.group(*ranks))

    def intercommunicator(self, one, other):
        """The library's own class for these passes the wrong fields, so write it directly."""
        writer, reference = _otf2.Archive_GetGlobalDefWriter(self.trace.handle), 1000
        undefined = 2**32 - 1
        _otf2.GlobalDefWriter_WriteInterComm(
            writer, reference, 0, one._ref, other._ref, undefined, _otf2.COMM_FLAG_NONE
        )
        return reference

    def region(self, name, role="FUNCTION"):
        if name not in self._regions:
            self._regions[name] = self.define.region(name, region_role=getattr(RegionRole, role))
        return self._regions[name]


@contextmanager
def writing(folder, ranks, clocks=None):
    with otf2.writer.open(str(folder), timer_resolution=10**9) as trace:
        yield Archive(trace, ranks, clocks or {})
