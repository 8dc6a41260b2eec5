/* An OpenMP task graph: in each step a long and a short branch lie between a split and a merge. */
#include "study.h"
#include <omp.h>

PIECE void split(double us) { work("split", us); }
PIECE void major(double us) { work("major", us); }
PIECE void minor(double us) { work("minor", us); }
PIECE void merge(double us) { work("merge", us); }

int main(int argc, char **argv) {
    (void)argc;
    read_arguments(argv);
    int steps = option("steps", 25), whole, left, right;
    double ends = option("ends", 1000), longer = option("major", 4000);
    double shorter = option("minor", 2000), started = now_us();
#pragma omp parallel num_threads(2)
    bind_to_core(omp_get_thread_num());
#pragma omp parallel num_threads(2)
#pragma omp single
    for (int step = 0; step < steps; step++) {
#pragma omp task depend(inout : whole)
        split(ends);
#pragma omp task depend(in : whole) depend(out : left)
        major(longer);
#pragma omp task depend(in : whole) depend(out : right)
        minor(shorter);
#pragma omp task depend(in : left, right) depend(inout : whole)
        merge(ends);
    }
    printf("elapsed %.6f\n", (now_us() - started) / 1e6);
}
