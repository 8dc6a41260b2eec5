/* The calls that GCC makes for regions and barriers, and every compiler's for locks. */
#include "openmp.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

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

openmp_function simspt_find_in_runtime(struct entry_point *entry, uintptr_t return_address)
{
    static THREAD_LOCAL struct { const void *entry; uintptr_t caller; void *next; } known[64];
    uintptr_t caller = simspt_call_site(return_address);
    __typeof__(*known) *slot = &known[caller * 0x9e3779b97f4a7c15 >> 58];
    if (slot->entry == entry && slot->caller == caller) return slot->next;
    simspt_self.depth++;
    /* Locks have an older layout too. */
    openmp_function next = dlvsym(RTLD_NEXT, entry->call.name, "OMP_3.0");
    if (!next) next = dlsym(RTLD_NEXT, entry->call.name);
    __atomic_store_n(&entry->next, next, __ATOMIC_RELAXED);
    if (!next) next = find_beside(caller, entry->call.name);
    simspt_self.depth--;
    *slot = (__typeof__(*slot)){entry, caller, next};
    return next;
}

static void run_region(void *given)
{
    static struct call end = {.name = "GOMP_parallel_end", .kind = OP_SYNC};
    struct team *team = given;
    simspt_begin_part(team);
    team->body(team->data);
    simspt_end_part(&end);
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
    struct suspension outer = simspt_suspend();
    word result;
    if (is_programs_region(a[0])) {
        struct team team = {
            .reductions = has_reductions ? *(word *)a[1] : 0,
            .body = (void (*)(void *))a[0], .data = (void *)a[1], .region = a[0] + 1,
        };
        simspt_fork(&team, &entry->call, return_address);
        result = next((word)run_region, (word)&team, a[2], a[3], a[4], a[5], a[6], a[7], 0, 0, 0);
        simspt_join(&team);
    } else {
        simspt_scope = (struct scope){0};
        result = next(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], 0, 0, 0);
    }
    simspt_restore(&outer);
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

#define BARRIER(function, has_met)                                         \
    EXPORT word function(word a)                                           \
    {                                                                      \
        ENTRY_POINT(function);                                             \
        uint64_t round = simspt_scope.barriers;                            \
        bool recorded = simspt_enter_barrier(&entry.call, RETURN_ADDRESS); \
        word result = FORWARD(a, 0, 0, 0);                                 \
        if (recorded) simspt_leave_barrier(round, has_met);                \
        return result;                                                     \
    }

BARRIER(GOMP_barrier, true)
BARRIER(GOMP_loop_end, true)
BARRIER(GOMP_sections_end, true)
BARRIER(GOMP_barrier_cancel, !(uint8_t)result)
BARRIER(GOMP_loop_end_cancel, !(uint8_t)result)
BARRIER(GOMP_sections_end_cancel, !(uint8_t)result)
BARRIER(GOMP_single_copy_end, true)

/* The thread that gets no data runs the block, and meets the others later. */
EXPORT word GOMP_single_copy_start(void)
{
    ENTRY_POINT(GOMP_single_copy_start);
    uint64_t round = simspt_scope.barriers;
    bool recorded = simspt_enter_barrier(&entry.call, RETURN_ADDRESS);
    word data = FORWARD(0, 0, 0, 0);
    if (recorded) simspt_leave_barrier(round, data);
    if (!data) simspt_mark_work(WORK_SINGLE, RETURN_ADDRESS - 1);
    return data;
}

EXPORT word GOMP_single_start(void)
{
    ENTRY_POINT(GOMP_single_start);
    word is_chosen = FORWARD(0, 0, 0, 0);
    if ((uint8_t)is_chosen) simspt_mark_work(WORK_SINGLE, RETURN_ADDRESS);
    return is_chosen;
}

/* GCC divides a static loop inline, and this call is all that shows of it. */
EXPORT word omp_get_num_threads(void)
{
    ENTRY_POINT(omp_get_num_threads);
    const struct scope *scope = &simspt_scope;
    /* In a team that has a body, which is GCC's, nothing shows where `single nowait` ends. */
    bool may_have_left = scope->work == WORK_SINGLE && !simspt_self.depth && scope->team->body;
    if (!scope->work || may_have_left) simspt_mark_work(WORK_STATIC, RETURN_ADDRESS);
    return FORWARD(0, 0, 0, 0);
}

#define LOCK(function, lock, won)                                       \
    EXPORT word function(word a, word b, word c, word d)                \
    {                                                                   \
        ENTRY_POINT(function);                                          \
        struct lock_call taking;                                        \
        simspt_before_lock(&taking, &entry.call, lock, RETURN_ADDRESS); \
        word result = FORWARD(a, b, c, d);                              \
        simspt_after_lock(&taking, ACT_TAKE, won);                      \
        return result;                                                  \
    }

#define UNLOCK(function, lock)                                               \
    EXPORT void function(word a, word b, word c, word d)                     \
    {                                                                        \
        ENTRY_POINT(function);                                               \
        struct lock_call releasing;                                          \
        simspt_before_unlock(&releasing, &entry.call, lock, RETURN_ADDRESS); \
        FORWARD(a, b, c, d);                                                 \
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
/* OMPT tells of a release only afterwards, which is too late for a real delay under the lock. */
LOCK(__kmpc_critical, c, true)
LOCK(__kmpc_critical_with_hint, c, true)
UNLOCK(__kmpc_end_critical, c)
USER_LOCK(lock)
USER_LOCK(nest_lock)
USER_LOCK(lock_) /* Fortran's. */
USER_LOCK(nest_lock_)
