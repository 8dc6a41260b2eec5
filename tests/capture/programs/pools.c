/* Two workers, one long job and then twelve short ones. Work is sleep. The argument names how they
 * are handed out; under "sum" and "barrier", each worker has its own. */
#include <pthread.h>
#include <semaphore.h>
#include <simspt.h>
#include <stdbool.h>
#include <string.h>
#include <unistd.h>

#define APART static __attribute__((noipa, optimize("no-optimize-sibling-calls")))

enum { WORKERS = 2, JOBS = 13 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t filled = PTHREAD_COND_INITIALIZER, emptied = PTHREAD_COND_INITIALIZER;
static sem_t ready;
static int made, taken, finished;
static bool closed;

static void work(const char *name, int ms)
{
    simspt_begin(name);
    usleep(1000 * ms);
    simspt_end(name);
}

/* All lock at one call, as C++ does without optimisation, or pigz. */
APART void possess(void)
{
    pthread_mutex_lock(&mutex);
}

static void run(int job) { job % JOBS ? work("short", 2) : work("long", 60); }

static void *count(void *unused)
{
    for (;;) {
        pthread_mutex_lock(&mutex);
        int job = taken++;
        pthread_mutex_unlock(&mutex);
        if (job >= JOBS) return unused;
        run(job);
    }
}

APART void doze(void) { usleep(15000); }
APART void rest(void) { usleep(200000); }

static void *fetch(void *unused)
{
    for (int job; (job = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED)) < JOBS;)
        job ? doze() : rest();
    return unused;
}

static void *draw(void *unused)
{
    for (;;) {
        sem_wait(&ready);
        int job = __atomic_fetch_add(&taken, 1, __ATOMIC_RELAXED);
        if (job >= JOBS) return unused;
        run(job);
    }
}

static void *consume(void *unused)
{
    for (;;) {
        pthread_mutex_lock(&mutex);
        while (taken == made && !closed) pthread_cond_wait(&filled, &mutex);
        int job = taken < made ? taken++ : -1;
        pthread_mutex_unlock(&mutex);
        if (job < 0) return unused;
        run(job);
        pthread_mutex_lock(&mutex);
        if (++finished == made) pthread_cond_signal(&emptied);
        pthread_mutex_unlock(&mutex);
    }
}

static void *consume_wrapped(void *unused)
{
    for (;;) {
        possess();
        while (taken == made) pthread_cond_wait(&filled, &mutex);
        int job = taken++;
        pthread_mutex_unlock(&mutex);
        if (job >= JOBS) return unused;
        run(job);
    }
}

static void *consume_holding(void *unused)
{
    pthread_mutex_lock(&mutex);
    for (;;) {
        while (taken == made && !closed) pthread_cond_wait(&filled, &mutex);
        if (taken == made) break;
        int job = taken++;
        pthread_mutex_unlock(&mutex);
        run(job);
        pthread_mutex_lock(&mutex);
        if (++finished == made) pthread_cond_signal(&emptied);
    }
    pthread_mutex_unlock(&mutex);
    return unused;
}

static void *sum(void *is_first)
{
    for (int job = 1; job < JOBS; job++) {
        work(is_first ? "long" : "short", 2);
        pthread_mutex_lock(&mutex);
        taken++;
        pthread_mutex_unlock(&mutex);
    }
    return NULL;
}

static void *meet(void *is_first)
{
    for (int round = 1; round <= JOBS; round++) {
        pthread_mutex_lock(&mutex);
        if (++taken == WORKERS * round) pthread_cond_broadcast(&filled);
        while (taken < WORKERS * round) pthread_cond_wait(&filled, &mutex);
        pthread_mutex_unlock(&mutex);
        if (round < JOBS) work(is_first ? "long" : "short", is_first ? 3 : 2);
    }
    return NULL;
}

static void produce(int batches, bool closes)
{
    for (int batch = 0; batch < batches; batch++) {
        work("prepare", 5);
        for (int job = 0; job < JOBS; job++) {
            pthread_mutex_lock(&mutex);
            made++;
            pthread_cond_signal(&filled);
            pthread_mutex_unlock(&mutex);
        }
        pthread_mutex_lock(&mutex);
        while (finished < made) pthread_cond_wait(&emptied, &mutex);
        pthread_mutex_unlock(&mutex);
    }
    if (!closes) return;
    pthread_mutex_lock(&mutex);
    closed = true;
    pthread_cond_broadcast(&filled);
    pthread_mutex_unlock(&mutex);
}

int main(int argc, char **argv)
{
    const struct { const char *name; void *(*routine)(void *); } ways[] = {
        {"counter", count}, {"semaphore", draw}, {"condition", consume}, {"daemon", consume},
        {"holding", consume_holding}, {"wrapped", consume_wrapped}, {"atomic", fetch},
        {"sum", sum}, {"barrier", meet},
    }, *way = ways;
    while (strcmp(way->name, argv[1])) way++;
    pthread_t workers[WORKERS];
    bool joins = strcmp(way->name, "daemon");
    sem_init(&ready, 0, 0);
    for (long w = 0; w < WORKERS; w++) pthread_create(&workers[w], NULL, way->routine, (void *)w);
    if (way->routine == consume || way->routine == consume_holding) produce(2, joins);
    for (int job = 0; way->routine == draw && job < JOBS + WORKERS; job++) sem_post(&ready);
    for (int job = 0; way->routine == consume_wrapped && job < JOBS + WORKERS; job++) {
        work("prepare", 1);
        possess();
        made++;
        pthread_cond_signal(&filled);
        pthread_mutex_unlock(&mutex);
    }
    for (int w = 0; joins && w < WORKERS; w++) pthread_join(workers[w], NULL);
}
