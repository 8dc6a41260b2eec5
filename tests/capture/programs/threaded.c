/* Patterns of POSIX threads, chosen by name. Work is sleep, so a busy machine changes little. */
#define _GNU_SOURCE
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <simspt.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

#define PIECE static __attribute__((noipa, optimize("no-optimize-sibling-calls")))

enum { ITEMS = 6 };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t nested = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static pthread_cond_t filled = PTHREAD_COND_INITIALIZER;
static pthread_rwlock_t table = PTHREAD_RWLOCK_INITIALIZER;
static pthread_barrier_t barrier;
static sem_t tokens;
static long count, rounds;
static volatile int flag;

static void work(const char *name, int ms)
{
    simspt_begin(name);
    usleep(1000 * ms);
    simspt_end(name);
}

PIECE void *everything(void *unused)
{
    for (int round = 0; round < 3; round++) {
        pthread_mutex_lock(&nested);
        pthread_mutex_lock(&nested);
        count++;
        pthread_mutex_unlock(&nested);
        work("inside", 1);
        pthread_mutex_unlock(&nested);
        pthread_rwlock_rdlock(&table);
        pthread_rwlock_unlock(&table);
        pthread_rwlock_wrlock(&table);
        pthread_rwlock_unlock(&table);
        pthread_barrier_wait(&barrier);
    }
    return unused;
}

/* The consumer is the slower, so it waits only for the first item. */
PIECE void *produce(void *uses_semaphore)
{
    work("prepare", 30);
    for (int item = 0; item < ITEMS; item++) {
        work("produce", 1);
        if (uses_semaphore) {
            sem_post(&tokens);
            continue;
        }
        pthread_mutex_lock(&mutex);
        count++;
        pthread_mutex_unlock(&mutex);
        pthread_cond_signal(&filled);
    }
    return NULL;
}

PIECE void take(long wanted)
{
    pthread_mutex_lock(&mutex);
    while (count < wanted) pthread_cond_wait(&filled, &mutex);
    count -= wanted;
    pthread_mutex_unlock(&mutex);
}

/* The producer is the quicker, and may be at most two items ahead. */
PIECE void *fill(void *unused)
{
    for (int item = 0; item < ITEMS; item++) {
        work("produce", 1);
        pthread_mutex_lock(&mutex);
        while (count == 2) pthread_cond_wait(&filled, &mutex);
        count++;
        pthread_cond_broadcast(&filled);
        pthread_mutex_unlock(&mutex);
    }
    return unused;
}

PIECE void drain(void)
{
    for (int item = 0; item < ITEMS; item++) {
        pthread_mutex_lock(&mutex);
        while (!count) pthread_cond_wait(&filled, &mutex);
        count--;
        pthread_cond_broadcast(&filled);
        pthread_mutex_unlock(&mutex);
        work("consume", 30);
    }
}

/* A barrier made by hand. The slow thread always comes last, and so never waits. */
PIECE void *gather(void *is_slow)
{
    work(is_slow ? "slow" : "quick", is_slow ? 60 : 1);
    pthread_mutex_lock(&mutex);
    if (++count == 2) pthread_cond_broadcast(&filled);
    while (count < 2) pthread_cond_wait(&filled, &mutex);
    pthread_mutex_unlock(&mutex);
    work(is_slow ? "after slow" : "after quick", 1);
    return NULL;
}

/* Only the last to finish signals. */
PIECE void *count_down(void *is_slow)
{
    work(is_slow ? "slow" : "quick", is_slow ? 60 : 1);
    pthread_mutex_lock(&mutex);
    if (++count == 2) pthread_cond_signal(&filled);
    pthread_mutex_unlock(&mutex);
    return NULL;
}

PIECE void *hammer(void *unused)
{
    for (long round = 0; round < rounds; round++) {
        pthread_mutex_lock(&mutex);
        count++;
        pthread_mutex_unlock(&mutex);
    }
    return unused;
}

PIECE void *meet_for_ever(void *kills)
{
    for (int round = 0;; round++) {
        pthread_mutex_lock(&mutex);
        work("inside", 1);
        if (kills && round == 10) raise(SIGKILL);
        pthread_mutex_unlock(&mutex);
        pthread_barrier_wait(&barrier);
    }
}

PIECE void *watch(void *unused)
{
    for (;; simspt_point("tick")) usleep(2000);
    return unused;
}

PIECE void *spin(void *unused)
{
    while (!flag) sched_yield(), count += count < 2000;
    return unused;
}

PIECE void *stare(void *unused)
{
    while (!flag) {}
    return unused;
}

static pthread_t start(void *(*routine)(void *), void *argument)
{
    pthread_t thread;
    if (pthread_create(&thread, NULL, routine, argument)) abort();
    return thread;
}

int main(int argc, char **argv)
{
    const char *pattern = argv[1];
    rounds = argc > 2 ? atol(argv[2]) : 0;
    pthread_barrier_init(&barrier, NULL, 2);
    sem_init(&tokens, 0, 0);
    if (!strcmp(pattern, "everything")) {
        pthread_mutex_lock(&nested); /* A gate, shut before there is any thread. */
        pthread_t one = start(everything, NULL), other = start(everything, NULL);
        work("gate", 1);
        pthread_mutex_unlock(&nested);
        pthread_join(one, NULL);
        pthread_join(other, NULL);
    } else if (!strcmp(pattern, "condition") || !strcmp(pattern, "semaphore")) {
        pthread_detach(start(produce, *pattern == 's' ? &tokens : NULL));
        for (int item = 0; item < ITEMS; item++) {
            if (*pattern == 's') sem_wait(&tokens);
            else take(1);
            work("consume", 15);
        }
    } else if (!strcmp(pattern, "countdown")) {
        pthread_detach(start(count_down, NULL));
        pthread_detach(start(count_down, &count));
        take(2);
        work("consume", 20);
    } else if (!strcmp(pattern, "bounded")) {
        pthread_detach(start(fill, NULL));
        usleep(1000 * rounds); /* After a late start, the consumer never waits. */
        drain();
    } else if (!strcmp(pattern, "gathering")) {
        pthread_t one = start(gather, NULL), other = start(gather, &count);
        pthread_join(one, NULL);
        pthread_join(other, NULL);
    } else if (!strcmp(pattern, "uncontended")) {
        pthread_join(start(hammer, NULL), NULL);
    } else if (!strcmp(pattern, "killed")) {
        start(meet_for_ever, NULL);
        meet_for_ever(&count);
    } else if (!strcmp(pattern, "watched")) {
        start(watch, NULL);
        work("solve", 100);
    } else if (!strcmp(pattern, "spinning")) {
        pthread_t spinner = start(spin, NULL);
        while (__atomic_load_n(&count, __ATOMIC_RELAXED) < 2000) usleep(100);
        flag = 1;
        pthread_join(spinner, NULL);
    } else if (!strcmp(pattern, "staring")) {
        pthread_t spinner = start(stare, NULL);
        while (clock() < CLOCKS_PER_SEC / 10) usleep(5000);
        flag = 1;
        pthread_join(spinner, NULL);
    } else if (!strcmp(pattern, "alone")) {
        hammer(NULL);
    }
    printf("%ld\n", count);
}
