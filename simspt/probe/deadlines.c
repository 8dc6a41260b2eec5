/* Recording for how long each timed wait was asked, and what the program knew of the time. */
#include "deadlines.h"

#include <errno.h>
#include <string.h>
#include <sys/timerfd.h>

#include "frames.h"
#include "python.h"
#include "threads.h"

enum { JUST_READ_NS = 200000, TIMER_FILES = 1024, READS_A_RECORD = 5 };

static const uint64_t EARLIEST_DATE = UINT64_C(1) << 59; /* No host has been up for so long. */

THREAD_LOCAL struct clock_reads simspt_reads;

static THREAD_LOCAL struct {
    uint64_t poll_since, poll_until; /* The last that could block, until a timer accounts for it. */
    bool has_loop_timers;
} own;

static struct timer_file { uint64_t due, interval; } timer_files[TIMER_FILES];

static bool is_recording(void) { return simspt_self.buffer && !simspt_cpu_clock; }

static uint64_t as_monotonic(uint64_t time, clockid_t clock)
{
    return clock == CLOCK_MONOTONIC ? time : time - simspt_read_clock(clock) + simspt_now();
}

static void note_reads(void)
{
    unsigned end = simspt_reads.count, next = end > KEPT_READS ? end - KEPT_READS : 0;
    while (next < end) {
        struct record reads = {RECORD_CLOCK_READS};
        for (int word = 0; word < READS_A_RECORD && next < end; word++, next++) {
            struct clock_read read = simspt_reads.kept[next % KEPT_READS];
            reads.word[word] = as_monotonic(read.time, read.clock);
        }
        simspt_note(&reads);
    }
    simspt_reads.count = 0;
}

static void note_set(enum timer_kind kind, uint64_t key, uintptr_t caller, uint64_t time,
                     uint64_t length, uint64_t series)
{
    note_reads();
    struct record set = {RECORD_TIMER_SET, kind, .word = {key, caller, time, length, series}};
    simspt_note(&set);
}

/* Failed polls that are merged lose their times, so the next is merged with none before it. */
static void note_due(uint64_t key, uint64_t since, uint64_t until, uint64_t ticks)
{
    if (simspt_self.watches_core) simspt_look_at_core(since, simspt_now());
    simspt_note(&(struct record){RECORD_TIMER_DUE, .word = {key, since, until, ticks}});
    simspt_self.poll_sites = 0;
}

/* A length that follows from no reading of the clock is fixed. In Python, lines tell series. */
static void note_wait(enum timer_kind kind, uint64_t since, uint64_t time, uint64_t length,
                      uintptr_t return_address)
{
    if (kind < TIMER_ABSOLUTE && (!simspt_reads.count || (int64_t)length <= 0)) return;
    uint64_t now = simspt_now();
    simspt_self.depth++;
    uintptr_t caller = simspt_python_function(), line = 0;
    if (caller) {
        struct readable known = {0};
        uintptr_t frame = simspt_python_frame(&known);
        line = simspt_next_python_frame(&frame, &known, &(bool){false});
    } else {
        caller = simspt_as_recorded(simspt_find_caller(return_address));
    }
    note_set(kind, (uintptr_t)&own, caller, time, length, line);
    note_due((uintptr_t)&own, since, now, 1);
    simspt_self.depth--;
}

static void note_timeout(enum timer_kind kind, uint64_t since, uint64_t length,
                         uintptr_t return_address)
{
    if (simspt_self.depth || !is_recording()) return;
    int saved_errno = errno;
    if (simspt_python_function()) simspt_forget_clock_read();
    note_wait(kind, since, since, length, return_address);
    errno = saved_errno;
}

void simspt_note_timeout(uint64_t since, uint64_t length, uintptr_t return_address)
{
    note_timeout(TIMER_RELATIVE, since, length, return_address);
}

/* Python is given a length, and adds it to the time. So does much other code. */
static void note_deadline(uint64_t since, clockid_t clock, uint64_t due, uintptr_t return_address)
{
    struct clock_read last = simspt_reads.last;
    bool in_python = simspt_python_function();
    if (in_python) simspt_forget_clock_read();
    uint64_t time = last.clock == clock ? as_monotonic(last.time, clock) : 0;
    enum timer_kind kind = in_python ? TIMER_RELATIVE : TIMER_ABSOLUTE;
    if (time && (in_python || since - time < JUST_READ_NS))
        note_wait(kind, since, time, due - last.time, return_address);
    else
        note_wait(kind, since, since, as_monotonic(due, clock) - since, return_address);
}

void simspt_note_deadline(uint64_t since, clockid_t clock, const struct timespec *until,
                          uintptr_t return_address)
{
    if (simspt_self.depth || !is_recording() || clock == CLOCK_PROCESS_CPUTIME_ID || clock < 0)
        return;
    int saved_errno = errno;
    note_deadline(since, clock, simspt_nanoseconds(until), return_address);
    errno = saved_errno;
}

void simspt_note_timed_wait(uint64_t since, const struct timespec *until, int depth,
                            uintptr_t return_address)
{
    if (!is_recording()) return;
    int saved_errno = errno;
    simspt_self.depth++;
    enum module_role role = simspt_role_of_caller(return_address);
    simspt_self.depth--;
    bool in_python = role == MODULE_INTERPRETER;
    if (in_python) simspt_forget_clock_read(); /* For a lock, it asks the time twice. */
    uint64_t due = simspt_nanoseconds(until);
    clockid_t clock = due < EARLIEST_DATE ? CLOCK_MONOTONIC : CLOCK_REALTIME;
    if (in_python || (!depth && (role == MODULE_PROGRAM || role == MODULE_RUNTIME)))
        note_deadline(since, clock, due, return_address);
    errno = saved_errno;
}

void simspt_note_poll(uint64_t since, int64_t timeout, bool timed_out, uintptr_t return_address)
{
    own.poll_since = since;
    own.poll_until = simspt_now();
    if (own.has_loop_timers) simspt_self.poll_sites = 0;
    else if (timed_out && timeout > 0)
        note_timeout(TIMER_OF_POLL, since, (uint64_t)timeout, return_address);
}

/* The thread waited for it in its last poll, if it came due during that. */
static void note_timer_due(uint64_t key, uint64_t due, uint64_t since, uint64_t ticks)
{
    uint64_t until = simspt_now();
    if (own.poll_since < due && due <= own.poll_until) {
        since = own.poll_since, until = own.poll_until;
        own.poll_until = 0;
    }
    simspt_self.depth++;
    note_due(key, since < until ? since : until, until, ticks);
    simspt_self.depth--;
}

void simspt_set_loop_timer(uintptr_t timer, uint64_t due, uintptr_t task, uintptr_t caller)
{
    if (simspt_self.depth || !is_recording()) return;
    int saved_errno = errno;
    struct clock_read last = simspt_reads.last;
    uint64_t time = simspt_now();
    if (last.clock == CLOCK_MONOTONIC && time - last.time < JUST_READ_NS)
        time = last.time, simspt_forget_clock_read();
    own.has_loop_timers = true;
    simspt_self.depth++;
    note_set(TIMER_OF_LOOP, timer, caller, time, due - time, task);
    simspt_self.depth--;
    errno = saved_errno;
}

void simspt_fire_loop_timer(uintptr_t timer, uint64_t due)
{
    int saved_errno = errno;
    if (!simspt_self.depth && is_recording()) note_timer_due(timer, due, UINT64_MAX, 1);
    errno = saved_errno;
}

void simspt_leave_loop_timers(void) { own.has_loop_timers = false; }

bool simspt_is_timer_file(int file)
{
    return 0 <= file && file < TIMER_FILES && timer_files[file].due && !simspt_self.depth;
}

void simspt_forget_timer_file(int file)
{
    if (0 <= file && file < TIMER_FILES && timer_files[file].due) timer_files[file].due = 0;
}

void simspt_note_ticks(int file, uint64_t since, const void *ticks)
{
    struct timer_file *timer = &timer_files[file];
    uint64_t count;
    memcpy(&count, ticks, sizeof count);
    int saved_errno = errno;
    if (is_recording()) note_timer_due((uint64_t)file, timer->due, since, count);
    timer->due += count * timer->interval;
    errno = saved_errno;
}

/* Its clock is not known here, so the kernel is asked how long the timer has to go. */
EXPORT int timerfd_settime(int file, int flags, const struct itimerspec *value,
                           struct itimerspec *before)
{
    static __typeof__(timerfd_settime) *next;
    if (!next) next = simspt_find_next("timerfd_settime");
    int failed = next(file, flags, value, before), saved_errno = errno;
    if (failed || file >= TIMER_FILES || simspt_self.depth || !is_recording()) return failed;
    struct itimerspec set = {0};
    uint64_t now = simspt_now(); /* First, so that no tick comes before it seems due. */
    timerfd_gettime(file, &set);
    uint64_t length = simspt_nanoseconds(&set.it_value);
    uint64_t interval = simspt_nanoseconds(&set.it_interval);
    timer_files[file] = (struct timer_file){now + length, interval};
    simspt_self.depth++;
    uintptr_t caller = simspt_python_function();
    if (!caller) caller = simspt_as_recorded(simspt_find_caller(RETURN_ADDRESS));
    if (!(flags & TFD_TIMER_ABSTIME) && !interval && length)
        length = simspt_nanoseconds(&value->it_value);
    enum timer_kind kind = interval ? TIMER_PERIODIC : TIMER_OF_LOOP;
    note_set(kind, (uint64_t)file, caller, now, length, interval);
    simspt_self.depth--;
    errno = saved_errno;
    return failed;
}
