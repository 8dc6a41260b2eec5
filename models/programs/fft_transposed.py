"""2-D FFTs of a stream of n × n frames: all ranks do the rows, transpose, then do the columns."""

from math import log2


def model(mpi, frames=8, n=6144, flop="0.25ns"):
    flops = 5 * n * n * log2(n) / mpi.ranks
    for _ in range(frames):
        mpi.compute(flop, flops, name="rows")
        mpi.collective("alltoall", 16 * n * n / mpi.ranks**2, name="transpose")
        mpi.compute(flop, flops, name="columns")
