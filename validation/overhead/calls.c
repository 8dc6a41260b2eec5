/* Prints the nanoseconds that each kind of call takes on one rank, flushes included. */
#include <mpi.h>
#include <stdio.h>

enum { TURNS = 200000 };

#define TIME(name, calls, ...)                                                  \
    do {                                                                        \
        double start = MPI_Wtime();                                             \
        for (int turn = 0; turn < TURNS; turn++) __VA_ARGS__;                   \
        printf("%s\t%f\n", name, (MPI_Wtime() - start) * 1e9 / TURNS / calls);  \
    } while (0)

int main(int argc, char **argv)
{
    double out = 1, in;
    int flag;
    MPI_Request request;
    MPI_Comm world = MPI_COMM_WORLD;
    MPI_Init(&argc, &argv);
    TIME("Irecv, Send, Wait", 3, MPI_Irecv(&in, 1, MPI_DOUBLE, 0, 0, world, &request),
         MPI_Send(&out, 1, MPI_DOUBLE, 0, 0, world), MPI_Wait(&request, MPI_STATUS_IGNORE));
    TIME("Sendrecv", 1, MPI_Sendrecv(&out, 1, MPI_DOUBLE, 0, 0, &in, 1, MPI_DOUBLE, 0, 0, world,
                                     MPI_STATUS_IGNORE));
    TIME("Allreduce", 1, MPI_Allreduce(&out, &in, 1, MPI_DOUBLE, MPI_SUM, world));
    TIME("failed Iprobe", 1, MPI_Iprobe(0, 0, world, &flag, MPI_STATUS_IGNORE));
    MPI_Finalize();
    return 0;
}
