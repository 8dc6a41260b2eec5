/* Programs that lose time to page faults which two malloc settings remove, or to system calls.
 *
 *     paging CASE STEPS
 *
 * Any other case only computes. It prints its time, and that of the system.
 */
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

#define APART __attribute__((noinline, noclone))

static volatile double sink;
static int rank, steps;
static const char *which;

APART static void solve(long turns)
{
    double x = 1.0 + sink;
    for (long i = 0; i < turns; i++) x = x * 0.999999 + 1e-7;
    sink = x - x;
}

APART static void fill(double *block, size_t bytes, size_t stride)
{
    for (size_t i = 0; i < bytes / sizeof *block; i += stride) block[i] = (double)i;
    sink = block[stride] - (double)stride;
}

APART static void use_scratch(int blocks, size_t bytes, size_t stride)
{
    double *block[64];
    for (int i = 0; i < blocks; i++) fill(block[i] = malloc(bytes), bytes, stride);
    for (int i = 0; i < blocks; i++) free(block[i]);
}

APART static void copy_in(int reads)
{
    static char buffer[1 << 16];
    static int zeros;
    if (!zeros) zeros = open("/dev/zero", O_RDONLY);
    for (int i = 0; i < reads; i++) sink = (double)pread(zeros, buffer, sizeof buffer, 0) * 0;
}

static int is(const char *name) { return !strcmp(which, name); }

static void *run(void *unused)
{
    for (int step = 0; step < steps; step++) {
        if (is("mapped") && step % 16 == 0) use_scratch(1, 40 << 20, 8); /* Always by mmap. */
        if (is("heap") || is("mixed") || is("threads")) use_scratch(24, 100 << 10, 8);
        if (is("short")) for (int i = 0; i < 6; i++) use_scratch(4, 100 << 10, 8), solve(100000);
        if (is("mixed")) copy_in(400);
        if (is("blocked")) syscall(SYS_nanosleep, &(struct timespec){0, 2000000}, NULL);
        if (is("ranks")) use_scratch(rank ? 6 : 24, 100 << 10, 8);
        if (!is("short")) solve(is("ranks") && rank ? 400000 : 600000);
#ifdef WITH_MPI
        MPI_Barrier(MPI_COMM_WORLD);
#endif
    }
    return unused;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int main(int count, char **arguments)
{
#ifdef WITH_MPI
    MPI_Init(&count, &arguments);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#endif
    if (count != 3) return 2;
    which = arguments[1], steps = atoi(arguments[2]);
    double start = now();
    pthread_t worker;
    if (is("threads")) pthread_create(&worker, NULL, run, NULL), pthread_join(worker, NULL);
    else run(NULL);
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    double system = (double)usage.ru_stime.tv_sec + 1e-6 * (double)usage.ru_stime.tv_usec;
    if (!rank) printf("elapsed %f\nsystem %f\n", now() - start, system);
#ifdef WITH_MPI
    MPI_Finalize();
#endif
}
