/* What every generated program shares.
 *
 * With no arguments, a program runs once. With FUNCTION FACTOR PAIRS, it runs in pairs, as it
 * is and with that function's work multiplied, and prints the seconds that each pair took. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef __clang__
#define APART __attribute__((noinline))
#else
#define APART __attribute__((noipa))
#endif

enum { ROUNDS_PER_US = 530 };

static const char *const functions[] = {"solve", "pack", "update", "smooth", "filler"};
static double factors[] = {1, 1, 1, 1, 1};
static _Thread_local volatile double result = 1;

/* Each round needs the last one's result, so its speed depends on neither caches nor alignment. */
#define WORK(name, index, gain)                                            \
    APART void name(double us) {                                           \
        double x = result;                                                 \
        for (long left = us * factors[index] * ROUNDS_PER_US; left > 0; left--) \
            x = x * gain + 0.001;                                          \
        result = x;                                                        \
    }
WORK(solve, 0, 0.9991)
WORK(pack, 1, 0.9992)
WORK(update, 2, 0.9993)
WORK(smooth, 3, 0.9994)
WORK(filler, 4, 0.9995)

/* From -1 to 1, and the same in every run. */
static inline double hashed(unsigned key) {
    unsigned bits = key * 2654435761u;
    bits = (bits ^ bits >> 15) * 2246822519u;
    return (bits ^ bits >> 13) / 2147483648.0 - 1;
}

static void set_up(void), run(void), finish(void);
static double timed_run(void);

/* The two kinds of run take turns at coming first, as the host's speed drifts. */
static void compare(char **argv, int prints) {
    int chosen = 0, pairs = atoi(argv[3]);
    while (strcmp(argv[1], functions[chosen]))
        if (++chosen == sizeof functions / sizeof *functions) abort();
    double *factor = &factors[chosen], changed = atof(argv[2]), took[2];
    for (int pair = 1; pair <= pairs; pair++) {
        for (int turn = 0; turn < 2; turn++) {
            int is_changed = (pair + turn) % 2;
            *factor = is_changed ? changed : 1;
            took[is_changed] = timed_run();
        }
        if (prints) printf("pair %.6f %.6f\n", took[0], took[1]), fflush(stdout);
    }
}
