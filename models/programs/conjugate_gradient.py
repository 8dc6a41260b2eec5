"""Conjugate gradients for a five-point stencil on n × n cells, shared among the ranks."""


def model(mpi, iterations=10, n=2048, flop="0.5ns"):
    cells = n * n / mpi.ranks
    neighbours = [side for axis in mpi.neighbours(2, periodic=False) for side in axis]
    for _ in range(iterations):
        mpi.exchange(neighbours, 8 * cells**0.5, name="matvec")
        mpi.compute(flop, 9 * cells, name="matvec")
        mpi.compute(flop, 2 * cells, name="dot")
        mpi.collective("allreduce", 8, name="alpha")
        mpi.compute(flop, 4 * cells, name="axpy")
        mpi.compute(flop, 2 * cells, name="dot")
        mpi.collective("allreduce", 8, name="beta")
        mpi.compute(flop, 2 * cells, name="axpy")
