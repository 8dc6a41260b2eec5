/* Counting how often the program reads a clock. A loop that runs until a set time is not a spin
 * on memory, and a sample does not lengthen it. */
#include "probe.h"

#include <sys/syscall.h>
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

/* An allocator may ask the time as it starts, and a search may allocate. */
EXPORT int clock_gettime(clockid_t which, struct timespec *now)
{
    count_read();
    if (which < 0 || which == CLOCK_THREAD_CPUTIME_ID || which == CLOCK_PROCESS_CPUTIME_ID)
        simspt_self.reads_cpu_clock |= !simspt_self.depth;
    if (!next_clock_gettime) return (int)syscall(SYS_clock_gettime, which, now);
    return next_clock_gettime(which, now);
}

/* Its prototype differs between releases of the C library. */
EXPORT int counted_gettimeofday(void *now, void *zone) __asm__("gettimeofday");
int counted_gettimeofday(void *now, void *zone)
{
    count_read();
    if (!next_gettimeofday) return (int)syscall(SYS_gettimeofday, now, zone);
    return next_gettimeofday(now, zone);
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
