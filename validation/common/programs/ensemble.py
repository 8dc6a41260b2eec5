"""Members of an ensemble advance at different speeds, and share their state after each step."""

import time

from mpi4py import MPI

world = MPI.COMM_WORLD


def advance(seconds):
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        sum(range(100))


def share(state):
    world.Allreduce(MPI.IN_PLACE, [state, MPI.DOUBLE])


state = bytearray(4096)
for _ in range(60):
    advance(0.002 if world.rank == 0 else 0.001)
    share(state)
