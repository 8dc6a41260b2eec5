/* Paced loops, and loops that only look like them. Usage: cases WAY SHARE, where `changed` does
 * that share of its work. */
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#ifdef WITH_MPI
#include <mpi.h>
#endif

enum { TURNS = 20, MS = 1000000, PERIOD = 12 * MS, STEPS_A_MS = 550000 };

static double share;
static const char *way;
static volatile double sink;

#define WORK(name, factor)                                              \
    __attribute__((noinline)) static void name(double ms)              \
    {                                                                   \
        double x = sink;                                                \
        for (long i = ms * factor * STEPS_A_MS; i > 0; i--) x = x * 0.999 + 1; \
        sink = x;                                                       \
    }
WORK(changed, share)
WORK(other, 1.01)

static int is(const char *name) { return !strcmp(way, name); }

static int64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000 + time.tv_nsec;
}

static int64_t date(void)
{
    struct timeval time;
    gettimeofday(&time, NULL);
    return time.tv_sec * 1000000000 + time.tv_usec * 1000;
}

static struct timespec *as_time(int64_t ns)
{
    static __thread struct timespec time;
    time = (struct timespec){ns / 1000000000, ns % 1000000000};
    return &time;
}

static void sleep_until(int64_t ns)
{
    clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, as_time(ns), NULL);
}

static double load(int turn)
{
    if (is("overruns") || is("catches_up")) return turn % 4 == 1 ? 18 : 4;
    return is("always_late") ? 16 : is("steady") ? 6 : 4 + turn * 7 % 5;
}

static sem_t ready;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t condition = PTHREAD_COND_INITIALIZER;

static void *loop(void *unused)
{
    int timer = timerfd_create(CLOCK_MONOTONIC, 0), poller = epoll_create1(0);
    struct epoll_event event = {EPOLLIN};
    epoll_ctl(poller, EPOLL_CTL_ADD, timer, &event);
    timerfd_settime(timer, 0, &(struct itimerspec){{0, PERIOD}, {0, PERIOD}}, NULL);
    int64_t today = date(), next = now(), left;
    for (int turn = 0; turn < TURNS; turn++) {
        int64_t began = now();
        changed(load(turn));
        next += is("timetable") ? (9 + turn * 3 % 7) * MS : PERIOD;
        today += PERIOD;
#ifdef WITH_MPI
        double sum = 0;
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
#endif
        if (is("remainder") || is("overruns") || is("steady")) {
            if ((left = PERIOD - (now() - began)) > 0) usleep(left / 1000);
        } else if (is("milliseconds")) {
            if ((left = PERIOD / MS - (now() - began) / MS) > 0) poll(NULL, 0, left);
        } else if (is("grid") || is("catches_up") || is("timetable")) {
            if ((left = today - date(), left = next - now()) > 0) nanosleep(as_time(left), NULL);
        } else if (is("timerfd") || is("epoll")) {
            if (is("epoll")) epoll_wait(poller, &event, 1, -1);
            if (read(timer, &left, sizeof left) < 0) abort();
        } else if (is("condition")) {
            pthread_mutex_lock(&mutex);
            pthread_cond_timedwait(&condition, &mutex, as_time(today));
            pthread_mutex_unlock(&mutex);
        } else if (is("semaphore")) {
            sem_timedwait(&ready, as_time(today));
        } else if (is("fixed")) {
            sink += now() - began > 0;
            usleep(5000);
        } else if (is("fixed_absolute")) {
            sleep_until(now() + 5 * MS);
        } else if (is("random")) {
            sink += now() - began > 0;
            usleep(2000 + rand() % 6000);
        } else if (!is("once")) {
            sleep_until(next);
        }
        if (is("producer")) sem_post(&ready);
    }
    if (is("once") && (left = next - now()) > 0) usleep(left / 1000);
    return unused;
}

int main(int count, char **words)
{
    way = words[1], share = count > 2 ? atof(words[2]) : 1;
    sem_init(&ready, 0, 0);
#ifdef WITH_MPI
    MPI_Init(NULL, NULL);
    MPI_Barrier(MPI_COMM_WORLD);
    loop(NULL);
    return MPI_Finalize();
#endif
    pthread_t thread;
    if (is("changed") || is("other")) {
        (is("other") ? other : changed)(is("other") ? share : 1); /* SHARE is then in ms. */
    } else if (is("producer") || is("condition")) {
        pthread_create(&thread, NULL, loop, NULL);
        for (int turn = 0; is("producer") && turn < TURNS; turn++) sem_wait(&ready), other(5);
        pthread_join(thread, NULL);
    } else if (is("child") && fork()) {
        wait(NULL);
    } else {
        if (is("after_set_up")) changed(60);
        loop(NULL);
    }
}
