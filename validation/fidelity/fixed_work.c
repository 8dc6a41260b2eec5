/* A fixed amount of arithmetic, heavier on each of two ranks in turn. Prints its run time. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv)
{
    static double field[1024];
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double start = MPI_Wtime();
    for (int step = 0; step < 40; step++) {
        for (int sweep = 0; sweep < (step % 2 == rank ? 2000 : 1000); sweep++)
            for (int i = 1; i < 1024; i++) field[i] = (field[i] + field[i - 1] + 1) / 3;
        MPI_Sendrecv_replace(field, 128, MPI_DOUBLE, !rank, 0, !rank, 0, MPI_COMM_WORLD,
                             MPI_STATUS_IGNORE);
    }
    if (!rank) printf("%f\n", MPI_Wtime() - start);
    MPI_Finalize();
    return 0;
}
