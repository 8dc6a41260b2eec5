/* A hash table that all threads share. Each bucket's lock is held for a few instructions. */
#include "ompt.h"

static struct bucket { struct entry *first; bool is_locked; } buckets[1 << 14];

static struct bucket *lock_bucket(word address)
{
    struct bucket *bucket = &buckets[address * 0x9e3779b97f4a7c15 >> 50];
    while (__atomic_test_and_set(&bucket->is_locked, __ATOMIC_ACQUIRE)) {}
    return bucket;
}

/* It hides any earlier entry with that address. */
void simspt_enter_in_table(struct entry *entry, word address)
{
    struct bucket *bucket = lock_bucket(address);
    *entry = (struct entry){address, bucket->first};
    bucket->first = entry;
    __atomic_clear(&bucket->is_locked, __ATOMIC_RELEASE);
}

struct entry *simspt_find_in_table(word address, bool removes)
{
    struct bucket *bucket = lock_bucket(address);
    struct entry **link = &bucket->first;
    while (*link && (*link)->address != address) link = &(*link)->next;
    struct entry *found = *link;
    if (found && removes) *link = found->next;
    __atomic_clear(&bucket->is_locked, __ATOMIC_RELEASE);
    return found;
}
