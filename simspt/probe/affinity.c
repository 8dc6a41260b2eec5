/* The cores that a process may use: its threads' affinity, and the quota of its control group. */
#include "probe.h"

#include <fcntl.h>
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { MOST_CORES = 4096, SETS = MOST_CORES / CPU_SETSIZE };

static cpu_set_t of_process[SETS];

/* The C library's own functions would let a thread be cancelled here. */
bool simspt_read_file(const char *path, char *text, size_t size)
{
    long file = syscall(SYS_openat, AT_FDCWD, path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    long length = syscall(SYS_read, file, text, size - 1);
    syscall(SYS_close, file);
    text[length > 0 ? length : 0] = '\0';
    return length > 0;
}

static void log_set(const char *fact, const cpu_set_t allowed[SETS])
{
    char digits[MOST_CORES + 1] = "";
    for (int core = 0, left = CPU_COUNT_S(sizeof of_process, allowed); left; core++) {
        digits[core] = CPU_ISSET_S(core, sizeof of_process, allowed) ? '1' : '0';
        left -= digits[core] == '1';
    }
    simspt_log("%s\t%s", fact, digits);
}

void simspt_log_affinity(void)
{
    cpu_set_t allowed[SETS];
    if (sched_getaffinity(0, sizeof allowed, allowed)) return;
    static THREAD_LOCAL bool has_differed;
    if (!(has_differed |= memcmp(allowed, of_process, sizeof allowed) != 0)) return;
    char fact[32];
    snprintf(fact, sizeof fact, "affinity\t%d", simspt_self.number);
    log_set(fact, allowed);
}

static long long number_in(const char *folder, const char *name, long long *next)
{
    char path[PATH_MAX], text[64], *rest;
    snprintf(path, sizeof path, "%s/%s", folder, name);
    if (!simspt_read_file(path, text, sizeof text)) return 0;
    long long number = strtoll(text, &rest, 10);
    if (next) *next = strtoll(rest, NULL, 10);
    return number;
}

/* Each group above limits it too. A container sees only the end of that path, at the root. */
static void log_quotas(const char *root, const char *group, bool is_unified)
{
    char folder[PATH_MAX / 2];
    snprintf(folder, sizeof folder, "%s%s%s", root, is_unified ? "" : "/cpu", group[1] ? group : "");
    for (char *top = folder + strlen(root) + (is_unified ? 0 : strlen("/cpu")), *end = top; end;) {
        long long period = 0;
        long long quota = number_in(folder, is_unified ? "cpu.max" : "cpu.cfs_quota_us", &period);
        if (quota > 0 && !is_unified) period = number_in(folder, "cpu.cfs_period_us", NULL);
        if (quota > 0 && period > 0) simspt_log("quota\t%lld\t%lld\t%s", quota, period, folder);
        if ((end = strrchr(top, '/'))) *end = '\0';
    }
}

/* `groups` has lines like `0::/path`, or before version 2 `3:cpu,cpuacct:/path`. */
void simspt_log_quotas(const char *root, char *groups)
{
    for (char *line; (line = strsep(&groups, "\n"));) {
        strsep(&line, ":");
        char *controllers = strsep(&line, ":");
        if (!line || *line != '/') continue;
        if (!*controllers) log_quotas(root, line, true);
        for (char *name; (name = strsep(&controllers, ","));)
            if (!strcmp(name, "cpu")) log_quotas(root, line, false);
    }
}

void simspt_log_cores(bool inherits_quota)
{
    char groups[4096];
    if (!sched_getaffinity(0, sizeof of_process, of_process)) log_set("cores", of_process);
    if (!inherits_quota && simspt_read_file("/proc/self/cgroup", groups, sizeof groups))
        simspt_log_quotas("/sys/fs/cgroup", groups);
}
