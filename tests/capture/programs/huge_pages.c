/* Nearly all its time goes to first touches, of huge pages where the host has them. */
#include <stdint.h>
#include <sys/mman.h>

enum { HUGE = 2 << 20, SIZE = 8 * HUGE };

int main(void)
{
    char *mapped = mmap(0, SIZE + HUGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char *block = mapped + HUGE - (uintptr_t)mapped % HUGE;
    madvise(block, SIZE, MADV_HUGEPAGE);
    for (int step = 0; step < 60; step++) {
        for (int at = 0; at < SIZE; at += 4096) ((volatile char *)block)[at] = 1;
        madvise(block, SIZE, MADV_DONTNEED);
    }
}
