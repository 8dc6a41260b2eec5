"""Pickled messages, between functions that take 3 parts and 1 part of the CPU time."""

import time

from mpi4py import MPI

world = MPI.COMM_WORLD


class Solver:
    def step(self):
        end = time.thread_time() + 0.015
        while time.thread_time() < end:
            sum(range(2000))


def größe():
    end = time.thread_time() + 0.005
    while time.thread_time() < end:
        sum(range(2000))


for turn in range(10):
    Solver().step()
    größe()
    if world.rank == 0:
        world.send({"turn": turn, "data": bytes(1000)}, 1, tag=turn)
    else:
        assert world.recv()["turn"] == turn
    assert world.allreduce(turn) == 2 * turn
