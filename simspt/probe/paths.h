/* Call paths. capture/path_records.py reads what is written here: change the two together.
 *
 * A path's id is a hash of its caller's id and its last address, so threads agree on it without a
 * lock, and each path is written about once. */
#pragma once
#include "probe.h"

enum {
    RECORD_PATH = 62,  /* An id, then up to four addresses that lead on from it. */
    RECORD_CALL_PATH,  /* The id of a call's path. That of an MPI call is its object instead. */
};

enum { PATH_UNKNOWN, PATH_WHOLE }; /* The ids of the empty paths that all others begin with. */
enum { PATH_ID_BITS = 48 };
#define PATH_HAS_LEAF (UINT64_C(1) << PATH_ID_BITS) /* Else the sample's address follows it. */

enum { MOST_PATH_FRAMES = 200, MOST_RETURNS = 37 };

struct call_path {
    uintptr_t charged; /* The innermost address outside the runtimes, or else the innermost. */
    uint64_t root;     /* The id of what lies beyond the frames. */
    int count;
    bool is_continued; /* By the path that opened its OpenMP region, or made its task. */
    int returns;       /* If there are no more than fit, those on the stack decide the path. */
    uintptr_t return_at[MOST_RETURNS];
    uintptr_t frames[MOST_PATH_FRAMES]; /* Innermost first, each within its instruction. */
};

/* Where a region was opened or a task made. */
struct origin {
    uint64_t path;
    uint32_t parts[6]; /* Hashes of the path's latest parts, one for each region or task. */
};

/* Frames of a runtime from `stack_mark` up, and all beyond them, give way to the origin. */
struct continuation { struct origin origin; uintptr_t stack_mark; };
extern THREAD_LOCAL struct continuation simspt_continuation;

/* paths.c. Safe in a signal handler. Without a context, the path is that of the caller. */
void simspt_find_path(const void *signal_context, struct call_path *path);
/* These need depth > 0. The first returns a sample's `path`, given its `address`. */
uint64_t simspt_note_path(const struct call_path *path, uintptr_t address);
struct origin simspt_note_origin(uintptr_t region);

/* paths_of_calls.c. Within a call. A path that is not needed may be unknown, if time is short. */
struct recalled_path { uint64_t id; uint32_t part; bool is_continued; };
struct recalled_path simspt_recall_path(uintptr_t caller, bool is_needed);

__attribute__((always_inline)) static inline void simspt_continue_from(const struct origin *origin)
{
    simspt_continuation = (struct continuation){*origin, (uintptr_t)__builtin_frame_address(0)};
}
