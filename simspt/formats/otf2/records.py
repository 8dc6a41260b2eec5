"""OTF2's event records, as columns."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from simspt.support.arrays import Array

UNDEFINED = 2**32 - 1
FIELDS = 6

# The records that are modelled, by their names in the library, with the bits of each field.
LAYOUTS = {
    "Enter": (32,),  # region
    "Leave": (32,),
    "CallingContextEnter": (32,),  # calling context
    "CallingContextLeave": (32,),
    "ProgramBegin": (),
    "ProgramEnd": (),
    "BufferFlush": (64,),  # end time
    "MeasurementOnOff": (8,),
    "MpiSend": (32, 32, 32, 64),  # peer, communicator, tag, bytes
    "MpiIsend": (32, 32, 32, 64, 64),  # the same, and the request
    "MpiRecv": (32, 32, 32, 64),
    "MpiIrecv": (32, 32, 32, 64, 64),
    "MpiIsendComplete": (64,),  # request
    "MpiIrecvRequest": (64,),
    "MpiRequestTest": (64,),
    "MpiRequestCancelled": (64,),
    "MpiProbe": (32, 32, 32, 64),  # peer, communicator, tag, message
    "MpiMrecv": (64,),  # message
    "MpiImrecvRequest": (64, 64),  # message, request
    "MpiImrecv": (64,),  # request
    "MpiCollectiveBegin": (),
    "MpiCollectiveEnd": (8, 32, 32, 64, 64),  # operation, communicator, root, sent, received
    "NonBlockingCollectiveRequest": (64,),
    "NonBlockingCollectiveComplete": (8, 32, 32, 64, 64, 64),
    "CommCreate": (),
    "CommDestroy": (),
    "ThreadFork": (),
    "ThreadJoin": (),
    "ThreadTeamBegin": (32,),  # team
    "ThreadTeamEnd": (32,),
    "ThreadAcquireLock": (8, 32, 32),  # paradigm, lock, turn
    "ThreadReleaseLock": (8, 32, 32),
    "ThreadTaskCreate": (32, 32, 32),  # team, creating thread, generation
    "ThreadTaskSwitch": (32, 32, 32),
    "ThreadTaskComplete": (32, 32, 32),
    "ThreadCreate": (32, 64),  # contingent, sequence count
    "ThreadBegin": (32, 64),
    "ThreadWait": (32, 64),
    "ThreadEnd": (32, 64),
}
KIND = {name: number for number, name in enumerate(LAYOUTS)}


class Field(IntEnum):
    """The columns of the row that a callback writes."""

    TIME = 0
    KIND = 1
    FIRST = 2


def has_details(kind: Array) -> Array:
    """Whether more than the first field is kept. Enters and leaves, the bulk, have no more."""
    return np.asarray((kind > KIND["CallingContextLeave"]) & (kind < len(KIND)))


@dataclass(frozen=True)
class Selection:
    """Some records in their order, with one row of `fields` for each of their fields."""

    event: Array
    kind: Array
    fields: Array

    def __len__(self) -> int:
        return len(self.event)

    def take(self, rows: Array) -> "Selection":
        return Selection(self.event[rows], self.kind[rows], self.fields[:, rows])

    def are(self, name: str) -> Array:
        return np.asarray(self.kind == KIND[name])


@dataclass(frozen=True)
class Records:
    """The events of all CPU threads, one thread after another."""

    thread: Array
    time: Array  # Nanoseconds from the archive's first event.
    kind: Array
    first_field: Array
    details: Selection

    def select(self, *names: str) -> Selection:
        wanted = np.zeros(len(KIND), bool)
        wanted[[KIND[name] for name in names]] = True
        return self.details.take(np.flatnonzero(wanted[self.details.kind]))


class GarbledError(Exception):
    """A record that makes no sense. The reader adds its file and number."""

    def __init__(self, event: int, problem: str) -> None:
        super().__init__(problem)
        self.event = event


def refuse(bad: Array, event: Array, problem: str) -> None:
    if bad.any():
        raise GarbledError(int(event[bad.argmax()]), problem)
