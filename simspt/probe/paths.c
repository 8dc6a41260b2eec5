/* Which frames make up a call path, and writing it down. */
#include "paths.h"

#include <pthread.h>

#include "frames.h"
#include "python.h"

enum { MOST_STEPS = 4000, ADDRESSES_A_RECORD = 4 };

THREAD_LOCAL struct continuation simspt_continuation;

struct walk {
    struct call_path *path;
    uintptr_t python;  /* The next frame of it. */
    uint64_t seen;     /* A bit for each frame so far, by its hash. */
    int programs;      /* The frames up to the last that is not a runtime's. */
    bool has_program, last_was_new, is_full;
};

/* Recursion would make paths long, and nearly every one different. So a frame that has come before
 * is left out, unless it is the caller of one that has not. */
static void add_frame(struct walk *walk, uintptr_t address, bool is_programs)
{
    struct call_path *path = walk->path;
    uint64_t bit = UINT64_C(1) << (address * 0x9e3779b97f4a7c15 >> 58);
    bool is_new = true, is_needed = walk->last_was_new;
    for (int i = walk->seen & bit ? path->count : 0; is_new && i--;)
        is_new = path->frames[i] != address;
    walk->seen |= bit;
    walk->last_was_new = is_new;
    if (!is_new && !is_needed) return;
    if ((walk->is_full = path->count == MOST_PATH_FRAMES)) return;
    path->frames[path->count++] = address;
    if (is_programs) walk->programs = path->count, walk->has_program = true;
}

/* Those that one call of the interpreter's loop is running, or else all that are left. */
static void add_python_frames(struct walk *walk, struct readable *known, bool all)
{
    bool ends_call = false;
    for (int left = MOST_STEPS; walk->python && (all || !ends_call); left--) {
        uintptr_t address = simspt_next_python_frame(&walk->python, known, &ends_call);
        if (address) add_frame(walk, address, true);
        if ((walk->is_full |= !left)) return;
    }
}

static bool ends_walk(struct walk *walk, const struct cursor *cursor)
{
    struct frame_facts facts = cursor->step.facts;
    uintptr_t mark = simspt_continuation.stack_mark;
    bool has_left_body = facts.is_plumbing && walk->has_program && mark
        && cursor->registers.at[DWARF_SP] >= mark;
    /* A worker that is between two of the program's functions has only the runtime's frames. */
    walk->path->is_continued = has_left_body || (facts.is_outermost && mark && !walk->has_program);
    if (walk->path->is_continued) walk->path->root = simspt_continuation.origin.path;
    else if (facts.is_outermost) walk->path->root = PATH_WHOLE;
    return has_left_body || facts.is_outermost;
}

__attribute__((noinline)) void simspt_find_path(const void *context, struct call_path *path)
{
    struct cursor cursor;
    if (context) simspt_begin_unwinding(&cursor, context);
    else simspt_begin_here(&cursor);
    struct walk walk = {path, simspt_python_frame(&cursor.readable)};
    bool in_python = walk.python, is_charged = false;
    path->charged = cursor.address, path->root = PATH_UNKNOWN, path->count = 0;
    path->returns = in_python ? MOST_RETURNS + 1 : 0;
    for (int left = MOST_STEPS; left-- && !walk.is_full && !ends_walk(&walk, &cursor);) {
        struct frame_facts facts = cursor.step.facts;
        bool is_runtimes = facts.role == MODULE_RUNTIME;
        if (!is_charged && !is_runtimes) path->charged = cursor.address, is_charged = true;
        if (in_python && facts.role == MODULE_INTERPRETER) {
            walk.programs = path->count, walk.has_program = true;
            if (facts.runs_python) add_python_frames(&walk, &cursor.readable, false);
        } else if (!facts.is_plumbing && !facts.is_signal) {
            add_frame(&walk, cursor.address, !is_runtimes && facts.role != MODULE_LOADER);
        }
        if (!simspt_step_out(&cursor)) break;
        if (facts.is_signal) path->returns = MOST_RETURNS;
        if (path->returns++ < MOST_RETURNS)
            path->return_at[path->returns - 1] = cursor.registers.at[DWARF_SP] - sizeof(uintptr_t);
    }
    /* What starts a process or a thread is the same in every path. */
    if (path->root != PATH_UNKNOWN && walk.has_program) path->count = walk.programs;
    if (!path->is_continued) add_python_frames(&walk, &cursor.readable, true);
    if (walk.is_full) path->root = PATH_UNKNOWN;
}

static uint64_t id_after(uint64_t id, uintptr_t address)
{
    uint64_t mixed = (id * 0x9e3779b97f4a7c15 ^ address) * 0xff51afd7ed558ccd;
    return (mixed ^ mixed >> 32) * 0xc4ceb9fe1a85ec53 >> (64 - PATH_ID_BITS);
}

/* A path that another has pushed out is written again. A forked child has files of its own. */
static uint64_t written[1 << 13], generation;

static uint64_t *slot_of(uint64_t id) { return &written[id % COUNT_OF(written)]; }

/* Returns the id of the path without its `skipped` innermost frames. */
static uint64_t write_path(const struct call_path *path, int skipped)
{
    uint64_t id = path->root, known = id;
    int unwritten = path->count;
    for (int i = path->count; i-- > skipped;)
        id = id_after(id, simspt_as_recorded(path->frames[i]));
    if (__atomic_load_n(slot_of(id), __ATOMIC_RELAXED) == id + generation) return id;
    id = path->root;
    for (int i = path->count; i-- > skipped;) {
        id = id_after(id, simspt_as_recorded(path->frames[i]));
        if (__atomic_load_n(slot_of(id), __ATOMIC_RELAXED) == id + generation)
            known = id, unwritten = i;
    }
    while (unwritten > skipped) {
        struct record record = {RECORD_PATH, .word = {known}};
        uint64_t ids[ADDRESSES_A_RECORD];
        for (; record.count < ADDRESSES_A_RECORD && unwritten > skipped; record.count++) {
            record.word[1 + record.count] = simspt_as_recorded(path->frames[--unwritten]);
            ids[record.count] = known = id_after(known, record.word[1 + record.count]);
        }
        if (!simspt_note(&record)) break;
        for (uint32_t i = 0; i < record.count; i++)
            __atomic_store_n(slot_of(ids[i]), ids[i] + generation, __ATOMIC_RELAXED);
    }
    return id;
}

/* Most samples differ only in their own address, which is therefore left out. */
uint64_t simspt_note_path(const struct call_path *path, uintptr_t address)
{
    if (!path->count || path->frames[0] == address) return write_path(path, path->count > 0);
    return write_path(path, 0) | PATH_HAS_LEAF;
}

struct origin simspt_note_origin(uintptr_t region)
{
    struct origin origin = {PATH_UNKNOWN};
    if (simspt_on_origin) return (struct origin){simspt_on_origin()};
    if (!simspt_self.depth) return origin;
    struct recalled_path path = simspt_recall_path(region, true);
    if (path.is_continued) origin = simspt_continuation.origin;
    /* Tasks that make tasks are a recursion too. */
    for (size_t i = 0; i < COUNT_OF(origin.parts); i++)
        if (origin.parts[i] == path.part) return origin;
    for (size_t i = COUNT_OF(origin.parts); --i;) origin.parts[i] = origin.parts[i - 1];
    origin.parts[0] = path.part;
    origin.path = path.id;
    return origin;
}

static void on_fork_in_child(void) { generation += UINT64_C(1) << PATH_ID_BITS; }

__attribute__((constructor)) static void on_load(void)
{
    pthread_atfork(NULL, NULL, on_fork_in_child);
}
