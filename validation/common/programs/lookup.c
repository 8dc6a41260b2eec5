/* A table spread over the ranks. Each fetches a block from its neighbour, works on it, and adds
 * the result there. The work of a step varies, so that the ranks do not fall into step. */
#include "study_mpi.h"

PIECE void digest(double us) { work("digest", us); }

PIECE void fetch(char *block, int bytes, int owner, MPI_Win table) {
    MPI_Get(block, bytes, MPI_BYTE, owner, 0, bytes, MPI_BYTE, table);
    MPI_Win_flush(owner, table);
}

PIECE void contribute(int at, int owner, MPI_Win table) {
    double result = 1;
    MPI_Accumulate(&result, 1, MPI_DOUBLE, owner, at, 1, MPI_DOUBLE, MPI_SUM, table);
    MPI_Win_flush(owner, table);
}

int main(int argc, char **argv) {
    start(&argc, &argv);
    int steps = option("steps", 100), bytes = option("bytes", 16384), owner = (rank + 1) % ranks;
    double mean = option("digest", 500);
    char *block = buffer(bytes), *mine;
    MPI_Win table;
    MPI_Win_allocate(bytes + 8, 1, MPI_INFO_NULL, WORLD, &mine, &table);
    memset(mine, 0, bytes + 8);
    MPI_Barrier(WORLD);
    MPI_Win_lock_all(0, table);
    srand48(rank + 1);
    for (int step = 0; step < steps; step++) {
        fetch(block, bytes, owner, table);
        digest(2 * mean * drand48());
        contribute(bytes, owner, table);
    }
    MPI_Win_unlock_all(table);
    MPI_Win_free(&table);
    return finish();
}
