/* Amending the options by which a launcher sets LD_PRELOAD or limits the environment. */
#include "launches.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

/* A list of the variables to pass on, such as `A,B`, with the probe's. */
static char *with_settings(const char *names)
{
    char *text;
    size_t size;
    FILE *out = open_memstream(&text, &size);
    if (!out) abort();
    fprintf(out, "%s,LD_PRELOAD", names);
    for (char *const *setting = simspt_settings(); *setting; setting++)
        fprintf(out, ",%.*s", (int)strcspn(*setting, "="), *setting);
    fclose(out);
    return text;
}

static bool is_executable(const char *path)
{
    struct stat status;
    return !stat(path, &status) && S_ISREG(status.st_mode) && !access(path, X_OK);
}

static bool names_program(const char *word)
{
    char path[PATH_MAX];
    for (const char *folder = getenv("PATH"); folder; folder = strchr(folder, ':')) {
        folder += *folder == ':';
        snprintf(path, sizeof path, "%.*s/%s", (int)strcspn(folder, ":"), folder, word);
        if (is_executable(path)) return true;
    }
    return is_executable(word);
}

/* Whatever srun exports, simspt's task prolog brings the probe, and runs the user's prolog first.
 * Returns the one for srun to run in place of `prolog`. See capture/launching.py. */
static char *behind_own_prolog(char *prolog)
{
    char *own = getenv("SLURM_SIMSPT_PROLOG");
    if (!prolog) unsetenv("SLURM_SIMSPT_TASK_PROLOG");
    else if (strcmp(prolog, own)) setenv("SLURM_SIMSPT_TASK_PROLOG", prolog, true);
    return own;
}

/* Returns how many words the option of srun at `words` is known to take. */
static int amend_srun_option(char **words)
{
    /* Their values may well be the names of programs. */
    static const char *const NAMING[] = {
        "-J", "--job-name", "-p", "--partition", "-A", "--account", "-q", "--qos", "-C",
        "--constraint", "-w", "--nodelist", "-x", "--exclude", "-o", "--output", "-e", "--error",
        "-i", "--input", "--comment", "--reservation", "--prolog", "--epilog", "--task-epilog",
    };
    size_t length = strcspn(*words, "=");
    if (length < strlen("--task-p") || strncmp(*words, "--task-prolog", length))
        return 1 + (words[1] && simspt_is_among(*words, NAMING, COUNT_OF(NAMING)));
    if (!(*words)[length]) return words[1] ? (words[1] = behind_own_prolog(words[1]), 2) : 1;
    if (asprintf(words, "--task-prolog=%s", behind_own_prolog(*words + length + 1)) < 0) abort();
    return 1;
}

/* Only in a heterogeneous step's first part, as there is one variable for the user's prolog. */
static void amend_srun(char **words)
{
    if (!getenv("SLURM_SIMSPT_PROLOG")) return;
    setenv("SLURM_TASK_PROLOG", behind_own_prolog(getenv("SLURM_TASK_PROLOG")), true);
    while (*words && strcmp(*words, ":") && !names_program(*words))
        words += amend_srun_option(words);
}

/* Returns how many words the option at `words` is known to take. */
static int amend_option(char **words)
{
    static const char *const SETS[] = {"-x", "--x", "-env", "--env", "-genv"};
    if (!words[1]) return 1;
    if (!strcmp(*words, "-genvlist") || !strcmp(*words, "-envlist"))
        return words[1] = with_settings(words[1]), 2;
    if (!simspt_is_among(*words, SETS, COUNT_OF(SETS))) return 1;
    if (starts_with(words[1], PRELOAD))
        words[1] = simspt_with_probe(PRELOAD, words[1] + strlen(PRELOAD));
    bool has_value_apart = !strcmp(*words, "-genv") || !strcmp(*words, "-env");
    if (!has_value_apart || strchr(words[1], '=') || !words[2]) return 2;
    if (!strcmp(words[1], "LD_PRELOAD")) words[2] = simspt_with_probe("", words[2]);
    return 3;
}

/* A launcher's daemons on other hosts are not under the probe, so its options must bring it.
 * A program's own arguments, which last until the next `:`, are left alone. */
void simspt_amend_launcher(char **words)
{
    bool in_options = true;
    if (!simspt_settings() || !*words++) return;
    if (!strcmp(basename(simspt_program_path()), "srun")) return amend_srun(words);
    while (*words) {
        if (!strcmp(*words, ":")) in_options = true;
        else if (in_options && names_program(*words)) in_options = false;
        words += in_options ? amend_option(words) : 1;
    }
}
