"""A stencil on a periodic grid. Each rank's block keeps its size as ranks are added."""


def model(mpi, iterations=10, work="1ms", size="8KiB", dimensions=2, allreduce=True):
    neighbours = [side for axis in mpi.neighbours(dimensions) for side in axis]
    for _ in range(iterations):
        mpi.compute(work, name="stencil")
        mpi.exchange(neighbours, size, name="halo")
        if allreduce:
            mpi.collective("allreduce", 8, name="residual")
