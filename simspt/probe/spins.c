/* Finding the waits that a program writes itself, as loops that watch a word of memory.
 *
 * Real work changes some register or variable from one moment to the next, or reads a clock. A
 * thread that is twice found in the same state can get no further until another one writes.
 * capture/sightings.py weighs the sightings. */
#include "threads.h"

#include <ucontext.h>

static bool has_company(void) { return simspt_world_size > 1 || simspt_is_threaded(); }

static int yield(void)
{
    static int (*next)(void);
    if (!next) next = simspt_find_next("sched_yield");
    return next();
}

/* Between failed polls, a yield is part of the wait and not work. */
static int yield_between_polls(void)
{
    simspt_self.depth = 1;
    uint64_t start = simspt_now();
    int result = yield();
    simspt_self.yielded += simspt_now() - start;
    simspt_self.depth = 0;
    return result;
}

/* A library that yields now and then may only be waiting for a lock. */
static void count_yield_of_mpi(void)
{
    enum { OFTEN = 1000 };
    static THREAD_LOCAL uint64_t count;
    if (++count == OFTEN) simspt_log("yields");
}

/* Yields in a row from one place are failed polls, unless the loop reads a clock. */
EXPORT int sched_yield(void)
{
    static struct call call = {.name = "sched_yield", .kind = OP_SYNC};
    struct thread *self = &simspt_self;
    static THREAD_LOCAL struct { uintptr_t caller; uint64_t burst, clock_reads; } before;
    uintptr_t caller = RETURN_ADDRESS;
    struct visit visit;
    if (self->depth && self->is_in_mpi) count_yield_of_mpi();
    if (self->depth || !self->begun) return yield();
    bool repeats = caller == before.caller && self->burst_start == before.burst
        && self->clock_reads == before.clock_reads;
    before = (__typeof__(before)){caller, self->burst_start, self->clock_reads};
    if (self->polling && self->polling != &call && !repeats) return yield_between_polls();
    if (!repeats || !has_company() || simspt_role_of_caller(caller) != MODULE_PROGRAM
        || !simspt_enter(&visit, &call, caller))
        return yield();
    int result = yield();
    self->outcome = OP_POLL_FAILED;
    simspt_leave(&visit, 0);
    before = (__typeof__(before)){caller, self->burst_start, 0};
    return result;
}

#if defined __x86_64__
enum {
    RED_ZONE = 128,     /* Below the stack pointer, where a leaf keeps its variables. */
    NEAR_BYTES = 512,   /* So much of the stack is compared, at each end of the frame. */
    LOOP_BYTES = 64,
    VICINITY_BYTES = 256,
    LEAST_SHARE = 12,   /* One in so many of the samples in its vicinity. */
    SURE_LOOK_NS = 80000,
    MOST_LOOKS = 3,     /* After one sample. */
    ENOUGH_VISITS = 16, /* To an address beside a known spin. */
};

__attribute__((no_sanitize("address")))
static uint64_t digest_of(uint64_t digest, uintptr_t from, uintptr_t to)
{
    for (const uint64_t *word = (const uint64_t *)from; (uintptr_t)word < to; word++)
        digest = (digest ^ *word) * 0x9e3779b97f4a7c15, digest ^= digest >> 32;
    return digest;
}

static uint64_t with_stack(uint64_t digest, uintptr_t low, uintptr_t frame)
{
    uintptr_t top = simspt_top_of_stack(low);
    if (!top) return digest;
    digest = digest_of(digest, low & ~7ul, top - low > NEAR_BYTES ? low + NEAR_BYTES : top);
    bool is_frame = low + NEAR_BYTES < frame && frame < top && frame % 8 == 0;
    return is_frame ? digest_of(digest, frame - NEAR_BYTES, frame) : digest;
}

static THREAD_LOCAL struct sighting {
    uintptr_t address; /* 0 outside the program's own code. */
    uint64_t state, burst;
    int looks; /* How many more may follow at once. */
    bool is_repeat; /* It found the thread exactly where the one before did. */
} last;

static THREAD_LOCAL uintptr_t known_spin;

static uint64_t state_of(const mcontext_t *machine)
{
    const greg_t *registers = machine->gregs;
    uint64_t digest = simspt_self.clock_reads;
    digest = digest_of(digest, (uintptr_t)&registers[REG_R8], (uintptr_t)&registers[REG_RIP]);
    const struct _libc_fpstate *reals = machine->fpregs;
    if (reals) digest = digest_of(digest, (uintptr_t)reals->_st, (uintptr_t)(reals->_xmm + 16));
    uintptr_t low = (uintptr_t)registers[REG_RSP] - RED_ZONE;
    return with_stack(digest, low, (uintptr_t)registers[REG_RBP]);
}

static bool is_near(uintptr_t a, uintptr_t b) { return a - b + LOOP_BYTES < 2 * LOOP_BYTES; }

static void report(enum sighting_kind kind, uintptr_t address)
{
    simspt_detail(RECORD_SPIN, kind, simspt_as_recorded(address), 0, 0);
}

static uint32_t count_visit(uintptr_t place)
{
    static uint32_t visits[1 << 14];
    return __atomic_add_fetch(&visits[place * 0x9e3779b97f4a7c15 >> 50], 1, __ATOMIC_RELAXED);
}

/* A spin has few instructions, so each is sampled more often than most around it. */
static bool deserves_look(uintptr_t address)
{
    uint32_t count = count_visit(address), around = count_visit(~(address / VICINITY_BYTES));
    if (is_near(address, known_spin) && count <= ENOUGH_VISITS) return true;
    uint32_t least = simspt_is_threaded() ? 8 : 2; /* Large programs have many such places. */
    return count >= least && !(count & (count - 1)) && count >= around / LEAST_SHARE;
}

/* Returns whether that settles what the thread was doing at the last sighting. */
static bool compare_with_last(uintptr_t address, uint64_t state)
{
    if (state == last.state) {
        report(SEEN_STILL, known_spin = last.address);
        if (address != last.address) report(SEEN_STILL, address);
    } else if (address == last.address) {
        report(SEEN_MOVING, last.address);
    } else {
        return !is_near(address, last.address);
    }
    return true;
}

uint64_t simspt_look_for_spin(const void *context, bool can_look_again)
{
    const mcontext_t *machine = &((const ucontext_t *)context)->uc_mcontext;
    uintptr_t address = (uintptr_t)machine->gregs[REG_RIP];
    enum module_role role = simspt_role_of(address);
    struct sighting now = {
        role == MODULE_PROGRAM ? address : 0, state_of(machine), simspt_self.burst_start, 0, false,
    };
    if (has_company()) {
        bool follows = last.address && last.burst == now.burst && (last.looks || !can_look_again);
        /* On a slow host, the timer can strike again before the thread has run at all. */
        now.is_repeat = follows && can_look_again && !last.is_repeat && address == last.address
            && now.state == last.state;
        if (now.is_repeat)
            now.looks = 1;
        else if (!(follows && compare_with_last(address, now.state)) && now.address && can_look_again)
            now.looks = follows ? last.looks - 1 : deserves_look(address) * MOST_LOOKS;
    }
    last = now;
    return !now.looks ? 0 : now.is_repeat ? SURE_LOOK_NS : SECOND_LOOK_NS;
}
#else
uint64_t simspt_look_for_spin(const void *context, bool can_look_again)
{
    return (void)context, (void)can_look_again, 0;
}
#endif
