/* GCC's OpenMP runtime, libgomp, through the calls that the compiler makes to it.
 *
 * All time inside the runtime is one open operation, so its spinning is waiting. Regions and tasks
 * run through the probe, which ends that operation first and resumes it afterwards.
 */
#pragma once
#include "threads.h"

typedef uintptr_t word; /* Every argument fits one. */
typedef word (*openmp_function)(word, word, word, word, word, word, word, word, word, word, word);

struct team {
    word reductions; /* The runtime looks for them in the first word of a region's data. */
    void (*body)(void *);
    void *data;
    uint64_t forked, finished; /* Keys. */
    const struct thread *leader;
    struct surroundings surroundings;
    int size;
};

/* What a thread is running: its part of a region, or a task. */
struct scope {
    struct team *team;
    uint64_t task, children, group; /* Keys. Tasks post the last two when they end. */
    uint64_t barriers;
    struct outer_group { uint64_t key; struct outer_group *next; } *outer_groups;
};

/* A call into the runtime, which may be cut into several operations. */
struct runtime_call {
    struct visit visit;
    bool is_open;
};

extern THREAD_LOCAL struct scope simspt_scope;
extern THREAD_LOCAL struct runtime_call simspt_in_runtime;

struct entry_point {
    struct call call;
    openmp_function next;
};

#define ENTRY_POINT(function) \
    static struct entry_point entry = {.call = {.name = #function, .kind = OP_SYNC}}

/* openmp.c */
openmp_function simspt_runtime_function(struct entry_point *entry, uintptr_t return_address);
bool simspt_enter_runtime(struct call *call, uintptr_t return_address);
void simspt_leave_runtime(uint64_t awaited); /* A key, or 0. */
void simspt_resume_runtime(struct call *call, uintptr_t caller);

#define FORWARD(a, b, c, d) \
    simspt_runtime_function(&entry, RETURN_ADDRESS)(a, b, c, d, 0, 0, 0, 0, 0, 0, 0)
