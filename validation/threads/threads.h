/* What every generated program of threads or processes shares. */
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "work.h"

#ifdef _OPENMP
#include <omp.h>
#endif

#if defined __x86_64__
#define PAUSE() __builtin_ia32_pause()
#else
#define PAUSE() atomic_signal_fence(memory_order_seq_cst)
#endif

#define LOCK(name) pthread_mutex_lock(&s->name)
#define UNLOCK(name) pthread_mutex_unlock(&s->name)
#define AWAIT(name, condition) while (!(condition)) pthread_cond_wait(&s->name, &s->mutex)
#define REQUIRE(condition) if (!(condition)) abort()

enum { MOST_THREADS = 4, MOST_ITEMS = 1 << 16, LIMIT_S = 60 };

struct part;
typedef void Worker(struct part *, int id, int step);

/* The state of one use of an idiom. */
struct part {
    int threads, step, is_over, next, head, tail, is_closed, done, waiting, round;
    int queue[MOST_ITEMS], owner[MOST_ITEMS];
    double costs[MOST_ITEMS], sum;
    char cells[MOST_ITEMS];
    struct member {
        struct part *s;
        Worker *worker;
        int id, step;
        pthread_t thread;
    } members[MOST_THREADS];
    pthread_mutex_t mutex, guard;
    pthread_cond_t filled, emptied, finished;
    pthread_barrier_t gate, barrier;
    pthread_spinlock_t spinlock;
    pthread_rwlock_t rwlock;
    sem_t full, room, turn, replies[MOST_THREADS];
    _Alignas(64) atomic_int ticket;
    _Alignas(64) atomic_int arrived, generation, is_taken;
    _Alignas(64) atomic_int made;
    _Alignas(64) atomic_int used;
    _Alignas(64) atomic_int own[MOST_THREADS];
    _Alignas(64) atomic_long total;
#ifdef _OPENMP
    omp_lock_t lock;
#endif
};

static void prepare(struct part *s) {
    pthread_mutex_init(&s->mutex, NULL), pthread_mutex_init(&s->guard, NULL);
    pthread_cond_init(&s->filled, NULL), pthread_cond_init(&s->emptied, NULL);
    pthread_cond_init(&s->finished, NULL);
    pthread_spin_init(&s->spinlock, 0), pthread_rwlock_init(&s->rwlock, NULL);
    sem_init(&s->full, 0, 0), sem_init(&s->turn, 0, 1);
    for (int id = 0; id < MOST_THREADS; id++) sem_init(&s->replies[id], 0, 0);
}

/* Before a step, while no other thread looks. */
static inline void reset(struct part *s, int threads) {
    s->threads = threads, s->next = s->head = s->tail = s->is_closed = 0;
    s->ticket = s->made = s->used = 0;
    for (int id = 0; id < threads; id++) s->own[id] = 0;
}

static void *serve(void *argument) {
    struct member *member = argument;
    member->worker(member->s, member->id, member->step);
    return NULL;
}

static inline void start(struct part *s, Worker *worker, int first, int step) {
    for (int id = first; id < s->threads; id++) {
        s->members[id] = (struct member){s, worker, id, step};
        REQUIRE(!pthread_create(&s->members[id].thread, NULL, serve, &s->members[id]));
    }
}

static inline void join(struct part *s, int first) {
    for (int id = first; id < s->threads; id++) pthread_join(s->members[id].thread, NULL);
}

/* Shares the items out evenly by their expected costs, which it clears. The long ones go first. */
static inline void plan(struct part *s, int items) {
    double load[MOST_THREADS] = {0}, mean = 0;
    for (int i = 0; i < items; i++) mean += s->costs[i] / items;
    for (int is_long = 1; is_long >= 0; is_long--)
        for (int i = 0; i < items; i++) {
            if ((s->costs[i] > 1.5 * mean) != is_long) continue;
            int least = 0;
            for (int id = 1; id < s->threads; id++) least = load[id] < load[least] ? id : least;
            load[s->owner[i] = least] += s->costs[i];
        }
    memset(s->costs, 0, items * sizeof *s->costs);
}

static inline void put(int fd, const void *data, size_t bytes) {
    REQUIRE(write(fd, data, bytes) == (ssize_t)bytes);
}

/* False at the end of the stream. */
static inline int get(int fd, void *data, size_t bytes) {
    for (ssize_t got; bytes; bytes -= got, data = (char *)data + got) {
        REQUIRE((got = read(fd, data, bytes)) >= 0);
        if (!got) return 0;
    }
    return 1;
}

static inline pid_t forked(void) {
    pid_t child = fork();
    REQUIRE(child >= 0);
    return child;
}

static inline void reap(pid_t child) {
    int status;
    REQUIRE(waitpid(child, &status, 0) > 0 && !status);
}

static int whole_run(void) {
    alarm(LIMIT_S);
    set_up(), run(), finish();
    return 0;
}

/* In a new process, so that no thread that an OpenMP runtime left spinning disturbs the next run. */
static double timed_run(void) {
    struct timespec began, ended;
    clock_gettime(CLOCK_MONOTONIC, &began);
    pid_t child = forked();
    if (!child) _exit(whole_run());
    reap(child);
    clock_gettime(CLOCK_MONOTONIC, &ended);
    return ended.tv_sec - began.tv_sec + (ended.tv_nsec - began.tv_nsec) / 1e9;
}

int main(int argc, char **argv) {
    if (argc < 4) return whole_run();
    compare(argv, 1);
}
