/* Regions: those that the program marks with simspt.h, and OpenMP's. */
#include "threads.h"

#include <errno.h>
#include <stdio.h>

#include "python.h"

enum { MARK_BEGIN = 1, MARK_END = 2, MARK_FROM_PYTHON = 4 }; /* As in simspt.h. */
enum { MOST_NAME_BYTES = 255 };

static struct call enter = {.name = "", .kind = OP_ENTER};
static struct call leave = {.name = "", .kind = OP_COMPUTE};

/* The bytes of the UTF-8 character at `text`, or 0 if there is none. */
static size_t character_length(const uint8_t *text, size_t left)
{
    if (*text < 0x80) return 1;
    size_t length = *text < 0xc2 || *text > 0xf4 ? 0 : *text < 0xe0 ? 2 : *text < 0xf0 ? 3 : 4;
    if (!length || length > left) return 0;
    uint8_t least = *text == 0xe0 ? 0xa0 : *text == 0xf0 ? 0x90 : 0x80;
    uint8_t most = *text == 0xed ? 0x9f : *text == 0xf4 ? 0x8f : 0xbf;
    for (size_t i = 1; i < length; i++, least = 0x80, most = 0xbf)
        if (text[i] < least || text[i] > most) return 0;
    return length;
}

/* The name of the site, which a real delay must find again: whole characters on one line, with any
 * other byte spelled as support/text.py spells it. */
static void spell(char *name, const uint8_t *text, size_t length)
{
    for (size_t at = 0; at < length && text[at];) {
        size_t bytes = character_length(text + at, length - at);
        if (at + (bytes ? bytes : 1) > MOST_NAME_BYTES) break;
        if (!bytes) name += sprintf(name, "\\x%02x", text[at++]);
        for (; bytes--; at++) *name++ = text[at] == '\n' ? ' ' : (char)text[at];
    }
    *name = '\0';
}

/* A name's key is its hash, so the log need only say once what it means. */
static uint64_t key_of(const char *name, bool from_python)
{
    static uint64_t logged[4096];
    uint64_t key = simspt_hash(name) >> 1;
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
    char name[4 * MOST_NAME_BYTES + 1];
    spell(name, (const uint8_t *)text, length);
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
    simspt_detail(RECORD_OPEN, sort, simspt_as_recorded(address), fork, 0);
    if (simspt_on_region) simspt_on_region(NULL, address, true);
    simspt_leave(&visit, 0);
}

void simspt_close_region(enum region_sort sort, uintptr_t address)
{
    simspt_detail(RECORD_CLOSE, sort, simspt_as_recorded(address), 0, 0);
    if (simspt_on_region) simspt_on_region(NULL, address, false);
}
