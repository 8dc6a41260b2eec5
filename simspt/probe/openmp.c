/* OpenMP's parallel regions, worksharing, barriers and locks. */
#include "openmp.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

THREAD_LOCAL struct scope simspt_scope;
THREAD_LOCAL struct runtime_call simspt_in_runtime;

/* Python's packages each load a copy of the runtime, and each must reach its own. */
static void *find_beside(uintptr_t caller, const char *name)
{
    Dl_info module, found, own;
    void *library = NULL;
    if (dladdr((void *)caller, &module))
        library = dlopen(module.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
    void *function = library ? dlsym(library, name) : NULL;
    bool is_own = function && dladdr(function, &found) && dladdr(find_beside, &own)
        && found.dli_fbase == own.dli_fbase;
    if (!function || is_own) function = simspt_find_next(name);
    if (function) return function;
    fprintf(stderr, "%s: undefined symbol: %s\n", program_invocation_name, name);
    exit(127); /* As the dynamic linker would have. */
}

openmp_function simspt_runtime_function(struct entry_point *entry, uintptr_t return_address)
{
    static THREAD_LOCAL struct { const void *entry; uintptr_t caller; void *next; } known[64];
    openmp_function next = __atomic_load_n(&entry->next, __ATOMIC_RELAXED);
    if (next) return next;
    uintptr_t caller = simspt_call_site(return_address);
    __typeof__(*known) *slot = &known[caller * 0x9e3779b97f4a7c15 >> 58];
    if (slot->entry == entry && slot->caller == caller) return slot->next;
    simspt_self.depth++;
    next = dlvsym(RTLD_NEXT, entry->call.name, "OMP_3.0"); /* Locks have an older layout too. */
    if (!next) next = dlsym(RTLD_NEXT, entry->call.name);
    __atomic_store_n(&entry->next, next, __ATOMIC_RELAXED);
    if (!next) next = find_beside(caller, entry->call.name);
    simspt_self.depth--;
    *slot = (__typeof__(*slot)){entry, caller, next};
    return next;
}

bool simspt_enter_runtime(struct call *call, uintptr_t return_address)
{
    uintptr_t site = simspt_call_site(return_address);
    if (!simspt_enter(&simspt_in_runtime.visit, call, site)) return false;
    return simspt_in_runtime.is_open = true;
}

void simspt_leave_runtime(uint64_t awaited)
{
    if (!simspt_in_runtime.is_open) return;
    if (awaited) simspt_detail(RECORD_AWAIT, 0, awaited, 0, 0);
    simspt_in_runtime.is_open = false;
    simspt_leave(&simspt_in_runtime.visit, 0);
}

void simspt_resume_runtime(struct call *call, uintptr_t caller)
{
    if (!simspt_enter_runtime(call, 0)) return;
    simspt_in_runtime.visit.caller = simspt_as_recorded(caller);
    simspt_detail(RECORD_RESUME, 0, 0, 0, 0);
}

/* A worker may run its team's tasks while it idles, so it leaves a region only for the next. By
 * then the region's module may be closed, so its address is kept as it was recorded. */
static THREAD_LOCAL uintptr_t idle_region;

static void join_team(const struct team *team)
{
    if (simspt_in_runtime.is_open) {
        simspt_close_region(REGION_PARALLEL, idle_region);
        simspt_leave_runtime(team->forked);
    } else {
        simspt_self.depth = 0;
        simspt_begin_after(team->forked);
    }
    if (simspt_on_team) simspt_on_team(team->surroundings);
}

static void run_region(void *given)
{
    static struct call end = {.name = "GOMP_parallel_end", .kind = OP_SYNC};
    struct team *team = given;
    uintptr_t region = (uintptr_t)team->body + 1; /* Like a return address, just past its place. */
    bool leads = team->leader == &simspt_self;
    __atomic_add_fetch(&team->size, 1, __ATOMIC_RELAXED);
    if (leads) simspt_leave_runtime(0);
    else join_team(team);
    simspt_scope = (struct scope){team, simspt_new_key(), simspt_new_key()};
    simspt_body = (uintptr_t)team->body;
    simspt_open_region(REGION_PARALLEL, region, leads ? 0 : team->forked);
    team->body(team->data);
    if (!leads) idle_region = simspt_as_recorded(region);
    /* An operation of its own, as a worker's last wait is never written. */
    if (!simspt_enter_runtime(&end, region)) return;
    simspt_detail(RECORD_POST, 0, team->finished, 0, 0);
    simspt_leave_runtime(0);
    simspt_resume_runtime(&end, region);
}

static bool is_programs_region(word body)
{
    return !simspt_self.depth && simspt_begin_thread()
        && simspt_role_of_caller(body) == MODULE_PROGRAM;
}

static word fork_team(struct entry_point *entry, uintptr_t return_address, const word a[8],
                      bool has_reductions)
{
    openmp_function next = simspt_runtime_function(entry, a[0]);
    if (!is_programs_region(a[0]))
        return next(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], 0, 0, 0);
    simspt_become_threaded();
    struct scope outer = simspt_scope;
    uintptr_t outer_body = simspt_body;
    struct team team = {
        .reductions = has_reductions ? *(word *)a[1] : 0,
        .body = (void (*)(void *))a[0], .data = (void *)a[1],
        .forked = simspt_new_key(), .finished = simspt_new_key(), .leader = &simspt_self,
    };
    if (simspt_on_fork) team.surroundings = simspt_on_fork();
    simspt_enter_runtime(&entry->call, return_address);
    simspt_detail(RECORD_POST, 0, team.forked, 0, 0);
    word result = next((word)run_region, (word)&team, a[2], a[3], a[4], a[5], a[6], a[7], 0, 0, 0);
    simspt_close_region(REGION_PARALLEL, a[0] + 1);
    simspt_leave_runtime(team.finished);
    simspt_scope = outer;
    simspt_body = outer_body;
    return result;
}

#define PARALLEL(function, has_reductions, ...)                                         \
    EXPORT word function(word a, word b, word c, word d, ##__VA_ARGS__)                 \
    {                                                                                   \
        ENTRY_POINT(function);                                                          \
        return fork_team(&entry, RETURN_ADDRESS, (word[8]){ARGUMENTS}, has_reductions); \
    }

#define ARGUMENTS a, b, c, d
PARALLEL(GOMP_parallel, false)
PARALLEL(GOMP_parallel_reductions, true)
#undef ARGUMENTS
#define ARGUMENTS a, b, c, d, e
PARALLEL(GOMP_parallel_sections, false, word e)
#undef ARGUMENTS
#define ARGUMENTS a, b, c, d, e, f, g
PARALLEL(GOMP_parallel_loop_runtime, false, word e, word f, word g)
PARALLEL(GOMP_parallel_loop_nonmonotonic_runtime, false, word e, word f, word g)
PARALLEL(GOMP_parallel_loop_maybe_nonmonotonic_runtime, false, word e, word f, word g)
#undef ARGUMENTS
#define ARGUMENTS a, b, c, d, e, f, g, h
PARALLEL(GOMP_parallel_loop_static, false, word e, word f, word g, word h)
PARALLEL(GOMP_parallel_loop_dynamic, false, word e, word f, word g, word h)
PARALLEL(GOMP_parallel_loop_guided, false, word e, word f, word g, word h)
PARALLEL(GOMP_parallel_loop_nonmonotonic_dynamic, false, word e, word f, word g, word h)
PARALLEL(GOMP_parallel_loop_nonmonotonic_guided, false, word e, word f, word g, word h)

/* Only a barrier's last operation is its member, as that follows every task that was run in it. */
static void leave_barrier(void)
{
    const struct team *team = simspt_scope.team;
    uint64_t size = (uint64_t)__atomic_load_n(&team->size, __ATOMIC_RELAXED);
    simspt_detail(RECORD_BARRIER, 0, team->forked, simspt_scope.barriers++, size);
    simspt_leave_runtime(0);
}

#define BARRIER(function, has_met)                                                              \
    EXPORT word function(word a)                                                                \
    {                                                                                           \
        ENTRY_POINT(function);                                                                  \
        bool recorded = simspt_scope.team && simspt_enter_runtime(&entry.call, RETURN_ADDRESS); \
        word result = FORWARD(a, 0, 0, 0);                                                      \
        if (recorded) has_met ? leave_barrier() : simspt_leave_runtime(0);                      \
        return result;                                                                          \
    }

BARRIER(GOMP_barrier, true)
BARRIER(GOMP_loop_end, true)
BARRIER(GOMP_sections_end, true)
BARRIER(GOMP_barrier_cancel, !(uint8_t)result)
BARRIER(GOMP_loop_end_cancel, !(uint8_t)result)
BARRIER(GOMP_sections_end_cancel, !(uint8_t)result)
BARRIER(GOMP_single_copy_start, result) /* The thread that gets no data meets the others later. */
BARRIER(GOMP_single_copy_end, true)

/* Ordered blocks hand on one token, like a semaphore. */
#define ORDERED(function, act)                                                              \
    EXPORT void function(void)                                                              \
    {                                                                                       \
        ENTRY_POINT(function);                                                              \
        struct visit visit;                                                                 \
        bool recorded = simspt_enter_sync(&visit, &entry.call, RETURN_ADDRESS);             \
        FORWARD(0, 0, 0, 0);                                                                \
        if (recorded) simspt_leave(&visit, simspt_object(act, (word)simspt_scope.team, 0)); \
    }

ORDERED(GOMP_ordered_start, ACT_DRAW)
ORDERED(GOMP_ordered_end, ACT_GIVE)

/* Work that goes to whichever thread is free. A replay cannot deal it again, and must say so. */
static void note_dealt_work(void)
{
    static bool noted;
    if (__atomic_load_n(&noted, __ATOMIC_RELAXED) || !simspt_scope.team) return;
    if (!__atomic_exchange_n(&noted, true, __ATOMIC_RELAXED)) simspt_log("dynamic");
}

#define DEALS(function)                  \
    EXPORT word function(word a, word b) \
    {                                    \
        ENTRY_POINT(function);           \
        note_dealt_work();               \
        return FORWARD(a, b, 0, 0);      \
    }
#define SCHEDULE(name) DEALS(GOMP_loop_##name##_next) DEALS(GOMP_loop_ull_##name##_next)

DEALS(GOMP_sections_next)
SCHEDULE(dynamic)
SCHEDULE(guided)
SCHEDULE(runtime)
SCHEDULE(nonmonotonic_dynamic)
SCHEDULE(nonmonotonic_guided)
SCHEDULE(nonmonotonic_runtime)
SCHEDULE(maybe_nonmonotonic_runtime)
SCHEDULE(ordered_dynamic)
SCHEDULE(ordered_guided)
SCHEDULE(ordered_runtime)

#define LOCK(function, lock, won)                                       \
    EXPORT word function(word a)                                        \
    {                                                                   \
        ENTRY_POINT(function);                                          \
        struct lock_call taking;                                        \
        simspt_before_lock(&taking, &entry.call, lock, RETURN_ADDRESS); \
        word result = FORWARD(a, 0, 0, 0);                              \
        simspt_after_lock(&taking, ACT_TAKE, won);                      \
        return result;                                                  \
    }

#define UNLOCK(function, lock)                                               \
    EXPORT void function(word a)                                             \
    {                                                                        \
        ENTRY_POINT(function);                                               \
        struct lock_call releasing;                                          \
        simspt_before_unlock(&releasing, &entry.call, lock, RETURN_ADDRESS); \
        FORWARD(a, 0, 0, 0);                                                 \
        simspt_after_unlock(&releasing);                                     \
    }

#define USER_LOCK(name) \
    LOCK(omp_set_##name, a, true) LOCK(omp_test_##name, a, (int)result) UNLOCK(omp_unset_##name, a)

enum { UNNAMED_CRITICAL = 1, ATOMIC }; /* The runtime's two global locks need addresses. */

LOCK(GOMP_critical_start, UNNAMED_CRITICAL, true)
UNLOCK(GOMP_critical_end, UNNAMED_CRITICAL)
LOCK(GOMP_critical_name_start, a, true)
UNLOCK(GOMP_critical_name_end, a)
LOCK(GOMP_atomic_start, ATOMIC, true)
UNLOCK(GOMP_atomic_end, ATOMIC)
USER_LOCK(lock)
USER_LOCK(nest_lock)
USER_LOCK(lock_) /* Fortran's. */
USER_LOCK(nest_lock_)
