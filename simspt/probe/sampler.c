/* Sampling the running function.
 *
 * A signal cuts sleeps and polls short, so a wall-clock timer would change the program. These
 * timers run only while the thread does: the kernel's task clock, which is told to fire in user
 * code alone, or else a CPU-time timer, which is coarser.
 *
 * The task clock fires at a random moment of each period, so that it cannot keep step with a loop.
 * Periods grow as a thread's samples add up, so short runs have enough and long ones pay little.
 * They grow sooner and further where an interrupt is dear, as in some virtual machines. There it
 * is also dear to stop and start the task clock at each switch, so a thread that keeps switching
 * goes over to the CPU-time timer. */
#include "usage.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include "paths.h"
#include "python.h"

enum {
    FIRST_SAMPLES = 500,  /* So many are taken at the shortest period, whatever they cost. */
    FEW_SAMPLES = 16,     /* Likewise in a process that spares them. */
    MANY_SAMPLES = 3000,
    USUAL_PERIODS = 2,    /* The period after that many, in shortest ones, */
    MOST_PERIODS = 4,     /* and the longest. */
    COSTS_A_PERIOD = 50,  /* Samples may take one part in so many of the time. */
    REVIEW_NS = 50000000, /* So often the cost of switches is looked at. */
    LEAST_GAP_NS = 40000, /* The timer repeats its last gap while the thread is in the kernel. */
    LONG_GAP_PERIODS = 8,
    LONGEST_INTERRUPT_NS = 50000,
    JUST_POLLED_NS = 3000,
    NOTABLE_SLEEP_NS = 20000000,
    FIRST_OWN_DESCRIPTOR = 40, /* Scripts, and make's job server, give the low ones a meaning. */
};

uint64_t simspt_sample_period, simspt_long_gap;

static __thread struct sampler {
    enum { NO_TIMER, TASK_CLOCK, CPU_TIMER } source;
    int handle;
    bool has_ticks; /* A CPU-time timer beside the task clock, which finds the kernel at work. */
    int tick_timer;
    struct rusage usage; /* At the last look. */
    uint64_t random, fired;
    uint64_t period; /* That which the coming sample stands for. */
    uint64_t rest;   /* What will be left of that period. */
    uint64_t due;    /* When it comes, if the thread keeps running. */
    uint64_t late;   /* How long the last interrupt took to reach the handler. */
    uint64_t setting; /* How long it last took to set the timer. */
    uint64_t cost;    /* Of all samples so far. */
    uint64_t reviewed;
    long switches;    /* Until then. */
    bool rests;       /* The task clock is open, but off. */
    bool sleeps;      /* The time since the last sample will be charged to a sleep. */
    bool looks_again; /* The coming sample is an extra one, and stands for no time. */
} sampler __attribute__((tls_model("initial-exec")));

uintptr_t simspt_program_counter(const void *signal_context)
{
    const ucontext_t *context = signal_context;
#if defined __x86_64__
    return (uintptr_t)context->uc_mcontext.gregs[REG_RIP];
#elif defined __aarch64__
    return context->uc_mcontext.pc;
#elif defined __powerpc64__
    return context->uc_mcontext.gp_regs[32];
#else
    return (void)context, 0;
#endif
}

static struct record *note_sample(enum sample_kind kind, uintptr_t address, uint64_t time,
                                  uint64_t weight, const struct call_path *path)
{
    if (simspt_on_sample) simspt_on_sample(address, weight, path);
    uintptr_t recorded = simspt_as_recorded(address);
    return simspt_note(&(struct record){RECORD_SAMPLE, kind, .sample = {recorded, time, weight}});
}

static struct rusage look_at_usage(void)
{
    struct rusage before = sampler.usage;
    getrusage(RUSAGE_THREAD, &sampler.usage);
    return before;
}

bool simspt_was_preempted(void) { return look_at_usage().ru_nivcsw != sampler.usage.ru_nivcsw; }

/* No timer fires while a thread is blocked. Without a sample of its own, that time would be shared
 * out among the functions around it. */
static void account_for_gap(uint64_t now, uint64_t ran)
{
    if (sampler.source == NO_TIMER || sampler.sleeps) return;
    uint64_t gap = now - simspt_self.last_sample;
    struct rusage before = look_at_usage();
    if (gap <= simspt_long_gap + ran) return;
    bool blocked = before.ru_nvcsw != sampler.usage.ru_nvcsw && !simspt_cpu_clock;
    if (blocked) note_sample(SAMPLE_PLAIN, ADDRESS_SYSTEM, now, gap - ran, NULL);
}

void simspt_account_for_gap(uint64_t now) { account_for_gap(now, simspt_take_missed()); }

static struct record *note_running(enum sample_kind kind, const void *context, uint64_t time,
                                   uint64_t weight)
{
    struct call_path path;
    simspt_self.was_sampled = true;
    simspt_find_path(context, &path);
    uintptr_t in_python = simspt_python_function(), address = in_python ? in_python : path.charged;
    uint64_t id = simspt_note_path(&path, address);
    struct record *sample = note_sample(kind, address, time, weight, &path);
    if (sample) sample->sample.path = id;
    return sample;
}

/* A CPU-time timer fires on the kernel's tick, however short a period it was given. */
static uint64_t sample_weight(const siginfo_t *info)
{
    if (sampler.looks_again) return 0;
    return sampler.period * (sampler.source == CPU_TIMER ? 1 + (uint64_t)info->si_overrun : 1);
}

/* A library that acts on samples gets them evenly. */
static bool is_steered(void) { return sampler.source == TASK_CLOCK && !simspt_on_sample; }

/* The timer runs during the call that sets it, and that is not the program's time. */
static void fire_after(uint64_t gap)
{
    gap += sampler.setting;
    simspt_expect_sample(gap, sampler.usage.ru_nvcsw);
    uint64_t now = simspt_now();
    simspt_sample_due = sampler.due = now + gap;
    ioctl(sampler.handle, PERF_EVENT_IOC_PERIOD, &gap);
    uint64_t took = simspt_now() - now;
    if (took < SECOND_LOOK_NS) sampler.setting = took;
}

static bool has_had_enough(void)
{
    return sampler.fired > (simspt_spares_samples ? FEW_SAMPLES : FIRST_SAMPLES);
}

static uint64_t next_period(void)
{
    uint64_t taken = sampler.fired++, periods = taken < MANY_SAMPLES ? 1 : USUAL_PERIODS;
    if (has_had_enough()) {
        uint64_t costs = COSTS_A_PERIOD * (1 + simspt_spares_samples);
        uint64_t affordable = 1 + costs * (sampler.cost / taken) / simspt_sample_period;
        if (affordable > periods) periods = affordable < MOST_PERIODS ? affordable : MOST_PERIODS;
    }
    return periods * simspt_sample_period;
}

static void draw_next_sample(void)
{
    if (!is_steered()) return;
    if (sampler.looks_again) sampler.rest -= sampler.rest > SECOND_LOOK_NS ? SECOND_LOOK_NS : 0;
    sampler.looks_again = false;
    sampler.period = next_period();
    sampler.random = sampler.random * 6364136223846793005 + 1442695040888963407;
    uint64_t gap = sampler.rest + (sampler.random >> 32) % sampler.period;
    if (gap < LEAST_GAP_NS) gap = LEAST_GAP_NS;
    sampler.rest = sampler.rest + sampler.period > gap ? sampler.rest + sampler.period - gap : 0;
    fire_after(gap);
}

/* Setting the timer stops and starts it, and a thread that gets a core does half of that. */
uint64_t simspt_cost_of_resuming(void)
{
    return sampler.source == TASK_CLOCK ? sampler.setting / 2 : 0;
}

static bool has_own_handle(void)
{
    /* The program may have closed the descriptor, and its number may now be a file's. */
    return fcntl(sampler.handle, F_GETSIG) == SAMPLE_SIGNAL;
}

static void review_switches(uint64_t now)
{
    bool may_rest = is_steered() && sampler.has_ticks && !sampler.looks_again && has_had_enough();
    if (!(may_rest || sampler.rests) || now < sampler.reviewed + REVIEW_NS) return;
    long switches = sampler.usage.ru_nvcsw + sampler.usage.ru_nivcsw;
    uint64_t cost = (uint64_t)(switches - sampler.switches) * sampler.setting;
    bool is_dear = COSTS_A_PERIOD * (1 + sampler.rests) * cost > now - sampler.reviewed;
    sampler.reviewed = now, sampler.switches = switches;
    if (is_dear == sampler.rests || !has_own_handle()) return;
    if (ioctl(sampler.handle, is_dear ? PERF_EVENT_IOC_DISABLE : PERF_EVENT_IOC_ENABLE, 0)) return;
    sampler.rests = is_dear;
    sampler.source = is_dear ? CPU_TIMER : TASK_CLOCK;
    sampler.period = simspt_sample_period;
    sampler.due = sampler.rest = 0;
    simspt_sample_due = UINT64_MAX;
    draw_next_sample();
}

/* Most of a sample's cost. One that is far later than that came to a thread which had not run. */
static uint64_t interrupt_time(uint64_t now)
{
    if (sampler.due && now - sampler.due < LONGEST_INTERRUPT_NS) sampler.late = now - sampler.due;
    return sampler.late;
}

/* Whether the timer struck in a poll of a spin, or between two. */
static bool is_in_spin(const struct thread *self, uint64_t struck)
{
    uint64_t margin = is_steered() ? JUST_POLLED_NS : LONGEST_INTERRUPT_NS;
    return simspt_is_spinning() && struck < self->burst_start + self->yielded + margin;
}

static void count_spin_sample(struct thread *self, uintptr_t address)
{
    enum { REMEMBERED = 512 };
    self->in_probe += simspt_is_probe(address) || simspt_is_clock(address);
    if (++self->spin_samples == REMEMBERED) self->spin_samples /= 2, self->in_probe /= 2;
}

/* Work that keeps reading a clock is taken to last a set time, which a sample does not change. */
static bool runs_until_deadline(void)
{
    enum { MANY_READS = 6 };
    static THREAD_LOCAL uint64_t before;
    uint64_t reads = simspt_self.clock_reads;
    bool keeps_reading = reads >= MANY_READS && (reads != before || sampler.looks_again);
    before = reads;
    return keeps_reading;
}

/* On the clock that times bursts. A thread whose turn is over tends to lose its core in the
 * handler's system calls, and that wait was never part of a burst's CPU time. */
static uint64_t on_burst_clock(uint64_t now)
{
    return simspt_cpu_clock ? simspt_read_clock(CLOCK_THREAD_CPUTIME_ID) : now;
}

static void take_sample(const siginfo_t *info, void *context, enum sample_kind kind, uint64_t now,
                        uint64_t late)
{
    uint64_t began = on_burst_clock(now);
    simspt_end_count(now);
    account_for_gap(now, sampler.source == CPU_TIMER ? sample_weight(info) : simspt_take_missed());
    simspt_look_for_move(now);
    uint64_t next_look = simspt_on_sample ? 0 : simspt_look_for_spin(context, is_steered());
    uint64_t weight = sample_weight(info);
    struct sampled_stack stack = simspt_on_sample ? (struct sampled_stack){0}
                                                  : simspt_look_at_stack(context, !weight);
    struct record *sample = note_running(kind, context, now, weight);
    if (sample) sample->count = stack.digest, sample->flags = stack.keeps_counting;
    bool is_absorbed = runs_until_deadline();
    simspt_begin_count();
    if (next_look) {
        sampler.looks_again = true;
        fire_after(next_look);
    } else {
        draw_next_sample();
    }
    simspt_self.last_sample = simspt_now();
    if (!sample || is_absorbed) return;
    sample->sample.late = (uint32_t)late;
    uint64_t handling = on_burst_clock(simspt_self.last_sample) - began;
    sample->sample.handling = handling < INT32_MAX ? (uint32_t)handling : INT32_MAX;
}

/* It stands for no time. It tells what the samples that were missed would have found. */
static void take_kernel_sample(void *context, enum sample_kind kind, uint64_t now)
{
    simspt_count_missed(now, true);
    struct record *sample = note_running(kind, context, now, 0);
    if (sample) sample->type = RECORD_KERNEL_SAMPLE;
}

static void on_signal(const siginfo_t *info, void *context)
{
    struct thread *self = &simspt_self;
    if (sampler.source == NO_TIMER) return;
    int saved_errno = errno;
    bool in_call = self->depth++;
    bool is_tick = info->si_code == SI_TIMER, is_extra = is_tick && sampler.source == TASK_CLOCK;
    uint64_t now = simspt_now(), late = is_tick ? sampler.late : interrupt_time(now);
    enum sample_kind kind = is_tick ? simspt_kind_of_tick(context) : SAMPLE_PLAIN;
    bool in_spin = is_in_spin(self, now - late);
    bool is_work = !in_call && !in_spin && !sampler.sleeps;
    if (!is_tick) simspt_settle_missed(now, late, is_work);
    if (in_spin && !is_extra) count_spin_sample(self, simspt_program_counter(context));
    if (is_extra && kind != SAMPLE_PLAIN && is_work) {
        take_kernel_sample(context, kind, now);
    } else if (in_call || in_spin || is_extra) {
        if (!is_extra) draw_next_sample(), simspt_count_next_burst();
        self->struck_at = now - late, self->resumed_at = simspt_now();
        self->lost += self->resumed_at - self->struck_at;
        self->lost_at = now;
    } else {
        take_sample(info, context, kind, now, late);
        review_switches(now);
    }
    sampler.cost += late + simspt_now() - now;
    self->depth--;
    errno = saved_errno;
}

/* Returns the time. What kept the thread from its samples until now is no part of the sleep. */
uint64_t simspt_begin_sleep(void)
{
    struct thread *self = &simspt_self;
    uint64_t now = simspt_now();
    if (self->depth) return now;
    self->depth = 1;
    simspt_end_usage(now);
    if (now - self->last_sample > simspt_long_gap) {
        simspt_account_for_gap(now);
        self->last_sample = now;
    }
    sampler.sleeps = !simspt_cpu_clock;
    self->depth = 0;
    return now;
}

/* The CPU clock does not see a sleep. Say so once, when they add up. */
static void note_lost_sleep(uint64_t length)
{
    static uint64_t lost;
    static const char line[] = "sleeps\n";
    uint64_t before = __atomic_fetch_add(&lost, length, __ATOMIC_RELAXED);
    if (before < NOTABLE_SLEEP_NS && before + length >= NOTABLE_SLEEP_NS)
        simspt_log_text(line, sizeof line - 1);
}

void simspt_charge_sleep(uintptr_t return_address, uint64_t start)
{
    struct thread *self = &simspt_self;
    if (!self->depth && self->begun && simspt_cpu_clock) note_lost_sleep(simspt_now() - start);
    if (self->depth || sampler.source == NO_TIMER || simspt_cpu_clock) return;
    int saved_errno = errno;
    self->depth = 1;
    uint64_t now = simspt_now();
    uintptr_t in_python = simspt_python_function();
    uintptr_t sleeper = in_python ? in_python : simspt_find_caller(return_address) - 1;
    bool may_be_job = now - start >= simspt_sample_period && !simspt_on_sample && !in_python;
    uint32_t stack = may_be_job ? simspt_note_own_stack() : 0;
    struct call_path path;
    simspt_find_path(NULL, &path);
    uint64_t id = simspt_note_path(&path, sleeper);
    struct record *sample = note_sample(SAMPLE_SLEEP, sleeper, now, now - start, &path);
    if (sample) sample->count = stack, sample->sample.path = id;
    look_at_usage();
    sampler.sleeps = false;
    self->last_sample = simspt_begin_usage(simspt_now());
    self->depth = 0;
    errno = saved_errno;
}

int simspt_set_aside(int file)
{
    int aside = fcntl(file, F_DUPFD_CLOEXEC, FIRST_OWN_DESCRIPTOR);
    if (aside >= 0) close(file);
    return aside >= 0 ? aside : file;
}

static bool start_task_clock(pid_t thread)
{
    struct perf_event_attr event = {
        .size = sizeof event, .type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_TASK_CLOCK,
        .sample_period = simspt_sample_period, .exclude_kernel = 1, .exclude_hv = 1,
    };
    int file = (int)syscall(SYS_perf_event_open, &event, 0, -1, -1, PERF_FLAG_FD_CLOEXEC);
    if (file < 0) return false;
    file = simspt_set_aside(file);
    if (file < FIRST_OWN_DESCRIPTOR /* The program may need the few that it can have. */
        || fcntl(file, F_SETOWN_EX, &(struct f_owner_ex){F_OWNER_TID, thread})
        || fcntl(file, F_SETSIG, SAMPLE_SIGNAL) || fcntl(file, F_SETFL, O_ASYNC)) {
        close(file);
        return false;
    }
    sampler.handle = file;
    return true;
}

static bool start_cpu_timer(pid_t thread)
{
    struct sigevent event = {.sigev_notify = SIGEV_THREAD_ID, .sigev_signo = SAMPLE_SIGNAL};
    event._sigev_un._tid = thread;
    struct timespec period = {
        (time_t)(simspt_sample_period / 1000000000), (long)(simspt_sample_period % 1000000000),
    };
    int *timer = &sampler.tick_timer;
    sampler.has_ticks = !syscall(SYS_timer_create, CLOCK_THREAD_CPUTIME_ID, &event, timer);
    return sampler.has_ticks
        && !syscall(SYS_timer_settime, *timer, 0, &(struct itimerspec){period, period}, 0);
}

void simspt_start_sampling(void)
{
    if (!simspt_sample_period || !simspt_take_signal(on_signal)) return;
    pid_t thread = (pid_t)syscall(SYS_gettid);
    look_at_usage();
    simspt_watch_kernel();
    uint64_t usual = simspt_sample_period * (simspt_on_sample ? 1 : USUAL_PERIODS);
    simspt_long_gap = LONG_GAP_PERIODS * usual;
    sampler.period = simspt_sample_period;
    sampler.reviewed = simspt_now();
    sampler.switches = sampler.usage.ru_nvcsw + sampler.usage.ru_nivcsw;
    sampler.random = simspt_now() ^ (uint64_t)thread << 32;
    if (!getenv("SIMSPT_NO_PERF") && start_task_clock(thread)) sampler.source = TASK_CLOCK;
    else if (start_cpu_timer(thread)) sampler.source = CPU_TIMER;
    if (is_steered() && simspt_are_ticks_harmless()) start_cpu_timer(thread);
    if (is_steered()) simspt_open_counters();
    draw_next_sample();
}

void simspt_stop_sampling(void)
{
    if (sampler.has_ticks) syscall(SYS_timer_delete, sampler.tick_timer);
    simspt_forget_sampler();
}

void simspt_forget_sampler(void)
{
    if ((sampler.source == TASK_CLOCK || sampler.rests) && has_own_handle()) close(sampler.handle);
    simspt_close_counters();
    simspt_sample_due = UINT64_MAX;
    sampler.has_ticks = sampler.rests = false;
    sampler.source = NO_TIMER;
}
