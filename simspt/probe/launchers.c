/* Telling launchers from programs, and which job a program is part of. */
#include "launches.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const char *const STARTERS[] = {
    "mpirun", "mpiexec", "orterun", "prterun", "srun", "aprun", "jsrun",
};
static const char *const DAEMONS[] = {
    "orted", "prted", "prte", "hydra_pmi_proxy", "hydra_bstrap_proxy", "sbatch", "salloc",
    "slurmstepd", "ssh",
};
static const char *const FLAVOURS[] = {"", ".openmpi", ".mpich", ".hydra", ".gforker"};
static const char *const TOOLS[] = {
    "sh", "bash", "dash", "env", "ip", "nice", "taskset", "numactl", "timeout", "unshare",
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
    char path[PATH_MAX];
    strcpy(path, simspt_program_path());
    char *name = basename(path), *flavour = strchrnul(name, '.');
    bool is_systems = !strncmp(path, "/usr/bin/", 9) || !strncmp(path, "/bin/", 5);
    if (is_systems && simspt_is_among(name, TOOLS, COUNT_OF(TOOLS))) return PROCESS_WRAPPER;
    if (!simspt_is_among(flavour, FLAVOURS, COUNT_OF(FLAVOURS))) return PROCESS_PROGRAM;
    *flavour = '\0';
    const char *called = program_invocation_short_name; /* prterun is a link to prte. */
    bool starts = simspt_is_among(name, STARTERS, COUNT_OF(STARTERS)) || !strcmp(called, "prterun");
    if (!starts && !simspt_is_among(name, DAEMONS, COUNT_OF(DAEMONS))) return PROCESS_PROGRAM;
    if (simspt_program_imports("MPI_") || simspt_program_imports("GOMP_")) return PROCESS_PROGRAM;
    if (simspt_program_imports("__kmpc_")) return PROCESS_PROGRAM;
    return starts ? PROCESS_LAUNCHER : PROCESS_HELPER;
}

/* For launchers that give their job no name of their own, as MPICH's does not. */
void simspt_name_job(void)
{
    char name[48];
    snprintf(name, sizeof name, "%d-%llx", getpid(), (unsigned long long)simspt_now());
    setenv("SIMSPT_JOB", name, true);
}

static const char *first_set(char *const *environment, const char *const *names)
{
    for (const char *entry; *names; names++)
        if ((entry = simspt_entry_like(environment, *names))) return entry + strlen(*names);
    return "";
}

#define FIRST_SET(environment, ...) first_set(environment, (const char *[]){__VA_ARGS__, NULL})

int simspt_rank_from_launcher(void)
{
    return atoi(
        FIRST_SET(environ, "OMPI_COMM_WORLD_RANK=", "PMIX_RANK=", "PMI_RANK=", "SLURM_PROCID="));
}

bool simspt_is_launched(void)
{
    return *FIRST_SET(environ, "OMPI_COMM_WORLD_RANK=", "PMIX_RANK=", "PMI_RANK=");
}

/* The launcher's name for the job of a process with this environment. */
void simspt_find_job(char name[JOB_NAME_SIZE], char *const *environment)
{
    const char *own = FIRST_SET(environment, "PMIX_NAMESPACE=", "SIMSPT_JOB=", "PALS_APID=");
    if (*own) snprintf(name, JOB_NAME_SIZE, "%s", own);
    else snprintf(name, JOB_NAME_SIZE, "%s.%s", FIRST_SET(environment, "SLURM_JOB_ID="),
                  FIRST_SET(environment, "SLURM_STEP_ID="));
    for (char *at = name; (at = strpbrk(at, "\t\n"));) *at = ' ';
}

void simspt_log_job(void)
{
    char name[JOB_NAME_SIZE];
    simspt_find_job(name, environ);
    simspt_log("job\t%d\t%s", atoi(FIRST_SET(environ, "OMPI_COMM_WORLD_SIZE=", "PMI_SIZE=")), name);
}

unsigned simspt_arguments_hash;

/* The arguments tell one job of a command from another. They may be secret, so only a hash. */
void simspt_note_arguments(char *const *arguments)
{
    uint64_t hash = 0;
    for (int i = 1; arguments && arguments[i - 1] && arguments[i]; i++)
        hash = hash * 31 + simspt_hash(arguments[i]);
    simspt_arguments_hash = (unsigned)(hash % 65521);
    simspt_log("arguments\t%x", simspt_arguments_hash);
}
