/* A producer fills a bounded queue for a slower consumer, which therefore hardly ever waits. */
#include "study.h"
#include <pthread.h>

enum { CAPACITY = 8 };

static pthread_mutex_t queue = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_item = PTHREAD_COND_INITIALIZER, has_room = PTHREAD_COND_INITIALIZER;
static int items;

PIECE void put(void) {
    pthread_mutex_lock(&queue);
    while (items == CAPACITY) pthread_cond_wait(&has_room, &queue);
    items++;
    pthread_cond_signal(&has_item);
    pthread_mutex_unlock(&queue);
}

PIECE void get(void) {
    pthread_mutex_lock(&queue);
    while (!items) pthread_cond_wait(&has_item, &queue);
    items--;
    pthread_cond_signal(&has_room);
    pthread_mutex_unlock(&queue);
}

PIECE void *producer(void *unused) {
    bind_to_core(1);
    double each = option("produce", 1000);
    for (int step = option("steps", 70); step; step--) {
        work("produce", each);
        put();
    }
    return unused;
}

int main(int argc, char **argv) {
    (void)argc;
    read_arguments(argv);
    double started = now_us(), each = option("consume", 2000);
    pthread_t other;
    pthread_create(&other, NULL, producer, NULL);
    bind_to_core(0);
    for (int step = option("steps", 70); step; step--) {
        get();
        work("consume", each);
    }
    pthread_join(other, NULL);
    printf("elapsed %.6f\n", (now_us() - started) / 1e6);
}
