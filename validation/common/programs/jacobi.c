/* Real, memory-bound arithmetic: Jacobi's method on strips of a grid that outgrows the cache.
 * `relax` and `measure` give the share of its rows that each of those pieces covers.
 * With `steady=US`, plain work of that length stands in for both.
 */
#include "study_mpi.h"

static int width, height;

PIECE void relax(const double *restrict old, double *restrict new, int rows) {
    simspt_begin("relax");
    for (long i = width; i < (long)(rows + 1) * width; i++)
        new[i] = 0.25 * (old[i - 1] + old[i + 1] + old[i - width] + old[i + width]);
    simspt_end("relax");
}

PIECE double measure(const double *old, const double *new, int rows) {
    simspt_begin("measure");
    double change = 0;
    for (long i = width; i < (long)(rows + 1) * width; i++)
        change += (new[i] - old[i]) * (new[i] - old[i]);
    simspt_end("measure");
    return change;
}

PIECE void shift(double *out, int to, double *in, int from) {
    MPI_Sendrecv(out, width, MPI_DOUBLE, to, 0, in, width, MPI_DOUBLE, from, 0, WORLD,
                 MPI_STATUS_IGNORE);
}

PIECE void converge(double *change) {
    MPI_Allreduce(MPI_IN_PLACE, change, 1, MPI_DOUBLE, MPI_SUM, WORLD);
}

static double *grid(void) {
    long cells = (long)(height + 2) * width;
    double *values = malloc(cells * sizeof *values);
    for (long i = 0; i < cells; i++) values[i] = 1 + i % 7;
    return values;
}

int main(int argc, char **argv) {
    read_arguments(argv);
    width = option("width", 2048), height = option("height", 1024);
    double *old = grid(), *new = grid(), change = 0;
    start(&argc, &argv);
    int up = (rank + ranks - 1) % ranks, down = (rank + 1) % ranks;
    int relaxed = height * option("relax", 1), measured = height * option("measure", 1);
    double steady = option("steady", 0);
    for (int step = option("steps", 30); step > 0; step--) {
        shift(old + width, up, old + (long)(height + 1) * width, down);
        shift(old + (long)height * width, down, old, up);
        if (steady) work("relax", steady);
        else relax(old, new, relaxed), change = measure(old, new, measured);
        converge(&change);
        double *swapped = old;
        old = new, new = swapped;
    }
    if (rank == 0) printf("change %g\n", change);
    return finish();
}
