/* When a process and its threads begin and end being recorded. */
#include "threads.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

__thread struct thread simspt_self;
int simspt_rank, simspt_world_size;
bool simspt_cpu_clock;

static enum { UNLOADED, FORKED, RUNNING, OFF } state;
static int threads_begun;
static pthread_key_t thread_exit;
static enum process_role role;
static bool is_launched;

static void load(void);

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
    simspt_rank = simspt_rank_from_launcher();
    if (simspt_open_log()) {
        simspt_log("bursts\t%s\t%llu", simspt_cpu_clock ? "cpu" : "wall",
                   (unsigned long long)simspt_sample_period);
        simspt_log_cores();
        simspt_log_job();
    }
    simspt_scan_modules();
    state = RUNNING;
}

bool simspt_begin_thread(void)
{
    struct thread *self = &simspt_self;
    if (self->begun) return true;
    if (state == UNLOADED && environ) load(); /* Other libraries' constructors run first. */
    if (state == UNLOADED || state == OFF) return false;
    int saved_errno = errno;
    self->depth++;
    if (state == FORKED) begin_process();
    self->begun = true;
    self->number = __atomic_fetch_add(&threads_begun, 1, __ATOMIC_RELAXED);
    pthread_setspecific(thread_exit, self);
    simspt_start_sampling();
    simspt_open_buffer();
    simspt_watch_core();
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

/* The child must not write to its parent's files. If it is the one that does the work, as after
 * a wrapper's fork, it gets files of its own at its first call. */
static void on_fork_in_child(void)
{
    simspt_forget_sampler();
    simspt_self = (struct thread){.depth = simspt_self.depth};
    simspt_close_log(true);
    simspt_forget_modules();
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
    if (role == PROCESS_PROGRAM && !pthread_key_create(&thread_exit, on_thread_exit)) {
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
    simspt_hide_absent_functions();
}

static void end_process(int status, void *unused)
{
    (void)status, (void)unused;
    if (state != RUNNING) return;
    simspt_scan_modules();
    simspt_end_thread();
    simspt_self.depth = 1;
    if (is_wanted()) {
        simspt_log("exited\t%llu\t%llu", (unsigned long long)simspt_now(),
                   (unsigned long long)simspt_read_clock(CLOCK_PROCESS_CPUTIME_ID));
    } else {
        simspt_close_log(false);
    }
    state = OFF;
}

/* Other libraries' destructors are still to come. A handler that is added now runs after them. */
__attribute__((destructor)) static void on_unload(void)
{
    if (state == RUNNING && on_exit(end_process, NULL)) end_process(0, NULL);
}
