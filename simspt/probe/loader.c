/* Following code that finds its functions without the usual search, in which the probe is first:
 * by dlsym on a library's handle, or in a library that was opened with RTLD_DEEPBIND. And keeping
 * code that asks whether there is an MPI or an OpenMP from finding one in the probe. */
#include "probe.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Sanitizers call dlsym before they are ready to check anything. */
#define EARLY __attribute__((used, no_sanitize("address", "thread", "undefined")))

static uintptr_t dynamic_address(const struct link_map *map, long tag)
{
    for (const ElfW(Dyn) *entry = map->l_ld; entry && entry->d_tag; entry++)
        if (entry->d_tag == tag) return entry->d_un.d_ptr;
    return 0;
}

/* The dynamic linker makes these absolute only where the section is writable. */
static const void *dynamic_table(const struct link_map *map, long tag)
{
    uintptr_t address = dynamic_address(map, tag);
    return (const void *)(address && address < map->l_addr ? address + map->l_addr : address);
}

struct import {
    const char *name;
    void **slot;
    unsigned type; /* Of its relocation. */
    bool is_weak;
};

typedef bool (*import_visitor)(const struct import *import, void *data);

static bool any_import(const struct link_map *map, import_visitor visit, void *data)
{
    const ElfW(Sym) *symbols = dynamic_table(map, DT_SYMTAB);
    const char *names = dynamic_table(map, DT_STRTAB);
    const long tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    for (size_t table = 0; table < COUNT_OF(tables); table++) {
        const ElfW(Rela) *entry = dynamic_table(map, tables[table][0]);
        for (size_t n = dynamic_address(map, tables[table][1]) / sizeof *entry; n--; entry++) {
            const ElfW(Sym) *symbol = symbols + ELF64_R_SYM(entry->r_info);
            if (symbol == symbols || symbol->st_shndx != SHN_UNDEF) continue;
            struct import import = {
                names + symbol->st_name, (void **)(map->l_addr + entry->r_offset),
                ELF64_R_TYPE(entry->r_info), ELF64_ST_BIND(symbol->st_info) == STB_WEAK,
            };
            if (visit(&import, data)) return true;
        }
    }
    return false;
}

EARLY static bool begins(const char *name, const char *prefix)
{
    while (*prefix && *name == *prefix) name++, prefix++;
    return !*prefix;
}

EARLY static bool is_of_mpi(const char *name)
{
    name += *name == 'P';
    return begins(name, "MPI_") || begins(name, "MPIX_");
}

/* Whether the probe may offer this function to a program that has no library with it. */
EARLY static bool may_be_absent(const char *name)
{
    return is_of_mpi(name) || begins(name, "GOMP_") || begins(name, "omp_")
        || begins(name, "__kmpc_");
}

static bool has_prefix(const struct import *import, void *prefix)
{
    return begins(import->name, prefix);
}

bool simspt_program_imports(const char *prefix)
{
    return any_import(_r_debug.r_map, has_prefix, (void *)prefix);
}

static bool is_only_own(const char *name, const void *function)
{
    return simspt_is_own((uintptr_t)function) && !simspt_find_next(name);
}

/* Through the process's own memory file, which needs no change to a page's protection. */
void simspt_overwrite(void *place, const void *content, size_t size)
{
    int memory = open("/proc/self/mem", O_WRONLY | O_CLOEXEC);
    if (memory < 0) return;
    (void)!pwrite(memory, content, size, (off_t)place);
    close(memory);
}

static void overwrite(void **slot, void *function)
{
    simspt_overwrite(slot, &function, sizeof function);
}

/* Weak references that were bound to the probe, in the modules from `first` on. */
struct weak_imports {
    const struct link_map *first;
    struct import *found;
    size_t count;
};

static bool collect_if_weak(const struct import *import, void *data)
{
    struct weak_imports *weak = data;
    if (!import->is_weak || !may_be_absent(import->name)) return false;
    if (!simspt_is_own((uintptr_t)*import->slot)) return false;
    struct import *longer = realloc(weak->found, (weak->count + 1) * sizeof *longer);
    if (longer) (weak->found = longer)[weak->count++] = *import;
    return !longer;
}

/* Under the dynamic linker's lock, which keeps the list whole and forbids looking a symbol up. */
static int collect_weak_imports(struct dl_phdr_info *info, size_t size, void *data)
{
    static THREAD_LOCAL unsigned long long loads_seen;
    struct weak_imports *weak = data;
    (void)size;
    if (info->dlpi_adds == loads_seen) return 1;
    loads_seen = info->dlpi_adds;
    for (const struct link_map *map = weak->first; map; map = map->l_next)
        any_import(map, collect_if_weak, weak);
    return 1;
}

/* A weak reference to a function that only the probe has becomes null, as it would have been. */
static void hide_absent_from(const struct link_map *first)
{
    struct weak_imports weak = {first};
    int saved_errno = errno;
    simspt_self.depth++;
    dl_iterate_phdr(collect_weak_imports, &weak);
    for (size_t i = 0; i < weak.count; i++)
        if (!simspt_find_next(weak.found[i].name)) overwrite(weak.found[i].slot, NULL);
    if (weak.count) dlerror(), free(weak.found);
    simspt_self.depth--;
    errno = saved_errno;
}

void simspt_hide_absent_functions(void) { hide_absent_from(_r_debug.r_map); }

/* A program built with AddressSanitizer refuses to start with the probe before its runtime. */
EXPORT __attribute__((no_sanitize("address", "undefined"))) const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}

/* A plug-in must be known before it goes. */
EXPORT int dlclose(void *handle)
{
    static __typeof__(dlclose) *next;
    if (!next) next = dlsym(RTLD_NEXT, "dlclose");
    bool is_recorded = simspt_is_tracing() && !simspt_self.depth;
    if (is_recorded) simspt_scan_modules();
    simspt_begin_closing();
    int error = next(handle);
    if (simspt_is_tracing()) simspt_retire_modules();
    simspt_end_closing();
    return error;
}

#if defined __x86_64__

static __typeof__(dlsym) *next_dlsym;
static __typeof__(dlopen) *next_dlopen;
static THREAD_LOCAL bool opened, opened_deeply; /* Since this thread last looked a symbol up. */

/* The probe's function that passes its calls on to `function`, if there is one. */
static void *stand_in(const char *name, const void *function)
{
    void *first = next_dlsym(RTLD_DEFAULT, name);
    bool fits = function && simspt_is_own((uintptr_t)first) && simspt_find_next(name) == function;
    return fits ? first : NULL;
}

static bool rebind(const struct import *import, void *library)
{
    bool is_lazy = import->type == R_X86_64_JUMP_SLOT;
    if (!is_lazy && import->type != R_X86_64_GLOB_DAT && import->type != R_X86_64_64) return false;
    if (!simspt_is_own((uintptr_t)next_dlsym(RTLD_DEFAULT, import->name))) return false;
    void *function = next_dlsym(library, import->name), *own = stand_in(import->name, function);
    if (own && *import->slot != own && (is_lazy || *import->slot == function))
        overwrite(import->slot, own);
    return false;
}

/* A library that was opened is first used through dlsym. Those that it needs come after it. */
static void amend_opened(void *library)
{
    struct link_map *map;
    bool is_deep = opened_deeply;
    opened = opened_deeply = false;
    if (dlinfo(library, RTLD_DI_LINKMAP, &map)) return;
    hide_absent_from(map);
    simspt_self.depth++;
    if (simspt_sample_period) simspt_scan_modules(); /* A sample cannot. */
    for (; is_deep && map; map = map->l_next) any_import(map, rebind, library);
    simspt_self.depth--;
}

/* It fails, and leaves the reason for dlerror. */
static void *find_nothing(void *library, const char *name)
{
    (void)library, (void)!next_dlsym(RTLD_NEXT, name);
    return NULL;
}

static void *find_mpi_function(void *library, const char *name)
{
    char profiled[64];
    snprintf(profiled, sizeof profiled, "P%s", name);
    void *function = next_dlsym(library, name);
    void *own = stand_in(name, function);
    if (!own) own = stand_in(profiled, function); /* Another tool has the plain name. */
    function = next_dlsym(library, name);         /* For what dlerror says next. */
    return own ? own : function;
}

EARLY void *simspt_route_dlsym(void *library, const char *name, uintptr_t caller)
{
    if (!next_dlsym) {
        __typeof__(dlsym) *in_libc = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
        next_dlsym = in_libc(RTLD_NEXT, "dlsym");
    }
    if (library == RTLD_NEXT || simspt_self.depth) return next_dlsym;
    bool may_be_own = may_be_absent(name);
    if (!(may_be_own || opened) || simspt_is_own(caller)) return next_dlsym;
    if (library != RTLD_DEFAULT && opened) amend_opened(library);
    if (may_be_own && is_only_own(name, next_dlsym(library, name))) return find_nothing;
    return library != RTLD_DEFAULT && is_of_mpi(name) ? find_mpi_function : next_dlsym;
}

EARLY void *simspt_route_dlopen(const char *path, int flags)
{
    (void)path;
    if (!next_dlopen) next_dlopen = dlsym(RTLD_NEXT, "dlopen");
    opened = true;
    if (flags & RTLD_DEEPBIND) opened_deeply = true;
    return next_dlopen;
}

/* Where both functions search depends on who calls them, so the probe must jump and not call. */
#define ROUTE(name)                                                                      \
    __asm__(".pushsection .text; .globl " #name "; .type " #name ", @function\n" #name ":\n" \
            ".cfi_startproc; endbr64; mov (%rsp), %rdx\n"                                \
            "sub $24, %rsp; .cfi_adjust_cfa_offset 24; mov %rdi, (%rsp); mov %rsi, 8(%rsp)\n" \
            "call simspt_route_" #name "\n"                                              \
            "mov (%rsp), %rdi; mov 8(%rsp), %rsi; add $24, %rsp; .cfi_adjust_cfa_offset -24\n" \
            "jmp *%rax; .cfi_endproc; .size " #name ", . - " #name "; .popsection");

ROUTE(dlsym)
ROUTE(dlopen)

#endif
