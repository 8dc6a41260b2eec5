/* A C11 thread counts the input, and one message follows for each byte. */
#include <mpi.h>
#include <stdio.h>
#include <threads.h>

static int count_input(void *unused)
{
    int bytes = 0;
    while (getchar() != EOF) bytes++;
    return bytes;
}

int main(int argc, char **argv)
{
    thrd_t reader;
    int bytes, token = 0;
    MPI_Init(&argc, &argv);
    thrd_create(&reader, count_input, NULL);
    thrd_join(reader, &bytes);
    while (bytes--)
        MPI_Sendrecv_replace(&token, 1, MPI_INT, 0, 0, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return MPI_Finalize();
}
