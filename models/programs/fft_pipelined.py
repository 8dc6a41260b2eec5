"""The same FFTs in two stages: half the ranks do a frame's rows while the rest finish the last."""

from math import log2


def model(mpi, frames=8, n=6144, flop="0.25ns"):
    if mpi.ranks % 2:
        raise ValueError("Its two stages need an even number of ranks.")
    half = mpi.ranks // 2
    flops = 5 * n * n * log2(n) / half
    for _ in range(frames):
        with mpi.on(mpi.rank < half):
            mpi.compute(flop, flops, name="rows")
            mpi.collective("alltoall", 16 * n * n / half**2, name="transpose")
            mpi.send(mpi.rank + half, 16 * n * n / half, name="hand_on")
        with mpi.on(mpi.rank >= half):
            mpi.recv(mpi.rank - half, name="take")
            mpi.compute(flop, flops, name="columns")
