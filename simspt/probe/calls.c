/* Entering and leaving a wrapped call. Everything here is on the hot path. */
#include "usage.h"

#include <string.h>

#include "paths.h"

enum {
    /* With less than this between polls, the thread only waits. Locks are retried with back-off. */
    POLL_GAP_NS = 250,
    RETRY_GAP_NS = 1000,
    NEXT_SPIN_NS = 5000, /* So much work between polls of memory means that a spin was over. */
    INTERRUPT_NS = 50000,
    NOTABLE_CALL_NS = 5000, /* Its call path is worth a record. */
    SHORT_SPIN = 16, /* In polls. A loop may well test this many requests between its chunks. */
    LONG_SPIN = 1000,
};

/* The probe's own: between two calls by the wall clock and by that of bursts, and in all for a
 * merged poll. */
static struct { uint64_t gap, between, poll; } cost;

static uint16_t calls_named;
static bool measured, parallel;

bool simspt_is_parallel(void) { return __atomic_load_n(&parallel, __ATOMIC_RELAXED); }

void simspt_set_parallel(bool is_parallel)
{
    bool was = __atomic_exchange_n(&parallel, is_parallel, __ATOMIC_RELAXED);
    if (is_parallel && !was) simspt_log("parallel");
}

static void name_call(struct call *call)
{
    uint16_t id = __atomic_add_fetch(&calls_named, 1, __ATOMIC_RELAXED);
    simspt_self.setting_up = true;
    const char *name = call->name;
    call->watches_memory = !strcmp(name, "MPI_Win_sync") || !strcmp(name, "sched_yield");
    simspt_log("call\t%d\t%s", id, name);
    __atomic_store_n(&call->id, id, __ATOMIC_RELEASE);
}

static uint64_t cpu_now(void)
{
    return simspt_cpu_clock ? simspt_read_clock(CLOCK_THREAD_CPUTIME_ID) : 0;
}

static uint64_t note_pause(uint64_t start, uint64_t cpu_work)
{
    uint64_t end = simspt_now();
    simspt_note(&(struct record){RECORD_OP, OP_PAUSE, 0, 1, .op = {0, start, end, cpu_work}});
    simspt_self.poll_sites = 0;
    return end;
}

void simspt_discount_setup(struct visit *visit)
{
    /* The pause takes the burst, which would then look like no work between two polls. */
    if (visit->start - simspt_self.burst_start > NEXT_SPIN_NS) simspt_self.polling = NULL;
    visit->start = note_pause(visit->start, visit->cpu_work);
    visit->cpu_work = 0;
    simspt_self.burst_start = visit->start;
    simspt_self.setting_up = false;
}

/* The first unwinding is slow, and the many short processes of a build would each pay for it. */
static bool has_path(const struct call *call)
{
    return call->kind == OP_MPI || (call->is_common && simspt_self.was_sampled);
}

/* The look at the CPU clock counts as the burst's, as it would be much of a brief call. */
static void end_burst_on_core(struct thread *self, struct visit *visit)
{
    simspt_look_at_core(self->burst_start, visit->start);
    bool is_long = visit->start > self->burst_start + LONG_STRETCH_NS;
    if (!is_long && (visit->start < self->stolen_due || self->polling)) return;
    simspt_look_for_stolen_time(self->burst_start, visit->start);
    visit->start = simspt_now();
}

bool simspt_enter(struct visit *visit, struct call *call, uintptr_t return_address)
{
    struct thread *self = &simspt_self;
    if (self->depth || (!self->begun && !simspt_begin_thread())) return false;
    self->depth = 1;
    visit->cpu_work = cpu_now() - self->cpu_burst_start;
    visit->start = simspt_now();
    if (self->is_gathering) simspt_end_transfers();
    if (self->watches_core) end_burst_on_core(self, visit);
    simspt_end_usage(visit->start);
    if (visit->start - self->last_sample > simspt_long_gap) simspt_account_for_gap(visit->start);
    if (!__atomic_load_n(&call->id, __ATOMIC_ACQUIRE)) name_call(call);
    if (!simspt_is_parallel() && !call->is_common) simspt_set_parallel(true);
    visit->call = call;
    self->is_in_mpi = call->kind == OP_MPI;
    visit->caller = return_address ? simspt_as_recorded(simspt_find_caller(return_address)) : 0;
    bool needs_path = return_address && has_path(call);
    visit->path = needs_path ? simspt_recall_path(return_address, false).id : 0;
    if (self->setting_up) simspt_discount_setup(visit);
    self->outcome = OP_PLAIN;
    if (simspt_on_call && return_address) simspt_on_call(call, visit->caller);
    return true;
}

static uint64_t less(uint64_t time, uint64_t part) { return time > part ? time - part : 0; }

static uint64_t least_of(uint64_t a, uint64_t b) { return a < b ? a : b; }

bool simspt_is_spinning(void)
{
    const struct thread *self = &simspt_self;
    return self->polling && self->spins >= (self->polling->watches_memory ? SHORT_SPIN : LONG_SPIN);
}

/* Whether the thread was only kept from its spin. Had it run, a long gap would hold a sample. */
static bool was_interrupted(const struct thread *self, uint64_t gap)
{
    if (self->spins < SHORT_SPIN || self->last_sample != self->burst_start) return false;
    if (gap > INTERRUPT_NS) return simspt_was_preempted();
    return self->spins >= LONG_SPIN && !self->polling->watches_memory;
}

/* 0 if the time since a failed poll was spent on nothing but polling again. */
static uint64_t work_before_poll(struct thread *self, const struct visit *visit)
{
    uint64_t idle = self->yielded + (self->lost_at < visit->start ? self->lost : 0);
    uint64_t gap = less(visit->start, self->burst_start + idle + cost.gap);
    bool is_retry = visit->call->kind == OP_SYNC && !visit->call->watches_memory;
    if (self->polling && gap < (is_retry ? RETRY_GAP_NS : POLL_GAP_NS)) return 0;
    if (self->polling && was_interrupted(self, gap)) {
        self->lost += gap;
        self->spins = SHORT_SPIN; /* A second gap so soon is work. */
        return 0;
    }
    return simspt_cpu_clock ? less(visit->cpu_work, idle + cost.between) : gap;
}

/* The probe's part of one turn. Empty calls miss the gate and the adapter, so the share of samples
 * that fell in the probe takes over as they add up. */
static uint64_t cost_in_spin(const struct thread *self, uint64_t turn)
{
    enum { WORTH_OF_EMPTY_CALLS = 8, MOST_EMPTY_CALLS = 4 };
    uint64_t sum = self->in_probe * turn + WORTH_OF_EMPTY_CALLS * cost.poll;
    uint64_t weight = self->spin_samples + WORTH_OF_EMPTY_CALLS;
    return least_of((sum + weight / 2) / weight, MOST_EMPTY_CALLS * cost.poll);
}

/* Add a failed poll to the earlier one from its site. The later records of the run move along,
 * so that the run still fills the time from its beginning until now. The work and the probe's own
 * cost go before the call. */
static bool merge_poll(struct thread *self, const struct record *poll)
{
    int site = 0;
    while (site < self->poll_sites && self->polls[site]->op.caller != poll->op.caller) site++;
    if (site == self->poll_sites || self->polls[site]->flags != poll->flags) return false;
    struct record *merged = self->polls[site];
    if (merged->count == INT32_MAX) return false;
    uint64_t elapsed = poll->op.end - self->burst_start;
    for (int later = self->poll_sites - 1; later > site; later--) {
        self->polls[later]->op.end += elapsed;
        self->polls[later]->op.start += elapsed;
    }
    merged->op.end += elapsed;
    uint64_t lost = self->lost_at <= poll->op.end ? self->lost : 0, work = poll->op.cpu_work;
    uint64_t own = work ? cost.poll : cost_in_spin(self, less(elapsed, lost + self->yielded));
    uint64_t start = merged->op.start + work + lost + own;
    merged->op.start = start < merged->op.end ? start : merged->op.end;
    merged->op.cpu_work += work;
    merged->count++;
    return true;
}

/* A loop's turns may be jobs, and a long one must not be averaged with short ones. */
static bool stands_out(const struct thread *self, uint64_t work)
{
    enum { LONG_TURN_NS = 1000000, TIMES = 4 };
    if (self->poll_sites != 1 || !work) return false;
    uint64_t mean = self->polls[0]->op.cpu_work / self->polls[0]->count;
    uint64_t longer = work > mean ? work : mean, shorter = work + mean - longer;
    return shorter && longer > LONG_TURN_NS && longer > TIMES * shorter;
}

/* Its `cpu_work` is its work by either clock. The first of a run is merged with no other, as the
 * work before a loop is not that between its polls. */
static void note_failed_poll(struct thread *self, const struct visit *visit, struct record *poll)
{
    uint64_t work = poll->op.cpu_work = work_before_poll(self, visit);
    bool is_first = !self->polling || (visit->call->watches_memory && work > NEXT_SPIN_NS);
    self->spins = work ? 0 : self->spins + 1;
    self->polling = visit->call;
    if (!is_first && stands_out(self, work)) self->poll_sites = 0;
    if (!is_first && merge_poll(self, poll)) return;
    struct record *stored = simspt_note(poll);
    if (is_first || self->poll_sites == POLL_SITES) self->poll_sites = 0;
    if (stored && !is_first) self->polls[self->poll_sites++] = stored;
}

static uint64_t flush_as_pause(uint64_t start)
{
    simspt_flush();
    simspt_scan_modules();
    simspt_begin_usage(simspt_now());
    return note_pause(start, 0);
}

/* Measuring would take a short process longer than its few calls do. */
static bool cost_matters(const struct call *call)
{
    enum { FEW_CALLS = 256 };
    static THREAD_LOCAL int made;
    return !call->is_common || ++made > FEW_CALLS;
}

void simspt_leave(const struct visit *visit, uint64_t object)
{
    struct thread *self = &simspt_self;
    if (simspt_on_return && visit->caller) simspt_on_return(visit->call, visit->caller);
    if (!__atomic_load_n(&measured, __ATOMIC_RELAXED) && cost_matters(visit->call))
        simspt_measure_own_cost();
    if (visit->call->kind == OP_INIT) simspt_scan_modules(); /* MPI has loaded its plugins. */
    enum op_flag outcome = self->outcome;
    if (outcome == OP_POLL_SUCCEEDED && self->polling && !work_before_poll(self, visit))
        outcome = OP_ENDS_SPIN;
    uint64_t end = simspt_now();
    if (self->watches_core && simspt_look_at_core(visit->start, end)) end = simspt_now();
    end = simspt_begin_usage(end);
    if (self->watches_core && end > visit->start + LONG_STRETCH_NS)
        simspt_look_for_stolen_time(visit->start, end);
    if (self->resumed_at > visit->start && self->watches_core && outcome != OP_POLL_FAILED)
        simspt_note_sample_in_call(visit->start, end);
    if (visit->call->kind == OP_MPI) object = visit->path;
    else if (visit->path && end - visit->start > NOTABLE_CALL_NS)
        simspt_note(&(struct record){RECORD_CALL_PATH, .word = {visit->path}});
    struct record op = {
        RECORD_OP, visit->call->kind, (uint16_t)(visit->call->id | outcome << OP_FLAG_SHIFT), 1,
        .op = {visit->caller, visit->start, end, visit->cpu_work, object},
    };
    if (outcome == OP_POLL_FAILED) {
        note_failed_poll(self, visit, &op);
    } else {
        simspt_note(&op);
        self->poll_sites = 0;
        self->spins = 0;
        self->polling = NULL;
    }
    if (self->lost_at <= end) self->lost = 0;
    self->yielded = self->clock_reads = 0;
    self->reads_cpu_clock = false;
    if (simspt_buffer_is_filling()) end = flush_as_pause(end);
    self->burst_start = self->last_sample = end;
    self->cpu_burst_start = cpu_now();
    self->depth = 0;
}

enum { EMPTY_CALLS = 32 };

/* Returns the mean time that one took in all. */
static uint64_t make_empty_calls(struct buffer *scratch, enum op_flag outcome)
{
    static struct call nothing = {.name = "", .kind = OP_LOCAL, .id = 1};
    struct visit visit;
    uint64_t began = 0;
    scratch->total = 0;
    scratch->room = BUFFER_RECORDS;
    for (int i = 0; i <= EMPTY_CALLS; i++) {
        if (!simspt_enter(&visit, &nothing, 0)) continue;
        simspt_self.outcome = outcome;
        simspt_leave(&visit, 0);
        if (!i) began = simspt_self.burst_start;
    }
    return (simspt_self.burst_start - began) / EMPTY_CALLS;
}

/* Time empty calls into a scratch buffer: what they show is the probe's own cost, inside a
 * call's two timestamps and between calls. The quickest round met the least noise. */
void simspt_measure_own_cost(void)
{
    enum { ROUNDS = 8 };
    static struct buffer scratch;
    if (__atomic_exchange_n(&measured, true, __ATOMIC_RELAXED) || !simspt_self.buffer) return;
    simspt_stop_sampling();
    struct thread saved = simspt_self;
    uint64_t inside = UINT64_MAX, gap = UINT64_MAX, cpu_gap = UINT64_MAX, poll = UINT64_MAX;
    simspt_self = (struct thread){.begun = true, .buffer = &scratch, .last_sample = simspt_now()};
    for (int round = 0; round < ROUNDS; round++) {
        poll = least_of(poll, make_empty_calls(&scratch, OP_POLL_FAILED));
        uint64_t whole = make_empty_calls(&scratch, OP_PLAIN), in_calls = 0, on_cpu = 0;
        for (int i = 1; i <= EMPTY_CALLS; i++) {
            in_calls += scratch.records[i].op.end - scratch.records[i].op.start;
            on_cpu += scratch.records[i].op.cpu_work;
        }
        inside = least_of(inside, in_calls / EMPTY_CALLS);
        gap = least_of(gap, whole - in_calls / EMPTY_CALLS);
        cpu_gap = least_of(cpu_gap, on_cpu / EMPTY_CALLS);
    }
    cost.gap = gap;
    cost.between = simspt_cpu_clock ? cpu_gap : gap;
    cost.poll = poll;
    simspt_self = saved;
    simspt_start_sampling();
    simspt_log("cost\t%d\t%d", (int)inside, (int)cost.between);
}
