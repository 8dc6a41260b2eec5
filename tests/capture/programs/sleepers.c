/* Ranks take turns at sleeping for 5 ms, while the others wait for them. */
#include <mpi.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int step = 0; step < 20; step++) {
        usleep(step % ranks == rank ? 5000 : 500);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
