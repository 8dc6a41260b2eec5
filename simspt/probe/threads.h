/* What the wrappers of threads, locks, OpenMP and markers share.
 * capture/threads/events.py reads what they write: change the two together. */
#pragma once
#include "probe.h"

/* What an operation does to the object at an address. */
enum act {
    ACT_TAKE = 1,
    ACT_SHARE,
    ACT_RELEASE,
    ACT_WAIT, /* Gives up the mutex and takes it again. */
    ACT_SIGNAL,
    ACT_GIVE, /* A semaphore. */
    ACT_DRAW,
    ACT_MEET,
    ACT_BEGIN, /* The address is the thread's handle. */
    ACT_JOIN,
    ACT_END,
};

enum { ACT_SHIFT = 48, EXTRA_SHIFT = 52, MOST_EXTRA = 2047 };
enum { PYTHON_LOCK = MOST_EXTRA }; /* In place of what is left in a semaphore. */

/* No aligned address ends in these bits, which mark an object that processes share. */
enum { SHARED_OBJECT = 3 };

/* An operation's object. `extra` is a lock's call path, or what is left in a semaphore. */
static inline uint64_t simspt_object(enum act act, uintptr_t address, uint64_t extra)
{
    return address % (UINT64_C(1) << ACT_SHIFT) | (uint64_t)act << ACT_SHIFT | extra << EXTRA_SHIFT;
}

/* Details. The first word is a key. */
enum thread_record {
    RECORD_POST = RECORD_THREADS,
    RECORD_AWAIT,     /* The call returns after every call that posts the key is entered. */
    RECORD_BARRIER,   /* then the round, and the size of the team */
    RECORD_DEPEND,    /* then the parent and the address; kind: whether it writes */
    RECORD_CONDITION, /* then the length of the wait; kind: whether it timed out */
    RECORD_OPEN,      /* kind: which sort of region; then the key that its fork posted */
    RECORD_CLOSE,
    RECORD_RESUME,    /* The operation goes on with a call that a task interrupted. */
    RECORD_SPIN,      /* kind: what a sample found at the address */
    /* OpenMP's begin with the team's key. The second word counts the barriers that it has passed. */
    RECORD_TEAM = 41,  /* kind: whether the thread joins or leaves; third: the level of nesting */
    RECORD_PIECE = 42, /* The thread goes on with the task in the third word, or 0 for its own. */
    RECORD_CHUNK = 43, /* kind: a chunk_answer; then the loop, its place, and the chunks merged */
    RECORD_TURN = 44,  /* kind: whether it passes an ordered loop's token on; words as in CHUNK */
    /* Its count is what the probe added to the waking of a blocked thread. */
    RECORD_SPELL = 45, /* off the core: from, until, runnable, blocked, reads of the clock */
    RECORD_WOKEN = 46, /* What was runnable, of the time blocked since the last of these. */
    RECORD_BORN = 47,  /* How long the thread waited for a core before it was watched. */
    RECORD_CORE = 58,  /* The core that it has moved to, and when that was seen. */

    RECORD_GIL = 56,    /* kind: whether it is held from that time; then when it was asked for
                           within the call before, and the switch interval */
    RECORD_PYTHON_CALL, /* kind: its role; then the item, and the capacity or that none came */

    RECORD_FRAMES = 59, /* Return addresses of the stack whose digest is `count`. */

    /* kind: whether it posts; the team's key, the loop, an iteration, and earlier waiting */
    RECORD_DOACROSS = 111,
    /* An event. kind: whether it is fulfilled, or else its task ends; then words as in PIECE */
    RECORD_DETACH = 112,
};

enum sighting_kind { SEEN_STILL = 1, SEEN_MOVING };

enum region_sort { REGION_MARKED, REGION_PARALLEL, REGION_TASK };

static inline void simspt_detail(enum thread_record type, int kind, uint64_t key, uint64_t second,
                                 uint64_t third)
{
    simspt_note(&(struct record){type, (uint8_t)kind, .word = {key, second, third}});
}

/* threads.c */
extern THREAD_LOCAL uintptr_t simspt_body;        /* The thread's routine, region or task. */
extern THREAD_LOCAL uintptr_t simspt_stack_base;
uint64_t simspt_new_key(void);
uintptr_t simspt_call_site(uintptr_t return_address);
enum module_role simspt_role_of_caller(uintptr_t call_site);
bool simspt_is_threaded(void); /* Until then, locks order nothing and are not recorded. */
void simspt_become_threaded(void);
void simspt_begin_after(uint64_t key);
bool simspt_enter_sync(struct visit *visit, struct call *call, uintptr_t return_address);

/* holds.c */
struct lock_call {
    struct visit visit;
    uintptr_t lock, site;
    bool followed, recorded;
};
void simspt_before_lock(struct lock_call *, struct call *, uintptr_t lock, uintptr_t from);
void simspt_after_lock(struct lock_call *, enum act act, bool won);
void simspt_before_unlock(struct lock_call *, struct call *, uintptr_t lock, uintptr_t from);
void simspt_after_unlock(struct lock_call *);
void simspt_before_wait(struct lock_call *, struct call *, uintptr_t lock, uintptr_t from);
void simspt_after_wait(struct lock_call *, uintptr_t condition, bool timed_out);
void simspt_record_earlier_holds(void);

/* markers.c */
void simspt_open_region(enum region_sort sort, uintptr_t address, uint64_t fork);
void simspt_close_region(enum region_sort sort, uintptr_t address); /* Within an operation. */
