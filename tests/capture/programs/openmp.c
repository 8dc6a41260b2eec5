/* OpenMP's constructs, chosen by name. */
#include <omp.h>
#include <simspt.h>
#include <stdio.h>
#include <unistd.h>

static void work(const char *name, int ms)
{
    simspt_begin(name);
    usleep(1000 * ms);
    simspt_end(name);
}

static void phases(void)
{
    simspt_begin("solve");
    for (int step = 0; step < 3; step++) {
#pragma omp parallel num_threads(3)
        {
            work("before", 4);
#pragma omp barrier
#pragma omp critical
            work("inside", 1);
        }
        work("serial", 1);
    }
    simspt_end("solve");
}

static void diamond(void)
{
    int top = 0, left = 0, right = 0;
#pragma omp parallel num_threads(2)
#pragma omp single
    {
#pragma omp task depend(out : top)
        work("split", 5);
#pragma omp task depend(in : top) depend(out : left)
        work("major", 60);
#pragma omp task depend(in : top) depend(out : right)
        work("minor", 30);
#pragma omp task depend(in : left, right)
        work("merge", 5);
    }
    (void)top, (void)left, (void)right;
}

static long fibonacci(int n)
{
    long a, b;
    if (n < 2) return n;
#pragma omp task shared(a) if (n > 4)
    a = fibonacci(n - 1);
#pragma omp task shared(b) final(n < 6)
    b = fibonacci(n - 2);
#pragma omp taskwait
    return a + b;
}

static void worksharing(int n)
{
    long sum = 0, order = 0, copied = 0, parts = 0;
    long double wide = 0;
    omp_nest_lock_t lock;
    omp_init_nest_lock(&lock);
#pragma omp parallel for schedule(dynamic, 3) reduction(+ : sum) num_threads(3)
    for (int i = 0; i < 100; i++) sum += i;
#pragma omp parallel for schedule(runtime) reduction(+ : sum, wide) num_threads(2)
    for (int i = 0; i < 100; i++) sum += i, wide += i;
#pragma omp parallel sections reduction(+ : parts) num_threads(2)
    {
#pragma omp section
        parts += 1;
#pragma omp section
#pragma omp parallel num_threads(2) reduction(+ : parts)
        parts += 10;
    }
#pragma omp parallel num_threads(3) reduction(+ : copied)
    {
        int secret;
#pragma omp single copyprivate(secret)
        secret = 7;
        copied += secret;
#pragma omp for ordered schedule(static, 1)
        for (int i = 0; i < n; i++)
#pragma omp ordered
            order = order * 3 + i;
        omp_set_nest_lock(&lock);
        omp_set_nest_lock(&lock);
        sum++;
        omp_unset_nest_lock(&lock);
        omp_unset_nest_lock(&lock);
    }
    printf("%ld %Lg %ld %ld %ld\n", sum, wide, order, copied, parts);
}

static void tasking(int n)
{
    long looped = 0, grouped = 0, result = 0, chain = 1, copied = 0;
#ifdef __clang__ /* Its tasks take no array of variable length. */
    int sized[16] = {0};
#else
    int sized[n];
#endif
    _Alignas(128) struct { _Alignas(128) long value; } aligned = {5};
    for (int i = 0; i < n; i++) sized[i] = i;
#pragma omp parallel num_threads(3) reduction(task, + : grouped)
#pragma omp single
    {
        result = fibonacci(n);
#pragma omp taskloop reduction(+ : looped) grainsize(7)
        for (int i = 0; i < 100; i++) looped += i;
#pragma omp taskgroup
        for (int i = 0; i < n; i++)
#pragma omp task in_reduction(+ : grouped) firstprivate(sized, aligned)
            grouped += sized[i] * aligned.value + (long)&aligned % 128;
#pragma omp taskloop firstprivate(sized) num_tasks(3) shared(copied)
        for (int i = 0; i < n; i++)
#pragma omp atomic
            copied += sized[i];
        omp_depend_t object;
        omp_event_handle_t event;
#pragma omp depobj(object) depend(inout : chain)
#pragma omp task depend(out : chain) shared(chain) detach(event)
        chain += 2, omp_fulfill_event(event);
#pragma omp task depend(depobj : object) shared(chain)
        chain *= 5;
#pragma omp task depend(mutexinoutset : chain) shared(chain)
        chain += 1;
#pragma omp taskwait depend(in : chain)
        chain *= 2;
    }
    printf("%ld %ld %ld %ld %ld\n", result, looped, grouped, copied, chain);
}

int main(int argc, char **argv)
{
    omp_set_max_active_levels(2);
    if (!strcmp(argv[1], "phases")) phases();
    if (!strcmp(argv[1], "diamond")) diamond();
    if (!strcmp(argv[1], "constructs")) worksharing(8 + argc), tasking(8 + argc);
}
