/* Locks on files. Only the calls are noted here, and capture/trees/file_locks.py works out who
 * held what: change the two together. */
#undef _FILE_OFFSET_BITS /* It would rename some of these functions. */
#include "tree.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/file.h>
#include <unistd.h>

int fcntl64(int, int, ...);

#define EACH_FUNCTION(X) X(flock) X(lockf) X(lockf64) X(fcntl) X(fcntl64)
WRAPPED_FUNCTIONS(EACH_FUNCTION)

enum { DESCRIPTORS = 1024, BUCKETS = 1024 };
enum lock_use { NOW_UNLOCKED, NOW_SHARED, NOW_EXCLUSIVE, NOW_CLOSED };
enum { BY_FLOCK = 1, BY_DESCRIPTION = 2, FROM_PARENT = 4 }; /* A record's flags. */

struct request {
    int file, flags;
    enum lock_use use;
    bool waits;
    struct flock range; /* All of the file, if it is left empty. */
};

static uint64_t descriptions[DESCRIPTORS]; /* Children inherit them, as they do the files. */
static bool has_locked, was_locked[BUCKETS];

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_RELAXED)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELAXED)

static uint64_t number_in(pid_t owner, uint32_t number) { return (uint64_t)owner << 32 | number; }

void simspt_describe(int file, bool is_open)
{
    static uint32_t opened;
    if (file < 0 || file >= DESCRIPTORS) return;
    uint32_t number = is_open ? __atomic_add_fetch(&opened, 1, __ATOMIC_RELAXED) : 0;
    STORE(descriptions[file], is_open ? number_in(getpid(), DESCRIPTORS + number) : 0);
}

/* A shell opens a file and has flock(1) lock it. */
static bool is_parents(int file, uint64_t key)
{
    char path[48];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", getppid(), file);
    return !stat(path, &status) && simspt_file_key(&status) == key;
}

static void note_request(const struct request *it, const struct stat *status, uintptr_t from)
{
    uint64_t key = simspt_file_key(status), owner = number_in(getpid(), 0);
    int flags = it->flags;
    if (flags & BY_DESCRIPTION) owner = it->file < DESCRIPTORS ? LOAD(descriptions[it->file]) : 0;
    if (!owner) {
        flags |= is_parents(it->file, key) ? FROM_PARENT : 0;
        owner = number_in(flags & FROM_PARENT ? getppid() : getpid(), (uint32_t)it->file);
    }
    off_t start = it->range.l_whence == SEEK_CUR ? lseek(it->file, 0, SEEK_CUR)
        : it->range.l_whence == SEEK_END         ? status->st_size
                                                 : 0;
    uint64_t first = (uint64_t)start + (uint64_t)it->range.l_start;
    simspt_note(&(struct record){
        RECORD_FILE_LOCK, (uint8_t)it->use, (uint16_t)flags, (uint32_t)it->file,
        .word = {key, owner, first, (uint64_t)it->range.l_len},
    });
    bool takes = it->use == NOW_SHARED || it->use == NOW_EXCLUSIVE;
    if (takes) STORE(was_locked[key % BUCKETS], true), STORE(has_locked, true);
    if (simspt_on_hold) simspt_on_hold(key, simspt_program_site(from), takes);
}

/* HDF5 tries a lock on each file that it opens, which among ranks holds nobody up. */
static bool enter(struct visit *visit, struct call *call, bool waits, uintptr_t from)
{
    if (!simspt_world_size) return simspt_enter_common(visit, call, from);
    return waits && simspt_enter_in_rank(visit, call, from);
}

static void leave(const struct visit *visit, const struct request *it, int failed, uintptr_t from)
{
    int saved_errno = errno;
    struct stat status;
    if (it->use != NOW_UNLOCKED) simspt_self.outcome = failed ? OP_POLL_FAILED : OP_POLL_SUCCEEDED;
    if (!failed && !fstat(it->file, &status)) note_request(it, &status, from);
    errno = saved_errno;
    simspt_leave_common(visit);
}

#define LOCKING(label, it, real)                                         \
    static struct call call = COMMON_CALL(label);                        \
    struct visit visit;                                                  \
    bool matters = it.use == NOW_UNLOCKED ? LOAD(has_locked) : it.waits; \
    bool recorded = enter(&visit, &call, matters, RETURN_ADDRESS);       \
    int failed = real;                                                   \
    if (recorded) leave(&visit, &it, failed, RETURN_ADDRESS);            \
    return failed;

EXPORT int flock(int file, int how)
{
    enum lock_use use = how & LOCK_EX ? NOW_EXCLUSIVE : how & LOCK_SH ? NOW_SHARED : NOW_UNLOCKED;
    struct request it = {file, BY_FLOCK | BY_DESCRIPTION, use, !(how & LOCK_NB)};
    LOCKING("flock", it, NEXT(flock)(file, how))
}

#define LOCKF(function)                                                               \
    EXPORT int function(int file, int how, off_t length)                              \
    {                                                                                 \
        if (how == F_TEST) return NEXT(function)(file, how, length);                  \
        struct request it = {file, 0, how == F_ULOCK ? NOW_UNLOCKED : NOW_EXCLUSIVE,  \
                             how == F_LOCK, {.l_whence = SEEK_CUR, .l_len = length}}; \
        LOCKING("lockf", it, NEXT(function)(file, how, length))                       \
    }
LOCKF(lockf)
LOCKF(lockf64)

static struct request request_of(int file, int command, const struct flock *range)
{
    bool is_own = command == F_OFD_SETLK || command == F_OFD_SETLKW;
    enum lock_use use = range->l_type == F_WRLCK ? NOW_EXCLUSIVE
        : range->l_type == F_RDLCK               ? NOW_SHARED
                                                 : NOW_UNLOCKED;
    bool waits = command == F_SETLKW || command == F_OFD_SETLKW;
    return (struct request){file, is_own * BY_DESCRIPTION, use, waits, *range};
}

/* It reads a third argument whether or not there is one, as the C library's does. */
#define FCNTL(function)                                                                        \
    __attribute__((no_sanitize("address"))) EXPORT int function(int file, int command, ...)    \
    {                                                                                          \
        va_list rest;                                                                          \
        va_start(rest, command);                                                               \
        void *argument = va_arg(rest, void *);                                                 \
        va_end(rest);                                                                          \
        bool locks = command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK       \
            || command == F_OFD_SETLKW;                                                        \
        if (!locks || !argument) return NEXT(function)(file, command, argument);               \
        struct request it = request_of(file, command, argument);                               \
        LOCKING("fcntl", it, NEXT(function)(file, command, argument))                          \
    }
FCNTL(fcntl)
#if __GLIBC_PREREQ(2, 28)
FCNTL(fcntl64)
#endif

/* A shell does not know which of its files a child has locked. */
void simspt_note_unlocking_close(int file, struct call *call, uintptr_t from)
{
    bool may_be_locked = simspt_is_wrapper() && file > STDERR_FILENO;
    if (simspt_self.depth || !(may_be_locked || LOAD(has_locked))) return;
    int saved_errno = errno;
    struct stat status;
    struct visit visit;
    if (!fstat(file, &status) && (S_ISREG(status.st_mode) || S_ISDIR(status.st_mode))
        && (may_be_locked || LOAD(was_locked[simspt_file_key(&status) % BUCKETS]))
        && enter(&visit, call, true, from)) {
        note_request(&(struct request){file, 0, NOW_CLOSED}, &status, from);
        simspt_leave_common(&visit);
    }
    errno = saved_errno;
}
