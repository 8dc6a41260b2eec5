/* Rank 1 polls for a message that comes late. chunks POLLS TURNS CHUNKS AT_A_TIME.
 *
 * It first polls POLLS times for nothing. Then it polls AT_A_TIME times after each chunk. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

static volatile double sink;

__attribute__((noinline)) void chunk(long turns)
{
    double x = sink;
    for (long i = 0; i < turns; i++) x = x * 0.5 + 1;
    sink = x;
}

int main(int count, char **words)
{
    long polls = atol(words[1]), turns = atol(words[2]);
    long chunks = atol(words[3]), each = atol(words[4]);
    int rank, token = 0, done;
    MPI_Request request;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank) {
        MPI_Irecv(&token, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, &request);
        double began = MPI_Wtime();
        for (long turn = 0; turn < polls + chunks * each; turn++) {
            if (turn >= polls && (turn - polls) % each == 0) chunk(turns);
            MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        }
        printf("took %f\n", MPI_Wtime() - began);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank) MPI_Wait(&request, MPI_STATUS_IGNORE);
    else MPI_Send(&token, 1, MPI_INT, 1, 0, MPI_COMM_WORLD);
    return MPI_Finalize();
}
