/* Rank 0 hands tasks of uneven length to whichever worker asks first. */
#include "study_mpi.h"

enum { NO_MORE = -1 };

PIECE void prepare(double us) { work("prepare", us); }
PIECE void solve(double us) { work("solve", us); }

PIECE int next_request(char *result, int bytes) {
    MPI_Status status;
    MPI_Recv(result, bytes, MPI_BYTE, MPI_ANY_SOURCE, 0, WORLD, &status);
    return status.MPI_SOURCE;
}

PIECE void assign(int task, int worker) { MPI_Send(&task, 1, MPI_INT, worker, 1, WORLD); }

PIECE int ask(char *result, int bytes) {
    int task;
    MPI_Send(result, bytes, MPI_BYTE, 0, 0, WORLD);
    MPI_Recv(&task, 1, MPI_INT, 0, 1, WORLD, MPI_STATUS_IGNORE);
    return task;
}

/* From 0.5 to 1.5, and the same for a task whoever runs it. */
static double length_of(int task) { return 0.5 + (task * 2654435761u >> 22) / 1024.0; }

int main(int argc, char **argv) {
    start(&argc, &argv);
    int tasks = option("steps", 200), bytes = option("bytes", 128);
    double handling = option("prepare", 300), solving = option("solve", 2400);
    char *result = buffer(bytes);
    if (rank == 0)
        for (int task = 0; task < tasks + ranks - 1; task++) {
            int worker = next_request(result, bytes);
            prepare(handling);
            assign(task < tasks ? task : NO_MORE, worker);
        }
    else
        for (int task; (task = ask(result, bytes)) != NO_MORE;) solve(solving * length_of(task));
    return finish();
}
