/* Items pass down the ranks. Rank 0 produces them, the last consumes, and any others filter. */
#include "study_mpi.h"

PIECE void produce(double us) { work("produce", us); }
PIECE void filter(double us) { work("filter", us); }
PIECE void consume(double us) { work("consume", us); }

PIECE void take(char *item, int bytes) {
    MPI_Recv(item, bytes, MPI_BYTE, rank - 1, 0, WORLD, MPI_STATUS_IGNORE);
}

PIECE void pass_on(char *item, int bytes) { MPI_Send(item, bytes, MPI_BYTE, rank + 1, 0, WORLD); }

int main(int argc, char **argv) {
    start(&argc, &argv);
    int steps = option("steps", 100), bytes = option("bytes", 131072);
    double first = option("produce", 1000), middle = option("filter", 1400);
    double last = option("consume", 1800);
    char *item = buffer(bytes);
    for (int step = 0; step < steps; step++) {
        if (rank > 0) take(item, bytes);
        if (rank == 0) produce(first);
        else if (rank < ranks - 1) filter(middle);
        else consume(last);
        if (rank < ranks - 1) pass_on(item, bytes);
    }
    return finish();
}
