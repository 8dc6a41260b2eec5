/* A comment on the line of each loop's head gives its depth. */
#include <stdio.h>
#include <stdlib.h>
#define KEEP __attribute__((noinline))

volatile int seen;
KEEP void note(int value) { seen = value; }
KEEP void die(const char *why) { puts(why); exit(1); }
static inline __attribute__((always_inline)) int is_done(int *a, int i) { return a[i] < 0; }

static inline __attribute__((always_inline)) void clear(int n) {
    for (int i = 0; i < n; i++) /* depth 2 */
        note(i);
}

KEEP void vectorised(float *a, float *b, float *c, int n) {
    for (int i = 0; i < n; i++) { /* depth 1 */
        float x = b[i] * c[i];
        a[i] = x + 1;
    }
}

KEEP void product(double *restrict a, double *restrict b, double *restrict c, int n) {
    for (int i = 0; i < n; i++) /* depth 1 */
        for (int k = 0; k < n; k++) /* depth 2 */
            for (int j = 0; j < n; j++) /* depth 3 */
                c[i * n + j] += a[i * n + k] * b[k * n + j];
}

KEEP void switches(int *a, int n) {
    for (int i = 0; i < n; i++) { /* depth 1 */
        switch (a[i]) {
        case 0: note(7); break;
        case 1: seen += 3; break;
        case 2:
            for (int j = 0; j < n; j++) /* depth 2 */
                note(j);
            break;
        case 3: puts("three"); break;
        case 4: seen *= 5; break;
        case 5: seen ^= 9; break;
        case 6: abort();
        }
    }
    switch (seen) {
    case 0: note(1); seen++; break;
    case 1: seen += 4; break;
    case 2: puts("two"); seen--; break;
    case 3: seen *= 7; break;
    case 4: seen ^= 2; break;
    case 5: seen |= 64; break;
    }
}

KEEP void leaves_early(int *a, int n) {
    for (int i = 0; i < n; i++) { /* depth 1 */
        note(i);
        if (is_done(a, i)) break;
        if (a[i] == 3) continue;
        if (a[i] == 99) die("bad");
        clear(a[i]);
    }
}

__attribute__((cold, noinline)) void rarely(int i) { seen = -i; }

KEEP void goes_cold(int *a, int n) {
    int i = 0;
    while (i < n) { /* depth 1 */
        if (a[i] == 5) {
            rarely(i);
            for (int j = 0; j < seen; j++) /* depth 2 */
                note(j);
        }
        note(i++);
    }
}

/* Were `die` to return, control would come back to the start. */
#ifdef __x86_64__
__asm__(".text\n.type no_loop, @function\nno_loop: jmp 2f\n1: call die\n2: test %edi, %edi\n"
        "jne 1b\nret\n.size no_loop, . - no_loop");
#endif

int main(void) { return 0; }
