/* POSIX and C11 locks, conditions, barriers, semaphores and joins. */
#include "tree.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <stddef.h>

#include "deadlines.h"
#include "python.h"

#if __GLIBC_PREREQ(2, 30)
#define SINCE_2_30(line) line
#else
#define SINCE_2_30(line)
#endif

#if __GLIBC_PREREQ(2, 28)
#define SINCE_2_28(line) line
#else
#define SINCE_2_28(line)
#endif

#define PLAIN(type) (type *object), (object)
#define TIMED(type) (type *object, const struct timespec *until), (object, until)
#define CLOCKED(type) \
    (type *object, clockid_t clock, const struct timespec *until), (object, clock, until)

/* X(how it is wrapped, name, parameters, arguments) */
#define EACH_FUNCTION(X)                                                                      \
    X(TAKE, pthread_mutex_lock, PLAIN(pthread_mutex_t))                                       \
    X(TAKE, pthread_mutex_trylock, PLAIN(pthread_mutex_t))                                    \
    X(TAKE, pthread_mutex_timedlock, TIMED(pthread_mutex_t))                                  \
    X(RELEASE, pthread_mutex_unlock, PLAIN(pthread_mutex_t))                                  \
    X(TAKE, pthread_spin_lock, PLAIN(pthread_spinlock_t))                                     \
    X(TAKE, pthread_spin_trylock, PLAIN(pthread_spinlock_t))                                  \
    X(RELEASE, pthread_spin_unlock, PLAIN(pthread_spinlock_t))                                \
    X(TAKE, pthread_rwlock_wrlock, PLAIN(pthread_rwlock_t))                                   \
    X(TAKE, pthread_rwlock_trywrlock, PLAIN(pthread_rwlock_t))                                \
    X(TAKE, pthread_rwlock_timedwrlock, TIMED(pthread_rwlock_t))                              \
    X(SHARE, pthread_rwlock_rdlock, PLAIN(pthread_rwlock_t))                                  \
    X(SHARE, pthread_rwlock_tryrdlock, PLAIN(pthread_rwlock_t))                               \
    X(SHARE, pthread_rwlock_timedrdlock, TIMED(pthread_rwlock_t))                             \
    X(RELEASE, pthread_rwlock_unlock, PLAIN(pthread_rwlock_t))                                \
    X(WAIT, pthread_cond_wait, (pthread_cond_t *object, pthread_mutex_t *mutex),              \
      (object, mutex))                                                                        \
    X(TIMED_WAIT, pthread_cond_timedwait,                                                     \
      (pthread_cond_t *object, pthread_mutex_t *mutex, const struct timespec *until),         \
      (object, mutex, until))                                                                 \
    X(SIGNAL, pthread_cond_signal, PLAIN(pthread_cond_t))                                     \
    X(SIGNAL, pthread_cond_broadcast, PLAIN(pthread_cond_t))                                  \
    X(MEET, pthread_barrier_wait, PLAIN(pthread_barrier_t))                                   \
    X(GIVE, sem_post, PLAIN(sem_t))                                                           \
    X(DRAW, sem_wait, PLAIN(sem_t))                                                           \
    X(DRAW, sem_trywait, PLAIN(sem_t))                                                        \
    X(TIMED_DRAW, sem_timedwait, TIMED(sem_t))                                                \
    X(JOIN, pthread_join, (pthread_t object, void **value), (object, value))                  \
    X(JOIN, pthread_tryjoin_np, (pthread_t object, void **value), (object, value))            \
    X(JOIN, pthread_timedjoin_np,                                                             \
      (pthread_t object, void **value, const struct timespec *until), (object, value, until)) \
    SINCE_2_28(EACH_C11_FUNCTION(X)) SINCE_2_30(EACH_CLOCKED_FUNCTION(X))

/* The C library makes these objects just like those of POSIX. */
#define EACH_C11_FUNCTION(X)                                                            \
    X(TAKE, mtx_lock, PLAIN(pthread_mutex_t))                                           \
    X(TAKE, mtx_trylock, PLAIN(pthread_mutex_t))                                        \
    X(TAKE, mtx_timedlock, TIMED(pthread_mutex_t))                                      \
    X(RELEASE, mtx_unlock, PLAIN(pthread_mutex_t))                                      \
    X(WAIT, cnd_wait, (pthread_cond_t *object, pthread_mutex_t *mutex), (object, mutex)) \
    X(TIMED_WAIT, cnd_timedwait,                                                        \
      (pthread_cond_t *object, pthread_mutex_t *mutex, const struct timespec *until),   \
      (object, mutex, until))                                                           \
    X(SIGNAL, cnd_signal, PLAIN(pthread_cond_t))                                        \
    X(SIGNAL, cnd_broadcast, PLAIN(pthread_cond_t))                                     \
    X(JOIN, thrd_join, (pthread_t object, int *value), (object, value))

#define EACH_CLOCKED_FUNCTION(X)                                        \
    X(TAKE, pthread_mutex_clocklock, CLOCKED(pthread_mutex_t))          \
    X(TAKE, pthread_rwlock_clockwrlock, CLOCKED(pthread_rwlock_t))      \
    X(SHARE, pthread_rwlock_clockrdlock, CLOCKED(pthread_rwlock_t))     \
    X(TIMED_DRAW, sem_clockwait, CLOCKED(sem_t))                        \
    X(TIMED_WAIT, pthread_cond_clockwait,                               \
      (pthread_cond_t *object, pthread_mutex_t *mutex, clockid_t clock, \
       const struct timespec *until),                                   \
      (object, mutex, clock, until))

#define DECLARE(...) MEMBER(__VA_ARGS__)
#define MEMBER(how, name, parameters, ...) int(*name) parameters;
static struct { EACH_FUNCTION(DECLARE) } next;

/* Conditions have an older version too, which plain dlsym may prefer. */
static void *find_condition(const char *name)
{
    void *found = dlvsym(RTLD_NEXT, name, "GLIBC_2.3.2");
    return found ? found : dlsym(RTLD_NEXT, name);
}

/* All at once and early: a later search could wait for a dlopen that waits for this thread.
 * False within the search, when an allocator locks. There is then only one thread. */
static bool find_all(void)
{
    static THREAD_LOCAL volatile bool searching;
    if (searching) return false;
    searching = true;
#define FIND_PLAIN(how, name, ...) if (!next.name) next.name = dlsym(RTLD_NEXT, #name);
    next.pthread_cond_wait = find_condition("pthread_cond_wait");
    next.pthread_cond_timedwait = find_condition("pthread_cond_timedwait");
    next.pthread_cond_signal = find_condition("pthread_cond_signal");
    next.pthread_cond_broadcast = find_condition("pthread_cond_broadcast");
    EACH_FUNCTION(FIND_PLAIN)
    searching = false;
    return true;
}

__attribute__((constructor)) static void on_load(void) { find_all(); }

/* Where glibc notes that processes may share an object. A spin lock does not say. */
#define WORD(object, index) __atomic_load_n((const int *)(object) + (index), __ATOMIC_RELAXED)
#define MAY_BE_SHARED(object)                                                           \
    _Generic(object,                                                                    \
        pthread_mutex_t *: WORD(object, offsetof(pthread_mutex_t, __data.__kind) / 4) & 128, \
        pthread_rwlock_t *: WORD(object, offsetof(pthread_rwlock_t, __data.__shared) / 4),   \
        pthread_cond_t *: WORD(object, CONDITION_FLAGS) & 1,                            \
        pthread_barrier_t *: WORD(object, 3),                                           \
        default: false)
#if __GLIBC_PREREQ(2, 25)
enum { CONDITION_FLAGS = offsetof(pthread_cond_t, __data.__wrefs) / 4 };
#else
enum { CONDITION_FLAGS = offsetof(pthread_cond_t, __data.__mutex) / 4 };
#endif
#define IDENTITY(object) \
    (MAY_BE_SHARED(object) ? simspt_shared_identity((uintptr_t)(object)) : (uintptr_t)(object))

/* A robust mutex is won even if its owner died. */
#define LOCK(act, real)                                                    \
    struct lock_call taking;                                               \
    simspt_before_lock(&taking, &call, IDENTITY(object), RETURN_ADDRESS);  \
    int result = real;                                                     \
    simspt_after_lock(&taking, act, !result || result == EOWNERDEAD);

#define TAKE(real)                                                                 \
    if (is_of_gil((const void *)object)) {                                         \
        if ((const void *)object == simspt_gil_mutex) simspt_before_gil_mutex();   \
        return real;                                                               \
    }                                                                              \
    LOCK(ACT_TAKE, real)
#define SHARE(real) LOCK(ACT_SHARE, real)

#define RELEASE(real)                                                           \
    if (is_of_gil((const void *)object)) {                                      \
        int failed = real;                                                      \
        simspt_after_gil_mutex();                                               \
        return failed;                                                          \
    }                                                                           \
    struct lock_call releasing;                                                 \
    simspt_before_unlock(&releasing, &call, IDENTITY(object), RETURN_ADDRESS);  \
    int result = real;                                                          \
    simspt_after_unlock(&releasing);

#define WAIT(real)                                                         \
    struct lock_call waiting;                                              \
    uintptr_t condition = IDENTITY(object);                                \
    simspt_before_gil_wait(object);                                        \
    simspt_before_wait(&waiting, &call, IDENTITY(mutex), RETURN_ADDRESS);  \
    int result = real;                                                     \
    simspt_after_wait(&waiting, condition, result != 0);

#define SYNC(wanted, real, done)                                                  \
    struct visit visit;                                                           \
    bool recorded = (wanted) && simspt_enter_sync(&visit, &call, RETURN_ADDRESS); \
    int result = real, saved_errno = errno;                                       \
    if (recorded) simspt_leave(&visit, done);                                     \
    errno = saved_errno;

#define SHARED(act, real)                                              \
    struct visit sharing;                                              \
    uint64_t key = simspt_shared_key(object);                          \
    if (key && simspt_enter_common(&sharing, &call, RETURN_ADDRESS)) { \
        int failed = real;                                             \
        simspt_leave_semaphore(&sharing, act, object, key, !failed);   \
        return failed;                                                 \
    }

#define SIGNAL(real)                        \
    uintptr_t condition = IDENTITY(object); \
    SYNC(is_programs_signal(object, RETURN_ADDRESS), real, simspt_object(ACT_SIGNAL, condition, 0))
#define MEET(real)                        \
    uintptr_t barrier = IDENTITY(object); \
    SYNC(true, real, simspt_object(ACT_MEET, barrier, 0))
#define GIVE(real)                                             \
    SHARED(ACT_GIVE, real)                                     \
    uintptr_t identity = simspt_semaphore_identity(object);    \
    SYNC(true, real, result ? 0 : given(identity, RETURN_ADDRESS))
#define DRAW(real)                                             \
    SHARED(ACT_DRAW, real)                                     \
    uintptr_t identity = simspt_semaphore_identity(object);    \
    SYNC(true, real, polled(!result) ? drawn(object, identity, RETURN_ADDRESS) : 0)
#define JOIN(real) SYNC(true, real, polled(!result) ? simspt_object(ACT_JOIN, object, 0) : 0)

/* `ran_out` may look at `failure`. */
#define UNTIL(real, ran_out)                                                        \
    __extension__({                                                                 \
        uint64_t since = simspt_now();                                              \
        int failure = real;                                                         \
        if (ran_out) simspt_note_timed_wait(since, until, depth, RETURN_ADDRESS);   \
        failure;                                                                    \
    })
#define TIMED_WAIT(real)           \
    int depth = simspt_self.depth; \
    WAIT(UNTIL(real, failure && failure != EINVAL && !is_of_gil(mutex)))
#define TIMED_DRAW(real)           \
    int depth = simspt_self.depth; \
    DRAW(UNTIL(real, failure && errno == ETIMEDOUT))

/* Python's conditions hand a global lock around, and its semaphores are locks. */
static bool is_interpreter(uintptr_t address)
{
    return simspt_is_threaded() && simspt_role_of_caller(address) == MODULE_INTERPRETER;
}

static bool is_programs_signal(pthread_cond_t *condition, uintptr_t caller)
{
    if (simspt_is_gil_signal(condition, caller)) return false;
    return !simspt_self.depth && !is_interpreter(caller);
}

static bool is_of_gil(const void *mutex)
{
    return mutex && (mutex == simspt_gil_mutex || mutex == simspt_switch_mutex);
}

static bool polled(bool succeeded)
{
    simspt_self.outcome = succeeded ? OP_POLL_SUCCEEDED : OP_POLL_FAILED;
    return succeeded;
}

static uint64_t given(uintptr_t identity, uintptr_t caller)
{
    return simspt_object(ACT_GIVE, identity, is_interpreter(caller) ? PYTHON_LOCK : 0);
}

/* What is left tells how many of the latest posts this wait did not need. */
static uint64_t drawn(sem_t *semaphore, uintptr_t identity, uintptr_t caller)
{
    int left = 0;
    sem_getvalue(semaphore, &left);
    if (left >= PYTHON_LOCK) left = PYTHON_LOCK - 1;
    if (is_interpreter(caller)) left = PYTHON_LOCK;
    return simspt_object(ACT_DRAW, identity, left > 0 ? (uint64_t)left : 0);
}

#define WRAP(...) DEFINE(__VA_ARGS__)
#define DEFINE(how, function, parameters, arguments)                    \
    EXPORT int function parameters                                      \
    {                                                                   \
        static struct call call = {.name = #function, .kind = OP_SYNC}; \
        if (!next.function && !find_all()) return 0;                    \
        how(next.function arguments)                                    \
        return result;                                                  \
    }
EACH_FUNCTION(WRAP)
