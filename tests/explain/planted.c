/* Four ranks with one planted fault. They sleep, so that each behaves as if it had a core. */
#include <mpi.h>
#include <string.h>
#include <time.h>

#define PIECE static __attribute__((noipa)) void
#define SLEEP(ms)                                  \
    struct timespec left = {0, (ms) * 1000000L};   \
    while (nanosleep(&left, &left)) {}

PIECE solve(int ms) { SLEEP(ms) }
PIECE smooth(void) { SLEEP(10) }
PIECE write_output(void) { SLEEP(60) }
PIECE pack(void) { SLEEP(60) }
PIECE read_input(void) { SLEEP(60) }

int main(int argc, char **argv) {
    int rank, value = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < 10; step++) {
        solve(!strcmp(argv[1], "straggler") && rank == 2 ? 70 : 10);
        smooth();
        if (!strcmp(argv[1], "serial")) {
            MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
            if (rank == 0) write_output();
        } else if (!strcmp(argv[1], "sender")) {
            if (rank == 1) pack();
            MPI_Sendrecv_replace(&value, 1, MPI_INT, rank ^ 1, 0, rank ^ 1, 0, MPI_COMM_WORLD,
                                 MPI_STATUS_IGNORE);
        } else if (!strcmp(argv[1], "chain")) {
            if (rank == 3) read_input();
            else MPI_Recv(&value, 1, MPI_INT, rank + 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            if (rank > 0) MPI_Send(&value, 1, MPI_INT, rank - 1, 0, MPI_COMM_WORLD);
        }
        MPI_Barrier(MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
