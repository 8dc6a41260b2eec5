/* Counting how often the program reads a clock. A loop that runs until a set time is not a spin
 * on memory, and a sample does not lengthen it. */
#include "deadlines.h"

#include <sys/syscall.h>
#include <sys/time.h>
#include <unistd.h>

static int (*next_clock_gettime)(clockid_t, struct timespec *);
static int (*next_gettimeofday)(void *, void *);
static clock_t (*next_clock)(void);
static time_t (*next_time)(time_t *);

/* Early, as a search is not safe in a signal handler. */
__attribute__((constructor)) static void find_clocks(void)
{
    next_clock_gettime = simspt_find_next("clock_gettime");
    next_gettimeofday = simspt_find_next("gettimeofday");
    next_clock = simspt_find_next("clock");
    next_time = simspt_find_next("time");
}

static void count_read(void) { simspt_self.clock_reads += !simspt_self.depth; }

/* The linker puts these around the probe's own code. */
extern const char __ehdr_start[] __attribute__((visibility("hidden")));
extern const char __etext[] __attribute__((visibility("hidden")));

static void keep_read(clockid_t clock, uint64_t time, uintptr_t caller)
{
    if ((uintptr_t)__ehdr_start <= caller && caller < (uintptr_t)__etext) return;
    simspt_reads.last = (struct clock_read){time, clock};
    if (simspt_self.depth) return;
    simspt_reads.kept[simspt_reads.count++ % KEPT_READS] = simspt_reads.last;
}

/* An allocator may ask the time as it starts, and a search may allocate. */
EXPORT int clock_gettime(clockid_t which, struct timespec *now)
{
    count_read();
    bool is_cpu = which < 0 || which == CLOCK_THREAD_CPUTIME_ID
        || which == CLOCK_PROCESS_CPUTIME_ID;
    if (is_cpu) simspt_self.reads_cpu_clock |= !simspt_self.depth;
    if (!next_clock_gettime) return (int)syscall(SYS_clock_gettime, which, now);
    int failed = next_clock_gettime(which, now);
    if (!failed && !is_cpu) keep_read(which, simspt_nanoseconds(now), RETURN_ADDRESS);
    return failed;
}

/* Its prototype differs between releases of the C library. */
EXPORT int counted_gettimeofday(void *now, void *zone) __asm__("gettimeofday");
int counted_gettimeofday(void *now, void *zone)
{
    count_read();
    if (!next_gettimeofday) return (int)syscall(SYS_gettimeofday, now, zone);
    int failed = next_gettimeofday(now, zone);
    const struct timeval *time = now;
    if (failed || !time) return failed;
    uint64_t microseconds = (uint64_t)time->tv_sec * 1000000 + (uint64_t)time->tv_usec;
    keep_read(CLOCK_REALTIME, microseconds * 1000, RETURN_ADDRESS);
    return failed;
}

EXPORT clock_t clock(void)
{
    count_read();
    simspt_self.reads_cpu_clock |= !simspt_self.depth;
    if (!next_clock) find_clocks();
    return next_clock();
}

EXPORT time_t time(time_t *now)
{
    count_read();
    if (!next_time) find_clocks();
    return next_time(now);
}
