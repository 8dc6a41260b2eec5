/* The shape of a parallel FFT: rows, a transpose, columns and a norm, while rank 0 also logs. */
#include "study_mpi.h"

PIECE void rows(double us) { work("rows", us); }
PIECE void columns(double us) { work("columns", us); }
PIECE void logging(double us) { work("logging", us); }

PIECE void transpose(char *from, char *to, int bytes) {
    MPI_Alltoall(from, bytes, MPI_BYTE, to, bytes, MPI_BYTE, WORLD);
}

PIECE void norm(void) {
    double sum = 1;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, WORLD);
}

int main(int argc, char **argv) {
    start(&argc, &argv);
    int steps = option("steps", 100), bytes = option("bytes", 262144);
    double row = option("rows", 600), column = option("columns", 800);
    double log = option("logging", 500);
    char *from = buffer((size_t)ranks * bytes), *to = buffer((size_t)ranks * bytes);
    for (int step = 0; step < steps; step++) {
        rows(row);
        transpose(from, to, bytes);
        columns(column);
        norm();
        if (rank == 0) logging(log);
    }
    return finish();
}
