/* One long item and twelve short ones, shared out in the way that the argument names. Work is
 * sleep, so one thread runs the long item and the other all the rest. */
#include <omp.h>
#include <signal.h>
#include <simspt.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { ITEMS = 13 };

static void work(const char *name, int ms)
{
    simspt_begin(name);
    usleep(1000 * ms);
    simspt_end(name);
}

static void item(int i) { i ? work("short", 1) : work("long", 50); }

static void runtime(void)
{
#pragma omp parallel for schedule(runtime)
    for (int i = 0; i < ITEMS; i++) item(i);
}

static void nowait(void)
{
#pragma omp parallel
    {
#pragma omp for schedule(monotonic : dynamic) nowait
        for (int i = 0; i < 5; i++) item(i);
#pragma omp for schedule(monotonic : dynamic)
        for (unsigned long long i = ITEMS - 1; i >= 5; i--) item((int)i);
    }
}

static void sections(void)
{
#pragma omp parallel sections
    {
#pragma omp section
        item(0);
#pragma omp section
        for (int i = 1; i <= 6; i++) item(i);
#pragma omp section
        for (int i = 1; i <= 6; i++) item(i);
    }
}

static void tasks(void)
{
#pragma omp parallel
#pragma omp single nowait
    for (int i = 0; i < ITEMS; i++)
#pragma omp task
        item(i);
}

static void untied(void)
{
#pragma omp parallel
#pragma omp master
    for (int i = 0; i < ITEMS; i++)
#pragma omp task untied
    {
#pragma omp taskyield
        item(i);
    }
}

static void taskloop(void)
{
#pragma omp parallel
#pragma omp single
#pragma omp taskloop grainsize(1)
    for (int i = 0; i < ITEMS; i++) item(i);
}

/* Each chunk waits for a task of its own. */
static void mixed(void)
{
#pragma omp parallel for schedule(monotonic : dynamic)
    for (int i = 0; i < ITEMS; i++) {
#pragma omp task
        item(i);
#pragma omp taskwait
    }
}

static void nested(void)
{
    omp_set_max_active_levels(1);
#pragma omp parallel for schedule(monotonic : dynamic)
    for (int i = 0; i < ITEMS; i++)
#pragma omp parallel for schedule(dynamic)
        for (int j = 0; j < 3; j++)
            if (j == 1) item(i);
}

static void inner(void)
{
    omp_set_max_active_levels(2);
#pragma omp parallel sections num_threads(2)
    {
#pragma omp section
#pragma omp parallel for schedule(monotonic : dynamic) num_threads(2)
        for (int i = 0; i < ITEMS; i++) item(i);
#pragma omp section
        work("aside", 1);
    }
}

static void cancelled(void)
{
#pragma omp parallel
    {
#pragma omp for schedule(monotonic : dynamic)
        for (int i = 0; i < 100; i++) {
            item(i);
#pragma omp cancel for if (i == ITEMS - 1)
#pragma omp cancellation point for
        }
        work("later", 1);
    }
}

static void killed(void)
{
#pragma omp parallel for schedule(monotonic : dynamic)
    for (int i = 0; i < 100; i++) i < ITEMS ? item(i) : (void)raise(SIGKILL);
}

static void killed_tasks(void)
{
#pragma omp parallel
#pragma omp single
    {
        for (int i = 1; i < ITEMS; i++)
#pragma omp task
            item(i);
#pragma omp taskwait
#pragma omp task
        raise(SIGKILL);
    }
}

static void branch(int depth, int may_defer)
{
    if (!depth) return work("leaf", 1);
    for (int i = 0; i < 2; i++)
#pragma omp task if (may_defer)
        branch(depth - 1, may_defer);
#pragma omp taskwait
    work("merge", 1);
}

#define TREE(name, may_defer)                                               \
    static void name(void)                                                  \
    {                                                                       \
        _Pragma("omp parallel") _Pragma("omp single") branch(3, may_defer); \
    }

TREE(tree, 1)
TREE(undeferred, 0)

static void ordered(void)
{
#pragma omp parallel for ordered schedule(runtime)
    for (int i = 8; i > 0; i--) {
        work("before", 1);
#pragma omp ordered
        work("inside", 1);
        work("after", 1);
    }
}

static void skipping(void)
{
#pragma omp parallel for ordered schedule(static, 1)
    for (int i = 0; i < 8; i++) {
        work(i % 2 ? "odd" : "even", i % 2 ? 1 : 4);
        if (i == 100) {
#pragma omp ordered
            work("inside", 1);
        }
    }
}

static void tiny(void)
{
    long sum = 0;
#pragma omp parallel for schedule(monotonic : dynamic) reduction(+ : sum)
    for (int i = 0; i < 500000; i++) sum += i;
    printf("%ld\n", sum);
}

/* Of these, only the loops get shorter with more threads. */
static void amdahl(void)
{
    work("serial", 8);
#pragma omp parallel
    {
#pragma omp for schedule(static)
        for (int i = 0; i < 8; i++) work("static", 5);
#pragma omp single
        work("single", 8);
#pragma omp for schedule(guided)
        for (int i = 0; i < 8; i++) work("guided", 5);
#pragma omp for schedule(static)
        for (int i = 0; i < 2; i++)
#pragma omp critical
            work("locked", 4);
    }
}

static void master(void)
{
#pragma omp parallel
    {
#pragma omp master
        work("master", 20);
#pragma omp barrier
        work("each", 1);
    }
}

#define WAY(name) {#name, name}

int main(int count, char **words)
{
    static const struct { const char *name; void (*run)(void); } ways[] = {
        WAY(runtime), WAY(nowait), WAY(sections), WAY(tasks), WAY(untied), WAY(taskloop),
        WAY(mixed), WAY(nested), WAY(inner), WAY(cancelled), WAY(killed), WAY(killed_tasks),
        WAY(tree), WAY(undeferred), WAY(ordered), WAY(skipping), WAY(tiny), WAY(amdahl),
        WAY(master),
    };
    for (int word = 1; word < count; word++)
        for (size_t i = 0; i < sizeof ways / sizeof *ways; i++)
            if (!strcmp(words[word], ways[i].name)) ways[i].run();
}
