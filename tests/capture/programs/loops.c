/* Loops that only wait, and loops that look like them. Never run: only their code is read. */
#include <errno.h>
#include <sched.h>
#include <stdatomic.h>
#include <time.h>
#include <unistd.h>
struct node { struct node *next; };
struct team { atomic_long *flags; long round; };
int neighbour;

void waits_for_flag(volatile int *flag, int step) { while (*flag < step) {} }
void waits_and_pauses(atomic_int *flag) { while (!*flag) __builtin_ia32_pause(); }
void waits_for_neighbour(struct team *t) { while (t->flags[16 * neighbour] < t->round) {} }
void waits_for_either(volatile char *a, volatile char *b) { while (!*a && !*b) {} }
long waits_and_counts(volatile int *flag) { long turns = 0; while (!*flag) turns++; return turns; }
void waits_and_fences(atomic_int *flag) { while (!*flag) __asm__ volatile("lock orq $0, (%rsp)"); }
void waits_for_each(atomic_int *flags, int n) { for (int i = 0; i < n; i++) while (!flags[i]) {} }
void waits_then_yields(atomic_int *flag) { for (int i = 0; !*flag; i++) if (i > 99) sched_yield(); }
void waits_asleep(atomic_int *flag) { while (!*flag) usleep(100); }
void waits_a_while(atomic_int *flag) { for (int i = 0; i < 999 && !*flag; i++) __builtin_ia32_pause(); }

struct node *follows_list(struct node *at) { while (at->next) at = at->next; return at; }
int *searches(int *at, int value) { while (*at != value) at++; return at; }
void counts_in_memory(void) { for (volatile int i = 0; i < 1000; i++) {} }
int finds_root(const int *parent, int at) { while (parent[at] != at) at = parent[at]; return at; }
double converges(volatile double *x, double y) { while (y < *x) y = y * 1.5; return y; }
long hashes(volatile int *stop, long x) { while (!*stop) x = x * x + 1; return x; }
void fills(volatile int *stop, int *at) { while (!*stop) *at++ = 1; }
void delays(int n) { while (n--) __builtin_ia32_pause(); }
void sleeps_on(struct timespec *left) { while (nanosleep(left, left) && errno == EINTR) {} }
void sleeps_often(volatile int *stop, int n) { while (n-- && !*stop) usleep(100); }
int main(void) {}
