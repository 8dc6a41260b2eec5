/* A team's fork, barriers and join, in any runtime. */
#include "openmp.h"

THREAD_LOCAL struct scope simspt_scope;
THREAD_LOCAL struct runtime_call simspt_in_runtime;

bool simspt_enter_runtime(struct call *call, uintptr_t return_address)
{
    uintptr_t site = simspt_call_site(return_address);
    if (!simspt_enter(&simspt_in_runtime.visit, call, site)) return false;
    simspt_in_runtime.is_resumed = false;
    return simspt_in_runtime.is_open = true;
}

bool simspt_enter_in_team(struct call *call, uintptr_t return_address)
{
    return simspt_scope.team && simspt_enter_runtime(call, return_address);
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
    simspt_in_runtime.is_resumed = true;
    simspt_detail(RECORD_RESUME, 0, 0, 0, 0);
}

struct suspension simspt_suspend(void)
{
    return (struct suspension){simspt_scope, simspt_in_runtime, simspt_body, simspt_continuation};
}

void simspt_restore(const struct suspension *outer)
{
    simspt_scope = outer->scope;
    simspt_body = outer->body;
    simspt_continuation = outer->continuation;
}

void simspt_fork(struct team *team, struct call *call, uintptr_t return_address)
{
    simspt_become_threaded();
    team->forked = simspt_new_key();
    team->finished = simspt_new_key();
    team->leader = &simspt_self;
    team->level = simspt_scope.team ? simspt_scope.team->level + 1 : 0;
    if (simspt_on_fork) team->surroundings = simspt_on_fork();
    simspt_enter_runtime(call, return_address);
    simspt_detail(RECORD_POST, 0, team->forked, 0, 0);
    team->origin = simspt_note_origin(team->region);
}

static void leave_team(uint64_t team, uintptr_t region, uint64_t awaited)
{
    simspt_detail(RECORD_TEAM, false, team, 0, 0);
    simspt_close_region(REGION_PARALLEL, region);
    simspt_leave_runtime(awaited);
}

void simspt_join(const struct team *team)
{
    leave_team(team->forked, team->region, team->finished);
}

/* A worker may run its team's tasks while it idles, so it leaves a region only for the next. By
 * then the region's module may be closed, so its address is kept as it was recorded. */
static THREAD_LOCAL struct { uint64_t team; uintptr_t region; } idle;

static void wake_for(const struct team *team)
{
    if (simspt_in_runtime.is_open) {
        leave_team(idle.team, idle.region, team->forked);
    } else {
        simspt_self.depth = 0;
        simspt_begin_after(team->forked);
    }
    if (simspt_on_team) simspt_on_team(team->surroundings);
}

void simspt_begin_part(struct team *team)
{
    bool leads = team->leader == &simspt_self;
    __atomic_add_fetch(&team->size, 1, __ATOMIC_RELAXED);
    if (leads) simspt_leave_runtime(0);
    else wake_for(team);
    simspt_scope = (struct scope){team};
    simspt_body = team->region - 1;
    simspt_self.depth++;
    simspt_continue_from(&team->origin);
    simspt_detail(RECORD_TEAM, true, team->forked, 0, (uint64_t)team->level);
    simspt_self.depth--;
    simspt_open_region(REGION_PARALLEL, team->region, leads ? 0 : team->forked);
}

void simspt_end_part(struct call *end)
{
    const struct team *team = simspt_scope.team;
    uintptr_t region = team->region;
    simspt_end_loop(region + 2);
    if (team->leader != &simspt_self)
        idle.team = team->forked, idle.region = simspt_as_recorded(region);
    /* An operation of its own, as a worker's last wait is never written. */
    if (!simspt_enter_runtime(end, region)) return;
    simspt_detail(RECORD_POST, 0, team->finished, 0, 0);
    simspt_leave_runtime(0);
    simspt_resume_runtime(end, region);
}

bool simspt_enter_barrier(struct call *call, uintptr_t return_address)
{
    simspt_end_loop(return_address - 1); /* A cancelled one is left without asking for more. */
    return simspt_enter_in_team(call, return_address);
}

/* Only a barrier's last operation is its member, as that follows every task that was run in it. */
void simspt_leave_barrier(uint64_t round, bool has_met)
{
    struct scope *scope = &simspt_scope;
    if (!has_met || scope->barriers != round) {
        simspt_return_to_task(0);
        return;
    }
    uint64_t size = (uint64_t)__atomic_load_n(&scope->team->size, __ATOMIC_RELAXED);
    simspt_detail(RECORD_BARRIER, 0, scope->team->forked, scope->barriers++, size);
    scope->work = WORK_UNMARKED;
    simspt_leave_runtime(0);
}

/* graph/calls.py says what these names mean. */
struct call *simspt_call_for(enum work work)
{
    static struct call calls[] = {
        [WORK_UNMARKED] = {"omp_end_work", OP_SYNC}, [WORK_STATIC] = {"omp_static", OP_SYNC},
        [WORK_DYNAMIC] = {"omp_dynamic", OP_SYNC},   [WORK_GUIDED] = {"omp_guided", OP_SYNC},
        [WORK_SECTIONS] = {"omp_sections", OP_SYNC}, [WORK_SINGLE] = {"omp_single", OP_SYNC},
        [WORK_MASKED] = {"omp_masked", OP_SYNC},
    };
    return &calls[work];
}

/* Only the outermost team's work is ever divided anew. */
void simspt_mark_work(enum work work, uintptr_t return_address)
{
    struct scope *scope = &simspt_scope;
    if (simspt_self.depth || !scope->team) return; /* An idle worker's team may be gone. */
    if (scope->task || scope->work == work || scope->team->level) return;
    if (!simspt_enter_runtime(simspt_call_for(work), return_address)) return;
    scope->work = work;
    simspt_leave_runtime(0);
}
