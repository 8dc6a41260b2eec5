/* What every generated program shares.
 *
 * With no arguments, a program runs once. With FUNCTION FACTOR MOST_PAIRS, it runs in pairs, as it
 * is and with that function's work multiplied, and prints the seconds that each pair took. */
#include <math.h>
#include <mpi.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef OPEN_MPI
#include <mpi-ext.h>
#define PERSISTENT(call, icall, ...) MPIX_##call##_init(__VA_ARGS__, MPI_INFO_NULL, s->q)
#else
#define PERSISTENT(call, icall, ...) MPI_##call##_init(__VA_ARGS__, MPI_INFO_NULL, s->q)
#endif
#define BLOCKING(call, icall, ...) MPI_##call(__VA_ARGS__)
#define NONBLOCKING(call, icall, ...) MPI_##icall(__VA_ARGS__, s->q)

#define WORLD MPI_COMM_WORLD
#define OUT s->out, s->n, MPI_DOUBLE
#define IN s->in, s->n, MPI_DOUBLE
#define FIRST (rank == s->first)
#define LAST (next == s->first)
#define LENGTH(array) (int)(sizeof(array) / sizeof *(array))

enum { MOST_RANKS = 64, LEAST_PAIRS = 3, FLAG_STRIDE = 16, ROUNDS_PER_US = 530 };

/* The state of one use of an idiom. */
struct part {
    int n, first, root, tag, pending, target;
    int counts[MOST_RANKS], own[MOST_RANKS], offsets[MOST_RANKS], byte_offsets[MOST_RANKS];
    long sent, received;
    double *out, *in;
    atomic_long *flags;
    MPI_Datatype types[MOST_RANKS];
    MPI_Request q[4];
    MPI_Comm comm;
    MPI_Group origins, targets;
    MPI_Win win;
    MPI_File file;
};

static int rank, ranks, next, previous;
static const char *const functions[] = {"solve", "pack", "update", "smooth", "filler"};
static double factors[] = {1, 1, 1, 1, 1};
static volatile double result = 1;

/* Each round needs the last one's result, so its speed depends on neither caches nor alignment. */
#define WORK(name, index, gain)                                            \
    __attribute__((noipa)) void name(double us) {                          \
        double x = result;                                                 \
        for (long left = us * factors[index] * ROUNDS_PER_US; left > 0; left--) \
            x = x * gain + 0.001;                                          \
        result = x;                                                        \
    }
WORK(solve, 0, 0.9991)
WORK(pack, 1, 0.9992)
WORK(update, 2, 0.9993)
WORK(smooth, 3, 0.9994)
WORK(filler, 4, 0.9995)

/* From -1 to 1, and the same in every run. */
static inline double scatter(unsigned step, unsigned salt) {
    unsigned bits = (step * 7919 + rank * 104729 + salt) * 2654435761u;
    bits = (bits ^ bits >> 15) * 2246822519u;
    return (bits ^ bits >> 13) / 2147483648.0 - 1;
}

static void *touched(size_t bytes) { return memset(malloc(bytes), 1, bytes); }

/* Counts that vary: one rank in two has an eighth of the others'. */
static void vary_counts(struct part *s, int small, MPI_Comm comm) {
    int own;
    MPI_Comm_rank(comm, &own);
    for (int r = 0; r < ranks; r++) {
        s->counts[r] = r % 2 == small ? (s->n + 7) / 8 : s->n;
        s->offsets[r] = r * s->n, s->byte_offsets[r] = 8 * r * s->n, s->types[r] = MPI_DOUBLE;
    }
    for (int r = 0; r < ranks; r++) s->own[r] = s->counts[own];
}

static void prepare(struct part *s, int tag, int bytes, int first) {
    size_t room = (size_t)bytes * ranks + 64;
    *s = (struct part){.n = bytes / 8, .first = first, .root = first, .tag = tag, .target = next};
    s->out = touched(room), s->in = touched(room), s->comm = WORLD;
}

static void set_up(void), run(void), finish(void);

static double timed_run(void) {
    MPI_Barrier(WORLD);
    double began = MPI_Wtime();
    run();
    MPI_Barrier(WORLD);
    double seconds = MPI_Wtime() - began;
    MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, WORLD);
    return seconds;
}

/* A busy host only adds time, so pairs go on until the shortest run of each kind has a twin. */
static void compare(double *factor, double changed, int most_pairs) {
    double least[2] = {INFINITY, INFINITY}, second[2] = {INFINITY, INFINITY}, took[2];
    for (int pair = 1; pair <= most_pairs; pair++) {
        for (int turn = 0; turn < 2; turn++) {
            int is_changed = (pair + turn) % 2;
            *factor = is_changed ? changed : 1;
            took[is_changed] = timed_run();
            second[is_changed] = fmin(second[is_changed], fmax(least[is_changed], took[is_changed]));
            least[is_changed] = fmin(least[is_changed], took[is_changed]);
        }
        if (!rank) printf("pair %.6f %.6f\n", took[0], took[1]);
        double doubt = fmax(second[0] - least[0], second[1] - least[1]);
        if (pair >= LEAST_PAIRS && doubt < 0.01 * fmax(least[0], least[1])) break;
    }
}

int main(int argc, char **argv) {
    int room = 24 << 20;
    void *for_buffered_sends = touched(room);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    next = (rank + 1) % ranks, previous = (rank + ranks - 1) % ranks;
    MPI_Buffer_attach(for_buffered_sends, room);
    set_up();
    if (argc < 4) run();
    for (int f = 0; argc >= 4 && f < LENGTH(functions); f++)
        if (!strcmp(argv[1], functions[f])) compare(&factors[f], atof(argv[2]), atoi(argv[3]));
    finish();
    MPI_Buffer_detach(&for_buffered_sends, &room);
    return MPI_Finalize();
}
