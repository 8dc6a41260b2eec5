/* Rank 0 hands one long job and twelve short ones to two workers. Work is sleep. The argument says
 * how it hears of a result, whose data follows in a second message. */
#include <mpi.h>
#include <simspt.h>
#include <string.h>
#include <unistd.h>

enum { WORKERS = 2, JOBS = 13, JOB = 0, HEADER, DATA, BYTES = 100000 };

static char data[BYTES];
static int headers[WORKERS];
static MPI_Request requests[WORKERS];

static void hand_out(int job, int worker, const char *way)
{
    MPI_Send(&job, 1, MPI_INT, worker, JOB, MPI_COMM_WORLD);
    if (job < JOBS && !strcmp(way, "waitany"))
        MPI_Irecv(&headers[worker - 1], 1, MPI_INT, worker, HEADER, MPI_COMM_WORLD, &requests[worker - 1]);
}

static int hear(const char *way)
{
    MPI_Status status = {.MPI_SOURCE = MPI_ANY_SOURCE};
    int which;
    if (!strcmp(way, "probe")) MPI_Probe(MPI_ANY_SOURCE, HEADER, MPI_COMM_WORLD, &status);
    if (!strcmp(way, "waitany")) MPI_Waitany(WORKERS, requests, &which, &status);
    else MPI_Recv(headers, 1, MPI_INT, status.MPI_SOURCE, HEADER, MPI_COMM_WORLD, &status);
    MPI_Recv(data, BYTES, MPI_BYTE, status.MPI_SOURCE, DATA, MPI_COMM_WORLD, &status);
    return status.MPI_SOURCE;
}

int main(int argc, char **argv)
{
    int rank, job;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (job = 0; !rank && job < JOBS + WORKERS; job++)
        hand_out(job, job < WORKERS ? job + 1 : hear(argv[1]), argv[1]);
    while (rank) {
        MPI_Recv(&job, 1, MPI_INT, 0, JOB, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (job >= JOBS) break;
        simspt_begin(job ? "short" : "long");
        usleep(job ? 2000 : 100000);
        simspt_end(job ? "short" : "long");
        MPI_Send(&job, 1, MPI_INT, 0, HEADER, MPI_COMM_WORLD);
        MPI_Send(data, BYTES, MPI_BYTE, 0, DATA, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
