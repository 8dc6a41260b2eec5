/* Which binary or library an address lies in. Names are looked up after the run. */
#include "probe.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_MODULES = 4096, MAX_BUILD_ID = 32 };

/* Only ever appended to, so that a signal handler can read it. */
static struct module {
    uintptr_t start, end;
    enum module_role role;
} modules[MAX_MODULES];
static int module_count;

static const struct {
    const char *prefix;
    enum module_role role;
} ROLES[] = {
    {"linux-vdso", MODULE_RUNTIME},   {"libc.so", MODULE_RUNTIME},
    {"libc-2", MODULE_RUNTIME},       {"libm.so", MODULE_RUNTIME},
    {"libm-2", MODULE_RUNTIME},       {"libpthread", MODULE_RUNTIME},
    {"librt.so", MODULE_RUNTIME},     {"libstdc++", MODULE_RUNTIME},
    {"libgfortran", MODULE_RUNTIME},  {"libmpi.so", MODULE_RUNTIME},
    {"libmpi_", MODULE_RUNTIME},      {"libmpich", MODULE_RUNTIME},
    {"libmpifort", MODULE_RUNTIME},   {"libmpicxx", MODULE_RUNTIME},
    {"libopen-pal", MODULE_RUNTIME},  {"ld-", MODULE_LOADER},
    {"libgcc_s", MODULE_LOADER},      {"MPI.", MODULE_PYTHON},
    {"libgomp", MODULE_RUNTIME},      {"libc++.so", MODULE_RUNTIME},
    {"python", MODULE_INTERPRETER},   {"libpython", MODULE_INTERPRETER},
    {"libomp", MODULE_PRIVATE},       {"libiomp", MODULE_PRIVATE},
    {"libnvomp", MODULE_PRIVATE},     {"libopenblas", MODULE_PRIVATE},
    {"libscipy_openblas", MODULE_PRIVATE}, {"libblas.so", MODULE_PRIVATE},
    {"libuc", MODULE_PRIVATE},        {"libfabric", MODULE_PRIVATE},
    {"libpmix", MODULE_PRIVATE},      {"libhwloc", MODULE_PRIVATE},
    {"libcuda", MODULE_PRIVATE},      {"libjemalloc", MODULE_PRIVATE},
    {"libtcmalloc", MODULE_PRIVATE},  {"libasan", MODULE_PRIVATE},
};

static enum module_role role_by_name(const char *path)
{
    const char *name = *path ? basename(path) : program_invocation_short_name;
    for (size_t i = 0; i < COUNT_OF(ROLES); i++)
        if (!strncmp(name, ROLES[i].prefix, strlen(ROLES[i].prefix))) return ROLES[i].role;
    return MODULE_PROGRAM;
}

static void read_build_id(const char *notes, size_t size, char *hex)
{
    for (size_t at = 0; at + sizeof(ElfW(Nhdr)) <= size;) {
        const ElfW(Nhdr) *note = (const void *)(notes + at);
        size_t content = at + sizeof *note + ((note->n_namesz + 3) & ~3u);
        at = content + ((note->n_descsz + 3) & ~3u);
        if (note->n_type != NT_GNU_BUILD_ID || note->n_descsz > MAX_BUILD_ID || at > size) continue;
        for (size_t i = 0; i < note->n_descsz; i++)
            sprintf(hex + 2 * i, "%02x", (unsigned char)notes[content + i]);
    }
}

static const struct module *module_at(uintptr_t address)
{
    for (int i = __atomic_load_n(&module_count, __ATOMIC_ACQUIRE); i--;)
        if (modules[i].start <= address && address < modules[i].end) return &modules[i];
    return NULL;
}

static void add_module(const struct dl_phdr_info *info)
{
    struct module found = {UINTPTR_MAX, 0, role_by_name(info->dlpi_name)};
    char build_id[2 * MAX_BUILD_ID + 1] = "", path[PATH_MAX];
    for (int i = 0; i < info->dlpi_phnum; i++) {
        const ElfW(Phdr) *part = &info->dlpi_phdr[i];
        uintptr_t start = info->dlpi_addr + part->p_vaddr, end = start + part->p_memsz;
        if (part->p_type == PT_NOTE) read_build_id((const char *)start, part->p_memsz, build_id);
        if (part->p_type != PT_LOAD) continue;
        if (start < found.start) found.start = start;
        if (end > found.end) found.end = end;
    }
    const struct module *known = module_at(found.start);
    if (known && known->start == found.start && known->end == found.end) return;
    if (found.start <= (uintptr_t)modules && (uintptr_t)modules < found.end)
        found.role = MODULE_RUNTIME; /* The probe itself. */
    modules[module_count] = found;
    __atomic_store_n(&module_count, module_count + 1, __ATOMIC_RELEASE);
    if (!simspt_is_tracing()) return;
    const char *name = *info->dlpi_name ? info->dlpi_name : "/proc/self/exe";
    simspt_log("module\t%zx\t%zx\t%zx\t%s\t%s", found.start, found.end, (size_t)info->dlpi_addr,
               build_id, realpath(name, path) ? path : name);
}

/* The dynamic linker holds its lock during a scan, so scans never overlap. */
static int visit_module(struct dl_phdr_info *info, size_t size, void *is_first)
{
    static unsigned long long loads_seen;
    (void)size;
    if (*(bool *)is_first && info->dlpi_adds == loads_seen && module_count) return 1;
    *(bool *)is_first = false;
    loads_seen = info->dlpi_adds;
    if (module_count < MAX_MODULES) add_module(info);
    return 0;
}

void simspt_scan_modules(void)
{
    int saved_errno = errno;
    bool is_first = true;
    dl_iterate_phdr(visit_module, &is_first);
    errno = saved_errno;
}

void simspt_forget_modules(void) { module_count = 0; }

enum module_role simspt_role_of(uintptr_t address)
{
    const struct module *module = module_at(address);
    return module ? module->role : MODULE_UNKNOWN;
}

struct search {
    int skip;
    char path[PATH_MAX];
};

static int copy_path(struct dl_phdr_info *info, size_t size, void *data)
{
    struct search *search = data;
    (void)size;
    if (search->skip--) return 0;
    snprintf(search->path, sizeof search->path, "%s", info->dlpi_name);
    return 1;
}

static bool is_own(void *symbol)
{
    Dl_info found, own;
    return dladdr(symbol, &found) && dladdr(modules, &own) && found.dli_fbase == own.dli_fbase;
}

/* RTLD_NEXT misses libraries that were loaded privately, as Python loads its extensions. */
void *simspt_find_next(const char *symbol)
{
    void *found = dlsym(RTLD_NEXT, symbol);
    for (int index = 1; !found; index++) {
        struct search search = {.skip = index};
        if (!dl_iterate_phdr(copy_path, &search)) break;
        void *library = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
        if (!library) continue;
        found = dlsym(library, symbol);
        if (found && is_own(found)) found = NULL;
        if (!found) dlclose(library);
    }
    return found;
}
