/* OpenMP's tasks. Each carries a header in front of its data, which the runtime copies with it. */
#include "openmp.h"

#include <alloca.h>
#include <stdlib.h>
#include <string.h>

enum { HAS_DEPENDENCES = 1 << 3, NO_GROUP = 1 << 11, HAS_REDUCTIONS = 1 << 12, DETACHED = 1 << 13 };
enum { DEPEND_IN = 1 }; /* In a dependence object. */

struct task {
    /* The runtime reads and writes the first words of a task's data: a detached task's event, or a
     * loop's bounds and reductions. */
    word head[3];
    void (*body)(void *), (*copy)(void *, void *);
    void *source;
    size_t offset; /* Of the data. */
    bool is_loop, is_detached;
    uint64_t key, ended, siblings, group;
    struct team *team;
};

static void *data_of(struct task *task) { return (char *)task + task->offset; }

static void copy_task(void *into, void *from)
{
    struct task *task = memcpy(into, from, sizeof *task);
    if (task->is_detached) *(word *)task->source = task->head[0];
    task->copy(data_of(task), task->source);
}

static void end_task(const struct task *task, uintptr_t region)
{
    static struct call end = {.name = "", .kind = OP_COMPUTE};
    struct visit visit;
    if (!simspt_enter(&visit, &end, 0)) return;
    simspt_close_region(REGION_TASK, region);
    const uint64_t keys[] = {task->ended, task->siblings, task->group, task->team->finished};
    for (size_t i = 0; i < COUNT_OF(keys); i++)
        if (keys[i]) simspt_detail(RECORD_POST, 0, keys[i], 0, 0);
    simspt_leave(&visit, 0);
}

static void run_task(void *given)
{
    static struct call elsewhere = {.name = "", .kind = OP_SYNC};
    struct task *task = given;
    uintptr_t region = (uintptr_t)task->body + 1, outer_body = simspt_body;
    struct runtime_call interrupted = simspt_in_runtime;
    struct scope outer = simspt_scope;
    if (task->is_loop) memcpy(data_of(task), task->head, 2 * sizeof(word));
    if (task->is_detached && !task->copy) memcpy(data_of(task), task->head, sizeof(word));
    if (!interrupted.is_open) simspt_enter_runtime(&elsewhere, 0);
    simspt_leave_runtime(task->key);
    simspt_scope = (struct scope){task->team, simspt_new_key(), simspt_new_key(), task->group};
    simspt_body = (uintptr_t)task->body;
    simspt_open_region(REGION_TASK, region, 0);
    task->body(data_of(task));
    end_task(task, region);
    simspt_scope = outer;
    simspt_body = outer_body;
    if (interrupted.is_open)
        simspt_resume_runtime(interrupted.visit.call, interrupted.visit.caller);
}

static void note_dependence(uint64_t key, word address, bool writes)
{
    simspt_detail(RECORD_DEPEND, writes, key, simspt_scope.task, address);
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
        if (i < plain) note_dependence(key, items[i], i < writers);
        else note_dependence(key, object[0], object[1] != DEPEND_IN);
    }
}

/* `a` are the arguments of GOMP_task or GOMP_taskloop, whose first five are the same. */
static void spawn(openmp_function next, const word a[11], struct task header)
{
    size_t alignment = a[4] > _Alignof(struct task) ? a[4] : _Alignof(struct task);
    header.body = (void (*)(void *))a[0];
    header.source = (void *)a[1];
    header.copy = (void (*)(void *, void *))a[2];
    header.offset = (sizeof header + alignment - 1) / alignment * alignment;
    header.siblings = simspt_scope.children;
    header.team = simspt_scope.team;
    size_t size = header.offset + a[3];
    char *room = alloca((header.copy ? sizeof header : size) + alignment);
    struct task *task = (void *)(room + -(uintptr_t)room % alignment);
    *task = header;
    if (!header.copy && a[3]) memcpy(data_of(task), header.source, a[3]);
    simspt_detail(RECORD_POST, 0, header.key, 0, 0);
    next((word)run_task, (word)task, header.copy ? (word)copy_task : 0, size, alignment, a[5], a[6],
         a[7], a[8], a[9], a[10]);
}

static bool enter_in_team(struct entry_point *entry, uintptr_t return_address)
{
    return simspt_scope.team && simspt_enter_runtime(&entry->call, return_address);
}

/* Older compilers pass fewer arguments, and no flag that would make the runtime read the rest. */
EXPORT __attribute__((no_sanitize("address")))
void GOMP_task(word body, word data, word copy, word size, word alignment, word deferred,
               word flags, word dependences, word priority, word event)
{
    ENTRY_POINT(GOMP_task);
    openmp_function next = simspt_runtime_function(&entry, body);
    if (!enter_in_team(&entry, RETURN_ADDRESS)) {
        next(body, data, copy, size, alignment, deferred, flags, dependences, priority, event, 0);
        return;
    }
    struct task task = {.key = simspt_new_key(), .group = simspt_scope.group};
    task.is_detached = flags & DETACHED && data;
    if (task.is_detached) task.head[0] = *(word *)data;
    if (flags & HAS_DEPENDENCES) {
        task.ended = simspt_new_key(); /* The key after the task's own. */
        note_dependences(task.key, (const word *)dependences);
    }
    const word arguments[11] = {
        body, data, copy, size, alignment, deferred, flags, dependences, priority, event,
    };
    spawn(next, arguments, task);
    simspt_leave_runtime(0);
}

static void spawn_loop(struct entry_point *entry, uintptr_t return_address, const word a[11])
{
    openmp_function next = simspt_runtime_function(entry, a[0]);
    if (!enter_in_team(entry, return_address)) {
        next(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
        return;
    }
    bool waits = !(a[5] & NO_GROUP);
    struct task task = {.is_loop = true, .key = simspt_new_key()};
    task.group = waits ? simspt_new_key() : simspt_scope.group;
    if (a[5] & HAS_REDUCTIONS) task.head[2] = ((const word *)a[1])[2];
    spawn(next, a, task);
    simspt_leave_runtime(waits ? task.group : 0);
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
    bool recorded = enter_in_team(&entry, RETURN_ADDRESS);
    FORWARD(0, 0, 0, 0);
    if (!recorded) return;
    simspt_leave_runtime(simspt_scope.children);
    simspt_scope.children = simspt_new_key();
}

/* It waits as an empty task with these dependences would. */
EXPORT void GOMP_taskwait_depend(word dependences)
{
    ENTRY_POINT(GOMP_taskwait_depend);
    bool recorded = enter_in_team(&entry, RETURN_ADDRESS);
    FORWARD(dependences, 0, 0, 0);
    if (!recorded) return;
    uint64_t key = simspt_new_key(), ended = simspt_new_key();
    note_dependences(key, (const word *)dependences);
    simspt_leave_runtime(key);
    simspt_resume_runtime(&entry.call, simspt_in_runtime.visit.caller);
    simspt_detail(RECORD_POST, 0, ended, 0, 0);
    simspt_leave_runtime(0);
}

EXPORT void GOMP_taskgroup_start(void)
{
    ENTRY_POINT(GOMP_taskgroup_start);
    struct scope *scope = &simspt_scope;
    FORWARD(0, 0, 0, 0);
    if (!scope->team || simspt_self.depth) return;
    struct outer_group *outer = malloc(sizeof *outer);
    if (!outer) return;
    *outer = (struct outer_group){scope->group, scope->outer_groups};
    scope->outer_groups = outer;
    scope->group = simspt_new_key();
}

EXPORT void GOMP_taskgroup_end(void)
{
    ENTRY_POINT(GOMP_taskgroup_end);
    struct scope *scope = &simspt_scope;
    bool recorded = enter_in_team(&entry, RETURN_ADDRESS);
    FORWARD(0, 0, 0, 0);
    if (!recorded) return;
    simspt_leave_runtime(scope->group);
    struct outer_group *outer = scope->outer_groups;
    if (!outer) return;
    scope->group = outer->key;
    scope->outer_groups = outer->next;
    free(outer);
}
