/* LLVM's and Intel's OpenMP, from what OMPT reports.
 *
 * Those runtimes also serve code from GCC, which the wrappers of GCC's calls record. A callback
 * that comes within such a wrapper finds an operation open, and does nothing.
 */
#include "ompt.h"

#include <stdlib.h>

ompt_task_query simspt_ompt_task_info;

/* What a thread is waiting in, if a callback opened that operation. */
struct wait {
    enum { NOT_WAITING, IN_BARRIER, IN_TASKWAIT, IN_TASKGROUP, FOR_DEPENDENCES, AT_END } kind;
    uint64_t key; /* Or the barrier's round. */
};

struct region {
    struct entry entry; /* Under the task that met it. */
    struct team team;   /* No leader, if it is not recorded. */
    uintptr_t reported; /* Its return address, which the barrier at its end has too. */
    struct suspension outer;
    struct wait outer_wait;
    struct team *outer_team;
    struct region *outer_region;
};

struct explicit_task {
    struct entry entry;
    struct task task; /* No team, if it is a plain call. */
    struct scope scope; /* Between the parts of an untied task. */
    struct suspension outer;
    struct wait outer_wait;
    struct explicit_task *beneath;
    word beneath_address;
    int owners; /* The table, and the thread that runs it. */
};

static THREAD_LOCAL struct wait waiting;
static THREAD_LOCAL struct region *led; /* The innermost that this thread began. */
static THREAD_LOCAL struct explicit_task *running;
static THREAD_LOCAL struct team *joined; /* The team of this thread's part, if OMPT began that. */

static struct call join = {.name = "omp_join", .kind = OP_SYNC};

/* After a tail call the address lies in the runtime, which at times also loses it. */
static uintptr_t site_of(word address)
{
    bool is_known = address && simspt_role_of_caller(address) == MODULE_PROGRAM;
    return is_known || !simspt_body ? address : simspt_body;
}

/* A region is entered under another address than its task, which the table holds too. */
static word region_address(word task) { return task + 1; }

static void on_parallel_begin(word task, word frame, word data, word size, word flags, word address)
{
    static struct call fork = {.name = "omp_fork", .kind = OP_SYNC};
    (void)frame, (void)data, (void)size;
    struct region *region = malloc(sizeof *region);
    if (!region) abort(); /* As the runtime does. */
    *region = (struct region){
        .team.region = site_of(address) - 1, .outer_team = joined, .reported = address,
        .outer = simspt_suspend(), .outer_wait = waiting, .outer_region = led,
    };
    led = region;
    joined = NULL;
    waiting.kind = NOT_WAITING;
    bool is_programs = !simspt_self.depth && simspt_begin_thread() && !(flags & OMPT_LEAGUE)
        && !simspt_is_own(address)
        && (simspt_scope.team || simspt_role_of_caller(address) != MODULE_PRIVATE);
    if (is_programs) {
        simspt_fork(&region->team, &fork, region->team.region + 1);
        simspt_enter_in_table(&region->entry, region_address(task));
    }
    simspt_scope = (struct scope){0};
}

static void end_part(void)
{
    if (!joined || waiting.kind == AT_END) return;
    simspt_end_part(&join);
    waiting.kind = AT_END;
}

static void on_parallel_end(void)
{
    struct region *region = led;
    if (!region) return;
    if (region->team.leader) {
        end_part();
        simspt_find_in_table(region->entry.address, true);
        simspt_join(&region->team);
    }
    simspt_restore(&region->outer);
    waiting = region->outer_wait;
    joined = region->outer_team;
    led = region->outer_region;
    free(region);
}

/* A worker hears of its part's end only when it next wakes, so the last barrier stands for it. */
static void on_implicit_task(word endpoint, word data, word task, word size, word index, word flags)
{
    (void)data, (void)task, (void)size;
    if ((int)endpoint != OMPT_BEGIN || flags & OMPT_INITIAL_TASK) return;
    struct region *region = led;
    if ((unsigned)index) {
        word parent = 0;
        simspt_ompt_task_info(1, NULL, &parent, NULL, NULL, NULL);
        region = (struct region *)simspt_find_in_table(region_address(parent), false);
        simspt_scope = (struct scope){0};
    }
    joined = region && region->team.leader ? &region->team : NULL;
    waiting.kind = NOT_WAITING;
    if (joined) simspt_begin_part(joined);
}

static bool ends_region(int kind, word address)
{
    if (kind == OMPT_PARALLEL_BARRIER || kind == OMPT_TEAMS_BARRIER) return true;
    bool leads = led && joined == &led->team;
    return kind == OMPT_IMPLICIT_BARRIER && address == (leads ? led->reported : 0);
}

static void begin_sync(int kind, word address)
{
    static struct call barrier = {.name = "omp_barrier", .kind = OP_SYNC};
    static struct call taskwait = {.name = "omp_taskwait", .kind = OP_SYNC};
    if (kind == OMPT_TASKGROUP) {
        simspt_begin_taskgroup();
    } else if (kind == OMPT_TASKWAIT) {
        if (simspt_enter_taskwait(&taskwait, site_of(address))) waiting.kind = IN_TASKWAIT;
    } else if (ends_region(kind, address)) {
        end_part();
    } else if (simspt_enter_barrier(&barrier, site_of(address))) {
        waiting = (struct wait){IN_BARRIER, simspt_scope.barriers};
    }
}

static void on_wait(word kind, word endpoint, word data, word task, word address)
{
    static struct call taskgroup = {.name = "omp_taskgroup", .kind = OP_SYNC};
    (void)data, (void)task;
    if ((int)kind != OMPT_TASKGROUP || (int)endpoint != OMPT_BEGIN) return;
    if (simspt_enter_in_team(&taskgroup, site_of(address))) waiting.kind = IN_TASKGROUP;
}

static void end_wait(void)
{
    if (waiting.kind == IN_BARRIER) simspt_leave_barrier(waiting.key, true);
    else if (waiting.kind == IN_TASKWAIT) simspt_leave_taskwait();
    else if (waiting.kind == IN_TASKGROUP) simspt_leave_taskgroup();
    else if (waiting.kind == FOR_DEPENDENCES) simspt_return_to_task(waiting.key);
    if (waiting.kind != AT_END) waiting.kind = NOT_WAITING;
}

static void on_sync(word kind, word endpoint, word data, word task, word address)
{
    (void)data, (void)task;
    if ((int)kind == OMPT_REDUCTION) return;
    if ((int)endpoint == OMPT_BEGIN) {
        if (simspt_scope.team && !simspt_self.depth) begin_sync((int)kind, address);
    } else if ((int)kind == OMPT_TASKWAIT    ? waiting.kind == IN_TASKWAIT
               : (int)kind == OMPT_TASKGROUP ? waiting.kind == IN_TASKGROUP
                                             : waiting.kind == IN_BARRIER) {
        end_wait();
    }
}

static void on_work(word type, word endpoint, word data, word task, word count, word address)
{
    (void)data, (void)task, (void)count;
    int kind = (int)type;
    bool begins = (int)endpoint == OMPT_BEGIN;
    bool is_loop = kind == OMPT_LOOP || kind == OMPT_STATIC_LOOP;
    if (!joined || simspt_self.depth || simspt_scope.loop.schedule) return;
    if (is_loop && begins) simspt_mark_work(WORK_STATIC, site_of(address));
    /* Clang divides sections as it does a static loop, but no thread can share one. */
    if (kind == OMPT_SECTIONS && begins) simspt_mark_work(WORK_SECTIONS, site_of(address));
    if (kind == OMPT_SINGLE)
        simspt_mark_work(begins ? WORK_SINGLE : WORK_UNMARKED, site_of(address));
}

static void on_masked(word endpoint, word data, word task, word address)
{
    (void)data, (void)task;
    simspt_mark_work((int)endpoint == OMPT_BEGIN ? WORK_MASKED : WORK_UNMARKED, site_of(address));
}

/* A team of one calls every task undeferred. Only those with if(0) start in the program's frame. */
static bool may_be_deferred(word flags, const struct ompt_frame *frame)
{
    const struct team *team = simspt_scope.team;
    if (!(flags & OMPT_UNDEFERRED)) return true;
    return !team->level && __atomic_load_n(&team->size, __ATOMIC_RELAXED) == 1
        && !simspt_scope.family.is_final
        && !(frame && frame->enter_flags & OMPT_FRAME_OF_APPLICATION);
}

static void on_task_create(word parent, word frame, word data, word flags, word has_dependences,
                           word address)
{
    static struct call create = {.name = "omp_spawn", .kind = OP_SYNC};
    static struct call depend = {.name = "omp_depend", .kind = OP_SYNC};
    (void)parent;
    if (!simspt_scope.team || simspt_self.depth || simspt_is_own(address)) return;
    if (flags & OMPT_TASKWAIT_TASK) {
        if (simspt_enter_in_team(&depend, site_of(address)))
            waiting = (struct wait){FOR_DEPENDENCES, simspt_new_task_key()};
        return;
    }
    struct explicit_task *task = flags & OMPT_EXPLICIT_TASK ? malloc(sizeof *task) : NULL;
    if (!task) return;
    task->task = (struct task){.is_final = flags & OMPT_FINAL};
    task->scope.team = NULL;
    task->owners = 1;
    uintptr_t site = site_of(address);
    if (may_be_deferred(flags, (void *)frame) && simspt_enter_runtime(&create, site)) {
        task->task = simspt_new_task(site, flags & OMPT_FINAL);
        task->task.is_awaited = (int)has_dependences;
        simspt_leave_runtime(0);
    }
    simspt_enter_in_table(&task->entry, data);
}

static void on_dependences(word data, word list, word count)
{
    const struct explicit_task *task = (void *)simspt_find_in_table(data, false);
    const struct ompt_dependence *each = (const void *)list;
    uint64_t key = waiting.kind == FOR_DEPENDENCES ? waiting.key : 0;
    if (!key && task && task != running) key = task->task.key; /* Else it is of a doacross loop. */
    for (int i = 0; key && i < (int)count; i++)
        simspt_note_dependence(key, each[i].variable, each[i].type != OMPT_DEPEND_IN);
}

static void disown(struct explicit_task *task)
{
    if (!__atomic_sub_fetch(&task->owners, 1, __ATOMIC_ACQ_REL)) free(task);
}

static void start(struct explicit_task *task, word from)
{
    __atomic_add_fetch(&task->owners, 1, __ATOMIC_RELAXED);
    task->beneath = running;
    task->beneath_address = from;
    task->outer_wait = waiting;
    running = task;
    waiting.kind = NOT_WAITING;
    if (!task->task.team) {
        task->outer.scope.family = simspt_begin_family(task->task.is_final);
        return;
    }
    if (!task->scope.team) task->scope = simspt_scope_of(&task->task);
    task->outer = simspt_start_task(&task->task, task->scope);
}

static void stop(bool has_ended)
{
    struct explicit_task *task = running;
    if (task->task.team) {
        task->scope = simspt_scope;
        simspt_stop_task(&task->task, &task->outer, has_ended);
    } else {
        simspt_scope.family = task->outer.scope.family;
    }
    waiting = task->outer_wait;
    running = task->beneath;
    disown(task);
}

static void on_task_schedule(word prior, word given, word next)
{
    int status = (int)given;
    bool is_running = running && running->entry.address == prior;
    if (status == OMPT_TASKWAIT_COMPLETE) {
        end_wait();
    } else if (status == OMPT_COMPLETE || status == OMPT_CANCEL || status == OMPT_DETACH) {
        struct explicit_task *task = (void *)simspt_find_in_table(prior, true);
        if (is_running && status == OMPT_DETACH) running->task.event = prior;
        if (is_running) stop(true);
        if (task) disown(task);
    } else if (status == OMPT_EARLY_FULFIL || status == OMPT_LATE_FULFIL) {
        /* A task cannot complete, and so be freed, until this has returned. */
        struct explicit_task *task = (void *)simspt_find_in_table(prior, false);
        if (task && status == OMPT_EARLY_FULFIL) task->task.event = prior;
        simspt_note_fulfilment(prior, simspt_fulfiller);
    } else if (status == OMPT_SWITCH || status == OMPT_YIELD) {
        /* An untied task gives its thread back at each of its scheduling points. */
        if (is_running && running->beneath_address == next) return stop(false);
        struct explicit_task *task = (void *)simspt_find_in_table(next, false);
        if (task && task != running) start(task, prior);
    }
}

#define CALLBACK(function) (ompt_callback)(void *)function

const ompt_callback simspt_ompt_callbacks[OMPT_EVENTS] = {
    [OMPT_PARALLEL_BEGIN] = on_parallel_begin,
    [OMPT_PARALLEL_END] = CALLBACK(on_parallel_end),
    [OMPT_TASK_CREATE] = on_task_create,
    [OMPT_TASK_SCHEDULE] = CALLBACK(on_task_schedule),
    [OMPT_IMPLICIT_TASK] = on_implicit_task,
    [OMPT_SYNC_REGION_WAIT] = CALLBACK(on_wait),
    [OMPT_DEPENDENCES] = CALLBACK(on_dependences),
    [OMPT_WORK] = on_work,
    [OMPT_MASKED] = CALLBACK(on_masked),
    [OMPT_SYNC_REGION] = CALLBACK(on_sync),
};
