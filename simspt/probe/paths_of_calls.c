/* The call paths of calls. A program makes the same few over and over, so a path is unwound once.
 * After that it is known by the return addresses at the same places on the stack. */
#include "paths.h"

#include <pthread.h>

#include "frames.h"

enum { UNWINDING_A_RUN = 200, GRACE_NS = 1000000000 }; /* It may take one part in so many. */

/* Threads share both without a lock. What is half written gives a digest that is not known. */
static struct layout { uintptr_t key; uint32_t count, offsets[MOST_RETURNS]; } layouts[1 << 9];
static struct known_path { uint64_t check, id; } known[1 << 12];
static uint64_t generation;

__attribute__((no_sanitize("address")))
static uint64_t digest_of(const struct layout *layout, uintptr_t base, uintptr_t top)
{
    uint64_t digest = base ^ simspt_continuation.origin.path ^ (generation + simspt_closings()) << 48;
    uint32_t count = __atomic_load_n(&layout->count, __ATOMIC_RELAXED);
    for (uint32_t i = 0; i < count; i++) {
        uintptr_t at = base + __atomic_load_n(&layout->offsets[i], __ATOMIC_RELAXED);
        if (at + sizeof at > top) return 0;
        digest = (digest << 13 | digest >> 51) + (*(const uintptr_t *)at ^ at) * 0x9e3779b97f4a7c15;
    }
    return digest * 0xff51afd7ed558ccd;
}

/* A path through Python, or a long one, is unwound each time, as far as time allows. */
__attribute__((noinline)) static uint64_t learn(struct layout *layout, uintptr_t key, uintptr_t base,
                                                uintptr_t top)
{
    static THREAD_LOCAL uint64_t paid_until;
    uint64_t began = simspt_now();
    if (paid_until > began + GRACE_NS || simspt_self.polling) return PATH_UNKNOWN;
    struct call_path path;
    simspt_find_path(NULL, &path);
    uint64_t id = simspt_note_path(&path, 0) % PATH_HAS_LEAF;
    struct layout own = {key};
    for (int i = 0; i < path.returns && path.returns <= MOST_RETURNS; i++)
        if (path.return_at[i] >= base) own.offsets[own.count++] = path.return_at[i] - base;
    uint64_t digest = own.count ? digest_of(&own, base, top) : 0;
    if (digest) *layout = own, known[digest >> 52] = (struct known_path){digest ^ id, id};
    simspt_self.setting_up = true;
    paid_until = (paid_until > began ? paid_until : began) + UNWINDING_A_RUN * (simspt_now() - began);
    return id;
}

__attribute__((noinline)) uint64_t simspt_path_of_call(uintptr_t caller)
{
    uintptr_t base = (uintptr_t)__builtin_frame_address(0), top = simspt_end_of_stack(base);
    uintptr_t key = (base * 0xff51afd7ed558ccd ^ caller) * 0x9e3779b97f4a7c15;
    if (!simspt_self.buffer || !simspt_sample_period) return PATH_UNKNOWN;
    struct layout *layout = &layouts[key >> 55];
    if (layout->key != key && layouts[key >> 55 ^ 1].key == key) layout = &layouts[key >> 55 ^ 1];
    uint64_t digest = layout->key == key ? digest_of(layout, base, top) : 0;
    struct known_path found = known[digest >> 52];
    if (digest && (found.check ^ found.id) == digest) return found.id;
    bool is_taken = layout->key && layout->key != key;
    return learn(is_taken ? &layouts[key >> 55 ^ (simspt_now() >> 8 & 1)] : layout, key, base, top);
}

static void on_fork_in_child(void) { generation++; }

__attribute__((constructor)) static void on_load(void)
{
    pthread_atfork(NULL, NULL, on_fork_in_child);
}
