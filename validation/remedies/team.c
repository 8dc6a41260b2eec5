/* Each step has a serial part, and a region of two OpenMP threads with two loops.
 *
 * skew=S    thread 0 has S times the other's share of the first loop
 * counter=1 the second loop is uneven the other way round
 * fix=      balance, drop or parallelise
 */
#include "../common/programs/study.h"
#include "rounds.h"
#include <omp.h>

#define THREADS 2

PIECE void solve(double us) { work("solve", us); }
PIECE void smooth(double us) { work("smooth", us); }
PIECE void plan(double us) { work("plan", us); }

PIECE void run(const char *fix) {
    int steps = option("steps", 100), counter = option("counter", 0), meets = strcmp(fix, "drop");
    int balances = !strcmp(fix, "balance"), shares = !strcmp(fix, "parallelise");
    double us = option("solve", 1000), skew = option("skew", 1), serial = option("plan", 0);
    double smoothing = option("smooth", 500);
    for (int step = 0; step < steps; step++) {
#pragma omp parallel num_threads(THREADS)
        {
            int thread = omp_get_thread_num();
            solve(us * (balances ? (skew + THREADS - 1) / THREADS : thread ? 1 : skew));
            if (meets) {
#pragma omp barrier
            }
            smooth(smoothing * (counter && thread ? skew : 1));
        }
        if (!serial) continue;
        if (!shares) {
            plan(serial);
            continue;
        }
#pragma omp parallel num_threads(THREADS)
        plan(serial / THREADS);
    }
}

int main(int argc, char **argv) {
    read_arguments(argv);
#pragma omp parallel num_threads(THREADS)
    bind_to_core(omp_get_thread_num());
    in_turns(run, 1);
}
