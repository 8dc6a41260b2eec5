/* Whether the running code is at one of the plan's points. */
#include "injector.h"

#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "python.h"

static bool is_missing(const struct point *point)
{
    return point->address_count && !__atomic_load_n(&point->path, __ATOMIC_ACQUIRE);
}

static void cover_module(struct point *point, const struct dl_phdr_info *info)
{
    for (int i = 0; i < info->dlpi_phnum; i++) {
        const ElfW(Phdr) *part = info->dlpi_phdr + i;
        if (part->p_type != PT_LOAD || !(part->p_flags & PF_X)) continue;
        if (!point->addresses[1]) point->addresses[0] = (long)part->p_vaddr;
        point->addresses[1] = (long)(part->p_vaddr + part->p_memsz);
    }
}

/* The dynamic linker holds its lock during a search, so searches never overlap. */
static int try_module(struct dl_phdr_info *info, size_t size, void *is_first)
{
    static unsigned long long loads_seen;
    (void)size;
    if (*(bool *)is_first && info->dlpi_adds == loads_seen) return 1;
    *(bool *)is_first = false;
    loads_seen = info->dlpi_adds;
    char path[PATH_MAX];
    if (!realpath(*info->dlpi_name ? info->dlpi_name : simspt_program_path(), path)) return 0;
    /* A lone program may be renamed. */
    const char *name = *info->dlpi_name || injection.is_tree ? basename(path) : "";
    EACH_POINT(point) {
        if (!is_missing(point) || strcmp(point->module, name)) continue;
        point->bias = info->dlpi_addr;
        if (point->kind == IN_MODULE) cover_module(point, info);
        __atomic_store_n(&point->path, strdup(path), __ATOMIC_RELEASE);
    }
    return 0;
}

/* Cheap enough for every call, as a program may load a library at any time. */
void injector_find_modules(void)
{
    bool any_missing = false, is_first = true;
    EACH_POINT(point) any_missing |= is_missing(point);
    if (!any_missing) return;
    int saved_errno = errno;
    dl_iterate_phdr(try_module, &is_first);
    errno = saved_errno;
}

static bool is_at_python_place(const struct point *point, uintptr_t address)
{
    const struct python_place *place = simspt_python_place(address);
    return place && place->line == point->line && !strcmp(place->function, point->name)
        && !strcmp(basename(place->file), point->file);
}

bool injector_is_at(const struct point *point, uintptr_t address)
{
    if (!point->address_count) return is_at_python_place(point, address);
    if (is_missing(point)) return false;
    long offset = (long)(address - point->bias);
    const long *at = point->addresses, *end = at + point->address_count;
    if (point->kind == AT_FUNCTION) {
        for (; at < end; at += 2)
            if (at[0] <= offset && offset < at[1]) return true;
    } else {
        for (; at < end; at++)
            if (*at == offset) return true;
    }
    return false;
}

static int first_rank = -1;

int injector_rank(void) { return injection.is_alone && !simspt_world_size ? 0 : simspt_rank; }

int injector_first_rank(void) { return first_rank < 0 ? injector_rank() : first_rank; }

static bool is_on_this_rank(const struct point *point)
{
    if (!point->rank_bounds) return true;
    int rank = injector_rank();
    if (__atomic_load_n(&first_rank, __ATOMIC_RELAXED) < 0)
        __atomic_store_n(&first_rank, rank, __ATOMIC_RELAXED);
    for (long i = 0; i < point->rank_bounds; i += 2)
        if (point->ranks[i] <= rank && rank <= point->ranks[i + 1]) return true;
    return false;
}

bool injector_treat(struct point *point)
{
    if (!is_on_this_rank(point)) return false;
    __atomic_fetch_add(&point->treated, 1, __ATOMIC_RELAXED);
    return true;
}

bool injector_visit(struct point *point)
{
    long visit = __atomic_fetch_add(&point->visits, 1, __ATOMIC_RELAXED);
    return (point->visit < 0 || point->visit == visit) && injector_treat(point);
}
