/* The processor's counts of instructions and cycles, where the host offers them.
 *
 * A reading costs more than a short burst does. So a count runs only from a sample, or from the
 * start of the burst after one, to the next sample or the end of that burst. The two counters are a
 * group, which the kernel runs together or not at all, and it says for how long they ran. */
#include "usage.h"

#include <errno.h>
#include <linux/perf_event.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { INSTRUCTIONS, CYCLES, COUNTERS };

struct reading { uint64_t members, running, value[COUNTERS]; };

THREAD_LOCAL enum counting simspt_counting;

static THREAD_LOCAL struct {
    bool is_open;
    int file[COUNTERS];
    uint64_t id[COUNTERS], since;
    struct reading first;
} group;

static bool are_absent;

/* The program may have closed a descriptor, and its number may now be a file's. */
static bool is_ours(int counter)
{
    uint64_t id = 0;
    return !ioctl(group.file[counter], PERF_EVENT_IOC_ID, &id) && id == group.id[counter];
}

static bool open_counter(int counter, uint32_t type, uint64_t config)
{
    struct perf_event_attr event = {
        .size = sizeof event, .type = type, .config = config, .exclude_kernel = 1, .exclude_hv = 1,
        .read_format = PERF_FORMAT_GROUP | PERF_FORMAT_TOTAL_TIME_RUNNING, .disabled = !counter,
    };
    int leader = counter ? group.file[0] : -1;
    int file = (int)syscall(SYS_perf_event_open, &event, 0, -1, leader, PERF_FLAG_FD_CLOEXEC);
    if (file < 0) return false;
    group.file[counter] = simspt_set_aside(file);
    ioctl(group.file[counter], PERF_EVENT_IOC_ID, &group.id[counter]);
    return true;
}

/* A program with many threads needs its descriptors, and one that reads counters needs those. */
static bool is_in_the_way(int file)
{
    struct rlimit limit;
    if (!getrlimit(RLIMIT_NOFILE, &limit) && (rlim_t)file > limit.rlim_cur / 4) return true;
    return !simspt_self.number
        && (simspt_program_imports("PAPI_") || simspt_program_imports("likwid_"));
}

/* SIMSPT_SOFTWARE_COUNTERS counts page faults for instructions, and nanoseconds for cycles. It
 * lets tests take this path on a host that has no counters. */
void simspt_open_counters(void)
{
    if (__atomic_load_n(&are_absent, __ATOMIC_RELAXED) || getenv("SIMSPT_NO_PERF")) return;
    bool stands_in = getenv("SIMSPT_SOFTWARE_COUNTERS");
    uint32_t type = stands_in ? PERF_TYPE_SOFTWARE : PERF_TYPE_HARDWARE;
    uint64_t instructions = stands_in ? PERF_COUNT_SW_PAGE_FAULTS : PERF_COUNT_HW_INSTRUCTIONS;
    uint64_t cycles = stands_in ? PERF_COUNT_SW_TASK_CLOCK : PERF_COUNT_HW_CPU_CYCLES;
    if (open_counter(INSTRUCTIONS, type, instructions)) {
        group.is_open = !is_in_the_way(group.file[0]) && open_counter(CYCLES, type, cycles);
        if (group.is_open) ioctl(group.file[0], PERF_EVENT_IOC_ENABLE, 0);
        else close(group.file[INSTRUCTIONS]);
    }
    if (!group.is_open) __atomic_store_n(&are_absent, true, __ATOMIC_RELAXED);
    simspt_count_next_burst();
}

void simspt_close_counters(void)
{
    for (int counter = 0; group.is_open && counter < COUNTERS; counter++)
        if (is_ours(counter)) close(group.file[counter]);
    group.is_open = false;
    simspt_counting = NOT_COUNTING;
}

static bool read_group(struct reading *reading)
{
    int saved_errno = errno;
    bool is_read = is_ours(0)
        && syscall(SYS_read, group.file[0], reading, sizeof *reading) == sizeof *reading;
    errno = saved_errno;
    return is_read;
}

void simspt_count_next_burst(void)
{
    if (group.is_open && simspt_counting == NOT_COUNTING) simspt_counting = WILL_COUNT;
}

void simspt_begin_count(void)
{
    if (!group.is_open) return;
    simspt_counting = read_group(&group.first) ? COUNTING : NOT_COUNTING;
    group.since = simspt_now();
}

void simspt_end_count(uint64_t now)
{
    struct reading last, first = group.first;
    if (simspt_counting != COUNTING) return;
    simspt_counting = NOT_COUNTING;
    if (!read_group(&last)) return;
    uint64_t instructions = last.value[INSTRUCTIONS] - first.value[INSTRUCTIONS];
    uint64_t cycles = last.value[CYCLES] - first.value[CYCLES], ran = last.running - first.running;
    struct record counts = {RECORD_COUNTS, .word = {group.since, now, ran, instructions, cycles}};
    simspt_note(&counts);
}
