/* Semaphores, locks, conditions and barriers that processes share. Each may have one at another
 * address, so it is known by the memory that it lies in. */
#include "tree.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#define EACH_FUNCTION(X) X(sem_close) X(sem_destroy)
WRAPPED_FUNCTIONS(EACH_FUNCTION)

static THREAD_LOCAL struct mapping {
    uint64_t start, end, offset, file; /* The file is 0 if it is private. */
    unsigned era;
} known[16];
static unsigned era; /* Counts the semaphores that are gone, as others may get their addresses. */

static struct mapping mapping_in(const char *line, uintptr_t address)
{
    struct mapping it = {0};
    uint64_t major, minor, inode;
    char sharing;
    int read = sscanf(line, "%lx-%lx %*3c%c %lx %lx:%lx %lu", &it.start, &it.end, &sharing,
                      &it.offset, &major, &minor, &inode);
    if (read != 7 || address < it.start || address >= it.end) return (struct mapping){0};
    if (sharing == 's') it.file = inode ^ minor << 40 ^ major << 52;
    return it;
}

/* Without stdio's buffers, as a signal handler may post a semaphore. */
static struct mapping find_mapping(uintptr_t address)
{
    char text[2048], line[128];
    struct mapping found = {0};
    size_t length = 0;
    int maps = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
    for (ssize_t size; maps >= 0 && !found.end && (size = read(maps, text, sizeof text)) > 0;)
        for (const char *at = text; at < text + size && !found.end; at++) {
            if (length < sizeof line - 1) line[length++] = *at;
            if (*at != '\n') continue;
            line[length] = '\0';
            found = mapping_in(line, address);
            length = 0;
        }
    if (maps >= 0) close(maps);
    return found;
}

static bool is_shared(const sem_t *semaphore)
{
    int flag; /* glibc keeps it after the value. */
    memcpy(&flag, (const char *)semaphore + sizeof(uint64_t), sizeof flag);
    return flag;
}

static struct mapping mapping_of(uintptr_t address)
{
    unsigned present = __atomic_load_n(&era, __ATOMIC_RELAXED);
    struct mapping *it = known, *last = known + COUNT_OF(known) - 1;
    while (it < last && address - it->start >= it->end - it->start) it++;
    if (address - it->start < it->end - it->start && it->era == present) return *it;
    int saved_errno = errno;
    simspt_self.depth++;
    memmove(known + 1, known, (size_t)(it - known) * sizeof *it);
    *known = find_mapping(address);
    known->era = present;
    simspt_self.depth--;
    errno = saved_errno;
    return *known;
}

static uint64_t key_of(uint64_t file, uint64_t offset)
{
    return (file * 0x9e3779b97f4a7c15 + offset * 0xff51afd7ed558ccd) >> 2 | 1;
}

uint64_t simspt_shared_key(const sem_t *semaphore)
{
    if (!is_shared(semaphore) || !simspt_follows_tree()) return 0;
    uintptr_t address = (uintptr_t)semaphore;
    struct mapping it = mapping_of(address);
    if (!it.file) return key_of((uint64_t)getpid(), address);
    return key_of(it.file, it.offset + address - it.start);
}

/* Files on two hosts may have the same number. */
static uint64_t host_key(void)
{
    static THREAD_LOCAL uint64_t key;
    struct utsname host;
    if (!key && !uname(&host)) key = simspt_hash(host.nodename);
    return key;
}

/* Other processes can then be rivals, even of one that has a single thread. */
uintptr_t simspt_shared_identity(uintptr_t address)
{
    bool is_in_rank = simspt_world_size > 1 && !simspt_self.depth && simspt_self.begun;
    if (!simspt_follows_tree() && !is_in_rank) return address;
    struct mapping it = mapping_of(address);
    if (!it.file) return address;
    if (!simspt_is_threaded()) simspt_become_threaded();
    if (is_in_rank) it.file ^= host_key();
    return key_of(it.file, it.offset + address - it.start) >> (62 - ACT_SHIFT) | SHARED_OBJECT;
}

uintptr_t simspt_semaphore_identity(const sem_t *semaphore)
{
    uintptr_t address = (uintptr_t)semaphore;
    bool may_be_shared = simspt_world_size > 1 && is_shared(semaphore);
    return may_be_shared ? simspt_shared_identity(address) : address;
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
