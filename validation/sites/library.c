/* A library of many functions that have no names once it is stripped. */
#define PART(name, rate)                                                  \
    static __attribute__((noipa)) double name(double x, long steps) {     \
        for (long step = 0; step < steps; step++) x = x * rate + 0.001;   \
        return x;                                                         \
    }

PART(first, 0.999)
PART(second, 0.998)
PART(third, 0.997)
PART(fourth, 0.996)

double ENTRY(double x, long steps) {
    return 1 + fourth(third(second(first(x, steps / 4), steps / 4), steps / 4), steps / 4);
}
