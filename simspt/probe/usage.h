/* What a thread uses besides its own code's time: the kernel, and the processor's counters.
 * capture/system_time.py and capture/counters.py read what this writes. */
#pragma once
#include "probe.h"

enum usage_record {
    RECORD_MISSED = 66, /* the time, how long in the kernel, page faults, and system time so far */
    RECORD_COUNTS = 67, /* from, until, how long it was counted, instructions, cycles */
    RECORD_KERNEL_SAMPLE = 68, /* as a sample */
};

/* kernel.c. All but the first and the last are safe in a signal handler. */
extern THREAD_LOCAL uint64_t simspt_sample_due; /* A thread that runs beyond it has missed one. */
void simspt_watch_kernel(void);
bool simspt_are_ticks_harmless(void);
void simspt_expect_sample(uint64_t gap, long switches);
void simspt_count_missed(uint64_t now, bool is_work);
void simspt_settle_missed(uint64_t now, uint64_t late, bool is_work); /* The sample has come. */
uint64_t simspt_take_missed(void); /* The work in the kernel since this was last asked. */
enum sample_kind simspt_kind_of_tick(const void *signal_context);
void simspt_log_faults(void);

/* counters.c. All but the first are safe in a signal handler. */
enum counting { NOT_COUNTING, WILL_COUNT, COUNTING };
extern THREAD_LOCAL enum counting simspt_counting;
void simspt_open_counters(void);
void simspt_close_counters(void);
void simspt_begin_count(void);
void simspt_end_count(uint64_t now);
void simspt_count_next_burst(void);

static inline void simspt_end_usage(uint64_t now)
{
    if (now > simspt_sample_due) simspt_count_missed(now, true);
    if (simspt_counting == COUNTING) simspt_end_count(now);
}

/* As a call or a sleep ends. Returns the time after that. */
static inline uint64_t simspt_begin_usage(uint64_t now)
{
    if (now <= simspt_sample_due && simspt_counting != WILL_COUNT) return now;
    if (now > simspt_sample_due) simspt_count_missed(now, false);
    if (simspt_counting == WILL_COUNT) simspt_begin_count();
    return simspt_now();
}
