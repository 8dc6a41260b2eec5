/* Traffic and nothing else, for SimGrid to time. Either one collective, or messages that all
 * start together:   traffic allreduce BYTES   |   traffic messages SOURCE DEST BYTES ... */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void messages(int rank, int count, char **words) {
    MPI_Request *requests = malloc(2 * count * sizeof *requests);
    MPI_Request *next = requests;
    for (; count--; words += 3) {
        int source = atoi(words[0]), dest = atoi(words[1]), bytes = atoi(words[2]);
        if (rank == dest)
            MPI_Irecv(malloc(bytes), bytes, MPI_BYTE, source, 0, MPI_COMM_WORLD, next++);
        if (rank == source)
            MPI_Isend(malloc(bytes), bytes, MPI_BYTE, dest, 0, MPI_COMM_WORLD, next++);
    }
    MPI_Waitall(next - requests, requests, MPI_STATUSES_IGNORE);
}

static void collective(const char *name, int bytes, int ranks) {
    char *out = calloc(ranks, bytes), *in = calloc(ranks, bytes);
    if (!strcmp(name, "bcast")) MPI_Bcast(out, bytes, MPI_BYTE, 0, MPI_COMM_WORLD);
    else if (!strcmp(name, "allreduce"))
        MPI_Allreduce(out, in, bytes / 8, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    else if (!strcmp(name, "allgather"))
        MPI_Allgather(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, MPI_COMM_WORLD);
    else MPI_Alltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (!strcmp(argv[1], "messages")) messages(rank, (argc - 2) / 3, argv + 2);
    else collective(argv[1], atoi(argv[2]), ranks);
    printf("finished %.9f\n", MPI_Wtime());
    return MPI_Finalize();
}
