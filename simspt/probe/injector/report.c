/* Timing the part of the run that counts, and saying what was done in it. */
#include "injector.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

bool injector_in_window;

static uint64_t opened, closed;
static pid_t timed_process; /* Outside a tree, its forked children have nothing to report. */

static void count_anew(void) { EACH_POINT(point) point->visits = point->treated = 0; }

static void on_fork_in_child(void)
{
    count_anew();
    timed_process = getpid();
    opened = simspt_now();
}

void injector_open_window(void)
{
    injector_find_modules();
    if (injection.is_tree) pthread_atfork(NULL, NULL, on_fork_in_child);
    timed_process = getpid();
    opened = simspt_now();
    injector_in_window = true;
}

void injector_close_window(void)
{
    if (injector_in_window) closed = simspt_now();
    injector_in_window = false;
}

/* What tells this process's job from the others of the command. */
static void write_job(FILE *file)
{
    char name[JOB_NAME_SIZE];
    simspt_find_job(name, environ);
    unsigned long long to_calendar = simspt_read_clock(CLOCK_REALTIME) - simspt_now();
    fprintf(file, "%d %llu %x %s%c", simspt_world_size, opened + to_calendar,
            simspt_arguments_hash, name, 0);
}

static void write_report(FILE *file)
{
    fprintf(file, "%d %llu %s%c", injector_rank(), (unsigned long long)(closed - opened),
            simspt_program_path(), 0);
    EACH_POINT(point) fprintf(file, "%ld %s%c", point->visits, point->path ? point->path : "", 0);
    fprintf(file, "%d", injector_first_rank());
    EACH_POINT(point) fprintf(file, " %ld", point->treated);
    fputc(0, file);
    write_job(file);
    fprintf(file, "%d%c", getpid(), 0);
}

static bool may_be_recorded_program(void)
{
    if (injection.is_tree || simspt_is_parallel()) return true;
    return injection.is_alone && simspt_role_of_process() == PROCESS_PROGRAM;
}

/* Before an exec, after which the process goes on if that fails. */
void injector_report_so_far(void)
{
    if (!injection.is_tree) return;
    closed = simspt_now();
    injector_report();
    count_anew();
    timed_process = getpid();
}

void injector_report(void)
{
    if (timed_process != getpid() || !may_be_recorded_program()) return;
    timed_process = 0;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/report-XXXXXX", injection.folder);
    int descriptor = mkstemp(path);
    if (descriptor < 0 && errno == ENOENT) return; /* It has outlived the run. */
    simspt_self.depth++;
    FILE *file = descriptor < 0 ? NULL : fdopen(descriptor, "w");
    if (file) write_report(file);
    if (!file || fclose(file)) perror(path);
    simspt_self.depth--;
}
