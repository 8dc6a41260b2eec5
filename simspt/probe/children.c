/* Starting, ending and awaiting other processes. launches.c has the calls that start a program. */
#include "tree.h"

#include <dlfcn.h>
#include <errno.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define EACH_FUNCTION(X) X(fork) X(wait4) X(waitid) X(pclose) X(kill)
WRAPPED_FUNCTIONS(EACH_FUNCTION)

/* The same as before, if this frame and the caller's return address are where they were. */
__attribute__((noinline, no_sanitize("address"))) static uintptr_t climb(uintptr_t from)
{
    enum { MOST_WORDS = 4096 };
    static THREAD_LOCAL struct route { const uintptr_t *frame, *slot; uintptr_t caller; } routes[8];
    const uintptr_t *frame = __builtin_frame_address(0), *slot = frame;
    struct route *route = &routes[(uintptr_t)frame * 0x9e3779b97f4a7c15 >> 61];
    if (route->frame == frame && *route->slot == route->caller) return route->caller;
    simspt_self.depth++;
    uintptr_t frame_end, caller = simspt_unwind_to_frame(from, &frame_end);
    simspt_self.depth--;
    if (frame_end > (uintptr_t)frame && frame_end < (uintptr_t)(frame + MOST_WORDS))
        slot = (const uintptr_t *)frame_end - 1;
    if (slot != frame && *slot == caller) *route = (struct route){frame, slot, caller};
    return caller;
}

uintptr_t simspt_program_site(uintptr_t return_address)
{
    uintptr_t site = simspt_call_site(return_address);
    if (simspt_role_of_caller(site) == MODULE_RUNTIME) site = climb(site);
    enum module_role role = simspt_role_of_caller(site);
    return role != MODULE_PRIVATE && role != MODULE_LOADER && role != MODULE_PYTHON ? site : 0;
}

static bool enter_at(struct visit *visit, struct call *call, uintptr_t return_address)
{
    int saved_errno = errno;
    uintptr_t site = simspt_program_site(return_address);
    bool entered = site && simspt_enter(visit, call, site);
    errno = saved_errno;
    return entered;
}

bool simspt_enter_common(struct visit *visit, struct call *call, uintptr_t return_address)
{
    return simspt_follows_tree() && simspt_is_own_process()
        && enter_at(visit, call, return_address);
}

bool simspt_enter_in_rank(struct visit *visit, struct call *call, uintptr_t return_address)
{
    return !simspt_self.depth && simspt_self.begun && enter_at(visit, call, return_address);
}

void simspt_leave_common(const struct visit *visit)
{
    int saved_errno = errno;
    simspt_leave(visit, 0);
    errno = saved_errno;
}

static void note(enum tree_record type, int kind, pid_t process, const void *handle)
{
    simspt_detail((enum thread_record)type, kind, (uint64_t)process, (uintptr_t)handle, 0);
}

/* The program's name matters only if the probe turns out not to get into it. */
void simspt_leave_spawn(const struct visit *visit, pid_t child, const char *program)
{
    if (child > 0) note(RECORD_SPAWN, 0, child, NULL);
    if (child > 0 && program) simspt_log("runs\t%d\t%s", child, program);
    simspt_leave_common(visit);
}

/* A shell script's `&` makes a process deaf to the keyboard. */
bool simspt_is_in_background(void)
{
    struct sigaction present;
    return !sigaction(SIGINT, NULL, &present) && present.sa_handler == SIG_IGN;
}

/* A child of vfork runs in place of its parent's thread, and so records its own start there. */
void simspt_note_exec(const char *program, uintptr_t return_address)
{
    static struct call exec = COMMON_CALL("exec"), vfork = COMMON_CALL("vfork");
    struct visit visit;
    if (!simspt_follows_tree()) return;
    if (simspt_is_vforked()) {
        if (enter_at(&visit, &vfork, return_address)) simspt_leave_spawn(&visit, getpid(), program);
    } else if (simspt_enter_common(&visit, &exec, return_address)) {
        simspt_scan_modules();
        note(RECORD_EXEC, 0, 0, NULL);
        simspt_log("runs\t%d\t%s", getpid(), program);
        simspt_leave_common(&visit);
        if (simspt_on_last_call) simspt_on_last_call(true);
    }
}

EXPORT pid_t fork(void)
{
    static struct call call = COMMON_CALL("fork");
    struct visit visit;
    if (!simspt_enter_common(&visit, &call, RETURN_ADDRESS)) return NEXT(fork)();
    pid_t child = NEXT(fork)();
    if (child) {
        simspt_leave_spawn(&visit, child, NULL);
    } else {
        simspt_self.depth = 0;
        simspt_begin_thread();
    }
    return child;
}

int simspt_system(int (*system)(const char *), const char *command, uintptr_t return_address)
{
    static struct call call = COMMON_CALL("system");
    struct visit visit;
    if (!simspt_enter_common(&visit, &call, return_address)) return system(command);
    int status = system(command);
    note(RECORD_SPAWN, 0, 0, &visit);
    note(RECORD_REAP, false, 0, &visit);
    simspt_leave_common(&visit);
    return status;
}

FILE *simspt_popen(FILE *(*popen)(const char *, const char *), const char *command,
                   const char *mode, uintptr_t return_address)
{
    static struct call call = COMMON_CALL("popen");
    struct visit visit;
    if (!simspt_enter_common(&visit, &call, return_address)) return popen(command, mode);
    FILE *stream = popen(command, mode);
    if (stream) {
        simspt_forget_descriptor(fileno(stream));
        simspt_follow_stream(stream);
        note(RECORD_SPAWN, 0, 0, stream);
    }
    simspt_leave_common(&visit);
    return stream;
}

EXPORT int pclose(FILE *stream)
{
    static struct call call = COMMON_CALL("pclose");
    struct visit visit;
    int file = fileno(stream);
    struct channel channel = simspt_channel_of(file);
    bool recorded = simspt_enter_common(&visit, &call, RETURN_ADDRESS);
    if (recorded && channel.can_write) simspt_note_unflushed(stream);
    if (recorded && channel.can_write) simspt_note_channel(USE_CLOSE, channel.key, 0, 0);
    if (recorded) note(RECORD_REAP, false, 0, stream);
    int status = NEXT(pclose)(stream);
    simspt_forget_descriptor(file);
    if (recorded) simspt_leave_common(&visit);
    return status;
}

/* `found` is what wait4 returns, and `signal` is what killed it, if any. */
static void leave_wait(const struct visit *visit, pid_t found, bool has_ended, int signal,
                       bool takes_any)
{
    if (found > 0 && has_ended)
        simspt_detail((enum thread_record)RECORD_REAP, takes_any, (size_t)found, 0, (size_t)signal);
    if (found >= 0) simspt_self.outcome = found ? OP_POLL_SUCCEEDED : OP_POLL_FAILED;
    simspt_leave_common(visit);
}

static pid_t await(struct call *call, pid_t wanted, int *status, int options, struct rusage *usage,
                   uintptr_t return_address)
{
    struct visit visit;
    int own = 0;
    if (!simspt_enter_common(&visit, call, return_address))
        return NEXT(wait4)(wanted, status, options, usage);
    if (!status) status = &own;
    pid_t found = NEXT(wait4)(wanted, status, options, usage);
    bool has_ended = found > 0 && (WIFEXITED(*status) || WIFSIGNALED(*status));
    int signal = has_ended && WIFSIGNALED(*status) ? WTERMSIG(*status) : 0;
    leave_wait(&visit, found, has_ended, signal, wanted <= 0);
    return found;
}

#define WAIT(function, name, parameters, ...)             \
    EXPORT pid_t function parameters                      \
    {                                                     \
        static struct call call = COMMON_CALL(#name);     \
        return await(&call, __VA_ARGS__, RETURN_ADDRESS); \
    }

WAIT(wait, waitpid, (int *status), -1, status, 0, NULL) /* Python's threads have a `wait` too. */
WAIT(waitpid, waitpid, (pid_t child, int *status, int options), child, status, options, NULL)
WAIT(wait3, wait3, (int *status, int options, struct rusage *usage), -1, status, options, usage)
WAIT(wait4, wait4, (pid_t child, int *status, int options, struct rusage *usage), child, status,
     options, usage)

EXPORT int waitid(idtype_t type, id_t id, siginfo_t *info, int options)
{
    static struct call call = COMMON_CALL("waitid");
    struct visit visit;
    siginfo_t own;
    if (!simspt_enter_common(&visit, &call, RETURN_ADDRESS))
        return NEXT(waitid)(type, id, info, options);
    if (!info) info = &own;
    int failed = NEXT(waitid)(type, id, info, options), code = failed ? 0 : info->si_code;
    bool has_ended = code == CLD_EXITED || code == CLD_KILLED || code == CLD_DUMPED;
    int signal = has_ended && code != CLD_EXITED ? info->si_status : 0;
    bool takes_any = type == P_ALL || type == P_PGID;
    leave_wait(&visit, failed ? -1 : info->si_pid, has_ended, signal, takes_any);
    return failed;
}

/* It is recorded beforehand, as the caller may be among those who die. */
EXPORT int kill(pid_t process, int number)
{
    static struct call call = COMMON_CALL("kill");
    struct visit visit;
    if (number && simspt_enter_common(&visit, &call, RETURN_ADDRESS)) {
        note(RECORD_KILL, 0, process, NULL);
        simspt_leave_common(&visit);
    }
    return NEXT(kill)(process, number);
}
