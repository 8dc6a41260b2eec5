/* Which memory a signal handler may read. */
#include "frames.h"

#include <errno.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { PAGE_BYTES = 4096, KERNEL_SIGSET_BYTES = 8, LONGEST_WAIT_NS = 200000000 };

/* The kernel copies the mask in before it finds that the request is invalid. No call is cheaper,
 * and no sandbox forbids this one. */
static bool is_mapped(uintptr_t page)
{
    int saved_errno = errno;
    syscall(SYS_rt_sigprocmask, ~0, page, NULL, KERNEL_SIGSET_BYTES);
    bool was_read = errno == EINVAL;
    errno = saved_errno;
    return was_read;
}

/* An emulator may check the request first, and so would find every page. */
static bool can_tell(void)
{
    static int answer;
    if (!__atomic_load_n(&answer, __ATOMIC_RELAXED))
        __atomic_store_n(&answer, is_mapped(1) ? -1 : 1, __ATOMIC_RELAXED);
    return answer > 0;
}

bool simspt_try_pages(struct readable *known, uintptr_t at, size_t size)
{
    if (at < PAGE_BYTES || at + size < at || !can_tell()) return false;
    for (uintptr_t page = at / PAGE_BYTES; page <= (at + size - 1) / PAGE_BYTES; page++) {
        uintptr_t *slot = &known->pages[page % COUNT_OF(known->pages)];
        if (*slot != page && !is_mapped(page * PAGE_BYTES)) return false;
        *slot = page;
    }
    return true;
}

static unsigned readers, closers;
static uint64_t closings;
static THREAD_LOCAL unsigned own_closers;

bool simspt_pin_modules(void)
{
    __atomic_add_fetch(&readers, 1, __ATOMIC_SEQ_CST);
    if (__atomic_load_n(&closers, __ATOMIC_SEQ_CST) == own_closers) return true;
    simspt_unpin_modules();
    return false;
}

void simspt_unpin_modules(void) { __atomic_sub_fetch(&readers, 1, __ATOMIC_SEQ_CST); }

uint64_t simspt_closings(void) { return __atomic_load_n(&closings, __ATOMIC_RELAXED); }

/* The wait has an end, as a handler of the program's may have jumped out of a reader. */
void simspt_begin_closing(void)
{
    own_closers++;
    __atomic_add_fetch(&closers, 1, __ATOMIC_SEQ_CST);
    uint64_t began = simspt_now();
    while (__atomic_load_n(&readers, __ATOMIC_SEQ_CST) && simspt_now() - began < LONGEST_WAIT_NS)
        syscall(SYS_sched_yield);
}

void simspt_end_closing(void)
{
    __atomic_add_fetch(&closings, 1, __ATOMIC_SEQ_CST);
    __atomic_sub_fetch(&closers, 1, __ATOMIC_SEQ_CST);
    own_closers--;
}

static void on_fork_in_child(void) { readers = 0, closers = own_closers; }

__attribute__((constructor)) static void on_load(void)
{
    pthread_atfork(NULL, NULL, on_fork_in_child);
}
