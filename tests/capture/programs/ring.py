"""The same ring as ring.c."""

from array import array

from mpi4py import MPI

world = MPI.COMM_WORLD


def pass_on(out, into, lap):
    request = world.Irecv(into, (world.rank - 1) % world.size, lap)
    world.Send(out[: 10 * lap], (world.rank + 1) % world.size, lap)
    request.Wait()


out, into, total = array("d", [1] * 100), array("d", [0] * 100), array("d", [0, 0])
for lap in range(1, 6):
    pass_on(out, into, lap)
    world.Allreduce(into[:2], total)
world.Bcast(total[:1], root=1)
