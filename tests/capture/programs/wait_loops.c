/* Loops that go on until `produce` is over, and others that only look so. Then `consume` runs. */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define APART __attribute__((noinline))

static atomic_int done;
static int ready, converged;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t never = PTHREAD_COND_INITIALIZER;
static sem_t nothing;
static volatile double sink;

APART void produce(void) { usleep(200000), sink = 1; }
APART void tidy(void) { usleep(80000), sink = 2; }
APART void consume(void) { usleep(100000), sink = 3; }

static void *run(void *unused)
{
    produce();
    pthread_mutex_lock(&mutex);
    done = ready = 1;
    pthread_mutex_unlock(&mutex);
    tidy();
    return unused;
}

APART double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static struct timespec *soon(void)
{
    static struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    time.tv_nsec += 5000000;
    time.tv_sec += time.tv_nsec / 1000000000, time.tv_nsec %= 1000000000;
    return &time;
}

APART void step(void)
{
    for (int i = 0; i < 1000; i++) sink = sink * 0.5 + 1;
}

APART void refine(double limit) { step(), converged = now() > limit; }

APART void computing(void) { while (!done) step(); }

APART int is_ready(void)
{
    pthread_mutex_lock(&mutex);
    int seen = ready;
    pthread_mutex_unlock(&mutex);
    return seen;
}

APART void steps(int count) { while (count--) step(); }

APART void asking(void) { for (int i = 0; i < 100000 && !is_ready(); i++) steps(100); }

APART void working(void) { while (!done) steps(1500), usleep(1000); }

APART void reading_a_clock(void)
{
    for (double limit = now() + 60; !done && now() < limit;) {}
}

APART void locked(void)
{
    for (int seen = 0; !seen;) {
        usleep(5000);
        pthread_mutex_lock(&mutex);
        seen = ready;
        pthread_mutex_unlock(&mutex);
    }
}

APART void condition(void)
{
    pthread_mutex_lock(&mutex);
    while (!ready) pthread_cond_timedwait(&never, &mutex, soon());
    pthread_mutex_unlock(&mutex);
}

APART void semaphore(void) { while (!done) sem_timedwait(&nothing, soon()); }

APART void counted(void)
{
    for (int i = 0; i < 39; i++) usleep(5000);
}

APART void timed(void)
{
    for (double limit = now() + 0.2; now() < limit;) step();
}

APART void converging(void)
{
    for (double limit = now() + 0.2; !converged;) refine(limit);
}

int main(int count, char **words)
{
    pthread_t thread;
    sem_init(&nothing, 0, 0);
    pthread_create(&thread, NULL, run, NULL);
#define WAY(name) if (!strcmp(words[count - 1], #name)) name();
    WAY(computing) WAY(reading_a_clock) WAY(locked) WAY(condition) WAY(semaphore)
    WAY(asking) WAY(working) WAY(counted) WAY(timed) WAY(converging)
    consume();
    pthread_join(thread, NULL);
}
