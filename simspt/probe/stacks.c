/* What a sample can tell of the jobs in a pool that makes no calls: who called the running
 * function, and whether one loop has gone on since the last sample.
 *
 * Every word of the stack that points into the program's code is taken for a return address, so
 * that calls which have just returned count too. capture/fetching.py reads the code there. */
#include "threads.h"

#include <pthread.h>
#include <ucontext.h>

extern void *__libc_stack_end;

static THREAD_LOCAL struct { uintptr_t bottom, top, end; } own;

void simspt_find_stack(void)
{
    enum { FIRST_FRAMES_BYTES = 320 };
    pthread_attr_t attributes;
    void *bottom;
    size_t size;
    if (own.top || simspt_top_of_stack((uintptr_t)__builtin_frame_address(0))) return;
    simspt_self.depth++;
    if (!pthread_getattr_np(pthread_self(), &attributes)) {
        if (!pthread_attr_getstack(&attributes, &bottom, &size)) {
            own.bottom = (uintptr_t)bottom;
            own.end = own.bottom + size;
            /* The routine's frames begin just above this one. Further up lie thread-local
             * variables, of which the probe's keep changing. */
            own.top = (uintptr_t)__builtin_frame_address(0) + FIRST_FRAMES_BYTES;
            if (own.top > own.end) own.top = own.end;
        }
        pthread_attr_destroy(&attributes);
    }
    simspt_self.depth--;
}

uintptr_t simspt_top_of_stack(uintptr_t at)
{
    enum { MAIN_STACK_BYTES = 64 << 20 };
    uintptr_t top = (uintptr_t)__libc_stack_end;
    if (own.bottom <= at && at < own.top) return own.top;
    return at < top && top - at < MAIN_STACK_BYTES ? top : 0;
}

uintptr_t simspt_end_of_stack(uintptr_t at)
{
    return own.bottom <= at && at < own.end ? own.end : simspt_top_of_stack(at);
}

#if defined __x86_64__
enum {
    INNER_WORDS = 512, /* So many are read at the running end of the stack, */
    OUTER_WORDS = 192, /* and so many at the other. */
    FRAMES_A_RECORD = 5,
    MOST_FRAMES = 4 * FRAMES_A_RECORD, /* At each end. */
    NEARBY_BYTES = 1 << 14,
    MOST_USES = 8,
    LEAST_STEP = 256, /* A number of jobs would mostly grow by less between two samples. */
};

struct frames { int count; uint64_t at[2 * MOST_FRAMES]; };

__attribute__((no_sanitize("address")))
static const uintptr_t *collect(struct frames *found, const uintptr_t *word, long words, int step)
{
    for (int most = found->count + MOST_FRAMES; words-- > 0 && found->count < most; word += step)
        if (simspt_is_program_code(*word)) found->at[found->count++] = simspt_as_recorded(*word);
    return word;
}

static long fewer(long a, long b) { return a < b ? a : b; }

/* A stack is written once. Its samples name it by its digest. */
static uint32_t note_frames(uintptr_t low)
{
    static uint32_t written[1 << 12];
    const uintptr_t *inner = (const uintptr_t *)(low & ~7ul);
    const uintptr_t *top = (const uintptr_t *)simspt_top_of_stack(low);
    struct frames found = {0};
    if (!top) return 0;
    inner = collect(&found, inner, fewer(top - inner, INNER_WORDS), 1);
    collect(&found, top - 1, fewer(top - inner, OUTER_WORDS), -1);
    uint64_t sum = 0;
    for (int i = 0; i < found.count; i++) sum = (sum ^ found.at[i]) * 0x9e3779b97f4a7c15;
    uint32_t digest = (uint32_t)(sum >> 32);
    if (__atomic_exchange_n(&written[digest >> 20], digest, __ATOMIC_RELAXED) == digest)
        return digest;
    for (int first = 0; first < found.count; first += FRAMES_A_RECORD) {
        struct record record = {RECORD_FRAMES, .count = digest};
        for (int i = 0; i < FRAMES_A_RECORD; i++) record.word[i] = found.at[first + i];
        simspt_note(&record);
    }
    return digest;
}

/* Whether some register has kept rising, or falling, since this last returned false. */
static bool keeps_counting(const greg_t *registers)
{
    static THREAD_LOCAL struct { uint64_t before[REG_RSP]; uint32_t trends; } counters;
    uint32_t trends = 0;
    for (int i = 0; i < REG_RSP; i++) {
        int64_t step = (int64_t)((uint64_t)registers[i] - counters.before[i]);
        trends |= (uint32_t)((step >= LEAST_STEP) | (step <= -LEAST_STEP) << 1) << 2 * i;
        counters.before[i] = (uint64_t)registers[i];
    }
    trends &= counters.trends;
    counters.trends = trends ? trends : ~0u;
    return trends;
}

struct sampled_stack simspt_look_at_stack(const void *context, bool is_second_look)
{
    const greg_t *registers = ((const ucontext_t *)context)->uc_mcontext.gregs;
    if (!simspt_is_threaded()) return (struct sampled_stack){0};
    static THREAD_LOCAL struct { uintptr_t low, code; uint32_t digest, uses; } last;
    uintptr_t low = (uintptr_t)registers[REG_RSP];
    uintptr_t code = (uintptr_t)registers[REG_RIP] / NEARBY_BYTES;
    /* At the same depth and near the same code, the callers are mostly the same. */
    if (low != last.low || code != last.code || ++last.uses == MOST_USES)
        last = (__typeof__(last)){low, code, note_frames(low), 0};
    return (struct sampled_stack){last.digest, is_second_look || keeps_counting(registers)};
}

uint32_t simspt_note_own_stack(void)
{
    return simspt_is_threaded() ? note_frames((uintptr_t)__builtin_frame_address(0)) : 0;
}
#else
uint32_t simspt_note_own_stack(void) { return 0; }

struct sampled_stack simspt_look_at_stack(const void *context, bool is_second_look)
{
    return (void)context, (void)is_second_look, (struct sampled_stack){0};
}
#endif
