/* Ranks that wait for each other on shared memory, and loops that only look like that.
 *
 * spins HOW SHAPE STEPS TURNS SCALE. `produce` takes SCALE times its usual turns. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define APART __attribute__((noinline))
#define INLINE static inline __attribute__((always_inline))
#define IS(word, text) (!strcmp(word, text))
#if defined __x86_64__
#define PAUSE() __builtin_ia32_pause()
#else
#define PAUSE()
#endif

enum { LINE = 32 };
static enum { BARE, PAUSING, YIELDING, SYNCING } how;
static MPI_Win window;
static volatile double sink;
static long turns;
static int rank;

INLINE void burn(long count, double factor)
{
    double x = sink;
    for (long i = 0; i < count; i++) x = x * factor + 1;
    sink = x;
}

APART void produce(long count) { burn(count, 0.5); }
APART void tidy(long count) { burn(count, 0.6); }
APART void prepare(long count) { burn(count, 0.7); }

APART void await(volatile int *flag, int step)
{
    if (how == BARE) while (*flag < step) {}
    if (how == PAUSING) while (*flag < step) PAUSE();
    if (how == YIELDING) while (*flag < step) sched_yield();
    if (how == SYNCING) while (*flag < step) MPI_Win_sync(window);
}

APART void consume(volatile int *flag, int step)
{
    burn(turns / 2, 0.8);
    while (*flag < step) {}
    burn(2 * turns, 0.9);
}

static double now(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

/* None of these waits for another rank. */
APART void look_alike(void)
{
    static volatile int never;
    for (double end = now(CLOCK_MONOTONIC) + 0.03; now(CLOCK_MONOTONIC) < end;) PAUSE();
    for (double end = now(CLOCK_MONOTONIC) + 0.03; now(CLOCK_MONOTONIC) < end;) sched_yield();
    for (double end = now(CLOCK_MONOTONIC_COARSE) + 0.05; now(CLOCK_MONOTONIC_COARSE) < end;) {}
    for (double x = 0; x < 2e7; x += 1 + never) {}
    for (int i = 0; i < 20000000; i++) {}
    for (int i = 0; i < 500000; i++) PAUSE();
    for (int i = 0; i < 200; i++) tidy(1000), sched_yield();
}

static volatile int *posix_flags(void)
{
    char name[32];
    int id = getpid();
    MPI_Bcast(&id, 1, MPI_INT, 0, MPI_COMM_WORLD);
    sprintf(name, "/spins-%d", id);
    int file = shm_open(name, O_CREAT | O_RDWR, 0600);
    if (ftruncate(file, 4096)) MPI_Abort(MPI_COMM_WORLD, 1);
    MPI_Barrier(MPI_COMM_WORLD);
    if (!rank) shm_unlink(name);
    return mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
}

static volatile int *window_flags(void)
{
    int *flags, unit;
    MPI_Aint size;
    MPI_Win_allocate_shared(rank ? 0 : 4096, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &flags, &window);
    MPI_Win_shared_query(window, 0, &size, &unit, &flags);
    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    if (!rank) memset(flags, 0, 4096);
    return flags;
}

int main(int count, char **words)
{
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    const char *style = words[1], *shape = words[2];
    if (IS(style, "pause")) how = PAUSING;
    if (IS(style, "yield")) how = YIELDING;
    if (IS(style, "sync")) how = SYNCING;
    int steps = atoi(words[3]);
    turns = atol(words[4]);
    long long_work = (long)(4 * turns * atof(words[5]));
    volatile int *flags = how == SYNCING ? window_flags() : posix_flags();
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (int step = 1; step <= steps; step++) {
        if (IS(shape, "alike")) {
            look_alike();
        } else if (IS(shape, "relay")) { /* No call at all. */
            if (!rank) produce(long_work), flags[0] = step, await(flags + LINE, step);
            else await(flags, step), prepare(2 * turns), flags[LINE] = step;
            continue;
        } else if (!rank) {
            produce(long_work);
            flags[0] = step;
            if (!IS(shape, "last")) tidy(turns);
        } else if (IS(shape, "inlined")) {
            consume(flags, step);
        } else {
            if (IS(shape, "middle")) prepare(turns / 2);
            await(flags, step);
            if (IS(shape, "middle")) prepare(2 * turns);
        }
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (!rank) printf("took %f\n", MPI_Wtime() - began);
    if (how == SYNCING) MPI_Win_unlock_all(window), MPI_Win_free(&window);
    return MPI_Finalize();
}
