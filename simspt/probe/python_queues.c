/* Python's queues, futures, events and the like. Each call is one operation, whatever it locks, and
 * says what it needed even where it did not have to wait. */
#include "threads.h"

#include <string.h>

#include "python.h"
#include "python_api.h"

/* Up to WAIT, as PythonCall in capture/threads/events.py. */
enum role {
    PUT, GET, TASK_DONE, JOIN, SET, WAIT, COLLECT, LOOK, RUN_CALLBACKS, DRAW, GIVE, MEET,
    KEEP_BOOKS, PASS_ON, TAKE_NEXT,
};

enum { SAME_LOOK_NS = 50000 };

static struct watched {
    const char *module, *type, *method;
    enum role role;
    struct call call;
} WATCHED[] = {
#define METHOD(module, type, method, role) \
    {module, type, method, role, {.name = type "." method, .kind = OP_SYNC}}
#define FUTURES "concurrent.futures._base"
#define POOL "multiprocessing.pool"
    METHOD("threading", "Event", "set", SET),
    METHOD("threading", "Event", "wait", WAIT),
    METHOD("threading", "Event", "is_set", LOOK),
    METHOD("threading", "Semaphore", "acquire", DRAW),
    METHOD("threading", "Semaphore", "__enter__", DRAW),
    METHOD("threading", "Semaphore", "release", GIVE),
    METHOD("threading", "BoundedSemaphore", "release", GIVE),
    METHOD("threading", "Barrier", "wait", MEET),
    METHOD("queue", "Queue", "put", PUT),
    METHOD("queue", "Queue", "get", GET),
    METHOD("queue", "Queue", "task_done", TASK_DONE),
    METHOD("queue", "Queue", "join", JOIN),
    METHOD(FUTURES, "Future", "_invoke_callbacks", RUN_CALLBACKS),
    METHOD(FUTURES, "Future", "set_running_or_notify_cancel", KEEP_BOOKS),
    METHOD(FUTURES, "Future", "set_result", SET),
    METHOD(FUTURES, "Future", "set_exception", SET),
    METHOD(FUTURES, "Future", "cancel", SET),
    METHOD(FUTURES, "Future", "done", LOOK),
    METHOD(FUTURES, "Future", "result", WAIT),
    METHOD(FUTURES, "Future", "exception", WAIT),
    METHOD("asyncio.locks", "Semaphore", "release", KEEP_BOOKS),
    METHOD("asyncio.queues", "Queue", "get_nowait", KEEP_BOOKS),
    {"asyncio.tasks", NULL, "_wait", KEEP_BOOKS, {.name = "asyncio.wait", .kind = OP_SYNC}},
    METHOD(POOL, "IMapIterator", "_set", PASS_ON),
    METHOD(POOL, "IMapUnorderedIterator", "_set", PASS_ON),
    {POOL, "IMapUnorderedIterator", "__next__", TAKE_NEXT,
     {.name = "imap_unordered", .kind = OP_SYNC}},
    {POOL, "IMapIterator", "__next__", TAKE_NEXT, {.name = "imap", .kind = OP_SYNC}},
    {FUTURES, "DoneAndNotDoneFutures", "__new__", COLLECT, {.name = "wait", .kind = OP_SYNC}},
    {FUTURES, NULL, "_yield_finished_futures", COLLECT, {.name = "as_completed", .kind = OP_SYNC}},
};

/* A future's callbacks are the program's own work, so they end the call that runs them. */
static THREAD_LOCAL struct visit *setting;

static bool enter(struct visit *visit, struct call *call)
{
    return !simspt_self.depth && simspt_is_threaded()
        && simspt_enter_python(visit, call, simspt_python_user());
}

/* A worker may wait for ever in its last get, which would leave its last job without an end. */
static void end_job(void)
{
    static struct call work = {.name = "", .kind = OP_COMPUTE};
    struct visit visit;
    if (simspt_is_threaded() && !simspt_self.polling && simspt_enter_python(&visit, &work, 0))
        simspt_leave_python(&visit, 0);
}

static void note(enum role role, void *object, void *item, long capacity)
{
    uintptr_t known = item == py._Py_NoneStruct ? 0 : (uintptr_t)item;
    simspt_detail(RECORD_PYTHON_CALL, role, (uintptr_t)object, known, (uint64_t)capacity);
}

static void leave(const struct visit *visit, enum role role, bool succeeded, uint64_t act)
{
    if (role == GET || role == WAIT || role == DRAW || !succeeded)
        simspt_self.outcome = succeeded ? OP_POLL_SUCCEEDED : OP_POLL_FAILED;
    simspt_leave_python(visit, act);
}

static void *argument(void *arguments, ssize_t place)
{
    return py.PyTuple_Size(arguments) > place ? py.PyTuple_GetItem(arguments, place) : NULL;
}

static long count_in(void *object, const char *attribute)
{
    void *value = simspt_python_attribute(object, attribute);
    long count = value ? py.PyLong_AsLong(value) : 0;
    if (count < 0) py.PyErr_Clear();
    return count < 0 ? 0 : count;
}

/* An executor counts its idle workers with a semaphore, for which nobody ever waits. */
static uint64_t act_on(void *object, enum role role, uintptr_t caller)
{
    const struct python_place *place = simspt_python_place(caller);
    if (place && strstr(place->file, "concurrent/futures/")) return 0;
    long left = role == DRAW ? count_in(object, "_value") : 0;
    enum act act = role == DRAW ? ACT_DRAW : role == GIVE ? ACT_GIVE : ACT_MEET;
    return simspt_object(act, (uintptr_t)object, left < PYTHON_LOCK ? left : PYTHON_LOCK - 1);
}

static void note_finished(void *futures)
{
    void *each = futures ? py.PySequence_Tuple(futures) : NULL;
    if (!each) return py.PyErr_Clear();
    for (ssize_t i = py.PyTuple_Size(each); i--;) note(WAIT, py.PyTuple_GetItem(each, i), NULL, 0);
    py.Py_DecRef(each);
}

/* A thread asks its own event whether it has started. */
static bool is_asked_by_threading(void)
{
    simspt_self.depth++;
    const struct python_place *place = simspt_python_place(simspt_python_caller(0));
    simspt_self.depth--;
    return place && !strcmp(basename(place->file), "threading.py");
}

/* Only an answer that has turned true can end a loop. So can those that are asked with it. */
static void *look(struct call *call, void *function, void *arguments, void *keywords)
{
    static THREAD_LOCAL struct { void *awaited[32]; uint64_t since; } own;
    struct visit visit;
    void *object = argument(arguments, 0);
    void **slot = &own.awaited[(uintptr_t)object * 0x9e3779b97f4a7c15 >> 59];
    void *result = py.PyObject_Call(function, arguments, keywords);
    if (!result || result == py._Py_FalseStruct) return *slot = object, result;
    bool goes_on = own.since == simspt_self.burst_start && simspt_now() - own.since < SAME_LOOK_NS;
    bool was_awaited = *slot == object;
    if (was_awaited) *slot = NULL;
    if ((was_awaited || goes_on) && !is_asked_by_threading() && enter(&visit, call)) {
        note(WAIT, object, NULL, 0);
        leave(&visit, WAIT, true, 0);
        own.since = simspt_self.burst_start;
    }
    return result;
}

/* An iterator's results are known by their numbers, so each is like a future of its own. */
static void note_result(enum role role, void *iterator, long number)
{
    note(role, (void *)((uintptr_t)iterator ^ (uintptr_t)(number + 1) << ACT_SHIFT), NULL, 0);
}

static long length_of(void *items)
{
    ssize_t length = items ? py.PyObject_Size(items) : 0;
    if (length < 0) py.PyErr_Clear();
    return length < 0 ? 0 : (long)length;
}

static long number_of_result(const struct watched *method, void *arguments)
{
    void *iterator = argument(arguments, 0), *number = argument(arguments, 1);
    long come = count_in(iterator, "_index");
    if (method->role == TAKE_NEXT)
        return come - length_of(simspt_python_attribute(iterator, "_items"));
    if (!number || strstr(method->type, "Unordered")) return come;
    long given = py.PyLong_AsLong(number);
    if (given < 0) py.PyErr_Clear();
    return given;
}

/* Futures that are left over show that `wait` was content with the first. */
static struct call *call_of(struct watched *method, void *arguments)
{
    static struct call for_first = {.name = "wait for first", .kind = OP_SYNC};
    bool is_wait = method->role == COLLECT && method->type;
    return is_wait && length_of(argument(arguments, 2)) ? &for_first : &method->call;
}

static void *on_method(const void *data, void *function, void *arguments, void *keywords)
{
    struct watched *method = (struct watched *)data;
    enum role role = method->role;
    struct visit visit;
    if (role == RUN_CALLBACKS && setting) leave(setting, SET, true, 0), setting = NULL;
    if (role == SET && setting) note(SET, argument(arguments, 0), NULL, 0); /* A waiter's event. */
    if (role == LOOK) return look(&method->call, function, arguments, keywords);
    if (role == GET) end_job();
    if (role == RUN_CALLBACKS || !enter(&visit, call_of(method, arguments)))
        return py.PyObject_Call(function, arguments, keywords);
    void *object = argument(arguments, 0), *item = argument(arguments, 1);
    if (role == COLLECT) note_finished(method->type ? item : object);
    if (role == SET) note(SET, object, NULL, 0), setting = &visit;
    long number = role == PASS_ON || role == TAKE_NEXT ? number_of_result(method, arguments) : 0;
    void *result = py.PyObject_Call(function, arguments, keywords);
    if (role == SET && setting != &visit) return result;
    setting = NULL;
    if (role == PUT && !item && keywords) item = py.PyDict_GetItemString(keywords, "item");
    bool is_futures = !strcmp(method->module, FUTURES); /* It also raises what its job raised. */
    bool succeeded = is_futures || (result && (role == GET || result != py._Py_FalseStruct));
    uint64_t act = 0;
    if (role == PASS_ON || (role == TAKE_NEXT && result))
        note_result(role == PASS_ON ? SET : WAIT, object, number);
    succeeded |= role == TAKE_NEXT || role == KEEP_BOOKS;
    if (role == GET && (result || !simspt_self.polling)) note(GET, object, result, !result);
    if (succeeded) {
        if (role == PUT) note(PUT, object, item, count_in(object, "maxsize"));
        if (role == TASK_DONE || role == JOIN || role == WAIT) note(role, object, NULL, 0);
        if (role == DRAW || role == GIVE || role == MEET) act = act_on(object, role, visit.caller);
    }
    leave(&visit, role, succeeded, act);
    return result;
}

#define PARAMETERS void *queue, void *a, void *b, void *c, void *d

static void *put(python_method *next, PARAMETERS)
{
    static struct call call = {.name = "SimpleQueue.put", .kind = OP_SYNC};
    struct visit visit;
    if (!enter(&visit, &call)) return next(queue, a, b, c, d);
    void *result = next(queue, a, b, c, d);
    if (result) note(PUT, queue, *(void **)a, 0); /* It is given a vector of arguments. */
    leave(&visit, PUT, result, 0);
    return result;
}

static void *get(python_method *next, PARAMETERS)
{
    static struct call call = {.name = "SimpleQueue.get", .kind = OP_SYNC};
    struct visit visit;
    end_job();
    if (!enter(&visit, &call)) return next(queue, a, b, c, d);
    void *result = next(queue, a, b, c, d);
    if (result || !simspt_self.polling) note(GET, queue, result, !result);
    leave(&visit, GET, result, 0);
    return result;
}

#define EACH_SIMPLE_METHOD(X) X(put, put) X(put_nowait, put) X(get, get) X(get_nowait, get)
#define DEFINE(name, act)              \
    static python_method *next_##name; \
    static void *on_##name(PARAMETERS) { return act(next_##name, queue, a, b, c, d); }
EACH_SIMPLE_METHOD(DEFINE)

static void watch(const char *name, void *module)
{
    for (struct watched *each = WATCHED; each < WATCHED + COUNT_OF(WATCHED); each++) {
        if (strcmp(each->module, name)) continue;
        void *owner = each->type ? simspt_python_attribute(module, each->type) : module;
        simspt_wrap_function(owner, each->method, on_method, each);
    }
    if (!strcmp(name, "asyncio.base_events")) simspt_watch_asyncio(module);
    if (strcmp(name, "_queue")) return;
    void *type = simspt_python_attribute(module, "SimpleQueue");
#define REPLACE(name, act) next_##name = simspt_replace_method(type, #name, on_##name);
    EACH_SIMPLE_METHOD(REPLACE)
}

bool simspt_watch_python_modules(void)
{
    /* A module is ready once it has defined `last`. */
    static struct { const char *name, *last; void *key; bool is_watched; } awaited[] = {
        {"threading", "Thread"}, {"_queue", "SimpleQueue"}, {"queue", "LifoQueue"},
        {FUTURES, "Executor"}, {"asyncio.base_events", "BaseEventLoop"},
        {"asyncio.locks", "BoundedSemaphore"}, {"asyncio.queues", "LifoQueue"},
        {"asyncio.tasks", "_wait"}, {POOL, "ThreadPool"},
    };
    void *modules = py.PySys_GetObject("modules");
    bool any_left = false;
    for (size_t i = 0; modules && i < COUNT_OF(awaited); i++) {
        if (awaited[i].is_watched) continue;
        if (!awaited[i].key) awaited[i].key = py.PyUnicode_InternFromString(awaited[i].name);
        void *module = awaited[i].key ? py.PyDict_GetItem(modules, awaited[i].key) : NULL;
        awaited[i].is_watched = simspt_python_attribute(module, awaited[i].last);
        if (awaited[i].is_watched) watch(awaited[i].name, module);
        else any_left = true;
    }
    return any_left;
}
