"""A run that can be read in two ways."""

from simspt import GraphBuilder


def polling(produce, between, prepare=0):
    """Rank 1 polls for a message, works `between` the polls, and then consumes it for 10 ms.

    If that work only fills the wait, the run takes `produce` + 10 ms. If it is needed, it takes
    max(`produce`, `prepare` + `between`) + 10 ms. Rank 2 waits for `prepare`, and has slack.
    """
    builder = GraphBuilder(3)
    builder.compute(0, f"{produce}ms", name="produce")
    builder.send(0, 1)
    if prepare:
        builder.compute(1, f"{prepare}ms", name="prepare")
        builder.send(1, 2)
        builder.recv(2, 1)
    builder.compute(2, "1ms", name="aside")
    request = builder.irecv(1, 0)
    with builder.region(1, "between"):
        for work in [0, *[between * 1e6 / 4] * 4]:
            request.batch["done"] = builder._call(1, "MPI_Test", "poll")
            builder._rows["ops"][-1]["work"] = work
    builder.compute(1, "10ms", name="consume")
    return builder.build()
