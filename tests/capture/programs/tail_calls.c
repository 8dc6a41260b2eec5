/* With -O2, every function between main and `kernel` ends in a jump. */
#include <math.h>

#define APART __attribute__((noipa))

void exported(void);
static volatile double sink;

APART static void kernel(long turns)
{
    double x = 1 + sink;
    for (long i = 0; i < turns; i++) x = x * 0.999999 + 1e-7;
    sink = x - x;
}

#ifdef LIBRARY
void exported(void) { kernel(500000); }
#else
static void (*volatile chosen)(long) = kernel;

APART static void wrapper(void) { kernel(1000000); }
APART static void inner(void) { kernel(500000); }
APART static void outer(void) { inner(); }
APART static void dispatch(void) { chosen(500000); }

APART static void waves(void)
{
    for (int i = 0; i < 100000; i++) sink = sin(i + sink) * 0;
}

int main(int count, char **arguments)
{
    for (int step = 0; step < 40; step++) {
        if (count > 1) waves();
        else wrapper(), outer(), dispatch(), exported();
    }
    return !arguments;
}
#endif
