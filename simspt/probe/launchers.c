/* Telling launchers from programs, and which job a program is part of. */
#include "probe.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static const char *const STARTERS[] = {
    "mpirun", "mpiexec", "orterun", "prterun", "srun", "aprun", "jsrun",
};
static const char *const DAEMONS[] = {
    "orted", "prted", "prte", "hydra_pmi_proxy", "hydra_bstrap_proxy", "sbatch", "salloc",
    "slurmstepd",
};
static const char *const FLAVOURS[] = {"", ".openmpi", ".mpich", ".hydra", ".gforker"};
static const char *const TOOLS[] = {
    "ssh", "sh", "bash", "dash", "env", "ip", "nice", "taskset", "numactl", "timeout", "unshare",
};

bool simspt_is_among(const char *word, const char *const *words, size_t count)
{
    while (count--)
        if (!strcmp(word, words[count])) return true;
    return false;
}

/* By the file that runs, as a script's name or a link's says little. */
enum process_role simspt_role_of_process(void)
{
    char path[PATH_MAX] = "";
    (void)!readlink("/proc/self/exe", path, sizeof path - 1);
    char *name = basename(path), *flavour = strchrnul(name, '.');
    bool is_systems = !strncmp(path, "/usr/bin/", 9) || !strncmp(path, "/bin/", 5);
    if (is_systems && simspt_is_among(name, TOOLS, COUNT_OF(TOOLS))) return PROCESS_HELPER;
    if (!simspt_is_among(flavour, FLAVOURS, COUNT_OF(FLAVOURS))) return PROCESS_PROGRAM;
    *flavour = '\0';
    const char *called = program_invocation_short_name; /* prterun is a link to prte. */
    bool starts = simspt_is_among(name, STARTERS, COUNT_OF(STARTERS)) || !strcmp(called, "prterun");
    if (!starts && !simspt_is_among(name, DAEMONS, COUNT_OF(DAEMONS))) return PROCESS_PROGRAM;
    if (simspt_program_imports("MPI_") || simspt_program_imports("GOMP_")) return PROCESS_PROGRAM;
    return starts ? PROCESS_LAUNCHER : PROCESS_HELPER;
}

/* For launchers that give their job no name of their own, as MPICH's does not. */
void simspt_name_job(void)
{
    char name[48];
    snprintf(name, sizeof name, "%d-%llx", getpid(), (unsigned long long)simspt_now());
    setenv("SIMSPT_JOB", name, true);
}

static const char *first_set(const char *const *names)
{
    for (; *names; names++)
        if (getenv(*names)) return getenv(*names);
    return "";
}

#define FIRST_SET(...) first_set((const char *[]){__VA_ARGS__, NULL})

int simspt_rank_from_launcher(void)
{
    return atoi(FIRST_SET("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID"));
}

/* The arguments tell one job from another in each repeat. They may be secret, so only a hash. */
void simspt_log_arguments(char *const *arguments)
{
    uint64_t hash = 0;
    for (int i = 1; arguments && arguments[i - 1] && arguments[i]; i++)
        hash = hash * 31 + simspt_hash(arguments[i]);
    simspt_log("arguments\t%x", (unsigned)(hash % 65521));
}

void simspt_log_job(void)
{
    const char *name = FIRST_SET("PMIX_NAMESPACE", "SIMSPT_JOB", "PALS_APID");
    int size = atoi(FIRST_SET("OMPI_COMM_WORLD_SIZE", "PMI_SIZE"));
    if (*name) simspt_log("job\t%d\t%s", size, name);
    else simspt_log("job\t%d\t%s.%s", size, FIRST_SET("SLURM_JOB_ID"), FIRST_SET("SLURM_STEP_ID"));
}
