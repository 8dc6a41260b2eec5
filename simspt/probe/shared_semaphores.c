/* Semaphores that processes share. Each may have one at another address, so it is known by the
 * memory that it lies in. */
#include "tree.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#define EACH_FUNCTION(X) X(sem_close) X(sem_destroy)
WRAPPED_FUNCTIONS(EACH_FUNCTION)

static THREAD_LOCAL struct entry { const sem_t *semaphore; uint64_t key; unsigned era; } known[16];
static unsigned era; /* Counts the semaphores that are gone, as others may get their addresses. */

static uint64_t key_in(const char *mapping, uintptr_t address)
{
    uint64_t start, end, offset, major, minor, inode;
    int read = sscanf(mapping, "%lx-%lx %*s %lx %lx:%lx %lu", &start, &end, &offset, &major, &minor,
                      &inode);
    if (read != 6 || address < start || address >= end) return 0;
    if (!inode) inode = (uint64_t)getpid(), offset = start, major = minor = 0; /* Not shared. */
    uint64_t file = inode ^ minor << 40 ^ major << 52;
    return (file * 0x9e3779b97f4a7c15 + (offset + address - start) * 0xff51afd7ed558ccd) >> 2 | 1;
}

/* Without stdio's buffers, as a signal handler may post a semaphore. */
static uint64_t find_key(uintptr_t address)
{
    char text[2048], line[128];
    uint64_t key = 0;
    size_t length = 0;
    int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    for (ssize_t size; maps >= 0 && !key && (size = read(maps, text, sizeof text)) > 0;)
        for (const char *at = text; at < text + size && !key; at++) {
            if (length < sizeof line - 1) line[length++] = *at;
            if (*at != '\n') continue;
            line[length] = '\0';
            key = key_in(line, address);
            length = 0;
        }
    if (maps >= 0) close(maps);
    return key;
}

static bool is_shared(const sem_t *semaphore)
{
    int flag; /* glibc keeps it after the value. */
    memcpy(&flag, (const char *)semaphore + sizeof(uint64_t), sizeof flag);
    return flag;
}

uint64_t simspt_shared_key(const sem_t *semaphore)
{
    if (!is_shared(semaphore) || !simspt_follows_tree()) return 0;
    unsigned present = __atomic_load_n(&era, __ATOMIC_RELAXED);
    struct entry *entry = known;
    while (entry < known + COUNT_OF(known) - 1 && entry->semaphore != semaphore) entry++;
    if (entry->semaphore == semaphore && entry->era == present) return entry->key;
    int saved_errno = errno;
    simspt_self.depth++;
    memmove(known + 1, known, (size_t)(entry - known) * sizeof *entry);
    *known = (struct entry){semaphore, find_key((uintptr_t)semaphore), present};
    simspt_self.depth--;
    errno = saved_errno;
    return known->key;
}

void simspt_leave_semaphore(const struct visit *visit, enum act act, sem_t *semaphore, uint64_t key,
                            bool succeeded)
{
    int left = 0;
    if (act == ACT_DRAW) simspt_self.outcome = succeeded ? OP_POLL_SUCCEEDED : OP_POLL_FAILED;
    if (act == ACT_DRAW && succeeded) sem_getvalue(semaphore, &left);
    if (succeeded) simspt_note_channel(act == ACT_DRAW ? USE_DRAW : USE_GIVE, key, (size_t)left, 0);
    simspt_leave_common(visit);
}

#define END(name)                                                                \
    EXPORT int name(sem_t *semaphore)                                            \
    {                                                                            \
        if (is_shared(semaphore)) __atomic_add_fetch(&era, 1, __ATOMIC_RELAXED); \
        return NEXT(name)(semaphore);                                            \
    }
EACH_FUNCTION(END)
