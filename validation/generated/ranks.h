/* What every generated MPI program shares. */
#include <mpi.h>
#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "work.h"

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

enum { MOST_RANKS = 64, FLAG_STRIDE = 16 };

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

static inline double scatter(unsigned step, unsigned salt) {
    return hashed(step * 7919 + rank * 104729 + salt);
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

static double timed_run(void) {
    MPI_Barrier(WORLD);
    double began = MPI_Wtime();
    run();
    MPI_Barrier(WORLD);
    double seconds = MPI_Wtime() - began;
    MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, WORLD);
    return seconds;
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
    else compare(argv, !rank);
    finish();
    MPI_Buffer_detach(&for_buffered_sends, &room);
    return MPI_Finalize();
}
