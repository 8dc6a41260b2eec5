/* A ring that swaps halos and then updates its cells, without and with overlap.
 *
 * skew=S       each rank in turn has S times the others' interior
 * fix=overlap  posts the messages, updates the interior and only then waits
 * fix=poll     also tests the requests now and then during the update
 */
#include "../common/programs/study_mpi.h"
#include "rounds.h"

#define POLLS 40

static MPI_Request requests[2];

PIECE void interior(double us) { work("interior", us); }

PIECE void swap(char *in, char *out, int bytes) {
    MPI_Sendrecv(out, bytes, MPI_BYTE, (rank + 1) % ranks, 0, in, bytes, MPI_BYTE,
                 (rank + ranks - 1) % ranks, 0, WORLD, MPI_STATUS_IGNORE);
}

PIECE void post(char *in, char *out, int bytes) {
    MPI_Irecv(in, bytes, MPI_BYTE, (rank + ranks - 1) % ranks, 0, WORLD, requests);
    MPI_Isend(out, bytes, MPI_BYTE, (rank + 1) % ranks, 0, WORLD, requests + 1);
}

PIECE void run(const char *fix) {
    int steps = option("steps", 100), bytes = option("bytes", 16384), done;
    double usual = option("interior", 1000), skew = option("skew", 1);
    int polls = !strcmp(fix, "poll"), overlaps = polls || !strcmp(fix, "overlap");
    char *in = buffer(bytes), *out = buffer(bytes);
    for (int step = 0; step < steps; step++) {
        double us = usual * (step % ranks == rank ? skew : 1);
        (overlaps ? post : swap)(in, out, bytes);
        for (int part = 0; part < (polls ? POLLS : 1); part++) {
            interior(polls ? us / POLLS : us);
            if (polls) MPI_Testall(2, requests, &done, MPI_STATUSES_IGNORE);
        }
        if (overlaps) MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    }
    MPI_Barrier(WORLD);
    free(in), free(out);
}

int main(int argc, char **argv) {
    start(&argc, &argv);
    in_turns(run, rank == 0);
    return finish();
}
