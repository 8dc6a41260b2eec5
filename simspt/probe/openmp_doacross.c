/* Loops with ordered(n), whose iterations post that they are done and wait for earlier ones.
 * capture/threads/doacross.py reads what they write: change the two together. */
#include "openmp.h"

enum {
    QUICK_NS = 5000,  /* Of iterations that are quicker, only some are recorded... */
    SPAN_NS = 30000,  /* ...about this far apart, and those that waited so long: */
    LONG_WAIT_NS = 3000,
    READY_NS = 80,    /* A wait that takes no longer found its iteration done. */
    INDEX_BITS = 20,
};

void simspt_begin_doacross(unsigned dimensions)
{
    struct doacross *loop = &simspt_scope.doacross;
    if (!simspt_scope.team || simspt_self.depth) return;
    *loop = (struct doacross){loop->number + 1, dimensions, {INT64_MAX}, .first = INT64_MAX};
}

static bool is_followed(void) { return simspt_scope.doacross.dimensions && !simspt_self.depth; }

static struct iteration iteration_at(const word *index)
{
    struct iteration it = {index[0], 0};
    for (unsigned i = 1; i < simspt_scope.doacross.dimensions; i++)
        it.inner = (it.inner << INDEX_BITS) + index[i];
    return it;
}

static void leave_with(struct iteration it, bool posts, uint64_t waited)
{
    const struct scope *scope = &simspt_scope;
    simspt_note(&(struct record){
        RECORD_DOACROSS, posts,
        .word = {scope->team->forked, scope->doacross.number, it.outer, it.inner, waited},
    });
    simspt_leave_runtime(0);
}

/* Posts are left out only within a row. Should they come more slowly, the next sample shows it. */
static bool enter_post(struct call *call, const word *index, uintptr_t return_address)
{
    struct doacross *loop = &simspt_scope.doacross;
    if (!is_followed()) return false;
    struct iteration it = iteration_at(index);
    bool goes_on = it.outer == loop->posted.outer + (loop->dimensions == 1);
    if (!goes_on) loop->first = it.outer, loop->to_skip = loop->done = 0;
    loop->posted = it;
    if (++loop->done <= loop->to_skip && simspt_self.last_sample < loop->began + 2 * SPAN_NS)
        return false;
    if (!simspt_enter_runtime(call, return_address)) return false;
    uint64_t now = simspt_in_runtime.visit.start, done = loop->done;
    uint64_t pace = (now - loop->began) / done + 1, fitting = SPAN_NS / pace;
    bool may_skip = goes_on && pace < QUICK_NS && !simspt_on_call && simspt_sample_period;
    loop->to_skip = may_skip ? (uint32_t)(fitting < 8 * done ? fitting : 8 * done) : 0;
    loop->began = now;
    loop->done = 0;
    return true;
}

#define POST(function, parameters, ...)                                  \
    EXPORT void function parameters                                      \
    {                                                                    \
        ENTRY_POINT(function);                                           \
        bool recorded = enter_post(&entry.call, index, RETURN_ADDRESS);  \
        simspt_self.depth++;                                             \
        FORWARD(__VA_ARGS__, 0);                                         \
        simspt_self.depth--;                                             \
        if (recorded) leave_with(simspt_scope.doacross.posted, true, 0); \
    }

POST(GOMP_doacross_post, (const word *index), (word)index, 0, 0)
POST(GOMP_doacross_ull_post, (const word *index), (word)index, 0, 0)
POST(__kmpc_doacross_post, (word a, word b, const word *index), a, b, (word)index)

struct sink {
    struct iteration awaited;
    enum { UNSEEN, TIMED, RECORDED } how;
    uint64_t began;
};

/* Whether this thread posted it, and would under any change. */
static bool stays_on_thread(struct iteration it)
{
    const struct doacross *loop = &simspt_scope.doacross;
    if (loop->dimensions > 1)
        return it.outer == loop->posted.outer && it.inner <= loop->posted.inner;
    return simspt_scope.loop.schedule <= WORK_STATIC && loop->first <= it.outer
        && it.outer <= loop->posted.outer;
}

static struct sink before_wait(struct call *call, const word *index, uintptr_t return_address)
{
    const struct doacross *loop = &simspt_scope.doacross;
    struct sink it = {.how = UNSEEN};
    if (is_followed()) {
        it.awaited = iteration_at(index);
        bool is_own = stays_on_thread(it.awaited);
        if (!is_own && loop->done && it.awaited.inner) it.how = TIMED;
        else if (!is_own && simspt_enter_runtime(call, return_address)) it.how = RECORDED;
    }
    simspt_self.depth++;
    if (it.how == TIMED) it.began = simspt_now();
    return it;
}

/* The time of the waits that are left out goes to the next that is not. */
static void after_wait(const struct sink *it, struct call *call, uintptr_t return_address)
{
    struct doacross *loop = &simspt_scope.doacross;
    uint64_t took = it->how == TIMED ? simspt_now() - it->began : 0;
    simspt_self.depth--;
    if (took > READY_NS) loop->waited += took;
    if (it->how != RECORDED && !(took > LONG_WAIT_NS && simspt_enter_runtime(call, return_address)))
        return;
    leave_with(it->awaited, false, loop->waited);
    loop->waited = 0;
}

/* GCC passes an argument for each dimension. It reads sixteen, however many there are. */
#define SIXTEEN(type)                                                                       \
    type a, type b, type c, type d, type e, type f, type g, type h, type i, type j, type k, \
        type l, type m, type n, type o, type p
#define WAIT(function)                                                                     \
    EXPORT __attribute__((no_sanitize("address"))) void function(SIXTEEN(word))            \
    {                                                                                      \
        ENTRY_POINT(function);                                                             \
        void (*next)(word, ...) = (void *)simspt_runtime_function(&entry, RETURN_ADDRESS); \
        struct sink it = before_wait(&entry.call, (word[]){SIXTEEN()}, RETURN_ADDRESS);    \
        next(SIXTEEN());                                                                   \
        after_wait(&it, &entry.call, RETURN_ADDRESS);                                      \
    }

WAIT(GOMP_doacross_wait)
WAIT(GOMP_doacross_ull_wait)

EXPORT void __kmpc_doacross_wait(word a, word b, const word *index)
{
    ENTRY_POINT(__kmpc_doacross_wait);
    struct sink it = before_wait(&entry.call, index, RETURN_ADDRESS);
    FORWARD(a, b, (word)index, 0);
    after_wait(&it, &entry.call, RETURN_ADDRESS);
}

EXPORT void __kmpc_doacross_init(word a, word b, word dimensions, word d)
{
    ENTRY_POINT(__kmpc_doacross_init);
    simspt_begin_doacross((unsigned)dimensions);
    FORWARD(a, b, dimensions, d);
}
