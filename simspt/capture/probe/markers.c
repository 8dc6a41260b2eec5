/* Regions: those that the program marks with simspt.h, and OpenMP's. */
#include "threads.h"

#include <errno.h>
#include <string.h>

#include "python.h"

enum { MARK_BEGIN = 1, MARK_END = 2, MARK_FROM_PYTHON = 4 }; /* As in simspt.h. */
enum { MOST_NAME_BYTES = 255 };

static struct call enter = {.name = "", .kind = OP_ENTER};
static struct call leave = {.name = "", .kind = OP_COMPUTE};

/* A name's key is its hash, so the log need only say once what it means. */
static uint64_t key_of(const char *name, bool from_python)
{
    static uint64_t logged[4096];
    uint64_t key = 0xcbf29ce484222325;
    for (const char *at = name; *at; at++) key = (key ^ (uint8_t)*at) * 0x100000001b3;
    key >>= 1;
    uint64_t *slot = &logged[key % COUNT_OF(logged)];
    if (__atomic_load_n(slot, __ATOMIC_ACQUIRE) == key) return key;
    simspt_log("region\t%llu\t%s", (unsigned long long)key, name);
    if (from_python) simspt_python_caller(0); /* It teaches the sampler Python's functions. */
    __atomic_store_n(slot, key, __ATOMIC_RELEASE);
    return key;
}

/* Built programs look this up by name: its meaning must never change. */
EXPORT void simspt_mark(int what, const char *text, size_t length)
{
    struct visit visit;
    int saved_errno = errno;
    if (!simspt_enter(&visit, what & MARK_BEGIN ? &enter : &leave, 0)) return;
    char name[MOST_NAME_BYTES + 1];
    if (length > MOST_NAME_BYTES) length = MOST_NAME_BYTES;
    memcpy(name, text, length);
    name[length] = '\0';
    uint64_t key = key_of(name, what & MARK_FROM_PYTHON);
    if (what & MARK_BEGIN) {
        simspt_detail(RECORD_OPEN, REGION_MARKED, key, 0, 0);
        if (simspt_on_region) simspt_on_region(name, 0, true);
    }
    if (what & MARK_END) {
        simspt_detail(RECORD_CLOSE, REGION_MARKED, key, 0, 0);
        if (simspt_on_region) simspt_on_region(name, 0, false);
    }
    simspt_leave(&visit, 0);
    errno = saved_errno;
}

void simspt_open_region(enum region_sort sort, uintptr_t address, uint64_t fork)
{
    struct visit visit;
    if (!simspt_enter(&visit, &enter, 0)) return;
    simspt_detail(RECORD_OPEN, sort, address, fork, 0);
    if (simspt_on_region) simspt_on_region(NULL, address, true);
    simspt_leave(&visit, 0);
}

void simspt_close_region(enum region_sort sort, uintptr_t address)
{
    simspt_detail(RECORD_CLOSE, sort, address, 0, 0);
    if (simspt_on_region) simspt_on_region(NULL, address, false);
}
