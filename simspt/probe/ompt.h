/* The little of OpenMP 5's tool interface that the probe uses, with the specification's numbers. */
#pragma once
#include "openmp.h"

enum ompt_event {
    OMPT_PARALLEL_BEGIN = 3, OMPT_PARALLEL_END, OMPT_TASK_CREATE, OMPT_TASK_SCHEDULE,
    OMPT_IMPLICIT_TASK, OMPT_SYNC_REGION_WAIT = 16, OMPT_DEPENDENCES = 18, OMPT_WORK = 20,
    OMPT_MASKED, OMPT_SYNC_REGION = 23, OMPT_EVENTS,
};

enum { OMPT_BEGIN = 1, OMPT_END };

enum ompt_sync {
    OMPT_IMPLICIT_BARRIER = 2, OMPT_TASKWAIT = 5, OMPT_TASKGROUP, OMPT_REDUCTION,
    OMPT_PARALLEL_BARRIER = 9, OMPT_TEAMS_BARRIER,
};

enum ompt_work { OMPT_LOOP = 1, OMPT_SECTIONS, OMPT_SINGLE, OMPT_STATIC_LOOP = 10 };

enum ompt_status {
    OMPT_COMPLETE = 1, OMPT_YIELD, OMPT_CANCEL, OMPT_DETACH, OMPT_EARLY_FULFIL, OMPT_LATE_FULFIL,
    OMPT_SWITCH, OMPT_TASKWAIT_COMPLETE,
};

enum {
    OMPT_INITIAL_TASK = 0x1, OMPT_EXPLICIT_TASK = 0x4, OMPT_TASKWAIT_TASK = 0x10,
    OMPT_UNDEFERRED = 0x08000000, OMPT_FINAL = 0x20000000, OMPT_LEAGUE = 0x40000000,
};

enum { OMPT_DEPEND_IN = 1, OMPT_FRAME_OF_APPLICATION = 1 };

struct ompt_frame { uint64_t exit, enter; int exit_flags, enter_flags; };
struct ompt_dependence { uint64_t variable; int type; };

/* No callback that the probe takes has more arguments, or any that is not an integer. */
typedef void (*ompt_callback)(word, word, word, word, word, word);
typedef void *(*ompt_lookup)(const char *name);
typedef int (*ompt_task_query)(int ancestor, int *flags, word *task, word *frame, word *parallel,
                               int *thread);

/* ompt.c */
extern const ompt_callback simspt_ompt_callbacks[OMPT_EVENTS];
extern ompt_task_query simspt_ompt_task_info;

/* ompt_table.c: what the probe knows of a task, by the address of the runtime's word for tools.
 * The word itself is left to the user's own tool. */
struct entry { word address; struct entry *next; };
void simspt_enter_in_table(struct entry *entry, word address);
struct entry *simspt_find_in_table(word address, bool removes);
