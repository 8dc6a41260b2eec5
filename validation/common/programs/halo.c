/* A ring that swaps halos while it computes. Rank 0 has `skew` times the others' interior. */
#include "study_mpi.h"

PIECE void interior(double us) { work("interior", us); }
PIECE void boundary(double us) { work("boundary", us); }

PIECE void post(char *in, char *out, int bytes, MPI_Request *requests) {
    int neighbours[2] = {(rank + ranks - 1) % ranks, (rank + 1) % ranks};
    for (volatile int side = 0; side < 2; side++) {
        MPI_Irecv(in + side * bytes, bytes, MPI_BYTE, neighbours[side], side, WORLD, requests++);
        MPI_Isend(out, bytes, MPI_BYTE, neighbours[side], 1 - side, WORLD, requests++);
    }
}

PIECE void complete(MPI_Request *requests) { MPI_Waitall(4, requests, MPI_STATUSES_IGNORE); }

PIECE void residual(void) {
    double sum = 1;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, WORLD);
}

int main(int argc, char **argv) {
    start(&argc, &argv);
    int steps = option("steps", 100), bytes = option("bytes", 16384);
    double inner = option("interior", 1000) * (rank == 0 ? option("skew", 1.5) : 1);
    double outer = option("boundary", 400);
    char *in = buffer(2 * bytes), *out = buffer(bytes);
    for (int step = 1; step <= steps; step++) {
        MPI_Request requests[4];
        post(in, out, bytes, requests);
        interior(inner);
        complete(requests);
        boundary(outer);
        if (step % 10 == 0) residual();
    }
    return finish();
}
