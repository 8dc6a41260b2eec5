/* Two threads take turns at a table, with private work between, and meet at a barrier. */
#include "study.h"
#include <pthread.h>

static pthread_mutex_t table = PTHREAD_MUTEX_INITIALIZER;
static pthread_barrier_t meeting;

PIECE void search(double us) { work("search", us); }
PIECE void insert(double us) { work("insert", us); }
PIECE void meet(void) { pthread_barrier_wait(&meeting); }

PIECE void update(double us) {
    pthread_mutex_lock(&table);
    insert(us);
    pthread_mutex_unlock(&table);
}

PIECE void *worker(void *is_other) {
    bind_to_core(is_other != NULL);
    int steps = option("steps", 50);
    double outside = option("search", 1000), inside = option("insert", 1500);
    for (int step = 1; step <= steps; step++) {
        search(outside);
        update(inside);
        if (step % 10 == 0) meet();
    }
    return NULL;
}

int main(int argc, char **argv) {
    (void)argc;
    read_arguments(argv);
    double started = now_us();
    pthread_t other;
    pthread_barrier_init(&meeting, NULL, 2);
    pthread_create(&other, NULL, worker, &other);
    worker(NULL);
    pthread_join(other, NULL);
    printf("elapsed %.6f\n", (now_us() - started) / 1e6);
}
