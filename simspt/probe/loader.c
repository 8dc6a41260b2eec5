/* Following code that finds its functions without the usual search, in which the probe is first:
 * by dlsym on a library's handle, or in a library that was opened with RTLD_DEEPBIND. */
#include "probe.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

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

typedef bool (*import_visitor)(const char *name, void **slot, unsigned type, void *data);

static bool any_import(const struct link_map *map, import_visitor visit, void *data)
{
    const ElfW(Sym) *symbols = dynamic_table(map, DT_SYMTAB);
    const char *names = dynamic_table(map, DT_STRTAB);
    const long tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    for (size_t table = 0; table < COUNT_OF(tables); table++) {
        const ElfW(Rela) *entry = dynamic_table(map, tables[table][0]);
        for (size_t n = dynamic_address(map, tables[table][1]) / sizeof *entry; n--; entry++) {
            const ElfW(Sym) *symbol = symbols + ELF64_R_SYM(entry->r_info);
            void **slot = (void **)(map->l_addr + entry->r_offset);
            if (symbol != symbols && symbol->st_shndx == SHN_UNDEF
                && visit(names + symbol->st_name, slot, ELF64_R_TYPE(entry->r_info), data))
                return true;
        }
    }
    return false;
}

static bool has_prefix(const char *name, void **slot, unsigned type, void *prefix)
{
    (void)slot, (void)type;
    return !strncmp(name, prefix, strlen(prefix));
}

bool simspt_program_imports(const char *prefix)
{
    return any_import(_r_debug.r_map, has_prefix, (void *)prefix);
}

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
    int error = next(handle);
    if (is_recorded) simspt_retire_modules();
    return error;
}

#if defined __x86_64__

static __typeof__(dlsym) *next_dlsym;
static __typeof__(dlopen) *next_dlopen;
static THREAD_LOCAL bool opened_deeply; /* Since this thread last looked a symbol up. */

/* The probe's function that passes its calls on to `function`, if there is one. */
static void *stand_in(const char *name, const void *function)
{
    void *first = next_dlsym(RTLD_DEFAULT, name);
    bool fits = function && simspt_is_own((uintptr_t)first) && simspt_find_next(name) == function;
    return fits ? first : NULL;
}

/* Through the process's own memory file, which needs no change to a page's protection. */
static bool rebind(const char *name, void **slot, unsigned type, void *library)
{
    if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT && type != R_X86_64_64)
        return false;
    if (!simspt_is_own((uintptr_t)next_dlsym(RTLD_DEFAULT, name))) return false;
    void *function = next_dlsym(library, name), *own = stand_in(name, function);
    if (!own || *slot == own || (type != R_X86_64_JUMP_SLOT && *slot != function)) return false;
    int memory = open("/proc/self/mem", O_WRONLY | O_CLOEXEC);
    if (memory < 0) return true;
    (void)!pwrite(memory, &own, sizeof own, (off_t)slot);
    close(memory);
    return false;
}

/* Such a library is first used through dlsym. Those that it needs were loaded after it. */
static void rebind_from(void *library)
{
    struct link_map *map;
    opened_deeply = false;
    if (dlinfo(library, RTLD_DI_LINKMAP, &map)) return;
    simspt_self.depth++;
    for (; map; map = map->l_next) any_import(map, rebind, library);
    simspt_self.depth--;
}

/* A program that asks whether there is an MPI must not find one in the probe. */
static bool is_only_own(const char *name, const void *function)
{
    return simspt_is_own((uintptr_t)function) && !simspt_find_next(name);
}

static void *find_mpi_function(void *library, const char *name)
{
    char profiled[64];
    snprintf(profiled, sizeof profiled, "P%s", name);
    void *function = next_dlsym(library, name);
    if (is_only_own(name, function)) {
        (void)!next_dlsym(RTLD_NEXT, name); /* It fails, and leaves the reason for dlerror. */
        return NULL;
    }
    void *own = stand_in(name, function);
    if (!own) own = stand_in(profiled, function); /* Another tool has the plain name. */
    function = next_dlsym(library, name);         /* For what dlerror says next. */
    return own ? own : function;
}

/* Sanitizers call dlsym before they are ready to check anything. */
#define EARLY __attribute__((used, no_sanitize("address", "thread", "undefined")))

EARLY void *simspt_route_dlsym(void *library, const char *name, uintptr_t caller)
{
    if (!next_dlsym) {
        __typeof__(dlsym) *in_libc = dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5");
        next_dlsym = in_libc(RTLD_NEXT, "dlsym");
    }
    if (library == RTLD_NEXT || simspt_self.depth) return next_dlsym;
    const char *plain = name + (*name == 'P');
    bool is_mpi = plain[0] == 'M' && plain[1] == 'P' && plain[2] == 'I' && plain[3] == '_';
    if (!(is_mpi || opened_deeply) || simspt_is_own(caller)) return next_dlsym;
    if (library != RTLD_DEFAULT && opened_deeply) rebind_from(library);
    if (is_mpi && library == RTLD_DEFAULT) is_mpi = is_only_own(name, next_dlsym(library, name));
    return is_mpi ? find_mpi_function : next_dlsym;
}

EARLY void *simspt_route_dlopen(const char *path, int flags)
{
    (void)path;
    if (!next_dlopen) next_dlopen = dlsym(RTLD_NEXT, "dlopen");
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
