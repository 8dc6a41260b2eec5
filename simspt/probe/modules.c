/* Which binary or library an address lies in. Names are looked up after the run.
 *
 * Once a module is closed, another may get its addresses. So each closing begins a new era, and
 * a recorded address carries its module's era in its top bits. */
#include "probe.h"

#include <dlfcn.h>
#include <elf.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <unistd.h>

enum { MAX_MODULES = 4096, MAX_BUILD_ID = 32, ERA_SHIFT = 48 };

/* Only ever appended to, so that a signal handler can read it. */
static struct module {
    uintptr_t start, end;
    enum module_role role;
    unsigned last_scan; /* That found it loaded. */
    uintptr_t era;      /* Already shifted. */
    bool is_part, retired, is_probe, is_openmp;
    const void *frame_index;
    uintptr_t code_start, code_end;
} modules[MAX_MODULES];
static int module_count;
static unsigned scans, scanners, version;
static bool is_locked_out;
static uintptr_t era;
static bool has_other_openmp;

/* The linker marks the probe's own code with these. */
extern const char __ehdr_start[] __attribute__((visibility("hidden")));
extern const char __etext[] __attribute__((visibility("hidden")));

bool simspt_is_own(uintptr_t address)
{
    return (uintptr_t)__ehdr_start <= address && address < (uintptr_t)__etext;
}

/* Their threads are not followed, yet a program that uses one is parallel, and gets a run. */
static const char *const OTHER_OPENMPS[] = {"libomp.", "libomp-", "libiomp5", "libnvomp"};

static bool is_other_openmp(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(OTHER_OPENMPS); i++)
        if (!strncmp(name, OTHER_OPENMPS[i], strlen(OTHER_OPENMPS[i]))) return true;
    return false;
}

bool simspt_has_other_openmp(void) { return __atomic_load_n(&has_other_openmp, __ATOMIC_RELAXED); }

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

static void find_mapped_file(uintptr_t address, char *path)
{
    char line[PATH_MAX + 128];
    uintptr_t start, end;
    FILE *maps = fopen("/proc/self/maps", "re");
    if (!maps) return;
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%zx-%zx", &start, &end) == 2 && start <= address && address < end)
            sscanf(line, "%*[^/]%4095[^\n]", path);
    fclose(maps);
}

/* After `ld.so PROGRAM`, the kernel takes the dynamic linker for the program. */
const char *simspt_program_path(void)
{
    static char path[PATH_MAX];
    if (!*path && !getauxval(AT_BASE)) find_mapped_file((uintptr_t)_r_debug.r_map->l_ld, path);
    if (!*path) (void)!readlink("/proc/self/exe", path, sizeof path - 1);
    return path;
}

static bool is_python(void)
{
    if (strncmp(program_invocation_short_name, "python", 6)) return false;
    return dlsym(RTLD_DEFAULT, "Py_GetVersion") || (dlerror(), false);
}

static enum module_role role_by_name(const char *path)
{
    if (!*path) return is_python() ? MODULE_INTERPRETER : MODULE_PROGRAM; /* Whatever its name. */
    const char *name = basename(path);
    if (is_other_openmp(name)) __atomic_store_n(&has_other_openmp, true, __ATOMIC_RELAXED);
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

static bool holds(const struct module *module, uintptr_t address)
{
    return module->start <= address && address < module->end && !module->retired;
}

static struct module *module_at(uintptr_t address)
{
    for (int i = __atomic_load_n(&module_count, __ATOMIC_ACQUIRE); i--;)
        if (holds(&modules[i], address)) return &modules[i];
    return NULL;
}

/* A module that no scan has found yet is of the present era, as each closing begins with a scan. */
uintptr_t simspt_as_recorded(uintptr_t address)
{
    uintptr_t present = __atomic_load_n(&era, __ATOMIC_RELAXED);
    if (!present || address <= ADDRESS_SYSTEM || address >> ERA_SHIFT) return address;
    const struct module *module = holds(modules, address) ? modules : module_at(address);
    return address | (module ? module->era : present);
}

static bool append_module(struct module module)
{
    if (module_count == MAX_MODULES) return false;
    modules[module_count] = module;
    __atomic_store_n(&module_count, module_count + 1, __ATOMIC_RELEASE);
    __atomic_add_fetch(&version, 1, __ATOMIC_RELEASE);
    return true;
}

static void add_module(const struct dl_phdr_info *info)
{
    struct module found = {UINTPTR_MAX, 0, MODULE_UNKNOWN, scans, era};
    char build_id[2 * MAX_BUILD_ID + 1] = "", path[PATH_MAX];
    for (int i = 0; i < info->dlpi_phnum; i++) {
        const ElfW(Phdr) *part = &info->dlpi_phdr[i];
        uintptr_t start = info->dlpi_addr + part->p_vaddr, end = start + part->p_memsz;
        if (part->p_type == PT_NOTE) read_build_id((const char *)start, part->p_memsz, build_id);
        if (part->p_type == PT_GNU_EH_FRAME) found.frame_index = (const void *)start;
        if (part->p_type != PT_LOAD) continue;
        if (start < found.start) found.start = start;
        if (end > found.end) found.end = end;
        if (part->p_flags & PF_X && !found.code_end) found.code_start = start, found.code_end = end;
    }
    struct module *known = module_at(found.start);
    if (known && known->start == found.start && known->end == found.end) {
        known->last_scan = scans;
        return;
    }
    found.role = simspt_is_own(found.start) ? MODULE_RUNTIME : role_by_name(info->dlpi_name);
    const char *file = basename(info->dlpi_name);
    found.is_probe = !strcmp(file, "libsimspt.so") || !strncmp(file, "adapter-", 8);
    found.is_openmp = is_other_openmp(file) || !strncmp(file, "libgomp", 7);
    if (found.is_probe) found.role = MODULE_RUNTIME;
    if (!append_module(found) || !simspt_is_tracing()) return;
    const char *name = *info->dlpi_name ? info->dlpi_name : simspt_program_path();
    bool is_relative = *name != '/' && strchr(name, '/'); /* Links are followed after the run. */
    simspt_log("module\t%zx\t%zx\t%zx\t%s\t%s", found.start + era, found.end + era,
               (size_t)info->dlpi_addr + era, build_id, is_relative && realpath(name, path) ? path : name);
}

/* The dynamic linker holds its lock during a scan, so scans never overlap. */
static int visit_module(struct dl_phdr_info *info, size_t size, void *is_first)
{
    static unsigned long long changes_seen;
    unsigned long long changes = info->dlpi_adds + info->dlpi_subs;
    (void)size;
    if (*(bool *)is_first && changes == changes_seen && module_count) return 1;
    scans += *(bool *)is_first;
    *(bool *)is_first = false;
    changes_seen = changes;
    add_module(info);
    return 0;
}

void simspt_scan_modules(void)
{
    int saved_errno = errno;
    bool is_first = true;
    __atomic_add_fetch(&scanners, 1, __ATOMIC_SEQ_CST);
    if (!is_locked_out) dl_iterate_phdr(visit_module, &is_first);
    __atomic_sub_fetch(&scanners, 1, __ATOMIC_SEQ_CST);
    errno = saved_errno;
}

static int retire_closed(struct dl_phdr_info *info, size_t size, void *unused)
{
    (void)info, (void)size, (void)unused;
    uintptr_t next_era = era + ((uintptr_t)1 << ERA_SHIFT);
    for (struct module *module = modules; module < modules + module_count; module++) {
        if (module->retired || module->is_part || module->last_scan == scans) continue;
        module->retired = true;
        __atomic_store_n(&era, next_era, __ATOMIC_RELAXED);
    }
    return 1;
}

void simspt_retire_modules(void)
{
    int saved_errno = errno;
    simspt_scan_modules();
    dl_iterate_phdr(retire_closed, NULL); /* For its lock. */
    errno = saved_errno;
}

static int add_part(struct dl_phdr_info *info, size_t size, void *part)
{
    (void)info, (void)size;
    append_module(*(struct module *)part);
    return 1;
}

/* The core, or an adapter. */
bool simspt_is_probe(uintptr_t address)
{
    const struct module *module = module_at(address);
    return module && module->is_probe;
}

bool simspt_is_plumbing(uintptr_t address)
{
    const struct module *module = module_at(address);
    return module && (module->is_probe || module->is_openmp);
}

const void *simspt_frame_index(uintptr_t address)
{
    const struct module *module = module_at(address);
    if (module && module->is_part) module = module_at(module->start - 1);
    return module ? module->frame_index : NULL;
}

uint32_t simspt_modules_version(void) { return __atomic_load_n(&version, __ATOMIC_ACQUIRE); }

bool simspt_is_clock(uintptr_t address)
{
    const struct module *module = module_at(address);
    return module && module->start == getauxval(AT_SYSINFO_EHDR);
}

/* For an MPI under any name, and for the functions of another tool that call it. */
void simspt_count_as_runtime(const void *function, bool whole_module)
{
    uintptr_t start = (uintptr_t)function;
    const ElfW(Sym) *symbol = NULL;
    Dl_info found;
    simspt_scan_modules();
    struct module *module = module_at(start);
    if (!module || module->role == MODULE_RUNTIME) return;
    if (whole_module) {
        module->role = MODULE_RUNTIME;
        __atomic_add_fetch(&version, 1, __ATOMIC_RELEASE);
    } else if (dladdr1(function, &found, (void **)&symbol, RTLD_DL_SYMENT) && symbol) {
        struct module part = {start, start + symbol->st_size, MODULE_RUNTIME, 0, module->era, true};
        dl_iterate_phdr(add_part, &part); /* For its lock. */
    }
}

void simspt_forget_modules(void) { module_count = 0, era = 0; }

/* A thread that was scanning at the fork never gives the dynamic linker's lock back. */
void simspt_inherit_modules(void) { is_locked_out |= scanners > 0; }

enum module_role simspt_role_of(uintptr_t address)
{
    const struct module *module = module_at(address);
    return module ? module->role : MODULE_UNKNOWN;
}

/* It is asked about every word of a stack, so each page's answer is kept until a module is added. */
bool simspt_is_program_code(uintptr_t address)
{
    static uint64_t known[1024]; /* page << 16 | modules << 1 | answer */
    if (address >> ERA_SHIFT || address < 1 << 16) return false;
    uint64_t page = address >> 12, *slot = &known[page % COUNT_OF(known)];
    uint64_t key = page << 16 | (uint64_t)__atomic_load_n(&module_count, __ATOMIC_RELAXED) << 1;
    uint64_t entry = __atomic_load_n(slot, __ATOMIC_RELAXED);
    if ((entry | 1) == (key | 1)) return entry & 1;
    const struct module *module = module_at(address);
    bool is_code = module && module->role == MODULE_PROGRAM && module->code_start <= address
        && address < module->code_end;
    __atomic_store_n(slot, key | is_code, __ATOMIC_RELAXED);
    return is_code;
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

static void *find_in(void *library, const char *symbol)
{
    void *found = library ? dlsym(library, symbol) : NULL;
    return simspt_is_own((uintptr_t)found) ? NULL : found;
}

/* RTLD_NEXT misses libraries that were loaded privately, as Python loads its extensions. The one
 * that has the symbol is kept open, but not a plug-in through which it was found. */
void *simspt_find_next(const char *symbol)
{
    static void *last_home; /* Asked first: to open a library during exit would start it again. */
    void *found = dlsym(RTLD_NEXT, symbol);
    if (!found) found = find_in(__atomic_load_n(&last_home, __ATOMIC_RELAXED), symbol);
    for (int index = 1; !found; index++) {
        struct search search = {.skip = index};
        if (!dl_iterate_phdr(copy_path, &search)) break;
        void *library = dlopen(search.path, RTLD_LAZY | RTLD_NOLOAD);
        Dl_info home;
        if ((found = find_in(library, symbol)) && dladdr(found, &home)) {
            void *kept = dlopen(home.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
            __atomic_store_n(&last_home, kept, __ATOMIC_RELAXED);
        }
        if (library) dlclose(library);
    }
    return found;
}
