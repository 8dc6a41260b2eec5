/* Each step solves, may meet at a barrier, smooths, and sums. Rank 0 may then plan for all.
 *
 * skew=S    one rank has S times the others' share of the solve: rank 0, or with moves=1 each in turn
 * counter=1 the smoothing is uneven the other way round
 * fix=      balance, drop or parallelise
 */
#include "../common/programs/study_mpi.h"
#include "rounds.h"

PIECE void solve(double us) { work("solve", us); }
PIECE void smooth(double us) { work("smooth", us); }
PIECE void plan(double us) { work("plan", us); }
PIECE void meet(void) { MPI_Barrier(WORLD); }

PIECE void sum(void) {
    double total = 1;
    MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_DOUBLE, MPI_SUM, WORLD);
}

PIECE void announce(void) {
    int next = 1;
    MPI_Bcast(&next, 1, MPI_INT, 0, WORLD);
}

PIECE void run(const char *fix) {
    int steps = option("steps", 100), moves = option("moves", 0), counter = option("counter", 0);
    int meets = option("barrier", 0) && strcmp(fix, "drop");
    int balances = !strcmp(fix, "balance"), shares = !strcmp(fix, "parallelise");
    double us = option("solve", 1000), skew = option("skew", 1), serial = option("plan", 0);
    double smoothing = option("smooth", 500);
    for (int step = 0; step < steps; step++) {
        int heavy = moves ? step % ranks : 0;
        solve(us * (balances ? (skew + ranks - 1) / ranks : rank == heavy ? skew : 1));
        if (meets) meet();
        smooth(smoothing * (counter && rank == (heavy + 1) % ranks ? skew : 1));
        sum();
        if (!serial) continue;
        if (shares || rank == 0) plan(shares ? serial / ranks : serial);
        (shares ? sum : announce)();
    }
    MPI_Barrier(WORLD);
}

int main(int argc, char **argv) {
    start(&argc, &argv);
    in_turns(run, rank == 0);
    return finish();
}
