/* No sample lands in a sleep, so its length is charged to the function that asked for it. */
#include "deadlines.h"

#include <unistd.h>

/* `note` follows a sleep that nothing cut short. */
#define SLEEP(type, name, parameters, arguments, note)              \
    EXPORT type name parameters                                     \
    {                                                               \
        static __typeof__(name) *next;                              \
        if (!next) next = simspt_find_next(#name);                  \
        uint64_t start = simspt_begin_sleep();                      \
        type result = next arguments;                               \
        if (!result) note;                                          \
        simspt_charge_sleep(RETURN_ADDRESS, start);                 \
        return result;                                              \
    }
#define FOR(length) simspt_note_timeout(start, length, RETURN_ADDRESS)

SLEEP(unsigned, sleep, (unsigned seconds), (seconds), FOR(seconds * UINT64_C(1000000000)))
SLEEP(int, usleep, (useconds_t microseconds), (microseconds), FOR(microseconds * UINT64_C(1000)))
SLEEP(int, nanosleep, (const struct timespec *time, struct timespec *left), (time, left),
      FOR(simspt_nanoseconds(time)))
SLEEP(int, thrd_sleep, (const struct timespec *time, struct timespec *left), (time, left),
      FOR(simspt_nanoseconds(time)))
SLEEP(int, clock_nanosleep,
      (clockid_t clock, int flags, const struct timespec *time, struct timespec *left),
      (clock, flags, time, left),
      flags & TIMER_ABSTIME ? simspt_note_deadline(start, clock, time, RETURN_ADDRESS)
                            : FOR(simspt_nanoseconds(time)))
