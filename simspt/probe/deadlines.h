/* Waits that a clock ends, and the readings of the clock that they may follow from.
 * capture/deadlines/timers.py reads what this writes: change the two together. */
#pragma once
#include "probe.h"

enum deadline_record {
    RECORD_TIMER_SET = 90, /* key, caller, when, for how long, series; kind: a timer_kind */
    RECORD_TIMER_DUE = 91, /* its key, the wait's beginning and end, and how many ticks came */
    RECORD_CLOCK_READS = 92, /* up to five times */
};

enum timer_kind {
    TIMER_RELATIVE,
    TIMER_OF_POLL, /* Its length may have been rounded to milliseconds. */
    TIMER_ABSOLUTE,
    TIMER_OF_LOOP,  /* The thread goes on after it has set one. The series is its task. */
    TIMER_PERIODIC, /* Likewise. In place of a series, it has its interval. */
};

enum { KEPT_READS = 32 };

struct clock_read { uint64_t time; clockid_t clock; };

extern THREAD_LOCAL struct clock_reads {
    struct clock_read kept[KEPT_READS]; /* Those outside calls. */
    struct clock_read last;
    unsigned count; /* Since some were last written. */
} simspt_reads;

static inline uint64_t simspt_nanoseconds(const struct timespec *time)
{
    return (uint64_t)time->tv_sec * 1000000000 + (uint64_t)time->tv_nsec;
}

/* The last was not the program's own. */
static inline void simspt_forget_clock_read(void)
{
    simspt_reads.count -= simspt_reads.count && !simspt_self.depth;
}

/* deadlines.c. All keep errno. A wait began `since`, and has just run its full time. */
void simspt_note_timeout(uint64_t since, uint64_t length, uintptr_t return_address);
void simspt_note_deadline(uint64_t since, clockid_t clock, const struct timespec *until,
                          uintptr_t return_address);
/* At a lock, a condition or a futex. `depth` is the thread's, before the wrapper. */
void simspt_note_timed_wait(uint64_t since, const struct timespec *until, int depth,
                            uintptr_t return_address);
void simspt_note_poll(uint64_t since, int64_t timeout, bool timed_out, uintptr_t return_address);
void simspt_set_loop_timer(uintptr_t timer, uint64_t due, uintptr_t task, uintptr_t caller);
void simspt_fire_loop_timer(uintptr_t timer, uint64_t due);
void simspt_leave_loop_timers(void);
bool simspt_is_timer_file(int file);
void simspt_note_ticks(int file, uint64_t since, const void *ticks);
void simspt_forget_timer_file(int file);
