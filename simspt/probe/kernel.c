/* Time in the kernel, where an ordinary user may take no samples.
 *
 * The task clock tells how much it is: a sample that falls in the kernel is dropped, and the timer
 * repeats its gap. The scheduler's ticks tell what it is for. They are few, but their signal comes
 * as the thread leaves the kernel, at the very instruction that made a call or a fault. */
#include "usage.h"

#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/utsname.h>
#include <ucontext.h>
#include <unistd.h>

/* The kernel's clocks of the calling thread that count its ticks: all, and those in user code. */
enum { CLOCK_OF_TICKS = -4, CLOCK_OF_USER_TICKS = -3 };
enum { SMALLEST_PAGE = 4096, NOTABLE_FAULTS = 1000, FEW_SWITCHES = 2, LONGEST_FAULT_NS = 50000 };

THREAD_LOCAL uint64_t simspt_sample_due = UINT64_MAX;

static THREAD_LOCAL struct {
    volatile uint64_t set_at; /* By the CPU clock, which stands still whenever the timer does. */
    uint64_t gap, counted, untaken;
    long faults, switches;
    struct record *last; /* That of the latest miss, until the buffer is flushed. */
    uint64_t flushed;
} missed;

static THREAD_LOCAL struct { uint64_t all, user; long faults; } ticks;

static long faults_in(const struct rusage *usage) { return usage->ru_minflt + usage->ru_majflt; }

/* Libraries that fake the time know only the usual clocks. */
static uint64_t kernel_clock(clockid_t clock)
{
    struct timespec time = {0};
    syscall(SYS_clock_gettime, clock, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

void simspt_watch_kernel(void)
{
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    missed.faults = ticks.faults = faults_in(&usage);
    ticks.all = kernel_clock(CLOCK_OF_TICKS);
    ticks.user = kernel_clock(CLOCK_OF_USER_TICKS);
}

/* Older kernels raise the signal within a system call, so that a wait in it may fail. */
bool simspt_are_ticks_harmless(void)
{
#if defined __x86_64__
    enum { FIRST_RELEASE = 510 };
#elif defined __aarch64__
    enum { FIRST_RELEASE = 516 };
#else
    enum { FIRST_RELEASE = INT32_MAX };
#endif
    struct utsname system;
    if (uname(&system)) return false;
    char *rest;
    long major = strtol(system.release, &rest, 10);
    return *rest && 100 * major + strtol(rest + 1, NULL, 10) >= FIRST_RELEASE;
}

void simspt_expect_sample(uint64_t gap, long switches)
{
    missed.switches = switches;
    missed.set_at = kernel_clock(CLOCK_THREAD_CPUTIME_ID);
    missed.gap = gap;
    missed.counted = 0;
    missed.last = NULL;
    missed.untaken = 0;
}

static uint64_t resident_pages(void)
{
    char sizes[128];
    bool is_read = simspt_read_file("/proc/self/statm", sizes, sizeof sizes);
    const char *second = is_read ? strchr(sizes, ' ') : NULL;
    return second ? strtoull(second, NULL, 10) : 0;
}

static void note_missed(uint64_t now, uint64_t count, bool is_work)
{
    uint64_t time = (count - missed.counted) * missed.gap;
    missed.counted = count;
    missed.last = NULL;
    if (!is_work) return;
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    uint64_t faults = (uint64_t)(faults_in(&usage) - missed.faults);
    uint64_t system = (uint64_t)(usage.ru_stime.tv_sec * 1000000 + usage.ru_stime.tv_usec) * 1000;
    missed.faults = faults_in(&usage);
    /* Each switch moves the timer against the CPU clock, so that the miss may lie in a call. */
    if (!faults && usage.ru_nvcsw > missed.switches + FEW_SWITCHES) return;
    missed.untaken += time;
    /* So few faults explain the time only if they were of huge pages. */
    uint64_t resident = faults && faults * LONGEST_FAULT_NS <= time ? resident_pages() : 0;
    struct record miss = {RECORD_MISSED, .word = {now, time, faults, system, resident}};
    struct record *noted = simspt_note(&miss);
    if (noted) missed.flushed = simspt_self.buffer->flushed;
    missed.last = noted;
}

void simspt_count_missed(uint64_t now, bool is_work)
{
    uint64_t set_at = missed.set_at, gap = missed.gap;
    uint64_t ran = kernel_clock(CLOCK_THREAD_CPUTIME_ID) - set_at;
    if (set_at != missed.set_at) return; /* The sample has just come. */
    simspt_sample_due = now + gap - ran % gap;
    if (ran / gap > missed.counted) note_missed(now, ran / gap, is_work);
}

void simspt_settle_missed(uint64_t now, uint64_t late, bool is_work)
{
    if (simspt_sample_due == UINT64_MAX) return;
    uint64_t gap = missed.gap, count = 0;
    if (missed.counted || now > simspt_sample_due + gap / 2) {
        uint64_t ran = kernel_clock(CLOCK_THREAD_CPUTIME_ID) - missed.set_at + gap / 2;
        count = ran > late + gap ? (ran - late) / gap - 1 : 0;
    }
    if (count > missed.counted) note_missed(now, count, is_work);
    /* A call that began as the sample was on its way took it for missed. */
    const struct buffer *buffer = simspt_self.buffer;
    if (count < missed.counted && missed.last && buffer && buffer->flushed == missed.flushed)
        missed.last->word[1] -= missed.last->word[1] < gap ? 0 : gap;
}

uint64_t simspt_take_missed(void)
{
    uint64_t time = missed.untaken;
    missed.untaken = 0;
    return time;
}

/* SAMPLE_PLAIN unless the thread has just come back from a system call. */
static enum sample_kind kind_of_call(const ucontext_t *context)
{
#if defined __x86_64__
    /* The result has replaced the call's number, but the arguments tell. That also holds where
     * an MPI library has patched the C library's own functions. */
    const greg_t *registers = context->uc_mcontext.gregs;
    if (registers[REG_RCX] != registers[REG_RIP]) return SAMPLE_PLAIN;
    uint64_t start = (uint64_t)registers[REG_RDI], size = (uint64_t)registers[REG_RSI];
    uint64_t result = (uint64_t)registers[REG_RAX];
    bool is_length = size >= SMALLEST_PAGE && (size % SMALLEST_PAGE == 0 || size < start / 2);
    bool changes_pages = start && start % SMALLEST_PAGE == 0 && is_length;
    bool maps = !start && result % SMALLEST_PAGE == 0 && result >> 32;
    bool moves_break = start == result && start >> 20;
    return changes_pages || maps || moves_break ? SAMPLE_MAPPING : SAMPLE_CALL;
#elif defined __aarch64__
    uintptr_t at = context->uc_mcontext.pc;
    if (at % SMALLEST_PAGE == 0 || ((const uint32_t *)at)[-1] != 0xd4000001) return SAMPLE_PLAIN;
    long call = (long)context->uc_mcontext.regs[8];
    bool maps = call == SYS_mmap || call == SYS_munmap || call == SYS_mremap || call == SYS_brk
        || call == SYS_madvise || call == SYS_mprotect;
    return maps ? SAMPLE_MAPPING : SAMPLE_CALL;
#else
    return (void)context, SAMPLE_PLAIN;
#endif
}

enum sample_kind simspt_kind_of_tick(const void *context)
{
    uint64_t all = kernel_clock(CLOCK_OF_TICKS), user = kernel_clock(CLOCK_OF_USER_TICKS);
    uint64_t passed = all - ticks.all, in_user = user - ticks.user;
    ticks.all = all, ticks.user = user;
    enum sample_kind kind = kind_of_call(context);
    if (kind != SAMPLE_PLAIN || in_user >= passed) return kind;
    /* Where that was several ticks, or the kernel measures exactly, the shares are the odds. */
    if ((simspt_now() * 0x9e3779b97f4a7c15 >> 16) % passed < in_user) return SAMPLE_PLAIN;
    struct rusage usage;
    getrusage(RUSAGE_THREAD, &usage);
    long faults = faults_in(&usage) - ticks.faults;
    ticks.faults += faults;
    return faults ? SAMPLE_FAULT : SAMPLE_PLAIN;
}

/* Faults beyond the peak's pages were of memory that the process had held before. The peak that
 * getrusage gives may be that of whatever ran before exec. */
void simspt_log_faults(void)
{
    static char status[4096];
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    if (faults_in(&usage) < NOTABLE_FAULTS) return;
    bool is_read = simspt_read_file("/proc/self/status", status, sizeof status);
    const char *line = is_read ? strstr(status, "VmHWM:") : NULL;
    long peak_kb = line ? strtol(line + strlen("VmHWM:"), NULL, 10) : usage.ru_maxrss;
    simspt_log("faults\t%ld\t%ld\t%ld", faults_in(&usage), usage.ru_majflt,
               peak_kb / (getpagesize() / 1024));
}
