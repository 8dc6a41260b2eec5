/* The same ring as ring.F90 and ring.py: five laps, each with a reduction. */
#include <mpi.h>
#include <stdio.h>

__attribute__((noinline)) static void pass_on(double *out, double *in, int rank, int size, int lap)
{
    MPI_Request request;
    MPI_Irecv(in, 100, MPI_DOUBLE, (rank + size - 1) % size, lap, MPI_COMM_WORLD, &request);
    MPI_Send(out, 10 * lap, MPI_DOUBLE, (rank + 1) % size, lap, MPI_COMM_WORLD);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

int main(int argc, char **argv)
{
    double out[100] = {1}, in[100], sum[2];
    int rank, size;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int lap = 1; lap <= 5; lap++) {
        pass_on(out, in, rank, size, lap);
        MPI_Allreduce(in, sum, 2, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    MPI_Bcast(sum, 1, MPI_DOUBLE, 1, MPI_COMM_WORLD);
    if (!rank) printf("sum %g\n", sum[0]);
    MPI_Finalize();
    return 0;
}
