/* When a process and its threads begin and end being recorded. */
#include "tree.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "sieve.h"
#include "usage.h"

__thread struct thread simspt_self;
int simspt_rank, simspt_world_size;
bool simspt_cpu_clock, simspt_spares_samples;

enum { SHORT_RUN_NS = 200000000 };

static enum { UNLOADED, FORKED, RUNNING, OFF } state;
static int threads_begun;
static pthread_key_t thread_exit;
static enum process_role role;
static bool is_launched, inherits;
static pid_t own_pid;
static char *unforked; /* A page that any fork but vfork wipes. */

#define EACH_FUNCTION(X) X(_exit)
WRAPPED_FUNCTIONS(EACH_FUNCTION)

static void load(void);

static bool is_in_tree(void) { return !is_launched && !simspt_world_size && state == RUNNING; }

bool simspt_follows_tree(void) { return !simspt_self.depth && simspt_self.begun && is_in_tree(); }

bool simspt_is_own_process(void) { return getpid() == own_pid; }

bool simspt_is_vforked(void) { return unforked && *unforked && !simspt_is_own_process(); }

bool simspt_is_wrapper(void) { return role == PROCESS_WRAPPER; }

/* A shell gives a background job that for its input, which tells it where all ignore SIGINT. */
void simspt_note_null_device(int file)
{
    if (role != PROCESS_WRAPPER || !inherits || !simspt_is_own_process()) return;
    if ((fcntl(file, F_GETFL) & O_ACCMODE) == O_RDONLY) simspt_log("detached");
}

static void mark_as_own(void)
{
    own_pid = getpid();
    if (!unforked) {
        char *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (page != MAP_FAILED && !madvise(page, 1, MADV_WIPEONFORK)) unforked = page;
    }
    if (unforked) *unforked = true;
}

/* What a rank's script runs besides leaves nothing. */
static bool is_wanted(void)
{
    if (simspt_has_other_openmp()) simspt_set_parallel(true);
    return simspt_is_parallel() || !is_launched;
}

static void begin_process(void)
{
    const char *clock = getenv("SIMSPT_CLOCK"), *period = getenv("SIMSPT_SAMPLE_NS");
    simspt_cpu_clock = clock && !strcmp(clock, "cpu");
    simspt_sample_period = period ? strtoull(period, NULL, 10) : 0;
    const char *began = is_launched ? NULL : getenv("SIMSPT_BEGAN_NS");
    simspt_spares_samples |= began && simspt_now() > strtoull(began, NULL, 10) + SHORT_RUN_NS;
    simspt_rank = simspt_rank_from_launcher();
    mark_as_own();
    if (simspt_open_log(inherits)) {
        if (role == PROCESS_WRAPPER) simspt_log("wrapper");
        simspt_log("bursts\t%s\t%llu", simspt_cpu_clock ? "cpu" : "wall",
                   (unsigned long long)simspt_sample_period);
        simspt_log_cores(inherits);
        simspt_log_job();
        simspt_begin_sieve();
    }
    if (!inherits) simspt_scan_modules();
    simspt_release_log();
    simspt_follow_streams();
    state = RUNNING;
}

/* The process begins where the probe first ran in it, and the probe's set-up is a pause. */
static void note_beginning(uint64_t time)
{
    if (simspt_self.buffer) simspt_self.buffer->began = time;
    simspt_note(&(struct record){RECORD_OP, OP_BEGIN, 0, 1, .op = {0, time, time}});
    simspt_note(&(struct record){RECORD_OP, OP_PAUSE, 0, 1, .op = {0, time, simspt_now()}});
}

bool simspt_begin_thread(void)
{
    struct thread *self = &simspt_self;
    if (self->begun) return true;
    if (state == UNLOADED && environ) load(); /* Other libraries' constructors run first. */
    if (state == UNLOADED || state == OFF) return false;
    int saved_errno = errno;
    self->depth++;
    uint64_t process_began = state == FORKED ? simspt_now() : 0;
    if (process_began) begin_process();
    self->begun = true;
    self->number = __atomic_fetch_add(&threads_begun, 1, __ATOMIC_RELAXED);
    pthread_setspecific(thread_exit, self);
    simspt_start_sampling();
    simspt_open_buffer();
    simspt_watch_core();
    if (process_began && is_in_tree()) note_beginning(process_began);
    self->burst_start = self->last_sample = simspt_now();
    if (simspt_cpu_clock) self->cpu_burst_start = simspt_read_clock(CLOCK_THREAD_CPUTIME_ID);
    self->depth--;
    errno = saved_errno;
    return true;
}

void simspt_end_thread(void)
{
    static struct call last_work = {.name = "", .kind = OP_COMPUTE, .is_common = true};
    struct visit visit;
    if (!simspt_self.begun) return;
    if (is_wanted() && simspt_enter(&visit, &last_work, 0))
        simspt_leave(&visit, simspt_object(ACT_END, 0, 0));
    simspt_self.depth = 1;
    simspt_stop_sampling();
    simspt_stop_watching_core();
    simspt_close_buffer(is_wanted());
}

static void on_thread_exit(void *unused)
{
    (void)unused;
    simspt_end_thread();
}

/* The child must not write to its parent's files. It gets its own as it begins: in a tree at once,
 * and after the fork of a rank's wrapper at its first call. */
static void on_fork_in_child(void)
{
    simspt_forget_sampler();
    simspt_self = (struct thread){.depth = simspt_self.depth};
    inherits = is_in_tree();
    simspt_close_log(true);
    if (inherits) simspt_set_parallel(false), simspt_inherit_modules();
    else simspt_forget_modules();
    state = state == OFF || simspt_is_parallel() ? OFF : FORKED;
    threads_begun = 0;
}

static void load(void)
{
    int saved_errno = errno;
    state = OFF;
    role = simspt_role_of_process();
    is_launched = simspt_is_launched();
    if (role == PROCESS_LAUNCHER) simspt_name_job();
    simspt_follow_launches();
    bool is_recorded = role == PROCESS_PROGRAM || (role == PROCESS_WRAPPER && !is_launched);
    if (is_recorded && !pthread_key_create(&thread_exit, on_thread_exit)) {
        pthread_atfork(NULL, NULL, on_fork_in_child);
        state = FORKED;
    }
    errno = saved_errno;
}

/* glibc gives constructors the arguments that `main` will get. */
__attribute__((constructor)) static void on_load(int count, char **arguments)
{
    (void)count;
    simspt_begin_thread();
    if (role == PROCESS_LAUNCHER) simspt_amend_launcher(arguments);
    simspt_note_arguments(arguments);
    simspt_note_named_files(arguments);
    simspt_hide_absent_functions();
}

static void note_exit(void)
{
    if (!simspt_follows_tree()) return;
    if (!inherits) simspt_note_named_files(NULL);
    simspt_self.depth++;
    simspt_note_open_channels();
    simspt_detail((enum thread_record)RECORD_EXIT, simspt_is_in_background(), 0, 0, 0);
    simspt_self.depth--;
}

static void end_process(void)
{
    if (state != RUNNING || !simspt_is_own_process()) return;
    simspt_scan_modules();
    note_exit();
    if (threads_begun == 1 && is_in_tree() && !simspt_is_parallel()) simspt_hold_log();
    simspt_end_thread();
    simspt_self.depth = 1;
    if (is_wanted()) {
        simspt_log_faults();
        simspt_log("exited\t%llu\t%llu", (unsigned long long)simspt_now(),
                   (unsigned long long)simspt_read_clock(CLOCK_PROCESS_CPUTIME_ID));
        simspt_release_log();
    } else {
        simspt_close_log(false);
    }
    state = OFF;
}

/* The C library flushes its streams after this, the last of the handlers. */
static void on_last_handler(int status, void *unused)
{
    (void)status, (void)unused;
    if (simspt_follows_tree() && simspt_is_own_process()) simspt_note_unflushed(stdout);
    end_process();
}

EXPORT void _exit(int status)
{
    if (is_in_tree() && simspt_is_own_process()) {
        if (simspt_on_last_call) simspt_on_last_call(false);
        end_process();
    }
    NEXT(_exit)(status);
    __builtin_unreachable();
}

EXPORT void _Exit(int status) { _exit(status); }

/* Other libraries' destructors are still to come. A handler that is added now runs after them. */
__attribute__((destructor)) static void on_unload(void)
{
    if (state == RUNNING && on_exit(on_last_handler, NULL)) end_process();
}
