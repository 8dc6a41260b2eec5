/* GCC's tasks. Each carries a header in front of its data, which the runtime copies with it. */
#include "openmp.h"

#include <alloca.h>
#include <string.h>

enum {
    FINAL = 1 << 1, HAS_DEPENDENCES = 1 << 3, MAY_DEFER = 1 << 10, NO_GROUP = 1 << 11,
    HAS_REDUCTIONS = 1 << 12, DETACHED = 1 << 13,
};
enum { DEPEND_IN = 1 }; /* In a dependence object. */

struct header {
    /* The runtime reads and writes the first words of a task's data: a detached task's event, or a
     * loop's bounds and reductions. */
    word head[3];
    void (*body)(void *), (*copy)(void *, void *);
    void *source;
    size_t offset; /* Of the data. */
    bool is_loop, is_detached;
    struct task task;
};

static void *data_of(struct header *header) { return (char *)header + header->offset; }

static void copy_task(void *into, void *from)
{
    struct header *header = memcpy(into, from, sizeof *header);
    if (header->is_detached) *(word *)header->source = header->head[0];
    header->copy(data_of(header), header->source);
}

static void run_task(void *given)
{
    struct header *header = given;
    if (header->is_loop) memcpy(data_of(header), header->head, 2 * sizeof(word));
    if (header->is_detached && !header->copy) memcpy(data_of(header), header->head, sizeof(word));
    if (header->is_detached) header->task.event = header->head[0];
    struct suspension outer = simspt_start_task(&header->task, simspt_scope_of(&header->task));
    header->body(data_of(header));
    simspt_stop_task(&header->task, &outer, true);
}

/* Either {count, writers, addresses...}, or {0, count, writers, mutually exclusive, readers,
 * addresses..., dependence objects...}. libgomp runs the mutually exclusive ones as writers. */
static void note_dependences(uint64_t key, const word *list)
{
    bool is_short = list[0];
    word count = is_short ? list[0] : list[1], writers = is_short ? list[1] : list[2] + list[3];
    word plain = is_short ? count : writers + list[4];
    const word *items = list + (is_short ? 2 : 5);
    for (word i = 0; i < count; i++) {
        const word *object = (const word *)items[i];
        if (i < plain) simspt_note_dependence(key, items[i], i < writers);
        else simspt_note_dependence(key, object[0], object[1] != DEPEND_IN);
    }
}

/* `a` are the arguments of GOMP_task or GOMP_taskloop, whose first five are the same. */
static void spawn(openmp_function next, const word a[11], struct header header)
{
    size_t alignment = a[4] > _Alignof(struct header) ? a[4] : _Alignof(struct header);
    header.body = (void (*)(void *))a[0];
    header.source = (void *)a[1];
    header.copy = (void (*)(void *, void *))a[2];
    header.offset = (sizeof header + alignment - 1) / alignment * alignment;
    size_t size = header.offset + a[3];
    char *room = alloca((header.copy ? sizeof header : size) + alignment);
    struct header *whole = (void *)(room + -(uintptr_t)room % alignment);
    *whole = header;
    if (!header.copy && a[3]) memcpy(data_of(whole), header.source, a[3]);
    next((word)run_task, (word)whole, header.copy ? (word)copy_task : 0, size, alignment, a[5],
         a[6], a[7], a[8], a[9], a[10]);
}

/* A task that cannot be deferred is a plain call, except that its children are its own. */
static void call_task(openmp_function next, const word a[11], bool is_final)
{
    struct family outer = simspt_begin_family(is_final);
    next(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
    simspt_scope.family = outer;
}

/* Older compilers pass fewer arguments, and no flag that would make the runtime read the rest. */
EXPORT __attribute__((no_sanitize("address")))
void GOMP_task(word body, word data, word copy, word size, word alignment, word may_defer,
               word flags, word dependences, word priority, word event)
{
    ENTRY_POINT(GOMP_task);
    openmp_function next = simspt_runtime_function(&entry, body);
    const word arguments[11] = {
        body, data, copy, size, alignment, may_defer, flags, dependences, priority, event,
    };
    bool is_deferred = (uint8_t)may_defer && !simspt_scope.family.is_final;
    if (!(is_deferred || flags & HAS_DEPENDENCES)
        || !simspt_enter_in_team(&entry.call, RETURN_ADDRESS)) {
        call_task(next, arguments, flags & FINAL);
        return;
    }
    struct header header = {.task = simspt_new_task(body + 1, flags & FINAL)};
    header.is_detached = flags & DETACHED && data;
    if (header.is_detached) header.head[0] = *(word *)data;
    header.task.is_awaited = flags & HAS_DEPENDENCES;
    if (flags & HAS_DEPENDENCES) note_dependences(header.task.key, (const word *)dependences);
    spawn(next, arguments, header);
    simspt_return_to_task(is_deferred ? 0 : header.task.key + 1);
}

/* LLVM's runtime tells OMPT of the event's task, from within this call. */
#define FULFIL(function)                                                             \
    EXPORT void function(word event)                                                 \
    {                                                                                \
        ENTRY_POINT(function);                                                       \
        uintptr_t next = (uintptr_t)simspt_runtime_function(&entry, RETURN_ADDRESS); \
        simspt_fulfiller = RETURN_ADDRESS;                                           \
        if (simspt_role_of_caller(next) != MODULE_PRIVATE)                           \
            simspt_note_fulfilment(event, RETURN_ADDRESS);                           \
        FORWARD(event, 0, 0, 0);                                                     \
    }

THREAD_LOCAL uintptr_t simspt_fulfiller;
FULFIL(omp_fulfill_event)
FULFIL(omp_fulfill_event_)

static void spawn_loop(struct entry_point *entry, uintptr_t return_address, const word a[11])
{
    openmp_function next = simspt_runtime_function(entry, a[0]);
    bool is_deferred = a[5] & MAY_DEFER && !simspt_scope.family.is_final;
    if (!is_deferred || !simspt_enter_in_team(&entry->call, return_address)) {
        call_task(next, a, a[5] & FINAL);
        return;
    }
    bool waits = !(a[5] & NO_GROUP);
    struct header header = {.is_loop = true, .task = simspt_new_task(a[0] + 1, a[5] & FINAL)};
    if (waits) header.task.group = simspt_new_key();
    if (a[5] & HAS_REDUCTIONS) header.head[2] = ((const word *)a[1])[2];
    spawn(next, a, header);
    simspt_return_to_task(waits ? header.task.group : 0);
}

#define TASKLOOP(function)                                                                       \
    EXPORT void function(word a, word b, word c, word d, word e, word f, word g, word h, word i, \
                         word j, word k)                                                         \
    {                                                                                            \
        ENTRY_POINT(function);                                                                   \
        spawn_loop(&entry, RETURN_ADDRESS, (word[]){a, b, c, d, e, f, g, h, i, j, k});           \
    }

TASKLOOP(GOMP_taskloop)
TASKLOOP(GOMP_taskloop_ull)

EXPORT void GOMP_taskwait(void)
{
    ENTRY_POINT(GOMP_taskwait);
    bool recorded = simspt_enter_taskwait(&entry.call, RETURN_ADDRESS);
    FORWARD(0, 0, 0, 0);
    if (recorded) simspt_leave_taskwait();
}

/* It waits as an empty task with these dependences would. */
EXPORT void GOMP_taskwait_depend(word dependences)
{
    ENTRY_POINT(GOMP_taskwait_depend);
    bool recorded = simspt_enter_in_team(&entry.call, RETURN_ADDRESS);
    FORWARD(dependences, 0, 0, 0);
    if (!recorded) return;
    uint64_t key = simspt_new_task_key();
    note_dependences(key, (const word *)dependences);
    simspt_return_to_task(key);
}

EXPORT void GOMP_taskgroup_start(void)
{
    ENTRY_POINT(GOMP_taskgroup_start);
    simspt_self.depth++; /* LLVM's runtime would report it too. */
    FORWARD(0, 0, 0, 0);
    if (!--simspt_self.depth && simspt_scope.team) simspt_begin_taskgroup();
}

EXPORT void GOMP_taskgroup_end(void)
{
    ENTRY_POINT(GOMP_taskgroup_end);
    bool recorded = simspt_enter_in_team(&entry.call, RETURN_ADDRESS);
    FORWARD(0, 0, 0, 0);
    if (recorded) simspt_leave_taskgroup();
}
