/* Loops and sections whose chunks a runtime hands out, and the token of an ordered loop.
 *
 * LLVM's runtime tells OMPT of neither chunks nor a skipped ordered block, so its calls are wrapped
 * too. It also offers GCC's calls, which then come back to its own.
 */
#include "openmp.h"

enum { JOB_NS = 40000 }; /* Shorter chunks are merged into jobs of about this length. */
enum chunk_answer { NO_CHUNK, CHUNK_DEALT, CHUNK_FIXED };
enum { BY_RUNTIME = WORK_UNMARKED, GCC_MONOTONIC = 1 << 30 };

static bool is_llvms(openmp_function function)
{
    return simspt_role_of_caller((uintptr_t)function) == MODULE_PRIVATE;
}

/* From omp_sched_t. Each runtime has its own idea of `auto`. */
static enum work chosen_schedule(uintptr_t return_address)
{
    enum { DYNAMIC = 2, GUIDED, AUTO, LLVM_STEALING = 102 };
    ENTRY_POINT(omp_get_schedule);
    openmp_function ask = simspt_runtime_function(&entry, return_address);
    int kind = 0, chunk;
    ask((word)&kind, (word)&chunk, 0, 0, 0, 0, 0, 0, 0, 0, 0);
    kind &= GCC_MONOTONIC - 1;
    if (kind == DYNAMIC || kind == LLVM_STEALING) return WORK_DYNAMIC;
    return kind >= GUIDED && (kind != AUTO || is_llvms(ask)) ? WORK_GUIDED : WORK_STATIC;
}

static void begin_loop(struct loop loop, uintptr_t return_address)
{
    struct scope *scope = &simspt_scope;
    if (!scope->team || simspt_self.depth) return;
    simspt_end_loop(return_address);
    loop.number = scope->loop.number + 1;
    if (!loop.schedule) loop.schedule = chosen_schedule(return_address);
    scope->loop = loop;
    scope->work = loop.schedule;
}

static void note_in_loop(enum thread_record type, int kind)
{
    const struct scope *scope = &simspt_scope;
    const struct loop *loop = &scope->loop;
    simspt_note(&(struct record){
        type, (uint8_t)kind,
        .word = {scope->team->forked, scope->barriers, loop->number, loop->place, loop->merged},
    });
}

/* The clock costs more than a small chunk, so the last job's pace says how many make the next. */
static uint32_t chunks_in_next_job(const struct loop *loop, uint64_t now)
{
    if (loop->schedule == WORK_STATIC && !loop->is_ordered) return UINT32_MAX;
    bool must_see_each = loop->is_ordered || simspt_on_call || !simspt_sample_period;
    if (must_see_each || !loop->has_chunk) return 0;
    uint64_t done = loop->merged + 1, fitting = done * JOB_NS / (now - loop->began + 1);
    return (uint32_t)(fitting < 8 * done ? fitting : 8 * done);
}

/* Should chunks grow longer, the next sample shows it. */
static inline bool is_merged(struct loop *loop)
{
    if (loop->merged >= loop->to_merge) return false;
    if (simspt_self.last_sample > loop->began + JOB_NS && loop->schedule != WORK_STATIC)
        return false;
    loop->merged++;
    return true;
}

/* Ends the open operation, in which the thread asked for a chunk. */
static void leave_with_chunk(bool has_chunk, uint64_t first)
{
    struct loop *loop = &simspt_scope.loop;
    uint64_t now = simspt_in_runtime.visit.start;
    loop->place = loop->counts_down ? ~first : first;
    if (!loop->is_ordered) loop->place = 0;
    note_in_loop(RECORD_CHUNK, loop->schedule == WORK_STATIC ? CHUNK_FIXED : has_chunk);
    loop->to_merge = chunks_in_next_job(loop, now);
    loop->merged = 0;
    loop->began = now;
    loop->has_chunk = has_chunk;
    loop->has_turn = loop->has_passed = false;
    if (!has_chunk) loop->schedule = WORK_UNMARKED;
    simspt_leave_runtime(0);
}

static bool enter_loop(uintptr_t return_address)
{
    enum work schedule = simspt_scope.loop.schedule;
    return schedule && simspt_enter_runtime(simspt_call_for(schedule), return_address);
}

/* To fetch a chunk takes no time worth telling from the work before. */
static void note_chunk(bool has_chunk, uint64_t first, uintptr_t return_address)
{
    if (enter_loop(return_address)) leave_with_chunk(has_chunk, first);
}

void simspt_end_loop(uintptr_t return_address) { note_chunk(false, 0, return_address); }

static void note_turn(void)
{
    if (!simspt_scope.loop.has_turn) note_in_loop(RECORD_TURN, false);
    simspt_scope.loop.has_turn = true;
}

static void note_pass(void)
{
    note_in_loop(RECORD_TURN, true);
    simspt_scope.loop.has_passed = true;
}

/* After a call that passed the token on. If it first had to wait for it, that is an operation of
 * its own, and capture/threads/ordered.py moves the pass back to when it must have been. */
static void note_wait_and_pass(void)
{
    if (!simspt_scope.loop.has_turn) {
        struct visit visit = simspt_in_runtime.visit;
        note_turn();
        simspt_leave_runtime(0);
        simspt_resume_runtime(visit.call, visit.caller);
    }
    note_pass();
}

static bool enter_ordered(struct call *call, uintptr_t return_address, bool by_llvm)
{
    const struct loop *loop = &simspt_scope.loop;
    return loop->is_ordered && loop->has_chunk && loop->is_llvms == by_llvm
        && simspt_enter_runtime(call, return_address);
}

#define ORDERED(function, by_llvm, note)                                     \
    EXPORT void function(word a, word b)                                     \
    {                                                                        \
        ENTRY_POINT(function);                                               \
        bool recorded = enter_ordered(&entry.call, RETURN_ADDRESS, by_llvm); \
        FORWARD(a, b, 0, 0);                                                 \
        if (!recorded) return;                                               \
        note;                                                                \
        simspt_leave_runtime(0);                                             \
    }

ORDERED(__kmpc_ordered, true, note_turn())
ORDERED(__kmpc_end_ordered, true, note_pass())
ORDERED(GOMP_ordered_start, false, note_turn())
/* libgomp keeps the token until the thread fetches its next chunk. */
ORDERED(GOMP_ordered_end, false,
        if (is_llvms(simspt_runtime_function(&entry, RETURN_ADDRESS))) note_pass())

/* GCC */

static word start_loop(struct entry_point *entry, uintptr_t return_address, const word a[10],
                       struct loop loop, const word *first)
{
    openmp_function next = simspt_runtime_function(entry, return_address);
    begin_loop(loop, return_address);
    bool recorded = enter_loop(return_address);
    word result = next(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], 0);
    bool has_chunk = loop.schedule == WORK_SECTIONS ? (unsigned)result : first && (uint8_t)result;
    if (recorded) leave_with_chunk(has_chunk, has_chunk && first ? *first : 0);
    return result;
}

/* It reads ten arguments, however many there are. */
#define START(function, kind, ordered, down, first, ...)                                          \
    EXPORT __attribute__((no_sanitize("address")))                                                \
    word function(word a, word b, word c, word d, word e, word f, word g, word h, word i, word j) \
    {                                                                                             \
        ENTRY_POINT(function);                                                                    \
        __VA_ARGS__;                                                                              \
        struct loop loop = {(enum work)(kind), ordered, .counts_down = down};                     \
        return start_loop(&entry, RETURN_ADDRESS, (word[]){a, b, c, d, e, f, g, h, i, j}, loop,   \
                          (const word *)(first));                                                 \
    }

/* A combined construct has no call to start its loop. */
#define NEXT(function, kind, type)                                                          \
    EXPORT word function(word a, word b)                                                    \
    {                                                                                       \
        ENTRY_POINT(function);                                                              \
        struct loop *loop = &simspt_scope.loop;                                             \
        if (!loop->schedule) begin_loop((struct loop){(enum work)kind}, RETURN_ADDRESS);    \
        word result = FORWARD(a, b, 0, 0);                                                  \
        if (!(type)result || !is_merged(loop)) note_chunk((type)result, 0, RETURN_ADDRESS); \
        return result;                                                                      \
    }

#define ORDERED_NEXT(function, ...)                                                \
    EXPORT word function(word a, word b)                                           \
    {                                                                              \
        ENTRY_POINT(function);                                                     \
        bool recorded = enter_loop(RETURN_ADDRESS);                                \
        word result = FORWARD(a, b, 0, 0);                                         \
        if (!recorded) return result;                                              \
        if (!simspt_scope.loop.has_passed) note_wait_and_pass();                   \
        leave_with_chunk((uint8_t)result, (uint8_t)result ? *(const word *)a : 0); \
        return result;                                                             \
    }

#define LOOP(name, kind, ordered, NEXT, first, unsigned_first)                      \
    START(GOMP_loop_##name##_start, kind, ordered, (long)c < 0, first)              \
    START(GOMP_loop_ull_##name##_start, kind, ordered, !(uint8_t)a, unsigned_first) \
    NEXT(GOMP_loop_##name##_next, kind, uint8_t)                                    \
    NEXT(GOMP_loop_ull_##name##_next, kind, uint8_t)

LOOP(dynamic, WORK_DYNAMIC, false, NEXT, e, f)
LOOP(guided, WORK_GUIDED, false, NEXT, e, f)
LOOP(runtime, BY_RUNTIME, false, NEXT, d, e)
LOOP(nonmonotonic_dynamic, WORK_DYNAMIC, false, NEXT, e, f)
LOOP(nonmonotonic_guided, WORK_GUIDED, false, NEXT, e, f)
LOOP(nonmonotonic_runtime, BY_RUNTIME, false, NEXT, d, e)
LOOP(maybe_nonmonotonic_runtime, BY_RUNTIME, false, NEXT, d, e)
LOOP(ordered_static, WORK_STATIC, true, ORDERED_NEXT, e, f)
LOOP(ordered_dynamic, WORK_DYNAMIC, true, ORDERED_NEXT, e, f)
LOOP(ordered_guided, WORK_GUIDED, true, ORDERED_NEXT, e, f)
LOOP(ordered_runtime, BY_RUNTIME, true, ORDERED_NEXT, d, e)

/* Loops with task reductions name their schedule: 1 to 3 as in `enum work`, or the runtime's. */
#define GIVEN(schedule) ((schedule) % GCC_MONOTONIC <= WORK_GUIDED ? (schedule) % GCC_MONOTONIC : 0)

START(GOMP_loop_start, GIVEN(d), false, (long)c < 0, f)
START(GOMP_loop_ordered_start, GIVEN(d), true, (long)c < 0, f)
START(GOMP_loop_ull_start, GIVEN(e), false, !(uint8_t)a, g)
START(GOMP_loop_ull_ordered_start, GIVEN(e), true, !(uint8_t)a, g)
#define DOACROSS(name, kind, first)                                                                \
    START(GOMP_loop_##name##_start, kind, false, false, first, simspt_begin_doacross((unsigned)a)) \
    START(GOMP_loop_ull_##name##_start, kind, false, false, first,                                 \
          simspt_begin_doacross((unsigned)a))

DOACROSS(doacross_static, WORK_STATIC, d)
DOACROSS(doacross_dynamic, WORK_DYNAMIC, d)
DOACROSS(doacross_guided, WORK_GUIDED, d)
DOACROSS(doacross_runtime, BY_RUNTIME, c)
DOACROSS(doacross, GIVEN(c), e)
NEXT(GOMP_loop_static_next, WORK_STATIC, uint8_t)
NEXT(GOMP_loop_ull_static_next, WORK_STATIC, uint8_t)

START(GOMP_sections_start, WORK_SECTIONS, false, false, 0)
START(GOMP_sections2_start, WORK_SECTIONS, false, false, 0)
NEXT(GOMP_sections_next, WORK_SECTIONS, unsigned)

/* LLVM and Intel */

/* From kmp.h's sched_type, whose ordered kinds are those of the others plus 32. */
static struct loop llvm_loop(word given)
{
    enum { FIRST = 32, ORDERED_BIT = 64 };
    static const enum work schedules[FIRST] = {
        [1] = WORK_STATIC,  [2] = WORK_STATIC,   [3] = WORK_DYNAMIC, [4] = WORK_GUIDED,
        [6] = WORK_GUIDED,  [7] = WORK_GUIDED,   [8] = WORK_STATIC,  [9] = WORK_STATIC,
        [10] = WORK_GUIDED, [11] = WORK_GUIDED, [12] = WORK_DYNAMIC, [13] = WORK_STATIC,
        [14] = WORK_GUIDED,
    };
    return (struct loop){schedules[given % FIRST], given & ORDERED_BIT, .is_llvms = true};
}

typedef word (*dispatcher)(word, word, word, word, word, word);

static bool is_in_llvm_loop(void)
{
    return simspt_scope.loop.schedule && simspt_scope.loop.is_llvms;
}

/* Each iteration of an ordered loop ends in `fini`, which stands in for a block that it skipped. */
#define DISPATCH(size, type)                                                                       \
    EXPORT void __kmpc_dispatch_init_##size(word a, word b, word c, word d, word e, word f,        \
                                            word g)                                                \
    {                                                                                              \
        ENTRY_POINT(__kmpc_dispatch_init_##size);                                                  \
        simspt_self.depth++;                                                                       \
        simspt_runtime_function(&entry, RETURN_ADDRESS)(a, b, c, d, e, f, g, 0, 0, 0, 0);          \
        simspt_self.depth--;                                                                       \
        begin_loop(llvm_loop(c), RETURN_ADDRESS);                                                  \
    }                                                                                              \
    EXPORT word __kmpc_dispatch_next_##size(word a, word b, word c, word d, word e, word f)        \
    {                                                                                              \
        ENTRY_POINT(__kmpc_dispatch_next_##size);                                                  \
        dispatcher next = (dispatcher)(void *)simspt_runtime_function(&entry, RETURN_ADDRESS);     \
        word result = next(a, b, c, d, e, f);                                                      \
        if (is_in_llvm_loop() && (!(int)result || !is_merged(&simspt_scope.loop)))                 \
            note_chunk((int)result, (int)result ? (uint64_t)*(const type *)d : 0, RETURN_ADDRESS); \
        return result;                                                                             \
    }                                                                                              \
    EXPORT void __kmpc_dispatch_fini_##size(word a, word b)                                        \
    {                                                                                              \
        ENTRY_POINT(__kmpc_dispatch_fini_##size);                                                  \
        bool recorded =                                                                            \
            !simspt_scope.loop.has_passed && enter_ordered(&entry.call, RETURN_ADDRESS, true);     \
        FORWARD(a, b, 0, 0);                                                                       \
        if (recorded) note_wait_and_pass(), simspt_leave_runtime(0);                               \
        if (is_in_llvm_loop()) simspt_scope.loop.has_passed = false;                               \
    }

DISPATCH(4, int32_t)
DISPATCH(4u, uint32_t)
DISPATCH(8, int64_t)
DISPATCH(8u, uint64_t)
