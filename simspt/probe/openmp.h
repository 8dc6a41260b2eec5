/* OpenMP. GCC's is followed through the calls that the compiler makes, LLVM's and Intel's through
 * OMPT. Both tell their story with the functions here.
 *
 * All time inside the runtime is one open operation, so its spinning is waiting. Regions and tasks
 * end that operation first and resume it afterwards. A real delay finds its site by address alone,
 * so where one call makes operations of several names, their addresses differ by a byte or two.
 */
#pragma once
#include "paths.h"
#include "threads.h"

typedef uintptr_t word; /* Every argument fits one. */
typedef word (*openmp_function)(word, word, word, word, word, word, word, word, word, word, word);

struct team {
    word reductions; /* libgomp looks for them in the first word of a region's data. */
    void (*body)(void *);
    void *data;
    uintptr_t region;          /* Like a return address, just past its place. */
    uint64_t forked, finished; /* Keys. */
    const struct thread *leader;
    struct surroundings surroundings;
    struct origin origin;
    int size, level;
};

/* How the work that follows is divided. The operation that says so is named after it. */
enum work {
    WORK_UNMARKED, WORK_STATIC, WORK_DYNAMIC, WORK_GUIDED, WORK_SECTIONS, WORK_SINGLE, WORK_MASKED,
};

/* A worksharing construct whose chunks the runtime hands out. */
struct loop {
    enum work schedule; /* WORK_UNMARKED outside one. */
    bool is_ordered, is_llvms, counts_down, has_chunk;
    bool has_turn, has_passed; /* The token of an ordered loop, in this chunk or iteration. */
    uint32_t number;           /* Within the region. */
    uint32_t merged, to_merge; /* Chunks since the last that was recorded. */
    uint64_t place, began;     /* That one's first iteration, and its time. */
};

/* A loop whose iterations wait for each other. */
struct doacross {
    uint32_t number, dimensions;
    struct iteration { uint64_t outer, inner; } posted; /* The thread's last. */
    uint64_t first;         /* Of those that it has posted in a row. */
    uint32_t done, to_skip; /* Posts since the last that was recorded. */
    uint64_t began, waited; /* That one's time, and how long unrecorded waits have taken. */
};

/* A task as the parent of others. */
struct family {
    uint64_t parent, children; /* Keys, made with the first child. Children post the second. */
    bool is_final;
};

/* What a thread is running: its part of a region, or a task. */
struct scope {
    struct team *team;
    uint64_t task, group; /* Keys. The task is 0 in the thread's own part. */
    uint64_t barriers;
    struct family family;
    struct outer_group { uint64_t key; struct outer_group *next; } *outer_groups;
    enum work work;
    struct loop loop;
    struct doacross doacross;
};

/* A call into the runtime, which may be cut into several operations. */
struct runtime_call {
    struct visit visit;
    bool is_open, is_resumed;
};

/* What a thread comes back to after a region or a task. */
struct suspension {
    struct scope scope;
    struct runtime_call call;
    uintptr_t body;
    struct continuation continuation;
};

/* One that may be deferred. It starts after `key`, and if it `is_awaited` posts the next key. */
struct task {
    struct team *team;
    uintptr_t region;
    uint64_t key, siblings, group, barriers;
    bool is_awaited, is_final;
    struct origin origin;
    word event; /* If it is detached. */
};

extern THREAD_LOCAL struct scope simspt_scope;
extern THREAD_LOCAL struct runtime_call simspt_in_runtime;
extern THREAD_LOCAL uintptr_t simspt_fulfiller; /* The last caller of omp_fulfill_event. */

/* openmp_teams.c */
bool simspt_enter_runtime(struct call *call, uintptr_t return_address);
bool simspt_enter_in_team(struct call *call, uintptr_t return_address);
void simspt_leave_runtime(uint64_t awaited); /* A key, or 0. */
void simspt_resume_runtime(struct call *call, uintptr_t caller);
struct suspension simspt_suspend(void);
void simspt_restore(const struct suspension *outer);
void simspt_fork(struct team *team, struct call *call, uintptr_t return_address);
void simspt_begin_part(struct team *team);
void simspt_end_part(struct call *end);
void simspt_join(const struct team *team);
bool simspt_enter_barrier(struct call *call, uintptr_t return_address);
void simspt_leave_barrier(uint64_t round, bool has_met);
struct call *simspt_call_for(enum work work);
void simspt_mark_work(enum work work, uintptr_t return_address);

/* openmp_pieces.c */
uint64_t simspt_new_task_key(void);
struct task simspt_new_task(uintptr_t region, bool is_final); /* Within an operation. */
void simspt_note_dependence(uint64_t key, word address, bool writes);
struct scope simspt_scope_of(const struct task *task);
struct suspension simspt_start_task(const struct task *task, struct scope scope);
void simspt_stop_task(const struct task *task, const struct suspension *outer, bool has_ended);
void simspt_note_fulfilment(word event, uintptr_t return_address);
void simspt_return_to_task(uint64_t awaited);
struct family simspt_begin_family(bool is_final); /* Returns the outer one. */
bool simspt_enter_taskwait(struct call *call, uintptr_t return_address);
void simspt_leave_taskwait(void);
void simspt_begin_taskgroup(void);
void simspt_leave_taskgroup(void);

/* openmp_loops.c */
void simspt_end_loop(uintptr_t return_address); /* If the thread is still in one. */

/* openmp_doacross.c */
void simspt_begin_doacross(unsigned dimensions);

/* openmp.c */
struct entry_point {
    struct call call;
    openmp_function next;
};

openmp_function simspt_find_in_runtime(struct entry_point *entry, uintptr_t return_address);

static inline openmp_function simspt_runtime_function(struct entry_point *entry, uintptr_t from)
{
    openmp_function next = __atomic_load_n(&entry->next, __ATOMIC_RELAXED);
    return next ? next : simspt_find_in_runtime(entry, from);
}

#define ENTRY_POINT(function) \
    static struct entry_point entry = {.call = {.name = #function, .kind = OP_SYNC}}

#define FORWARD(a, b, c, d)                                                                     \
    ((word(*)(word, word, word, word))(void *)simspt_runtime_function(&entry, RETURN_ADDRESS))( \
        a, b, c, d)
