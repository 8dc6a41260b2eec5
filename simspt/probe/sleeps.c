/* No sample lands in a sleep, so its length is charged to the function that asked for it. */
#include "probe.h"

#include <unistd.h>

#define SLEEP(type, name, parameters, arguments)                    \
    EXPORT type name parameters                                     \
    {                                                               \
        static __typeof__(name) *next;                              \
        if (!next) next = simspt_find_next(#name);                  \
        uint64_t start = simspt_begin_sleep();                      \
        type result = next arguments;                               \
        simspt_charge_sleep(RETURN_ADDRESS, start);                 \
        return result;                                              \
    }

SLEEP(unsigned, sleep, (unsigned seconds), (seconds))
SLEEP(int, usleep, (useconds_t microseconds), (microseconds))
SLEEP(int, nanosleep, (const struct timespec *time, struct timespec *left), (time, left))
SLEEP(int, clock_nanosleep,
      (clockid_t clock, int flags, const struct timespec *time, struct timespec *left),
      (clock, flags, time, left))
