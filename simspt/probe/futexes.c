/* Futexes, on which std::future, std::latch, std::atomic::wait, Rust and TBB sleep.
 *
 * They all reach the kernel through syscall(). Allocators call that while they start, when a search
 * for the C library's own would call them back, so the wrapper enters the kernel itself. */
#include "threads.h"

#if defined __x86_64__
#include <errno.h>
#include <linux/futex.h>
#include <stdarg.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "deadlines.h"

enum { ARGUMENTS = 6, LAST_ERRNO = 4095 };

/* Returns a failure as minus its errno. */
static long enter_kernel(long number, const long *word)
{
    register long r10 __asm__("r10") = word[3];
    register long r8 __asm__("r8") = word[4];
    register long r9 __asm__("r9") = word[5];
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(word[0]), "S"(word[1]), "d"(word[2]), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

/* A sleeper follows the wake before it, as a semaphore's waiter follows a post. */
static long futex(const long *word, uintptr_t return_address)
{
    static struct call wait = {.name = "futex_wait", .kind = OP_SYNC};
    static struct call wake = {.name = "futex_wake", .kind = OP_SYNC};
    int command = (int)word[1] & FUTEX_CMD_MASK, saved_errno = errno;
    bool waits = command == FUTEX_WAIT || command == FUTEX_WAIT_BITSET;
    bool wakes = command == FUTEX_WAKE || command == FUTEX_WAKE_BITSET;
    struct visit visit;
    bool recorded =
        (waits || wakes) && simspt_enter_sync(&visit, waits ? &wait : &wake, return_address);
    const struct timespec *limit = waits ? (const struct timespec *)word[3] : NULL;
    uint64_t since = limit ? simspt_now() : 0;
    long result = enter_kernel(SYS_futex, word);
    if (recorded) {
        bool failed = result < 0 && result != -EAGAIN;
        if (waits) simspt_self.outcome = failed ? OP_POLL_FAILED : OP_POLL_SUCCEEDED;
        uint64_t object = simspt_object(waits ? ACT_DRAW : ACT_GIVE, (uintptr_t)word[0], 0);
        simspt_leave(&visit, failed ? 0 : object);
    }
    if (limit && result == -ETIMEDOUT && command == FUTEX_WAIT_BITSET)
        simspt_note_timed_wait(since, limit, simspt_self.depth, return_address);
    errno = saved_errno;
    return result;
}

/* It reads all six arguments however many were given, as the C library's does. */
__attribute__((no_sanitize("address", "undefined"))) EXPORT long syscall(long number, ...)
{
    long word[ARGUMENTS];
    va_list given;
    va_start(given, number);
    for (int i = 0; i < ARGUMENTS; i++) word[i] = va_arg(given, long);
    va_end(given);
    long result = number == SYS_futex ? futex(word, RETURN_ADDRESS) : enter_kernel(number, word);
    if (result >= 0 || result < -LAST_ERRNO) return result;
    errno = (int)-result;
    return -1;
}
#endif
