/* Staying in the processes that a launch starts, although it sets LD_PRELOAD or clears the
 * environment. The wrappers may run after vfork, so they use nothing but the stack. */
#include "launches.h"
#include "tree.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EACH_FUNCTION(X) X(execve) X(execvpe) X(posix_spawn) X(posix_spawnp) X(system) X(popen)
#define DECLARE(name) __typeof__(name) *name;
static struct { EACH_FUNCTION(DECLARE) } next;

/* After vfork, a sanitizer's marks on a frame that never returns stay on the parent's stack. */
#define UNMARKED __attribute__((no_sanitize("address")))

enum { MOST_SETTINGS = 32 };

/* As NAME=VALUE: simspt's variables, and those that make Open MPI and Slurm pass them on. */
static char *settings[MOST_SETTINGS + 1];
static const char *const SETTING_PREFIXES[] = {
    "SIMSPT_", "OMPI_MCA_mca_base_envar_file_prefix=", "PMIX_MCA_pmdl_ompi_include_envars=",
    "SLURM_SIMSPT_SIMSPT_", "SLURM_SIMSPT_LD_PRELOAD=", "SLURM_SIMSPT_PROLOG=",
};
static const char *own_path;
static bool following;
static char launch_log[PATH_MAX];

const char *simspt_entry_like(char *const *environment, const char *entry)
{
    const char *found = NULL; /* The dynamic linker heeds the last. */
    for (; environment && *environment; environment++)
        if (!strncmp(*environment, entry, strcspn(entry, "=") + 1)) found = *environment;
    return found;
}

static size_t count_of(char *const *list)
{
    size_t count = 0;
    while (list && list[count]) count++;
    return count;
}

/* `libraries` with the probe in front, or else just after a sanitizer, which must come first. */
static void add_probe(char *into, const char *libraries)
{
    size_t first = strcspn(libraries, ": ");
    size_t before = memmem(libraries, first, "san.so", 6) ? first : 0;
    if (!strstr(libraries, own_path)) {
        into = stpcpy(stpcpy(mempcpy(into, libraries, before), before ? ":" : ""), own_path);
        libraries += before;
        if (!before && *libraries) *into++ = ':';
    }
    strcpy(into, libraries);
}

static size_t room_for(const char *libraries)
{
    return sizeof PRELOAD + strlen(libraries) + strlen(own_path) + 1;
}

struct launch {
    const char *program;
    char *const *arguments;
    uintptr_t caller;
    bool searches;
    pid_t *child; /* The rest is for posix_spawn. */
    const posix_spawn_file_actions_t *actions;
    const posix_spawnattr_t *attributes;
};

static bool leaves_batch_job(const struct launch *it, char *const *environment)
{
    if (strcmp(basename(it->program), "sbatch")) return false;
    for (char *const *word = it->arguments; word && *word; word++)
        if (!strcmp(*word, "--wait") || !strcmp(*word, "-W")) return false;
    return !simspt_entry_like(environment, "SBATCH_WAIT=");
}

/* A line of role, job and program, by which capture/obstacles.py finds what the probe missed. */
static void note_launch(const struct launch *it, char *const *environment)
{
    char line[2 * PATH_MAX + JOB_NAME_SIZE + 16], *end = line;
    if (!*launch_log || strlen(it->program) >= PATH_MAX) return;
    bool is_rank = simspt_entry_like(environment, "PMIX_RANK=")
        || simspt_entry_like(environment, "PMI_RANK=");
    bool is_batch = leaves_batch_job(it, environment);
    end = stpcpy(end, is_batch ? "batch\t" : is_rank ? "rank\t" : "program\t");
    simspt_find_job(end, environment);
    end = stpcpy(strchr(end, '\0'), "\t");
    if (*it->program != '/' && strchr(it->program, '/') && getcwd(end, PATH_MAX))
        end = stpcpy(strchr(end, '\0'), "/");
    end = stpcpy(stpcpy(end, it->program), "\n");
    simspt_append(launch_log, line, (size_t)(end - line));
}

UNMARKED static int start(const struct launch *it, char *const *environment)
{
    static struct call call = COMMON_CALL("posix_spawn");
    if (!it->child) {
        simspt_note_exec(it->program, it->caller);
        return (it->searches ? next.execvpe : next.execve)(it->program, it->arguments, environment);
    }
    struct visit visit;
    bool recorded = simspt_enter_common(&visit, &call, it->caller);
    int error = (it->searches ? next.posix_spawnp : next.posix_spawn)(
        it->child, it->program, it->actions, it->attributes, it->arguments, environment);
    if (recorded) simspt_leave_spawn(&visit, error ? 0 : *it->child, it->program);
    return error;
}

static void find_all(void)
{
#define FIND(name) if (!next.name) next.name = simspt_find_next(#name);
    EACH_FUNCTION(FIND)
}

/* A launch that names another folder is a second simspt's, which brings its own probe. */
static bool is_ours(char *const *environment)
{
    const char *names[] = {"SIMSPT_FOLDER=", simspt_folder_variable};
    for (size_t i = 0; i < COUNT_OF(names) && names[i]; i++) {
        const char *given = simspt_entry_like(environment, names[i]);
        const char *own = simspt_entry_like(settings, names[i]);
        if (given && (!own || strcmp(given, own))) return false;
    }
    return following;
}

/* Its dynamic linker would complain of the probe. */
static bool is_32_bit(const char *path)
{
    char head[EI_NIDENT] = "";
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0) return false;
    (void)!read(file, head, sizeof head);
    close(file);
    return !memcmp(head, ELFMAG, SELFMAG) && head[EI_CLASS] == ELFCLASS32;
}

UNMARKED static int start_with_probe(const struct launch *launch, char *const *given)
{
    find_all();
    if (!is_ours(given)) return start(launch, given);
    note_launch(launch, given);
    const char *asked = simspt_entry_like(given, PRELOAD);
    const char *libraries = asked ? asked + strlen(PRELOAD) : "";
    if (!strstr(libraries, own_path) && is_32_bit(launch->program)) return start(launch, given);
    char preload[room_for(libraries)], *environment[count_of(given) + MOST_SETTINGS + 2];
    char **end = environment;
    add_probe(stpcpy(preload, PRELOAD), libraries);
    for (char *const *entry = given; entry && *entry; entry++)
        if (!starts_with(*entry, PRELOAD)) *end++ = *entry;
    for (char **setting = settings; *setting; setting++)
        if (!simspt_entry_like(given, *setting)) *end++ = *setting;
    *end++ = preload;
    *end = NULL;
    return start(launch, environment);
}

UNMARKED EXPORT int execve(const char *path, char *const arguments[], char *const environment[])
{
    return start_with_probe(&(struct launch){path, arguments, RETURN_ADDRESS}, environment);
}

UNMARKED EXPORT int execvpe(const char *name, char *const arguments[], char *const environment[])
{
    return start_with_probe(&(struct launch){name, arguments, RETURN_ADDRESS, true}, environment);
}

UNMARKED EXPORT int execv(const char *path, char *const arguments[])
{
    return start_with_probe(&(struct launch){path, arguments, RETURN_ADDRESS}, environ);
}

UNMARKED EXPORT int execvp(const char *name, char *const arguments[])
{
    return start_with_probe(&(struct launch){name, arguments, RETURN_ADDRESS, true}, environ);
}

#define EXEC_LIST(name, searches, environment)                                                 \
    UNMARKED EXPORT int name(const char *program, const char *first, ...)                      \
    {                                                                                          \
        va_list rest;                                                                          \
        size_t count = 1;                                                                      \
        va_start(rest, first);                                                                 \
        while (va_arg(rest, char *)) count++;                                                  \
        va_end(rest);                                                                          \
        char *arguments[count + 1];                                                            \
        va_start(rest, first);                                                                 \
        arguments[0] = (char *)first;                                                          \
        for (size_t i = 1; i <= count; i++) arguments[i] = va_arg(rest, char *);               \
        char *const *given = environment;                                                      \
        va_end(rest);                                                                          \
        struct launch launch = {program, arguments, RETURN_ADDRESS, searches};                 \
        return start_with_probe(&launch, given);                                               \
    }

EXEC_LIST(execl, false, environ)
EXEC_LIST(execlp, true, environ)
EXEC_LIST(execle, false, va_arg(rest, char *const *))

#define SPAWN(name, searches)                                                                   \
    EXPORT int name(pid_t *child, const char *program, const posix_spawn_file_actions_t *actions, \
                    const posix_spawnattr_t *attributes, char *const arguments[],               \
                    char *const environment[])                                                  \
    {                                                                                           \
        pid_t unwanted;                                                                         \
        struct launch launch = {                                                                \
            program, arguments, RETURN_ADDRESS, searches, child ? child : &unwanted, actions,   \
            attributes,                                                                         \
        };                                                                                      \
        return start_with_probe(&launch, environment);                                          \
    }

SPAWN(posix_spawn, false)
SPAWN(posix_spawnp, true)

char *simspt_with_probe(const char *prefix, const char *libraries)
{
    char *text = malloc(strlen(prefix) + room_for(libraries));
    if (!text) abort();
    add_probe(stpcpy(text, prefix), libraries);
    return text;
}

/* The C library starts a shell by calls of its own, which no wrapper sees. */
static void restore_environment(void)
{
    find_all();
    if (!is_ours(environ)) return;
    const char *libraries = getenv("LD_PRELOAD") ? getenv("LD_PRELOAD") : "";
    if (!strstr(libraries, own_path)) putenv(simspt_with_probe(PRELOAD, libraries));
    for (char **setting = settings; *setting; setting++)
        if (!simspt_entry_like(environ, *setting)) putenv(*setting);
}

EXPORT int system(const char *command)
{
    restore_environment();
    return simspt_system(next.system, command, RETURN_ADDRESS);
}

EXPORT FILE *popen(const char *command, const char *mode)
{
    restore_environment();
    return simspt_popen(next.popen, command, mode, RETURN_ADDRESS);
}

void simspt_follow_launches(void)
{
    Dl_info own;
    find_all();
    size_t count = 0;
    for (char **entry = environ; *entry; entry++)
        for (size_t i = 0; i < COUNT_OF(SETTING_PREFIXES) && count < MOST_SETTINGS; i++)
            if (starts_with(*entry, SETTING_PREFIXES[i])) settings[count++] = strdup(*entry);
    following = count && dladdr(settings, &own);
    if (following) own_path = own.dli_fname;
    if (simspt_find_folder(launch_log, sizeof launch_log - 16)) strcat(launch_log, "/launched.log");
}

char *const *simspt_settings(void) { return following ? settings : NULL; }

/* What a rank starts is no part of the launch, and gets just the environment that it is given. */
void simspt_leave_launches(void) { following = false; }
