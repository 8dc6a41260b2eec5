"""Items pass through every rank in turn. `work` is one item's total, shared among the stages."""


def model(mpi, items=64, work="16ms", size="4KiB"):
    [(previous, following)] = mpi.neighbours(1, periodic=False)
    for _ in range(items):
        mpi.recv(previous, name="take")
        mpi.compute(work, 1 / mpi.ranks, name="stage")
        mpi.send(following, size, name="hand_on")
