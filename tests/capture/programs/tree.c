/* Processes whose work is timed by the clock. The first argument chooses what they do. */
#include <stdlib.h>
#include <string.h>
#include <time.h>

static inline __attribute__((always_inline)) void spin(double ms)
{
    struct timespec now;
    double until = 0;
    for (;;) {
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
        double time = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
        if (!until) until = time + ms;
        if (time >= until) return;
        for (volatile int turn = 0; turn < 20000; turn++) continue;
    }
}

#define WORK(name) __attribute__((noinline)) void name(double ms) { spin(ms); __asm__("# " #name); }
WORK(first)
WORK(second)

int main(int count, char **words)
{
    if (count == 4 && !strcmp(words[1], "alone")) first(atof(words[2])), second(atof(words[3]));
    return 0;
}
