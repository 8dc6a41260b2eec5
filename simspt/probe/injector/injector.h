/* Real delays in an unmodified program. It is built together with the probe's core, which finds
 * calls, regions, locks and samples just as it does for a recording, but here writes no trace.
 *
 * SIMSPT_INJECT names a folder. Its file `plan` says what to do, and each process leaves a report
 * there. lab/verify/aims.py writes the one, and real_runs.py beside it reads the others.
 */
#pragma once
#include "probe.h"

/* lab/verify/aims.py says what each means. */
enum point_kind {
    AT_CALL = 'c', AT_REGION = 'r', AT_LOCK = 'l', AT_FUNCTION = 'f', IN_MODULE = 'm',
    ON_PATH = 'u', CALLER = 'w', BENEATH = 'b', CALLED = 'g',
};

/* A site, and what is done to it. A baseline has the same points, with nothing to do. */
struct point {
    enum point_kind kind;
    int option;      /* Nested points of one option slow their common time once. */
    double delay_ns; /* At each visit. */
    double slowdown; /* As a share of the site's time. */
    long visit;      /* The only one to treat, or -1. */
    long *ranks, rank_bounds; /* Pairs of first and last; none means all. */
    long *addresses, address_count; /* In the module's ELF file. */
    long line;
    char *module, *name, *file; /* Without addresses: a marker's name, or a place in Python. */
    long caller; /* For BENEATH and CALLED: the number of an earlier point. */

    uint64_t bit; /* Its own, if it needs call paths. */
    bool may_be_inlined; /* Into its caller. */
    char *path; /* Of the module, once it is loaded. */
    uintptr_t bias;
    long visits, treated;
};

struct plan {
    const char *folder;
    bool mpi_window;   /* From MPI_Init to MPI_Finalize, or else the whole process. */
    bool shares_cores; /* With other ranks, which a spin must then let run. */
    bool is_crowded;   /* With more threads than cores, as the replay has it too. */
    bool times_work;   /* Whether any treatment slows a call, region or lock. */
    bool is_alone;     /* Unless MPI says otherwise, it has one rank, whatever a launcher says. */
    bool is_tree;      /* Every process counts, and is found by the name of its file. */
    bool needs_paths;
    long point_count;
    struct point *points;
};

extern struct plan injection;

#define EACH_POINT(point)                        \
    for (struct point *point = injection.points; \
         point != injection.points + injection.point_count; point++)

/* plan.c */
bool injector_read_plan(const char *folder);

/* points.c */
void injector_find_modules(void);
bool injector_is_at(const struct point *point, uintptr_t address); /* Safe in a signal handler. */
bool injector_visit(struct point *point); /* Counts a visit, and says whether to treat it. */
bool injector_treat(struct point *point); /* Likewise, for a stretch that is no visit. */
int injector_rank(void);      /* MPI's own once MPI_Init has returned, and the launcher's before. */
int injector_first_rank(void); /* The one that first decided a treatment. */

/* samples.c */
bool injector_finds(const struct point *point, uintptr_t address, const struct call_path *path);

/* report.c */
extern bool injector_in_window;
void injector_open_window(void);
void injector_close_window(void);
void injector_report(void);
void injector_report_so_far(void);
