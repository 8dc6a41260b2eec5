/* When a thread was off its core, and whether it could have run. capture/cores.py reads this.
 *
 * The kernel writes each switch of the thread into a ring, which costs a call nothing. It does not
 * say when a blocked thread was woken, so the scheduler's sum of all waiting is read now and then.
 * Where the ring is forbidden or has overflowed, that sum and the CPU clock stand in for it.
 * A hypervisor takes the core with no switch, but the CPU clock stands still meanwhile. */
#include "tree.h"

#include <errno.h>
#include <linux/perf_event.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    RING_BYTES = 8192,
    READ_AFTER_NS = 1000000, /* The sums take some microseconds to read. */
    JOINED_NS = 50000,      /* Spells that are closer than this make one record. */
    ROUNDING_NS = 20000,
    OTHER_CLOCK_NS = 1000000,
    LEAST_STOLEN_NS = 60000, /* A sample between the readings of two clocks takes less. */
    ERROR_OF_SPELL_NS = 5000,
    LONGEST_LOOK_NS = 50000, /* One that takes longer has lost its core. */
    BRIEF_LIFE_NS = 4000000, /* A ring would cost a process that ends so soon too much. */
};

/* A stolen spell lies somewhere between its two times. One in a sample leaves no core. */
enum spell_kind { SWITCHED, STOLEN, SAMPLED };

static THREAD_LOCAL struct watch {
    struct perf_event_mmap_page *ring;
    pid_t process;
    bool lacks_ring_yet;
    uint64_t opened;
    uint64_t seen;     /* All before this time is on record. */
    uint64_t waited;   /* For a core, so far. */
    uint64_t off;      /* The clock less the thread's CPU time, so far. */
    uint64_t blocked;  /* Since the sums were last read. */
    uint64_t error;    /* How far the spells since the last look at the CPU clock may miss `off`. */
    long blocks;
    int core;
    struct record *last; /* A spell that the next may join, until the buffer is flushed. */
    struct record *sleep; /* The latest spell, if the thread was blocked in it. Likewise. */
    uint64_t flushed;
} watch;

/* A child does not inherit the rings, and may be made without any handler of forks being run. */
static pid_t *process;

uint64_t simspt_waited_for_core(void)
{
    char text[96], *rest;
    if (!simspt_read_file("/proc/thread-self/schedstat", text, sizeof text)) return UINT64_MAX;
    strtoull(text, &rest, 10);
    return strtoull(rest, NULL, 10);
}

static uint64_t kernels_now(void)
{
    struct timespec time;
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

bool simspt_has_true_clock(void)
{
    uint64_t before = kernels_now(), now = simspt_now();
    return before <= now && now <= kernels_now();
}

static uint64_t less(uint64_t time, uint64_t part) { return time > part ? time - part : 0; }

static uint64_t least_of(uint64_t a, uint64_t b) { return a < b ? a : b; }

static uint64_t reads_of_wall_clock(void)
{
    return simspt_self.reads_cpu_clock ? 0 : simspt_self.clock_reads;
}

static void note_spell(uint64_t from, uint64_t until, uint64_t runnable, uint64_t blocked)
{
    const struct thread *self = &simspt_self;
    struct record *last = self->buffer && self->buffer->flushed == watch.flushed ? watch.last : 0;
    if (last && !blocked && from - last->word[1] < JOINED_NS) {
        last->word[1] = until;
        last->word[2] += runnable;
        return;
    }
    struct record spell = {
        RECORD_SPELL, SWITCHED, .word = {from, until, runnable, blocked, reads_of_wall_clock()},
    };
    if (blocked) spell.count = (uint32_t)simspt_cost_of_resuming();
    last = simspt_note(&spell);
    watch.last = blocked ? NULL : last;
    watch.sleep = blocked ? last : NULL;
    if (last) watch.flushed = self->buffer->flushed;
}

/* Without the scheduler's sum, a thread that never blocked was waiting whenever it did not run. */
static uint64_t waited_since_reading(uint64_t off)
{
    uint64_t waited = simspt_waited_for_core(), before = watch.waited;
    if (waited != UINT64_MAX) return less(watch.waited = waited, before);
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    bool has_blocked = usage.ru_nvcsw != watch.blocks;
    watch.blocks = usage.ru_nvcsw;
    return has_blocked ? 0 : off;
}

/* The time off the core is put as late as `since` allows, as it is what made a reading due.
 * Reading the CPU clock can end a time slice, and that wait belongs to the next reading. */
static void note_sums(uint64_t since, uint64_t now)
{
    if (now < watch.seen) now = watch.seen;
    uint64_t cpu = simspt_read_clock(CLOCK_THREAD_CPUTIME_ID);
    uint64_t off = least_of(less(now - cpu, watch.off), now - watch.seen);
    uint64_t waited = waited_since_reading(off), runnable = least_of(waited, off);
    watch.waited -= least_of(waited - runnable, less(simspt_now(), now));
    since = least_of(since > watch.seen ? since : watch.seen, now - off);
    watch.last = NULL;
    if (off > ROUNDING_NS) note_spell(since, now, runnable, off - runnable);
    watch.last = NULL;
    watch.off = now - cpu;
    watch.seen = now;
    watch.blocked = watch.error = 0;
}

static uint64_t ring_head(void)
{
    return __atomic_load_n(&watch.ring->data_head, __ATOMIC_ACQUIRE);
}

static void close_ring(void)
{
    if (watch.ring && watch.process == *process)
        munmap(watch.ring, watch.ring->data_offset + watch.ring->data_size);
    watch.ring = NULL;
}

/* Returns whether the ring held all that happened. */
static bool note_switches(uint64_t head)
{
    struct perf_event_mmap_page *ring = watch.ring;
    const char *data = (const char *)ring + ring->data_offset;
    uint64_t tail = ring->data_tail, size = ring->data_size, left = 0, now = simspt_now(), time;
    bool is_whole = head - tail < size - 64, preempted = false;
    for (struct perf_event_header header; tail < head; tail += header.size) {
        memcpy(&header, data + tail % size, sizeof header);
        memcpy(&time, data + (tail + sizeof header) % size, sizeof time);
        if (header.type != PERF_RECORD_SWITCH) continue;
        /* In a time namespace, the kernel's clock is not the thread's. */
        if (time > now + OTHER_CLOCK_NS || time + OTHER_CLOCK_NS < watch.opened)
            return close_ring(), false;
        if (header.misc & PERF_RECORD_MISC_SWITCH_OUT) {
            left = time;
            preempted = header.misc & 1 << 14; /* PERF_RECORD_MISC_SWITCH_OUT_PREEMPT */
        } else if (left && left >= watch.seen) {
            uint64_t length = time - left;
            note_spell(left, time, preempted ? length : 0, preempted ? 0 : length);
            *(preempted ? &watch.waited : &watch.blocked) += length;
            watch.off += length;
            watch.error += ERROR_OF_SPELL_NS;
            watch.seen = time;
        }
    }
    __atomic_store_n(&ring->data_tail, head, __ATOMIC_RELEASE);
    return is_whole;
}

static void note_core(uint64_t now)
{
    int core = sched_getcpu();
    if (core != watch.core) simspt_detail(RECORD_CORE, 0, (uint64_t)(watch.core = core), now, 0);
}

/* A thread that makes no call for long may have moved meanwhile. */
void simspt_look_for_move(uint64_t now)
{
    if (simspt_self.watches_core && watch.ring && watch.process == *process) note_core(now);
}

static void open_ring(void);

bool simspt_look_at_core(uint64_t since, uint64_t now)
{
    if (watch.lacks_ring_yet && (simspt_is_parallel() || now > watch.opened + BRIEF_LIFE_NS)) {
        if (!simspt_is_own_process()) return false;
        int saved_errno = errno;
        watch.lacks_ring_yet = false;
        open_ring();
        note_sums(since, now);
        note_core(now);
        errno = saved_errno;
        return true;
    }
    if (watch.ring && watch.process != *process) return false;
    uint64_t head = watch.ring ? ring_head() : 0;
    if (watch.ring ? head == watch.ring->data_tail : now < watch.seen + READ_AFTER_NS) return false;
    int saved_errno = errno;
    if (!simspt_self.polling) watch.last = NULL; /* Each burst and each call has its own. */
    watch.sleep = NULL;
    if (!watch.ring || !note_switches(head)) {
        note_sums(since, now);
    } else if (watch.blocked > READ_AFTER_NS) {
        simspt_detail(RECORD_WOKEN, 0, waited_since_reading(0), 0, 0);
        watch.blocked = 0;
    }
    note_core(now);
    if (watch.sleep && simspt_self.buffer->flushed == watch.flushed)
        watch.sleep->count += (uint32_t)least_of(simspt_now() - now, LONGEST_LOOK_NS);
    errno = saved_errno;
    return true;
}

/* Whether it is mostly a hypervisor that stops the CPU clock. Some kernels do so in interrupts. */
static bool has_stolen_time(void)
{
    enum { IN_INTERRUPTS = 5, IN_STEAL = 7 };
    static THREAD_LOCAL enum { UNKNOWN, NO, YES } answer;
    if (answer == UNKNOWN) {
        char text[256] = "cpu ", *rest = text + strlen(text);
        uint64_t ticks[IN_STEAL + 1];
        int saved_errno = errno;
        simspt_read_file("/proc/stat", text, sizeof text);
        for (size_t i = 0; i < COUNT_OF(ticks); i++) ticks[i] = strtoull(rest, &rest, 10);
        errno = saved_errno;
        answer = ticks[IN_STEAL] > ticks[IN_INTERRUPTS] ? YES : NO;
    }
    return answer == YES;
}

/* What no switch explains goes to the stretch that has just ended, if that was long. */
void simspt_look_for_stolen_time(uint64_t since, uint64_t now)
{
    simspt_self.stolen_due = now + READ_AFTER_NS;
    if (!watch.ring || watch.process != *process) return;
    uint64_t cpu = simspt_read_clock(CLOCK_THREAD_CPUTIME_ID), off = simspt_now() - cpu;
    if (ring_head() != watch.ring->data_tail) return;
    uint64_t stolen = least_of(less(off, watch.off + watch.error), now - since);
    watch.off = off;
    watch.error = 0;
    if (now < since + LONG_STRETCH_NS || stolen < LEAST_STOLEN_NS || !has_stolen_time()) return;
    simspt_note(&(struct record){
        RECORD_SPELL, STOLEN, .word = {since, now, stolen, 0, reads_of_wall_clock()},
    });
}

/* Of a call's samples, the last is the one that can have kept it from ending. */
void simspt_note_sample_in_call(uint64_t start, uint64_t end)
{
    uint64_t since = simspt_self.struck_at, until = simspt_self.resumed_at;
    if (until > end) return;
    if (since < start) since = start;
    simspt_note(&(struct record){RECORD_SPELL, SAMPLED, .word = {since, until}});
}

static bool can_tell_forks(void)
{
    enum { WIPE_ON_FORK = 18 };
    if (__atomic_load_n(&process, __ATOMIC_ACQUIRE)) return true;
    int access = PROT_READ | PROT_WRITE;
    pid_t *page = mmap(NULL, sizeof *page, access, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *none = 0;
    if (page == MAP_FAILED) return false;
    bool wipes = !madvise(page, sizeof *page, WIPE_ON_FORK);
    if (!wipes || !__atomic_compare_exchange_n(&process, &none, page, false, __ATOMIC_ACQ_REL,
                                               __ATOMIC_ACQUIRE))
        munmap(page, sizeof *page);
    return wipes;
}

/* The mapping keeps the event alive, so it takes none of the program's descriptors. */
static void open_ring(void)
{
    struct perf_event_attr event = {
        .size = sizeof event, .type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_DUMMY,
        .sample_type = PERF_SAMPLE_TIME, .sample_id_all = 1, .context_switch = 1,
        .exclude_kernel = 1, .exclude_hv = 1, .use_clockid = 1, .clockid = CLOCK_MONOTONIC,
    };
    if (getenv("SIMSPT_NO_PERF") || !can_tell_forks()) return;
    int file = (int)syscall(SYS_perf_event_open, &event, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
    if (file < 0) return;
    size_t page = (size_t)getpagesize(), size = page + (page > RING_BYTES ? page : RING_BYTES);
    void *ring = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    watch.ring = ring == MAP_FAILED ? NULL : ring;
    watch.process = getpid();
    __atomic_store_n(process, watch.process, __ATOMIC_RELAXED);
}

void simspt_watch_core(void)
{
    watch = (struct watch){.opened = simspt_now(), .core = -1};
    if (!simspt_self.buffer || simspt_cpu_clock) return;
    simspt_log_affinity();
    if (!simspt_has_true_clock()) return;
    watch.lacks_ring_yet = !simspt_self.number && !simspt_is_launched();
    if (!watch.lacks_ring_yet) open_ring();
    uint64_t cpu = simspt_read_clock(CLOCK_THREAD_CPUTIME_ID);
    simspt_detail(RECORD_BORN, 0, waited_since_reading(0), 0, 0);
    note_core(0);
    watch.seen = simspt_now();
    watch.off = watch.seen - cpu;
    simspt_self.watches_core = true;
}

void simspt_stop_watching_core(void)
{
    if (simspt_self.watches_core) simspt_log_affinity();
    simspt_self.watches_core = false;
    close_ring();
}
