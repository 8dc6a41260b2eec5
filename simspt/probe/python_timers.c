/* The timers of asyncio. Its loop sleeps only until the next, so sleeps alone do not show them. */
#include "deadlines.h"

#include "python.h"
#include "python_api.h"

/* Following a timer takes this long. Where that would slow a program, only its polls are seen. */
enum { COST_NS = 2000, SPARE_NS = 4000000, TIME_PER_COST = 50 };

static void *tasks;
static uint64_t began, spent; /* Under the global lock. */
static bool is_too_dear;

static bool can_follow(void)
{
    if (is_too_dear) return false;
    spent += COST_NS;
    is_too_dear = spent > SPARE_NS && (spent - SPARE_NS) * TIME_PER_COST > simspt_now() - began;
    if (is_too_dear) simspt_leave_loop_timers();
    return !is_too_dear;
}

/* 0 if the timer does not say. */
static uint64_t due_time(void *timer)
{
    void *when = simspt_python_attribute(timer, "_when");
    double seconds = when ? py.PyFloat_AsDouble(when) : 0;
    if (seconds < 0) py.PyErr_Clear();
    return 0 < seconds && seconds < 1e9 ? (uint64_t)(seconds * 1e9 + 0.5) : 0;
}

static uintptr_t running_task(void *loop)
{
    void *ask = simspt_python_attribute(tasks, "current_task");
    void *task = ask ? py.PyObject_CallFunctionObjArgs(ask, loop, NULL) : NULL;
    if (!task) return py.PyErr_Clear(), 0;
    py.Py_DecRef(task);
    return task == py._Py_NoneStruct ? 0 : (uintptr_t)task;
}

static void *on_call_at(const void *unused, void *function, void *arguments, void *keywords)
{
    (void)unused;
    void *timer = py.PyObject_Call(function, arguments, keywords);
    uint64_t due = timer && can_follow() ? due_time(timer) : 0;
    if (due) {
        uintptr_t task = running_task(py.PyTuple_GetItem(arguments, 0));
        simspt_set_loop_timer((uintptr_t)timer, due, task, simspt_python_user());
    }
    return timer;
}

static void *on_run(const void *unused, void *function, void *arguments, void *keywords)
{
    (void)unused;
    void *timer = py.PyTuple_Size(arguments) ? py.PyTuple_GetItem(arguments, 0) : NULL;
    uint64_t due = is_too_dear ? 0 : due_time(timer);
    if (due) simspt_fire_loop_timer((uintptr_t)timer, due);
    return py.PyObject_Call(function, arguments, keywords);
}

void simspt_watch_asyncio(void *base_events)
{
    began = simspt_now();
    tasks = simspt_python_attribute(base_events, "tasks");
    void *events = simspt_python_attribute(base_events, "events");
    if (simspt_wrap_function(simspt_python_attribute(events, "TimerHandle"), "_run", on_run, NULL))
        simspt_wrap_function(simspt_python_attribute(base_events, "BaseEventLoop"), "call_at",
                             on_call_at, NULL);
}
