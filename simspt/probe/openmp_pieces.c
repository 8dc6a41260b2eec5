/* Tasks in any runtime. Each runs in pieces, from one scheduling point to the next. */
#include "openmp.h"

#include <stdlib.h>

/* For a scheduling point that lies in no recorded call. */
static struct call elsewhere = {.name = "", .kind = OP_SYNC};

/* The key after it is kept for the task's end. */
uint64_t simspt_new_task_key(void)
{
    uint64_t key = simspt_new_key();
    simspt_new_key();
    return key;
}

struct task simspt_new_task(uintptr_t region, bool is_final)
{
    struct scope *scope = &simspt_scope;
    struct family *family = &scope->family;
    if (!family->parent) family->parent = simspt_new_key();
    if (!family->children) family->children = simspt_new_key();
    struct task task = {
        scope->team, region, simspt_new_task_key(), family->children, scope->group,
        scope->barriers, .is_final = is_final || family->is_final, simspt_note_origin(region),
    };
    simspt_detail(RECORD_POST, 0, task.key, 0, 0);
    return task;
}

void simspt_note_dependence(uint64_t key, word address, bool writes)
{
    uint64_t parent = simspt_scope.family.parent;
    simspt_self.depth++;
    if (parent) simspt_detail(RECORD_DEPEND, writes, key, parent, address);
    simspt_self.depth--;
}

struct family simspt_begin_family(bool is_final)
{
    struct family outer = simspt_scope.family;
    simspt_scope.family = (struct family){.is_final = is_final || outer.is_final};
    return outer;
}

struct scope simspt_scope_of(const struct task *task)
{
    return (struct scope){
        task->team, simspt_new_key(), task->group, task->barriers, {.is_final = task->is_final},
    };
}

static void begin_piece(uint64_t awaited)
{
    const struct scope *scope = &simspt_scope;
    if (simspt_in_runtime.is_open && scope->team)
        simspt_detail(RECORD_PIECE, 0, scope->team->forked, scope->barriers, scope->task);
    simspt_leave_runtime(awaited);
}

/* A call that neither waits nor ran another task ends no piece. */
void simspt_return_to_task(uint64_t awaited)
{
    if (awaited || simspt_in_runtime.is_resumed) begin_piece(awaited);
    else simspt_leave_runtime(0);
}

/* In libgomp, a thread that is slow to leave a barrier may find tasks from beyond it. */
static void catch_up_with(const struct task *task)
{
    const struct scope *scope = &simspt_scope;
    struct runtime_call call = simspt_in_runtime;
    if (!call.is_open || task->team != scope->team || task->barriers <= scope->barriers) return;
    simspt_leave_barrier(scope->barriers, true);
    simspt_resume_runtime(call.visit.call, call.visit.caller);
}

struct suspension simspt_start_task(const struct task *task, struct scope scope)
{
    catch_up_with(task);
    struct suspension outer = simspt_suspend();
    if (!outer.call.is_open) simspt_enter_runtime(&elsewhere, 0);
    simspt_scope = scope;
    simspt_body = task->region - 1;
    simspt_continue_from(&task->origin);
    begin_piece(task->key);
    simspt_open_region(REGION_TASK, task->region, 0);
    return outer;
}

void simspt_stop_task(const struct task *task, const struct suspension *outer, bool has_ended)
{
    static struct call end = {.name = "", .kind = OP_COMPUTE};
    struct visit visit;
    if (simspt_enter(&visit, &end, 0)) {
        simspt_close_region(REGION_TASK, task->region);
        const uint64_t keys[] = {
            task->is_awaited ? task->key + 1 : 0, task->siblings, task->group, task->team->finished,
        };
        for (size_t i = 0; has_ended && i < COUNT_OF(keys); i++)
            if (keys[i]) simspt_detail(RECORD_POST, 0, keys[i], 0, 0);
        if (has_ended && task->event)
            simspt_detail(RECORD_DETACH, false, task->event, task->team->forked, task->barriers);
        simspt_leave(&visit, 0);
    }
    simspt_restore(outer);
    const struct visit *interrupted = &outer->call.visit;
    if (outer->call.is_open) simspt_resume_runtime(interrupted->call, interrupted->caller);
    else if (simspt_enter_runtime(&elsewhere, 0)) begin_piece(0);
}

/* Before the runtime hears of it. Any thread may call. */
void simspt_note_fulfilment(word event, uintptr_t return_address)
{
    static struct call fulfil = {.name = "omp_fulfill_event", .kind = OP_SYNC};
    struct visit visit;
    if (!simspt_enter(&visit, &fulfil, simspt_call_site(return_address))) return;
    simspt_detail(RECORD_DETACH, true, event, 0, 0);
    simspt_leave(&visit, 0);
}

bool simspt_enter_taskwait(struct call *call, uintptr_t return_address)
{
    return simspt_scope.family.children && simspt_enter_in_team(call, return_address);
}

void simspt_leave_taskwait(void)
{
    begin_piece(simspt_scope.family.children);
    simspt_scope.family.children = 0;
}

void simspt_begin_taskgroup(void)
{
    struct scope *scope = &simspt_scope;
    struct outer_group *outer = malloc(sizeof *outer);
    if (!outer) return;
    *outer = (struct outer_group){scope->group, scope->outer_groups};
    scope->outer_groups = outer;
    scope->group = simspt_new_key();
}

void simspt_leave_taskgroup(void)
{
    struct scope *scope = &simspt_scope;
    struct outer_group *outer = scope->outer_groups;
    begin_piece(scope->group);
    if (!outer) return;
    scope->group = outer->key;
    scope->outer_groups = outer->next;
    free(outer);
}
