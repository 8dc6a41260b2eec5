"""Sweeps across a 2-D grid from one corner, in blocks, so that ranks along a diagonal overlap."""


def model(mpi, iterations=2, blocks=8, work="200us", size="2KiB"):
    (west, east), (north, south) = mpi.neighbours(2, periodic=False)
    for _ in range(iterations):
        for _ in range(blocks):
            mpi.recv(west, name="west")
            mpi.recv(north, name="north")
            mpi.compute(work, name="sweep")
            mpi.send(east, size, name="east")
            mpi.send(south, size, name="south")
        mpi.collective("allreduce", 8, name="converged")
