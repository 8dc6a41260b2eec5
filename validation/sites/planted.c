/* Two workers meet after each step. One runs five pieces of arithmetic, and the other their twins,
 * which are half as long and so off the critical path.
 *
 *     planted STEPS TURNS [LEFT]
 *
 * With TURNS the workers swap these roles at every step. With LEFT, the steps go through all the
 * changes in turn, each of which leaves that share of one piece, and prints the lower quartile of its
 * steps' times, since whatever disturbs a step only lengthens it.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#ifdef WITH_MPI
#include <mpi.h>
#elif defined _OPENMP
#include <omp.h>
#endif

#define FRAME static __attribute__((noipa, optimize("no-optimize-sibling-calls")))
#define CHAIN(x, steps) for (long n = 0; n < (steps); n++) x = x * 0.999 + 0.001

enum { MODULE, UNDER, PAIR, LOOP, LINE, PIECES, CHANGES = 2 * PIECES + 1, LENGTH = 250000 };

double busy_library(double x, long steps), idle_library(double x, long steps);

static int steps, takes_turns;
static double left = 1, *times;
static volatile double sink;

FRAME double kernel(double x, long steps) {
    CHAIN(x, steps);
    return x;
}

FRAME double busy_assemble(double x, long steps) {
    CHAIN(x, steps / 2);
    return kernel(x, steps / 2);
}

FRAME double idle_assemble(double x, long steps) {
    CHAIN(x, steps / 2);
    return kernel(x, steps / 2);
}

FRAME double busy_solve(double x, long steps) {
    CHAIN(x, LENGTH / 4);
    return kernel(x, steps);
}

FRAME double idle_solve(double x, long steps) {
    CHAIN(x, LENGTH / 8);
    return kernel(x, steps);
}

/* One function holds both twins of the loop, and one loop both twins of the line. */
FRAME double sweep(double x, long busy, long idle) {
    for (long row = 0; row < busy / 1000; row++) { /* loop busy */
        for (int column = 0; column < 500; column++)
            x = x * 0.999 + 0.001;
        x = kernel(x, 500);
    }
    for (long row = 0; row < idle / 1000; row++) { /* loop idle */
        for (int column = 0; column < 500; column++)
            x = x * 0.998 + 0.002;
        x = kernel(x, 500);
    }
    return x;
}

FRAME double mix(double x, long busy, long idle, int rows) {
    for (int row = 0; row < rows; row++) {
        CHAIN(x, busy / rows); /* line busy */
        CHAIN(x, idle / rows); /* line idle */
    }
    return x;
}

FRAME void work(int worker, int step) {
    int is_idle = (worker + step * takes_turns) % 2, change = step % CHANGES - 1;
    long length[PIECES];
    for (int piece = 0; piece < PIECES; piece++)
        length[piece] = LENGTH / (1 + is_idle) * (change == is_idle * PIECES + piece ? left : 1);
    double x = (is_idle ? idle_library : busy_library)(sink, length[MODULE]);
    x = (is_idle ? idle_assemble : busy_assemble)(x, length[UNDER]);
    x = (is_idle ? idle_solve : busy_solve)(x, length[PAIR]);
    x = sweep(x, length[LOOP] * !is_idle, length[LOOP] * is_idle);
    sink = mix(x, length[LINE] * !is_idle, length[LINE] * is_idle, 50);
}

static void note_time(int step) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    times[step] = now.tv_sec + 1e-9 * now.tv_nsec;
}

static int rising(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void print_quartiles(void) {
    int rounds = (steps - 1) / CHANGES;
    double lengths[rounds];
    for (int change = 0; change < CHANGES; change++) {
        for (int round = 0; round < rounds; round++)
            lengths[round] = times[round * CHANGES + change + 1] - times[round * CHANGES + change];
        qsort(lengths, rounds, sizeof *lengths, rising);
        printf("%.9f\n", lengths[rounds / 4]);
    }
}

#ifdef WITH_MPI
static int run(void) {
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < steps; step++) {
        note_time(step);
        work(rank, step);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Finalize();
    return rank;
}
#elif defined _OPENMP
FRAME int run(void) {
    for (int step = 0; step < steps; step++) {
        note_time(step);
#pragma omp parallel num_threads(2)
        work(omp_get_thread_num(), step);
    }
    return 0;
}
#else
static pthread_barrier_t barrier;

static void *serve(void *is_second) {
    for (int step = 0; step < steps; step++) {
        if (!is_second) note_time(step);
        work(!!is_second, step);
        pthread_barrier_wait(&barrier);
    }
    return NULL;
}

static int run(void) {
    pthread_t second;
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_create(&second, NULL, serve, &second);
    serve(NULL);
    return pthread_join(second, NULL);
}
#endif

int main(int count, char **words) {
    steps = atoi(words[1]), takes_turns = atoi(words[2]);
    if (count > 3) left = atof(words[3]);
    times = calloc(steps, sizeof *times);
    if (!run() && count > 3) print_quartiles();
}
