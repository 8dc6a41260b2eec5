/* The core of the probe. It knows no MPI, so one build serves every program.
 *
 * A wrapper of any function looks like this:
 *
 *     static struct call call = {.name = "sem_post", .kind = OP_SYNC};
 *     struct visit visit;
 *     if (!simspt_enter(&visit, &call, RETURN_ADDRESS)) return next(semaphore);
 *     int result = next(semaphore);
 *     simspt_note(...);             // any number of details
 *     simspt_leave(&visit, (uintptr_t)semaphore);
 */
#pragma once
#define _GNU_SOURCE
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#include "records.h"

#define EXPORT __attribute__((visibility("default")))
#define RETURN_ADDRESS ((uintptr_t)__builtin_return_address(0))
#define THREAD_LOCAL __thread __attribute__((tls_model("initial-exec")))
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))

/* A function that the probe wraps. */
struct call {
    const char *name;
    enum op_kind kind;
    uint16_t id; /* Given on first use. */
    bool watches_memory; /* A loop of these polls has no success to end it. */
    bool is_common;      /* Serial programs make it too. */
};

/* One call in progress. */
struct visit {
    struct call *call;
    uintptr_t caller; /* As it is recorded. */
    uint64_t start, cpu_work;
    uint64_t path;    /* The id of its call path, or 0. */
};

enum { POLL_SITES = 8 };

struct thread {
    /* Above 0 inside a wrapped call, where nothing is recorded or sampled. A runtime's own
     * thread sets it to 1 for good. */
    volatile int depth;
    bool begun;
    int number;          /* In order of first appearance within the process. */
    struct buffer *buffer; /* NULL when nothing is being written. */
    uint64_t burst_start, cpu_burst_start;
    uint64_t last_sample;
    uint64_t sifted_until; /* The end of the last call that went through the sieve. */
    void *next;          /* The MPI function that the call in progress stands in for. */
    enum op_flag outcome; /* Set by a wrapper between enter and leave. */
    struct record *polls[POLL_SITES]; /* The current run of failed polls, one record a site. */
    int poll_sites;
    bool setting_up;     /* The probe did slow work that it does once, such as naming a call. */
    unsigned spins;      /* Failed polls in a row with no work between them. */
    const struct call *polling; /* The last call, if it was a poll that failed. */
    uint64_t clock_reads; /* By the program, since the last call. */
    bool reads_cpu_clock; /* Some were of a clock that stands still off the core. */
    bool is_in_mpi;      /* The latest call was MPI's. */
    bool watches_core, was_sampled;
    uint64_t stolen_due; /* When to look for stolen time again, however short the stretches are. */
    uint64_t yielded;    /* Likewise, its time in sched_yield after a failed poll. */
    uint64_t lost, lost_at; /* What unrecorded samples cost, and the last one's time. */
    uint64_t struck_at, resumed_at; /* When that one began and ended. */
    bool has_transfers, is_gathering; /* Of files: ever, and since the last call. */
    unsigned spin_samples, in_probe; /* Of its latest spins, and those of them in the probe. */
};

extern EXPORT __thread struct thread simspt_self __attribute__((tls_model("initial-exec")));

static inline uint64_t simspt_read_clock(clockid_t clock)
{
    struct timespec time;
    clock_gettime(clock, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static inline uint64_t simspt_now(void) { return simspt_read_clock(CLOCK_MONOTONIC); }

static inline uint64_t simspt_hash(const char *text)
{
    uint64_t hash = 0xcbf29ce484222325;
    for (; *text; text++) hash = (hash ^ (uint8_t)*text) * 0x100000001b3;
    return hash;
}

/* launchers.c */
enum process_role { PROCESS_PROGRAM, PROCESS_WRAPPER, PROCESS_LAUNCHER, PROCESS_HELPER };
enum process_role simspt_role_of_process(void);
bool simspt_is_among(const char *word, const char *const *words, size_t count);
void simspt_name_job(void);
enum { JOB_NAME_SIZE = 320 };
void simspt_find_job(char name[JOB_NAME_SIZE], char *const *environment); /* Safe after vfork. */
void simspt_log_job(void);
void simspt_note_arguments(char *const *arguments);
extern unsigned simspt_arguments_hash;
int simspt_rank_from_launcher(void);
bool simspt_is_launched(void); /* As a rank, or by one. */

/* launches.c */
void simspt_follow_launches(void);
void simspt_leave_launches(void);

/* launcher_options.c */
void simspt_amend_launcher(char **words);

/* loader.c */
bool simspt_program_imports(const char *prefix);
void simspt_hide_absent_functions(void);
void simspt_overwrite(void *place, const void *content, size_t size); /* Even if read-only. */

/* process.c */
extern EXPORT int simspt_rank, simspt_world_size; /* The size is 0 until MPI has given it. */
extern bool simspt_cpu_clock;
/* The process began late in a run, which so has samples enough, or runs Python, whose are dear. */
extern bool simspt_spares_samples;
bool simspt_begin_thread(void); /* False in a launcher, or in a rank's forked child. */
void simspt_end_thread(void);   /* Runs by itself when a thread exits. */

/* log.c: the facts about a process, as lines of tab-separated text. */
bool simspt_find_folder(char *folder, size_t size);
bool simspt_append(const char *path, const char *line, size_t length);
bool simspt_open_log(bool inherits); /* Lines are held back until they are released. */
void simspt_hold_log(void);          /* Again. Only while there is one thread. */
void simspt_release_log(void);
void simspt_close_log(bool keep);
bool simspt_is_tracing(void);
const char *simspt_file_stem(void);
uint64_t simspt_to_calendar(void); /* What takes its clock there, as the log says. */
bool simspt_may_grow_to(uint64_t bytes);
EXPORT void simspt_log(const char *format, ...) __attribute__((format(printf, 1, 2)));
void simspt_log_text(const char *line, size_t length); /* Safe in a signal handler. */
void simspt_give_up(const char *reason); /* In silence, if that is NULL. */

/* buffer.c */
void simspt_open_buffer(void);
void simspt_close_buffer(bool keep);
void simspt_flush(void);
bool simspt_buffer_is_filling(void);
/* Only while depth > 0, which keeps the sampler out. Returns the stored record, or NULL. */
EXPORT struct record *simspt_note(const struct record *record);

/* calls.c */
bool simspt_enter(struct visit *visit, struct call *call, uintptr_t return_address);
void simspt_leave(const struct visit *visit, uint64_t object);
void simspt_discount_setup(struct visit *visit); /* The call begins now, and not at enter. */
bool simspt_is_parallel(void); /* It has used MPI, a thread or a marker. */
void simspt_set_parallel(bool is_parallel);
void simspt_measure_own_cost(void);
bool simspt_is_spinning(void); /* On polls, and beyond doubt. */

/* storage.c */
void simspt_end_transfers(void); /* As a burst ends. */

/* cores.c */
void simspt_watch_core(void); /* As a thread begins, also in a forked child. */
void simspt_stop_watching_core(void);
/* As a burst or a call ends. Returns whether there was anything to do. */
bool simspt_look_at_core(uint64_t since, uint64_t now);
void simspt_look_for_move(uint64_t now);
uint64_t simspt_cost_of_resuming(void);
enum { LONG_STRETCH_NS = 200000 }; /* A hypervisor may have made such a burst or call long. */
void simspt_look_for_stolen_time(uint64_t since, uint64_t now); /* After looking at the core. */
void simspt_note_sample_in_call(uint64_t start, uint64_t end);
bool simspt_has_true_clock(void); /* The kernel's times say nothing about one that is faked. */
uint64_t simspt_waited_for_core(void); /* So far, or UINT64_MAX where the kernel does not say. */

/* affinity.c */
bool simspt_read_file(const char *path, char *text, size_t size);
void simspt_log_cores(bool inherits_quota);
void simspt_log_affinity(void); /* The thread's, if it is not that of its process. */
void simspt_log_quotas(const char *root, char *groups);

/* modules.c */
enum module_role {
    MODULE_PROGRAM,
    MODULE_RUNTIME, /* Its time and its calls are charged to whoever called it. */
    MODULE_LOADER,  /* The dynamic linker and the unwinder, where unwinding is not safe. */
    MODULE_PYTHON,  /* mpi4py and ctypes, whose calls are charged to a line of Python. */
    MODULE_INTERPRETER, /* Python itself, whose mutexes and conditions are its own affair. */
    MODULE_PRIVATE, /* A library whose threads and locks are its own affair. */
    MODULE_UNKNOWN,
};
const char *simspt_program_path(void);
void simspt_scan_modules(void);
void simspt_retire_modules(void); /* Those that were closed. */
void simspt_forget_modules(void);
void simspt_inherit_modules(void); /* After a fork. */
void simspt_count_as_runtime(const void *function, bool whole_module);
bool simspt_has_other_openmp(void);
bool simspt_is_own(uintptr_t address);
enum module_role simspt_role_of(uintptr_t address); /* Safe in a signal handler. */
uintptr_t simspt_as_recorded(uintptr_t address);    /* Likewise. */
bool simspt_is_probe(uintptr_t address);            /* Likewise. */
bool simspt_is_clock(uintptr_t address);            /* Likewise. */
bool simspt_is_program_code(uintptr_t address);     /* Likewise. */
bool simspt_is_plumbing(uintptr_t address);         /* Likewise: the probe's, or OpenMP's. */
const void *simspt_frame_index(uintptr_t address);  /* Likewise: its module's .eh_frame_hdr. */
uint32_t simspt_modules_version(void);              /* Likewise. It changes as they do. */
void *simspt_find_next(const char *symbol);         /* The definition that the probe hides. */

/* memory.c: around dlclose. */
void simspt_begin_closing(void);
void simspt_end_closing(void);

/* unwinder.c: once, before any sample. */
void simspt_prepare_unwinding(void);

/* callers.c */
uintptr_t simspt_find_caller(uintptr_t return_address);
uintptr_t simspt_unwind_to_program(uintptr_t from);
uintptr_t simspt_unwind_to_frame(uintptr_t from, uintptr_t *frame_end); /* Likewise. */

/* sampler.c */
uintptr_t simspt_program_counter(const void *signal_context);
void simspt_start_sampling(void);
void simspt_stop_sampling(void);
void simspt_forget_sampler(void);
int simspt_set_aside(int file); /* Returns its new number. */
void simspt_account_for_gap(uint64_t now);
uint64_t simspt_begin_sleep(void);
void simspt_charge_sleep(uintptr_t return_address, uint64_t start);
bool simspt_was_preempted(void);
extern uint64_t simspt_sample_period; /* The shortest. */
extern uint64_t simspt_long_gap;      /* So long without a sample, a thread was not running. */

/* signals.c */
enum { SAMPLE_SIGNAL = SIGURG }; /* Ignored by default, so one that outlives an exec is harmless. */
bool simspt_take_signal(void (*on_sample)(const siginfo_t *, void *context));

/* spins.c. Safe in a signal handler. Returns how soon it wants another look, or 0. */
enum { SECOND_LOOK_NS = 20000 };
uint64_t simspt_look_for_spin(const void *signal_context, bool can_look_again);

/* stacks.c */
void simspt_find_stack(void); /* As a thread begins. The others are safe in a signal handler. */
uintptr_t simspt_top_of_stack(uintptr_t at); /* 0 if `at` is on none that is known. */
uintptr_t simspt_end_of_stack(uintptr_t at); /* Likewise, with the frames that start a thread. */
struct sampled_stack { uint32_t digest; bool keeps_counting; };
struct sampled_stack simspt_look_at_stack(const void *signal_context, bool is_second_look);
uint32_t simspt_note_own_stack(void); /* Returns its digest. */

/* A library that is built together with the core may define these, to act on a run. They are
 * called whether or not anything is recorded; the last one from a signal handler. */
void simspt_on_call(const struct call *call, uintptr_t caller) __attribute__((weak));
void simspt_on_return(const struct call *call, uintptr_t caller) __attribute__((weak));
struct call_path;
void simspt_on_sample(uintptr_t address, uint64_t weight_ns, const struct call_path *path)
    __attribute__((weak));

/* A read or write of a file is over, which took that long. */
void simspt_on_transfer(uintptr_t caller, uint64_t took_ns) __attribute__((weak));

/* Where a region is opened or a task made. The answer becomes the `root` of its samples' paths. */
uint64_t simspt_on_origin(void) __attribute__((weak));

/* Before _exit or exec, which run no handlers. */
void simspt_on_last_call(bool is_exec) __attribute__((weak));

/* A marker has a name, and an OpenMP region or task an address. */
void simspt_on_region(const char *name, uintptr_t address, bool entering) __attribute__((weak));
/* Just after a lock is won, and just before it is given up; not around a condition's wait. */
void simspt_on_hold(uintptr_t lock, uintptr_t caller, bool taken) __attribute__((weak));
/* What a team's leader is inside as it forks, which each worker is then told. */
struct surroundings { const void *first; int count; };
struct surroundings simspt_on_fork(void) __attribute__((weak));
void simspt_on_team(struct surroundings surroundings) __attribute__((weak));
/* As `NAME=`, the variable that names that library's own folder. */
extern const char simspt_folder_variable[] __attribute__((weak));
