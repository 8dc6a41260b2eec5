/* Pools that make no calls, and fixed partitions that look like them. It prints its own time.
 *
 * silent_pools HOW ITEMS TURNS LONG SCALE OTHER_SCALE. Item 0 is as long as LONG others, times
 * SCALE, and the others take OTHER_SCALE times TURNS. */
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <sched.h>
#include <string>
#include <thread>
#ifdef WITH_TBB
#include <tbb/global_control.h>
#include <tbb/parallel_for.h>
#include <tbb/task_arena.h>
#endif

#define APART extern "C" __attribute__((noinline))
#define WORK(name, factor)                                   \
    APART void name(long count)                              \
    {                                                        \
        double x = sink;                                     \
        for (long i = 0; i < count; i++) x = x * factor + 1; \
        sink = x;                                            \
    }

static thread_local volatile double sink;
WORK(large, 0.5)
WORK(small, 0.6)
WORK(serial, 0.7)

static long items, large_turns, small_turns, total;
static std::atomic<long> next, sum, arrived;
static std::atomic<double> real_sum;
static std::mutex mutex;

APART void item(long i) { i ? small(small_turns) : large(large_turns); }
APART long fetch() { return next++; }

APART void pool_adding(int)
{
    for (long i; (i = next++) < items;) item(i);
}

APART void pool_calling(int)
{
    for (long i = fetch(); i < items; i = fetch()) item(i);
}

APART void pool_swapping(int)
{
    for (long i = next; i < items;)
        if (next.compare_exchange_weak(i, i + 1)) item(i);
}

APART void pool_locking(int)
{
    for (long i; (i = next++) < items; mutex.lock(), total += i, mutex.unlock()) item(i);
}

APART void fixed_summing(int self)
{
    for (long i = self; i < items; i += 2) item(i), total += 0 * sum.fetch_add(i);
}

APART void fixed_swapping(int self)
{
    for (long i = self; i < items; i += 2) {
        item(i);
        for (double old = real_sum; !real_sum.compare_exchange_weak(old, old + 1);) {}
    }
}

APART void fixed_counting(int self)
{
    for (long i = self; i < items; i += 2)
        if (item(i), ++arrived % 16 == 0) small(1);
}

/* The scheduler may leave two new threads on one core for the whole of a short run. */
static void take_core(int number)
{
    static cpu_set_t allowed;
    static int unused = sched_getaffinity(0, sizeof allowed, &allowed);
    cpu_set_t chosen = {};
    for (int core = unused; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && !number--) CPU_SET(core, &chosen);
    sched_setaffinity(0, sizeof chosen, &chosen);
}

static void run(const std::string &how)
{
#ifdef WITH_TBB
    auto body = [](long i) {
        static thread_local int bound = (take_core(tbb::this_task_arena::current_thread_index()), 0);
        item(i + bound);
    };
    tbb::global_control two(tbb::global_control::max_allowed_parallelism, 2);
    if (how == "stealing") tbb::parallel_for(0L, items, body, tbb::simple_partitioner());
    if (how == "ranges") tbb::parallel_for(0L, items, body);
    if (how == "static") tbb::parallel_for(0L, items, body, tbb::static_partitioner());
#else
    auto worker = how == "adding" ? pool_adding : how == "calling" ? pool_calling
        : how == "swapping" ? pool_swapping : how == "locking" ? pool_locking
        : how == "summing" ? fixed_summing : how == "counting" ? fixed_counting : fixed_swapping;
    std::thread second([=] { take_core(1), worker(1); });
    take_core(0), worker(0);
    second.join();
#endif
}

int main(int, char **words)
{
    double turns = atof(words[3]);
    items = atol(words[2]);
    large_turns = long(turns * atof(words[4]) * atof(words[5]));
    small_turns = long(turns * atof(words[6]));
    auto began = std::chrono::steady_clock::now();
    serial(long(turns) * items / 20);
    run(words[1]);
    serial(long(turns) * items / 20);
    printf("%f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count());
}
