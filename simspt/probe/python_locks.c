/* threading.Lock and RLock. From Python 3.13 they call nothing unless they have to sleep. Any
 * thread may release one, so it is recorded as a semaphore, and read as a lock where it was one. */
#include "threads.h"

#include <pthread.h>
#include <string.h>

#include "python.h"
#include "python_api.h"

/* Up to Python 3.12, where the interpreter itself posts the semaphore when a thread ends. */
struct old_lock { void *head[2], *semaphore; unsigned long owner, count; };

static struct call acquiring = {.name = "lock.acquire", .kind = OP_SYNC};
static struct call releasing = {.name = "lock.release", .kind = OP_SYNC};
static python_method *recursion_count;
static bool awaits_modules = true;

enum nesting { FLAT, COUNTED };

static uintptr_t address_of(struct old_lock *lock)
{
    return (uintptr_t)(py.minor < 13 ? lock->semaphore : lock);
}

/* How often this thread holds an RLock. */
static long depth_of(struct old_lock *lock)
{
    if (!recursion_count) return lock->owner == (unsigned long)pthread_self() ? lock->count : 0;
    void *count = recursion_count(lock, NULL, NULL, NULL, NULL);
    long depth = count ? py.PyLong_AsLong(count) : 0;
    py.Py_DecRef(count);
    return depth;
}

static bool is_followed(void) { return !simspt_self.depth && simspt_is_threaded(); }

/* Each import ends by taking a lock, and no code has yet had the module's functions. */
static void notice_imports(uintptr_t caller)
{
    const struct python_place *place = simspt_python_place(caller);
    if (caller && !(place && *place->file == '<')) return;
    simspt_self.depth++;
    awaits_modules = simspt_watch_python_modules();
    simspt_self.depth--;
}

#define PARAMETERS void *lock, void *a, void *b, void *c, void *d

static void *acquire(python_method *next, enum nesting nesting, PARAMETERS)
{
    bool is_recorded = is_followed() && (nesting == FLAT || !depth_of(lock));
    uintptr_t caller = is_recorded ? simspt_python_user() : 0;
    if (awaits_modules && !simspt_self.depth) notice_imports(caller);
    struct visit visit;
    if (!is_recorded || !simspt_enter_python(&visit, &acquiring, caller))
        return next(lock, a, b, c, d);
    void *result = next(lock, a, b, c, d);
    bool won = result && result != py._Py_FalseStruct;
    if (won && simspt_on_hold) simspt_on_hold(address_of(lock), caller, true);
    simspt_self.outcome = won ? OP_POLL_SUCCEEDED : OP_POLL_FAILED;
    simspt_leave_python(&visit, won ? simspt_object(ACT_DRAW, address_of(lock), PYTHON_LOCK) : 0);
    return result;
}

static void *release(python_method *next, enum nesting nesting, PARAMETERS)
{
    struct visit visit;
    if (!is_followed() || (nesting == COUNTED && depth_of(lock) != 1)
        || !simspt_enter_python(&visit, &releasing, 0))
        return next(lock, a, b, c, d);
    if (simspt_on_hold) simspt_on_hold(address_of(lock), 0, false);
    void *result = next(lock, a, b, c, d);
    uint64_t object = simspt_object(ACT_GIVE, address_of(lock), PYTHON_LOCK);
    simspt_leave_python(&visit, result ? object : 0);
    return result;
}

/* X(type, method, what it does, nesting) */
#define EACH_METHOD(X)                                                            \
    X(LockType, acquire, acquire, FLAT) X(LockType, release, release, FLAT)       \
    X(LockType, __enter__, acquire, FLAT) X(LockType, __exit__, release, FLAT)    \
    X(RLock, acquire, acquire, COUNTED) X(RLock, release, release, COUNTED)       \
    X(RLock, __enter__, acquire, COUNTED) X(RLock, __exit__, release, COUNTED)    \
    X(RLock, _acquire_restore, acquire, FLAT) X(RLock, _release_save, release, FLAT)

#define DEFINE(type, name, act, nesting)                          \
    static python_method *next_##type##name;                      \
    static void *on_##type##name(PARAMETERS)                      \
    {                                                             \
        return act(next_##type##name, nesting, lock, a, b, c, d); \
    }
EACH_METHOD(DEFINE)

/* Free threading lays objects out otherwise, and before 3.10 types hide their methods. */
void simspt_watch_python_locks(void)
{
    static bool is_done;
    if (is_done || py.minor < 10 || strstr(py.Py_GetVersion(), "free-threading")) return;
    is_done = true;
    void *modules = py.PySys_GetObject("modules");
    void *module = modules ? py.PyDict_GetItemString(modules, "_thread") : NULL;
    void *LockType = simspt_python_attribute(module, "LockType");
    void *RLock = simspt_python_attribute(module, "RLock");
    recursion_count = simspt_replace_method(RLock, "_recursion_count", NULL);
#define REPLACE(type, name, act, nesting) \
    next_##type##name = simspt_replace_method(type, #name, on_##type##name);
    EACH_METHOD(REPLACE)
    notice_imports(0);
}
