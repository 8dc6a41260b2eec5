/* Times a million uncontended locks, markers and more, and prints ns for each and the peak memory. */
#include <pthread.h>
#include <simspt.h>
#include <stdio.h>
#include <time.h>

static pthread_mutex_t mutexes[2] = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER};

static double now_ns(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e9 + time.tv_nsec;
}

static void lock_and_unlock(pthread_mutex_t *mutex)
{
    pthread_mutex_lock(mutex);
    pthread_mutex_unlock(mutex);
}

static void *nothing(void *unused) { return unused; }

static void start_and_join(void)
{
    pthread_t thread;
    pthread_create(&thread, NULL, nothing, NULL);
    pthread_join(thread, NULL);
}

static void parallel_region(void)
{
#pragma omp parallel num_threads(2)
    __asm__ volatile("");
}

#define TIME(name, count, statement)                         \
    do {                                                     \
        double start = now_ns();                             \
        for (int i = 0; i < count; i++) statement;           \
        printf(name "\t%f\n", (now_ns() - start) / (count)); \
    } while (0)

int main(void)
{
    TIME("A thread's start and join", 50, start_and_join());
    TIME("A lock and unlock, of one mutex", 1000000, lock_and_unlock(mutexes));
    TIME("A lock and unlock, of two mutexes in turn", 1000000, lock_and_unlock(mutexes + i % 2));
    TIME("A marker", 100000, simspt_point("here"));
    TIME("A parallel region of two threads", 2000, parallel_region());
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    for (int peak; fgets(line, sizeof line, status);)
        if (sscanf(line, "VmHWM: %d", &peak) == 1) printf("peak\t%d\n", peak);
}
