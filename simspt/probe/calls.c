/* Entering and leaving a wrapped call. Everything here is on the hot path. */
#include "probe.h"

enum {
    SPIN_GAP_NS = 1000, /* With less than this between polls, the thread only waits. */
    SURELY_SPINNING = 16,
    INTERRUPT_NS = 50000,
};

static uint16_t calls_named;
static bool measured;

bool simspt_has_recorded(void) { return __atomic_load_n(&calls_named, __ATOMIC_RELAXED); }

static void name_call(struct call *call)
{
    uint16_t id = __atomic_add_fetch(&calls_named, 1, __ATOMIC_RELAXED);
    simspt_self.setting_up = true;
    simspt_log("call\t%d\t%s", id, call->name);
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
    visit->start = note_pause(visit->start, visit->cpu_work);
    visit->cpu_work = 0;
    simspt_self.setting_up = false;
}

bool simspt_enter(struct visit *visit, struct call *call, uintptr_t return_address)
{
    struct thread *self = &simspt_self;
    if (self->depth || (!self->begun && !simspt_begin_thread())) return false;
    self->depth = 1;
    visit->cpu_work = cpu_now() - self->cpu_burst_start;
    visit->start = simspt_now();
    if (visit->start - self->last_sample > simspt_long_gap) simspt_account_for_gap(visit->start);
    if (!__atomic_load_n(&call->id, __ATOMIC_ACQUIRE)) name_call(call);
    visit->call = call;
    visit->caller = return_address ? simspt_as_recorded(simspt_find_caller(return_address)) : 0;
    if (self->setting_up) simspt_discount_setup(visit);
    self->outcome = OP_PLAIN;
    if (simspt_on_call && return_address) simspt_on_call(call, visit->caller);
    return true;
}

/* Whether the time since the last failed poll was spent on nothing but polling again. */
static bool was_spinning(const struct thread *self, uint64_t gap)
{
    if (!self->poll_sites) return false;
    if (gap < SPIN_GAP_NS) return true;
    return self->spins >= SURELY_SPINNING && (gap < INTERRUPT_NS || simspt_was_preempted());
}

/* Add a failed poll to the earlier one from its site. The later records of the run move along,
 * so that the run still fills the time from its beginning until now. */
static bool merge_poll(struct thread *self, const struct record *poll)
{
    int site = 0;
    while (site < self->poll_sites && self->polls[site]->op.caller != poll->op.caller) site++;
    if (site == self->poll_sites || self->polls[site]->flags != poll->flags) return false;
    struct record *merged = self->polls[site];
    if (merged->count == INT32_MAX) return false;
    uint64_t gap = poll->op.start - self->burst_start, elapsed = poll->op.end - self->burst_start;
    bool spinning = was_spinning(self, gap);
    self->spins = spinning ? self->spins + 1 : 0;
    for (int later = self->poll_sites - 1; later > site; later--) {
        self->polls[later]->op.end += elapsed;
        self->polls[later]->op.start += elapsed;
    }
    merged->op.end += elapsed;
    merged->count++;
    if (!spinning) {
        merged->op.start += gap;
        merged->op.cpu_work += poll->op.cpu_work;
        merged->op.object++; /* The bursts that were added to its work. */
    }
    return true;
}

static void note_failed_poll(struct thread *self, const struct record *poll)
{
    if (merge_poll(self, poll)) return;
    struct record *stored = simspt_note(poll);
    if (self->poll_sites == POLL_SITES) self->poll_sites = 0;
    if (stored) self->polls[self->poll_sites++] = stored;
}

static uint64_t flush_as_pause(uint64_t start)
{
    simspt_flush();
    simspt_scan_modules();
    return note_pause(start, 0);
}

void simspt_leave(const struct visit *visit, uint64_t object)
{
    struct thread *self = &simspt_self;
    if (simspt_on_return && visit->caller) simspt_on_return(visit->call, visit->caller);
    if (!__atomic_load_n(&measured, __ATOMIC_RELAXED)) simspt_measure_own_cost();
    if (visit->call->kind == OP_INIT) simspt_scan_modules(); /* MPI has loaded its plugins. */
    enum op_flag outcome = self->outcome;
    if (outcome == OP_POLL_SUCCEEDED && was_spinning(self, visit->start - self->burst_start))
        outcome = OP_ENDS_SPIN;
    uint64_t end = simspt_now();
    struct record op = {
        RECORD_OP, visit->call->kind, (uint16_t)(visit->call->id | outcome << OP_FLAG_SHIFT), 1,
        .op = {visit->caller, visit->start, end, visit->cpu_work, object},
    };
    if (outcome == OP_POLL_FAILED) {
        note_failed_poll(self, &op);
    } else {
        simspt_note(&op);
        self->poll_sites = 0;
        self->spins = 0;
    }
    if (simspt_buffer_is_filling()) end = flush_as_pause(end);
    self->burst_start = self->last_sample = end;
    self->cpu_burst_start = cpu_now();
    self->depth = 0;
}

/* Time empty calls into a scratch buffer: what they show is the probe's own cost, inside a
 * call's two timestamps and between calls. The quickest round met the least noise. */
void simspt_measure_own_cost(void)
{
    enum { ROUNDS = 8, CALLS = 32 };
    static struct buffer scratch;
    static struct call nothing = {.name = "", .kind = OP_LOCAL, .id = 1};
    if (__atomic_exchange_n(&measured, true, __ATOMIC_RELAXED) || !simspt_self.buffer) return;
    simspt_stop_sampling();
    struct thread saved = simspt_self;
    uint64_t inside = UINT64_MAX, between = UINT64_MAX;
    simspt_self = (struct thread){.begun = true, .buffer = &scratch, .last_sample = simspt_now()};
    for (int round = 0; round < ROUNDS; round++) {
        struct visit visit;
        scratch.total = 0;
        for (int i = 0; i <= CALLS; i++)
            if (simspt_enter(&visit, &nothing, 0)) simspt_leave(&visit, 0);
        uint64_t in_calls = 0, in_gaps = 0;
        for (const struct record *op = scratch.records + 1; op <= scratch.records + CALLS; op++) {
            in_calls += op->op.end - op->op.start;
            in_gaps += simspt_cpu_clock ? op->op.cpu_work : op->op.start - op[-1].op.end;
        }
        if (in_calls < inside) inside = in_calls;
        if (in_gaps < between) between = in_gaps;
    }
    simspt_self = saved;
    simspt_start_sampling();
    simspt_log("cost\t%d\t%d", (int)(inside / CALLS), (int)(between / CALLS));
}
