/* Stands in for a hypervisor: for 3 ms in every 5, the wall clock runs and the CPU clock does not.
 * The first argument is a file that takes the place of /proc/stat. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>

static const char *statistics = "/proc/stat";
static __thread long stolen;
static pthread_barrier_t barrier;

long syscall(long number, ...) {
    static long (*next)(long, ...);
    long word[6];
    va_list rest;
    va_start(rest, number);
    for (int i = 0; i < 6; i++) word[i] = va_arg(rest, long);
    va_end(rest);
    if (!next) next = dlsym(RTLD_NEXT, "syscall");
    if (number == SYS_openat && !strcmp((char *)word[1], "/proc/stat")) word[1] = (long)statistics;
    return next(number, word[0], word[1], word[2], word[3], word[4], word[5]);
}

static long true_time(clockid_t clock) {
    struct timespec now;
    syscall(SYS_clock_gettime, clock, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    long time = true_time(clock) - (clock == CLOCK_THREAD_CPUTIME_ID ? stolen : 0);
    *now = (struct timespec){time / 1000000000, time % 1000000000};
    return 0;
}

static void run_for(long ns) {
    for (long end = true_time(CLOCK_THREAD_CPUTIME_ID) + ns; true_time(CLOCK_THREAD_CPUTIME_ID) < end;)
        for (volatile int i = 0; i < 5000; i++) continue;
}

static void *steps(void *unused) {
    for (int step = 0; step < 20; step++) {
        run_for(5000000);
        stolen += 3000000;
        pthread_barrier_wait(&barrier);
    }
    return unused;
}

int main(int argc, char **argv) {
    pthread_t thread;
    statistics = argv[argc - 1];
    pthread_barrier_init(&barrier, NULL, 1);
    pthread_create(&thread, NULL, steps, NULL);
    return pthread_join(thread, NULL);
}
