/* Python's global lock. The interpreter keeps it as
 *
 *     struct { unsigned long interval; ...; cond; mutex; switch_cond; switch_mutex; }
 *
 * A thread locks `mutex` to take or to drop it. It signals `cond` as it drops it and `switch_cond`
 * as it has taken it. If another had asked for it, a drop also locks `switch_mutex`. */
#include "threads.h"

#include <errno.h>
#include <pthread.h>

#include "deadlines.h"
#include "python.h"
#include "python_api.h"

enum {
    BRIEF_DROP_NS = 30000, /* A waiter takes this long to wake, so the lock was not to be had. */
    BRIEF_HOLD_NS = 200000, /* Between the polls of a loop, which must stay one wait. */
    AT_ONCE_NS = 20000,
    WORDS_AFTER_INTERVAL = 4,
    MOST_LESSONS = 16,
};

const void *simspt_gil_mutex, *simspt_switch_mutex;
static const char *dropped, *taken; /* The two conditions. */
static bool is_shared;              /* Until a second thread comes, nothing is recorded. */
static int in_line;                 /* Under the lock's mutex. */
static enum { UNTAUGHT, INVITED, TAUGHT } lesson;

static THREAD_LOCAL struct {
    bool known, holds;
    bool noted_as_held;
    bool is_in_line, waits; /* The latter if that is being recorded. */
    bool was_wanted, asked_at_once, was_dropped_in_call;
    uint64_t since;       /* The last take or drop. */
    uint64_t asked;       /* Within a call: when the wait for the last take began, or 0. */
    uint64_t handed_over; /* When a drop that another thread had asked for ended. */
    uint64_t after_drop;  /* How many records there were. */
    struct visit wait;
} own;

static struct call take = {.name = "take_gil", .kind = OP_SYNC};

static bool is_recorded(void)
{
    return __atomic_load_n(&is_shared, __ATOMIC_RELAXED) && simspt_self.begun;
}

static void note(bool holds, uint64_t time, uint64_t asked)
{
    struct thread *self = &simspt_self;
    unsigned long interval_us = ((const unsigned long *)dropped)[-WORDS_AFTER_INTERVAL];
    self->depth++;
    simspt_detail(RECORD_GIL, holds, time, asked, interval_us * 1000);
    own.noted_as_held = holds;
    own.after_drop = !holds && self->buffer ? self->buffer->total : 0;
    self->depth--;
}

static bool forget_drop(void)
{
    struct buffer *buffer = simspt_self.buffer;
    simspt_self.depth++;
    bool is_last = buffer && buffer->total == own.after_drop && buffer->total > buffer->flushed;
    if (is_last) __atomic_store_n(&buffer->total, buffer->total - 1, __ATOMIC_RELEASE);
    simspt_self.depth--;
    return own.noted_as_held = is_last;
}

static void note_overdue_take(uint64_t now)
{
    if (!own.noted_as_held && now - own.since > BRIEF_HOLD_NS) note(true, own.since, 0);
}

/* A thread that asked again at once has been waiting since its drop, even if it lost its core. */
static void begin_wait(void)
{
    if (simspt_self.depth) {
        if (!own.asked) own.asked = simspt_now();
    } else if ((own.waits = simspt_enter(&own.wait, &take, 0))) {
        if (own.asked_at_once && own.since > simspt_self.burst_start) own.wait.start = own.since;
    }
}

static void end_wait(uint64_t asked)
{
    note(true, own.wait.start, asked);
    simspt_leave(&own.wait, 0);
}

static int learn(void *unused)
{
    static int lessons;
    (void)unused;
    simspt_self.depth++;
    simspt_watch_python_locks();
    bool is_over = simspt_learn_python() || ++lessons == MOST_LESSONS;
    __atomic_store_n(&lesson, is_over ? TAUGHT : UNTAUGHT, __ATOMIC_RELAXED);
    simspt_self.depth--;
    return 0;
}

/* The interpreter can be asked only from within, so it is made to call back. */
static void invite(void)
{
    if (__atomic_load_n(&lesson, __ATOMIC_RELAXED) != UNTAUGHT || !py.Py_IsInitialized()) return;
    if (!py.Py_AddPendingCall(learn, NULL)) __atomic_store_n(&lesson, INVITED, __ATOMIC_RELAXED);
}

static void on_drop(void)
{
    own.holds = false;
    own.was_wanted = in_line;
    if (simspt_self.depth) own.was_dropped_in_call = true, own.asked = 0;
    if (simspt_self.depth || !is_recorded()) return;
    uint64_t now = simspt_now();
    note_overdue_take(now);
    if (own.noted_as_held) note(false, now, 0);
    own.since = now;
}

static void on_take(void)
{
    own.holds = true;
    in_line -= own.is_in_line;
    own.is_in_line = false;
    bool was_away = own.asked_at_once && simspt_now() - own.since >= BRIEF_DROP_NS;
    if (was_away && !own.waits && !simspt_self.depth && is_recorded()) begin_wait();
    if (own.waits) {
        own.waits = false;
        own.since = simspt_now();
        end_wait(0);
    } else if (!is_recorded()) {
        own.noted_as_held = true;
    } else if (!simspt_self.depth) {
        uint64_t now = simspt_now();
        bool is_brief = now - own.since < BRIEF_DROP_NS && forget_drop();
        if (!is_brief && !simspt_self.polling) note(true, now, 0);
        own.since = now;
    }
    if (simspt_on_return && !simspt_self.depth) simspt_on_return(&take, 0);
}

void simspt_after_gil_mutex(void)
{
    if (!own.holds && own.was_wanted) own.handed_over = simspt_now();
}

void simspt_before_gil_mutex(void)
{
    if (!own.known) __atomic_store_n(&is_shared, own.known = true, __ATOMIC_RELAXED);
    if (!own.holds) invite();
    own.asked_at_once = own.handed_over && simspt_now() - own.handed_over < AT_ONCE_NS;
    own.handed_over = 0;
    if (!simspt_on_call || simspt_self.depth || !is_recorded()) return;
    simspt_self.depth++; /* What slows the code under the lock must do so under the lock. */
    simspt_on_call(&take, 0);
    if (own.holds) simspt_on_return(&take, 0);
    simspt_self.depth--;
}

void simspt_before_gil_wait(const void *condition)
{
    if (condition != dropped || own.is_in_line) return;
    int saved_errno = errno;
    own.is_in_line = true;
    in_line++;
    simspt_forget_clock_read();
    if (is_recorded()) begin_wait();
    errno = saved_errno;
}

/* An interpreter's first two signals are a take and a drop, by the thread that starts it. */
static void look_for_gil(const char *condition, uintptr_t return_address)
{
    if (simspt_self.depth || !simspt_self.begun) return;
    if (simspt_role_of_caller(return_address) != MODULE_INTERPRETER) return;
    if (!taken) taken = condition;
    const char *mutex = condition + sizeof(pthread_cond_t);
    if (mutex + sizeof(pthread_mutex_t) != taken || !simspt_find_python()) return;
    dropped = condition;
    simspt_spares_samples = true;
    own.known = true;
    simspt_gil_mutex = mutex;
    simspt_switch_mutex = taken + sizeof(pthread_cond_t);
}

bool simspt_is_gil_signal(const void *condition, uintptr_t return_address)
{
    int saved_errno = errno;
    if (!dropped) look_for_gil(condition, return_address);
    bool is_gil = dropped && (condition == dropped || condition == taken);
    if (is_gil) condition == dropped ? on_drop() : on_take();
    errno = saved_errno;
    return is_gil;
}

bool simspt_enter_python(struct visit *visit, struct call *call, uintptr_t caller)
{
    if (!simspt_enter(visit, call, caller)) return false;
    if (is_recorded()) note_overdue_take(visit->start);
    own.was_dropped_in_call = false;
    own.asked = 0;
    return true;
}

/* A wait for the lock at the end of the call becomes an operation of its own. */
void simspt_leave_python(const struct visit *visit, uint64_t object)
{
    bool may_wait = (object >> ACT_SHIFT & 15) == ACT_MEET; /* In a replay, even the last. */
    bool was_dropped = (own.was_dropped_in_call || may_wait) && is_recorded();
    if (was_dropped && own.noted_as_held) note(false, visit->start, 0);
    simspt_leave(visit, object);
    if (was_dropped) own.since = simspt_self.burst_start;
    bool is_due = is_recorded() && !own.noted_as_held && !simspt_self.polling;
    if (is_due && simspt_enter(&own.wait, &take, 0)) end_wait(was_dropped ? own.asked : 0);
}

static void on_fork_in_child(void)
{
    is_shared = false;
    in_line = 0;
    own.noted_as_held = own.holds;
    own.after_drop = 0;
}

__attribute__((constructor)) static void on_load(void)
{
    pthread_atfork(NULL, NULL, on_fork_in_child);
}
