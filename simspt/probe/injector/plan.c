/* Reading the plan: numbers, lists as `COUNT ITEM...` and texts as `LENGTH:BYTES`. */
#include "injector.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct plan injection;

static bool read_list(FILE *file, long **items, long *count)
{
    if (fscanf(file, "%ld", count) != 1 || *count < 0) return false;
    if (!(*items = calloc((size_t)*count + 1, sizeof **items))) return false;
    for (long i = 0; i < *count; i++)
        if (fscanf(file, "%ld", *items + i) != 1) return false;
    return true;
}

static bool read_text(FILE *file, char **text)
{
    size_t length;
    return fscanf(file, "%zu:", &length) == 1 && (*text = calloc(length + 1, 1))
        && fread(*text, 1, length, file) == length;
}

static bool read_point(FILE *file, struct point *point)
{
    char kind = 0;
    int numbers = fscanf(file, " %c %d %lf %lf %ld %ld", &kind, &point->option, &point->delay_ns,
                         &point->slowdown, &point->visit, &point->line);
    point->kind = (enum point_kind)kind;
    return numbers == 6 && read_list(file, &point->ranks, &point->rank_bounds)
        && read_list(file, &point->addresses, &point->address_count)
        && read_text(file, &point->module) && read_text(file, &point->name)
        && read_text(file, &point->file);
}

static bool is_same_code(const struct point *a, const struct point *b)
{
    return a->address_count == b->address_count && !strcmp(a->module, b->module)
        && !memcmp(a->addresses, b->addresses, (size_t)a->address_count * sizeof *a->addresses);
}

static bool read_path_point(FILE *file, struct point *point)
{
    static uint64_t next_bit = 1;
    bool has_caller = point->kind == BENEATH || point->kind == CALLED;
    if (!has_caller && point->kind != ON_PATH && point->kind != CALLER) return true;
    injection.needs_paths = true;
    point->bit = next_bit;
    next_bit <<= 1;
    if (!has_caller) return true;
    if (fscanf(file, "%ld", &point->caller) != 1) return false;
    if (point->caller < 0 || point->caller >= point - injection.points) return false;
    point->may_be_inlined = !is_same_code(point, injection.points + point->caller);
    return true;
}

static bool read_points(FILE *file)
{
    int mpi_window, timing;
    long count;
    if (fscanf(file, "%d %d %ld", &mpi_window, &timing, &count) != 3 || count < 0) return false;
    if (!(injection.points = calloc((size_t)count + 1, sizeof *injection.points))) return false;
    for (long i = 0; i < count; i++)
        if (!read_point(file, injection.points + i) || !read_path_point(file, injection.points + i))
            return false;
    injection.mpi_window = mpi_window;
    injection.times_work = timing & 1;
    injection.is_crowded = timing & 2 && simspt_has_true_clock();
    injection.point_count = count;
    return true;
}

bool injector_read_plan(const char *folder)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/plan", folder);
    FILE *file = fopen(path, "re");
    if (!file) return false;
    if (read_points(file)) injection.folder = folder;
    fclose(file);
    const char *oversubscribed = getenv("OMPI_MCA_mpi_oversubscribe");
    injection.shares_cores = oversubscribed && atoi(oversubscribed);
    const char *ranks = getenv("SIMSPT_RANKS");
    injection.is_alone = ranks && atoi(ranks) == 1;
    injection.is_tree = getenv("SIMSPT_TREE");
    return injection.folder;
}
