/* The paths of calls, forks and tasks. A program has the same few over and over, so each is unwound
 * once. After that it is known by the return addresses at the same places on the stack. */
#include "paths.h"

#include <pthread.h>

#include "frames.h"

enum { UNWINDING_A_RUN = 200, GRACE_NS = 1000000000, WAYS = 4 };

/* Threads share both without a lock. What is half written gives a digest that is not known. */
static struct layout { uintptr_t key; uint32_t count, offsets[MOST_RETURNS]; } layouts[1 << 9];
static struct known_path { uint64_t check; struct recalled_path path; } known[1 << 12];
static uint64_t generation;

static uint64_t check_of(struct recalled_path path)
{
    return path.id ^ ((uint64_t)path.part << 1 | path.is_continued) * 0xc4ceb9fe1a85ec53;
}

__attribute__((no_sanitize("address")))
static uint64_t digest_of(const struct layout *layout, uintptr_t base, uintptr_t end)
{
    uint64_t digest = simspt_continuation.origin.path ^ (generation + simspt_closings()) << 48;
    uint32_t count = __atomic_load_n(&layout->count, __ATOMIC_RELAXED);
    for (uint32_t i = 0; i < count; i++) {
        uintptr_t at = base + __atomic_load_n(&layout->offsets[i], __ATOMIC_RELAXED);
        if (at + sizeof at > end) return 0;
        digest = (digest << 13 | digest >> 51) + (*(const uintptr_t *)at ^ at) * 0x9e3779b97f4a7c15;
    }
    return digest * 0xff51afd7ed558ccd;
}

/* A path through Python, or a long one, is unwound each time. */
__attribute__((noinline)) static struct recalled_path learn(struct layout *layout, uintptr_t key,
                                                            uintptr_t base, uintptr_t end)
{
    struct call_path path;
    simspt_find_path(NULL, &path);
    struct recalled_path found = {simspt_note_path(&path, 0) % PATH_HAS_LEAF, 1, path.is_continued};
    for (int i = 0; i < path.count; i++)
        found.part = (uint32_t)((found.part + path.frames[i]) * 0x9e3779b97f4a7c15 >> 32) | 1;
    struct layout own = {key};
    for (int i = 0; i < path.returns && path.returns <= MOST_RETURNS; i++)
        if (path.return_at[i] >= base) own.offsets[own.count++] = path.return_at[i] - base;
    uint64_t digest = own.count ? digest_of(&own, base, end) : 0;
    if (!digest) return found;
    *layout = own;
    known[digest >> 52] = (struct known_path){digest ^ check_of(found), found};
    return found;
}

/* It may take one part in UNWINDING_A_RUN of the time, which the run counts as a pause. */
static struct recalled_path learn_if_cheap(struct layout *layout, uintptr_t key, uintptr_t base,
                                           uintptr_t end)
{
    static THREAD_LOCAL uint64_t paid_until;
    uint64_t began = simspt_now();
    if (paid_until > began + GRACE_NS || simspt_self.polling) return (struct recalled_path){0};
    struct recalled_path found = learn(layout, key, base, end);
    if (paid_until < began) paid_until = began;
    paid_until += UNWINDING_A_RUN * (simspt_now() - began);
    simspt_self.setting_up = true;
    return found;
}

__attribute__((noinline)) struct recalled_path simspt_recall_path(uintptr_t caller, bool is_needed)
{
    if (!simspt_self.buffer || !simspt_sample_period) return (struct recalled_path){PATH_UNKNOWN};
    uintptr_t base = (uintptr_t)__builtin_frame_address(0), end = simspt_end_of_stack(base);
    uintptr_t key = (base * 0xff51afd7ed558ccd ^ caller) * 0x9e3779b97f4a7c15;
    struct layout *ways = &layouts[(key >> 55) / WAYS * WAYS], *free = NULL;
    for (struct layout *layout = ways; layout < ways + WAYS; layout++) {
        uint64_t digest = layout->key == key ? digest_of(layout, base, end) : 0;
        struct known_path found = digest ? known[digest >> 52] : (struct known_path){0};
        if (digest && (found.check ^ check_of(found.path)) == digest) return found.path;
        if (!free && !layout->key) free = layout;
    }
    static THREAD_LOCAL unsigned turn;
    return (is_needed ? learn : learn_if_cheap)(free ? free : ways + turn++ % WAYS, key, base, end);
}

static void on_fork_in_child(void) { generation++; }

__attribute__((constructor)) static void on_load(void)
{
    pthread_atfork(NULL, NULL, on_fork_in_child);
}
