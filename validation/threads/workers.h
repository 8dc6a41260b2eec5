/* What generated MPI programs of a master and its workers share. */
#define _GNU_SOURCE
#include "ranks.h"

/* The kernel often leaves two workers on one core, as a master that yields makes the other look
 * busy. Real runs then vary by a fifth. The master stays free to move. */
static void keep_workers_apart(void) {
    cpu_set_t allowed, own;
    sched_getaffinity(0, sizeof allowed, &allowed);
    if (!rank || CPU_COUNT(&allowed) < ranks - 1) return;
    int core = -1;
    for (int left = rank; left; left -= !!CPU_ISSET(core, &allowed)) core++;
    CPU_ZERO(&own);
    CPU_SET(core, &own);
    sched_setaffinity(0, sizeof own, &own);
}
