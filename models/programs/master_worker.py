"""In each round rank 0 deals a task to every worker, then merges the results as they come."""

import numpy as np


def model(mpi, rounds=4, work="10ms", merge="20us", size="1KiB"):
    if mpi.ranks < 2:
        raise ValueError("It needs a master and a worker: at least 2 ranks.")
    workers = mpi.rank[1:]
    master_for_each_worker = np.zeros_like(workers)
    for _ in range(rounds):
        with mpi.on(master_for_each_worker):
            mpi.send(workers, size, name="deal")
        with mpi.on(workers):
            mpi.recv(0, name="fetch")
            mpi.compute(work, name="task")
            mpi.send(0, size, name="report")
        with mpi.on(master_for_each_worker):
            mpi.recv(workers, wildcard=True, name="collect")
            mpi.compute(merge, name="merge")
