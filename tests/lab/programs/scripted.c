/* A program whose every time is known exactly, on any machine and under any load.
 *
 * It shows simspt's libraries a clock of its own, which moves 100 ns at each reading and jumps
 * when the program "works". The ranks never meet, as their clocks are not the same.
 * Build it with -rdynamic. A step takes 4 ms on rank 0 and 3 ms on the others.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <mpi.h>
#include <pthread.h>
#include <simspt.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define KEPT __attribute__((noipa, optimize("no-optimize-sibling-calls")))

static long long origin_ns = 1000000000; /* Where the clock of a new thread begins. */
static __thread long long now_ns;

static int is_simspt(void *caller) {
    static __thread void *last;
    static __thread int answer;
    Dl_info found;
    if (caller != last) answer = dladdr(caller, &found) && strstr(found.dli_fname, "libsimspt");
    last = caller;
    return answer;
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (clock != CLOCK_MONOTONIC || !is_simspt(__builtin_return_address(0)))
        return syscall(SYS_clock_gettime, clock, time);
    now_ns = (now_ns ? now_ns : origin_ns) + 100;
    *time = (struct timespec){now_ns / 1000000000, now_ns % 1000000000};
    return 0;
}

static void work(int ms) { now_ns += ms * 1000000LL; }

KEPT void first(int rank) {
    work(rank ? 1 : 2);
    MPI_Barrier(MPI_COMM_SELF);
}

KEPT void second(void) {
    simspt_begin("outer 100% \"sure\"");
    work(1);
    simspt_begin("inner");
    work(1);
    simspt_end("inner");
    MPI_Barrier(MPI_COMM_SELF);
    simspt_end("outer 100% \"sure\"");
}

/* Real processor time, for samples to land in. */
KEPT void crunch(int ms) {
    for (clock_t until = clock() + ms * (CLOCKS_PER_SEC / 1000); clock() < until;)
        for (volatile int i = 0; i < 100000; i++) {}
}

static void *idle(void *unused) { return unused; }

/* Locks count only once there has been a second thread. */
KEPT void update(void) {
    static pthread_mutex_t table = PTHREAD_MUTEX_INITIALIZER;
    pthread_t other;
    origin_ns = now_ns;
    pthread_create(&other, NULL, idle, NULL);
    pthread_join(other, NULL);
    work(1);
    pthread_mutex_lock(&table);
    work(2);
    pthread_mutex_unlock(&table);
}

/* Arguments: the number of steps, and any word for an ending with real work and a lock. */
int main(int argc, char **argv) {
    int rank;
    work(500);
    simspt_begin("whole");
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int steps = argc > 1 ? atoi(argv[1]) : 10; steps > 0; steps--) {
        first(rank);
        second();
    }
    if (argc > 2) crunch(40), update(), crunch(40);
    MPI_Finalize();
    simspt_end("whole");
    work(500);
}
