/* crowd MODE: two threads whose work is counted in CPU time, so that it is the same on any host. */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static pthread_barrier_t meeting;
static clockid_t which = CLOCK_THREAD_CPUTIME_ID;

static double now(void)
{
    struct timespec time;
    clock_gettime(which, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void *work(void *sleeps)
{
    for (int round = 0; round < 4; round++) {
        for (double until = now() + 0.02; now() < until;)
            for (volatile int i = 0; i < 200; i++) {}
        if (sleeps) usleep(10000);
        pthread_barrier_wait(&meeting);
    }
    return NULL;
}

int main(int count, char **words)
{
    if (count > 1 && !strcmp(words[1], "deadline")) which = CLOCK_MONOTONIC;
    pthread_t other;
    pthread_barrier_init(&meeting, NULL, 2);
    pthread_create(&other, NULL, work, &other);
    work(NULL);
    pthread_join(other, NULL);
    if (count > 1 && !strcmp(words[1], "fork")) { /* With none of the C library's handlers. */
        int status;
        pthread_barrier_init(&meeting, NULL, 1);
        if (!syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)) pthread_barrier_wait(&meeting), _exit(7);
        wait(&status);
        printf("%d\n", WIFEXITED(status) ? WEXITSTATUS(status) : -1);
    }
}
