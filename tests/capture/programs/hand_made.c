/* Two threads or processes that order their work without the usual calls. Arguments: how, the
 * number of turns, and the microseconds of `inside` and of `outside` in each. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <omp.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/wait.h>
#include <unistd.h>

#define APART __attribute__((noinline))
#define WORK(name)                                              \
    APART void name(double us)                                  \
    {                                                           \
        unsigned long x = 3;                                    \
        for (long left = us * 700; left > 0; left--) {          \
            x = x * 6364136223846793005ul + 1;                  \
            __asm__ volatile("# " #name : "+r"(x));             \
        }                                                       \
    }
WORK(inside)
WORK(outside)
WORK(after)

static int turns, file;
static double in, out;

#define TURNS(name, take, release)           \
    APART void name(long me)                 \
    {                                        \
        for (int i = 0; i < turns; i++) {    \
            outside(out);                    \
            take;                            \
            inside(in);                      \
            release;                         \
        }                                    \
    }

static int opened(void) { return open("lock", O_RDWR | O_CREAT, 0600); }

static void set(int type, long start, long length)
{
    fcntl(file, F_SETLKW, &(struct flock){.l_type = type, .l_start = start, .l_len = length});
}

TURNS(file_closed, int own = opened(); flock(own, LOCK_EX), close(own))
TURNS(file_read, int own = opened(); flock(own, LOCK_SH), close(own))
TURNS(file_inherited, flock(file, LOCK_EX), flock(file, LOCK_UN))
TURNS(file_overlaps, set(F_WRLCK, 4 * me, 8), set(F_UNLCK, 0, 0))
TURNS(file_apart, set(F_WRLCK, 8 * me, 8), set(F_UNLCK, 0, 0))

static atomic_flag flag = ATOMIC_FLAG_INIT;
static atomic_int word, drawn, served;
static volatile int plain;
struct tickets { atomic_int drawn, served; } *shared = &(struct tickets){0};

APART void await_ticket(struct tickets *it)
{
    for (int own = it->drawn++; it->served != own;) {}
}

APART void pass_ticket(struct tickets *it) { it->served++; }

TURNS(spin_swap, while (atomic_flag_test_and_set(&flag)) {}, atomic_flag_clear(&flag))
TURNS(spin_yield, while (atomic_exchange(&word, 1)) while (word) sched_yield(), word = 0)
TURNS(spin_compare, while (!__sync_bool_compare_and_swap(&plain, 0, 1)) {}, plain = 0)
TURNS(spin_ticket, int own = drawn++; while (served != own) {}, served = own + 1)
TURNS(spin_called, await_ticket(shared), pass_ticket(shared))
TURNS(spin_turns, while (word != me) {}, word = !me)
TURNS(atomic_sum, for (int old = word; !atomic_compare_exchange_weak(&word, &old, old + 3);) {}, )
TURNS(atomic_barrier, int round = served; if (drawn++) (drawn = 0, served++);
      else while (served == round) {}, )

/* The first job is as long as all the others. */
APART void spin_queue(long me)
{
    static int next;
    for (;;) {
        while (atomic_flag_test_and_set(&flag)) {}
        int job = next++;
        atomic_flag_clear(&flag);
        if (job > turns) return;
        job ? outside(out) : inside(turns * out);
    }
}

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static int turn;
#define LOCKED(what) (pthread_mutex_lock(&mutex), what, pthread_mutex_unlock(&mutex))

TURNS(mutex_turns, for (int seen = !me; seen != me;) LOCKED(seen = turn), LOCKED(turn = !me))
TURNS(mutex_sum, for (int each = 0; each < 50; each++) LOCKED(turn++), )

#define FLAG(name, raise, await)               \
    APART void name(long me)                   \
    {                                          \
        if (me) inside(in), raise, after(in / 4); \
        else { outside(out); await; after(in); } \
    }
FLAG(mutex_flag, LOCKED(turn = 1), for (int seen = 0; !seen;) LOCKED(seen = turn))
FLAG(atomic_flag_set, word = 1, while (!word) {})
FLAG(no_flag, word = 1, plain = word)

static void chain(void)
{
#pragma omp parallel for ordered(1) schedule(static, 1) num_threads(2)
    for (int i = 0; i < 2 * turns; i++) {
        outside(out);
#pragma omp ordered depend(sink : i - 1)
        inside(in);
#pragma omp ordered depend(source)
    }
}

static void wavefront(void)
{
#pragma omp parallel for ordered(2) schedule(static, 1) num_threads(2)
    for (int row = 0; row < 2; row++)
        for (int i = 0; i < turns; i++) {
#pragma omp ordered depend(sink : row - 1, i) depend(sink : row, i - 1)
            row ? outside(out) : inside(in);
#pragma omp ordered depend(source)
        }
}

static omp_event_handle_t event;
static sem_t has_event;

static void fulfil(long me) { sem_wait(&has_event), inside(in), omp_fulfill_event(event); }

static void detach(void)
{
#pragma omp parallel num_threads(2)
#pragma omp single
    {
        omp_event_handle_t own;
#pragma omp task detach(own) depend(out : turn)
        event = own, sem_post(&has_event), outside(out);
#pragma omp task depend(in : turn)
        after(in);
    }
}

static void (*routine)(long);
static void *second(void *unused) { return routine(1), unused; }

#define IS(name) !strcmp(words[1], #name)
#define OR(name) IS(name) ? name:

int main(int count, char **words)
{
    turns = atoi(words[2]), in = atof(words[3]), out = atof(words[4]), file = opened();
    if (IS(alone)) return inside(in), outside(out), 0;
    if (IS(chain)) return chain(), 0;
    if (IS(wavefront)) return wavefront(), 0;
    routine = OR(file_closed) OR(file_read) OR(file_inherited) OR(file_overlaps) OR(file_apart)
        OR(spin_swap) OR(spin_yield) OR(spin_compare) OR(spin_ticket) OR(spin_called)
        OR(spin_turns) OR(spin_queue)
        OR(mutex_turns) OR(mutex_sum) OR(mutex_flag) OR(atomic_flag_set) OR(no_flag) fulfil;
    if (!strncmp(words[1], "file", 4)) {
        if (!fork()) return routine(1), 0;
        return routine(0), wait(NULL), 0;
    }
    pthread_t thread;
    sem_init(&has_event, 0, 0);
    pthread_create(&thread, NULL, second, NULL);
    IS(detach) ? detach() : routine(0);
    return pthread_join(thread, NULL);
}
