/* Two threads leave a barrier together, and race for a lock. One always slept in the barrier. */
#include <pthread.h>
#include <unistd.h>

static pthread_barrier_t barrier;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static void *race(void *is_late)
{
    for (int round = 0; round < 5; round++) {
        if (is_late) usleep(20000);
        pthread_barrier_wait(&barrier);
        pthread_mutex_lock(&mutex);
        pthread_mutex_unlock(&mutex);
    }
    return NULL;
}

int main(void)
{
    pthread_t other;
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_create(&other, NULL, race, &other);
    race(NULL);
    return pthread_join(other, NULL);
}
