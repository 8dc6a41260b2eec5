/* What the study's programs share: `name=value` arguments, and work of a chosen length.
 *
 * work=clock  spins until a deadline, so it repeats well even on a processor that drifts
 * work=count  does a fixed amount of arithmetic, as real code does
 * work=sleep  sleeps, so that more ranks than cores behave as if each had its own
 */
#ifndef STUDY_H
#define STUDY_H

#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>

#if __has_include(<simspt.h>)
#include <simspt.h>
#else
#define simspt_begin(name) ((void)0)
#define simspt_end(name) ((void)0)
#endif

/* A function that keeps its name and its frame, so that samples and call sites can name it. */
#define PIECE static __attribute__((noipa, optimize("no-optimize-sibling-calls")))

#define WAKING_US 150
#define STEPS_PER_US 400 /* Of the arithmetic below, on a processor of about 3 GHz. */

static char **arguments;
static enum { BY_CLOCK, BY_COUNT, BY_SLEEP } work_mode;

/* The last mention of a name holds. */
static const char *text_option(const char *name, const char *text) {
    size_t length = strlen(name);
    for (char **argument = arguments + 1; *argument; argument++)
        if (!strncmp(*argument, name, length) && (*argument)[length] == '=')
            text = *argument + length + 1;
    return text;
}

static double option(const char *name, double otherwise) {
    const char *text = text_option(name, NULL);
    return text ? atof(text) : otherwise;
}

static void read_arguments(char **argv) {
    arguments = argv;
    const char *mode = text_option("work", "clock");
    work_mode = !strcmp(mode, "sleep") ? BY_SLEEP : !strcmp(mode, "count") ? BY_COUNT : BY_CLOCK;
    prctl(PR_SET_TIMERSLACK, 1);
}

/* Keeps a thread on a core of its own, as mpirun keeps a rank. A new thread inherits its
 * creator's cores, so create threads first. */
static inline void bind_to_core(int index) {
    cpu_set_t allowed, one;
    if (sched_getaffinity(0, sizeof allowed, &allowed)) return;
    CPU_ZERO(&one);
    for (int core = 0; core < CPU_SETSIZE; core++)
        if (CPU_ISSET(core, &allowed) && !index--) CPU_SET(core, &one);
    sched_setaffinity(0, sizeof one, &one);
}

static inline double now_us(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e6 + time.tv_nsec * 1e-3;
}

/* Waking takes a while, so it wakes early and lets others run until the deadline. */
static inline void sleep_until(double deadline_us) {
    long long ns = (long long)((deadline_us - WAKING_US) * 1e3);
    struct timespec until = {ns / 1000000000, ns % 1000000000};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &until, NULL) == EINTR) {}
    while (now_us() < deadline_us) sched_yield();
}

static inline __attribute__((always_inline)) void arithmetic(long steps) {
    double x = 1;
    for (long step = 0; step < steps; step++) {
        x = x * 0.999 + 0.001;
        __asm__ volatile("" : "+g"(x));
    }
}

/* Inlined, so that its samples belong to the function that asked for the work. */
static inline __attribute__((always_inline)) void work(const char *region, double us) {
    simspt_begin(region);
    double deadline = now_us() + us;
    if (work_mode == BY_SLEEP) sleep_until(deadline);
    else if (work_mode == BY_COUNT) arithmetic((long)(us * STEPS_PER_US));
    else
        while (now_us() < deadline) arithmetic(STEPS_PER_US);
    simspt_end(region);
}

#endif
