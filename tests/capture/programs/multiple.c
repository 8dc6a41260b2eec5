/* Two threads of each rank exchange messages at once, under MPI_THREAD_MULTIPLE. */
#include <mpi.h>
#include <pthread.h>
#include <simspt.h>

static int rank;

static void *exchange(void *tag)
{
    for (int round = 0; round < 10; round++) {
        MPI_Request request;
        int out = round, in;
        simspt_point(tag ? "second" : "first");
        MPI_Irecv(&in, 1, MPI_INT, 1 - rank, tag != NULL, MPI_COMM_WORLD, &request);
        MPI_Send(&out, 1, MPI_INT, 1 - rank, tag != NULL, MPI_COMM_WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    return NULL;
}

int main(int argc, char **argv)
{
    int provided;
    pthread_t other;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    pthread_create(&other, NULL, exchange, &rank);
    exchange(NULL);
    pthread_join(other, NULL);
    return MPI_Finalize();
}
