/* Two threads that wait for each other on memory alone. It prints its own time.
 *
 * thread_spins HOW SHAPE STEPS TURNS SCALE. `produce` takes SCALE times its usual turns. */
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define APART __attribute__((noinline))
#define IS(word, text) (!strcmp(word, text))
#define WORK(name, factor)                                         \
    APART void name(long count)                                    \
    {                                                              \
        double x = sink;                                           \
        for (long i = 0; i < count; i++) x = x * factor + 1;       \
        sink = x;                                                  \
    }

static __thread volatile double sink;
WORK(produce, 0.5)
WORK(consume, 0.6)

static const char *how, *shape;
static long steps, turns, scaled;
static struct { _Alignas(64) atomic_long value; } flags[2], lock;
static __thread long waited;

APART void await(atomic_long *flag, long step)
{
    if (IS(how, "bare")) while (*flag < step) {}
    if (IS(how, "count")) while (*flag < step) waited++;
    if (IS(how, "yield")) while (*flag < step) sched_yield();
    if (IS(how, "sleep")) while (*flag < step) usleep(100);
    if (IS(how, "both"))
        for (long tries = 1; *flag < step; tries++)
            tries % 64 ? __builtin_ia32_pause() : (void)sched_yield();
    if (IS(how, "backoff"))
        for (int delay = 1; *flag < step; delay += delay < 32 ? delay : 0)
            for (int i = 0; i < delay; i++) __builtin_ia32_pause();
}

/* The scheduler may leave two new threads on one core for the whole of a short run. */
static void take_core(long number)
{
    cpu_set_t allowed, chosen = {0};
    sched_getaffinity(0, sizeof allowed, &allowed);
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && !number--) CPU_SET(core, &chosen);
    sched_setaffinity(0, sizeof chosen, &chosen);
}

static void *run(void *given)
{
    long self = (long)given;
    take_core(self);
    atomic_long *own = &flags[self].value, *other = &flags[!self].value;
    for (long step = 1; step <= steps; step++) {
        if (IS(shape, "relay")) {
            if (self) await(other, step), consume(turns), *own = step;
            else produce(2 * scaled), *own = step, await(other, step);
        } else if (IS(shape, "barrier")) { /* Each is the slower one in its turn. */
            if (step % 2 == self) produce(3 * scaled);
            else consume(turns);
            *own = step;
            await(other, step);
        } else if (IS(shape, "lock")) {
            consume(turns);
            while (atomic_exchange(&lock.value, 1)) {}
            produce(4 * scaled);
            lock.value = 0;
        } else { /* Work until told to stop is no wait. */
            if (self) while (*other < step) consume(100);
            else produce(scaled), *own = step;
        }
    }
    return NULL;
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

int main(int count, char **words)
{
    pthread_t second;
    how = words[1], shape = words[2], steps = atol(words[3]), turns = atol(words[4]);
    scaled = (long)((double)turns * atof(words[count - 1]));
    double began = now();
    pthread_create(&second, NULL, run, (void *)1);
    run(NULL);
    pthread_join(second, NULL);
    printf("%f\n", now() - began);
}
