/* Two threads take turns of 40 microseconds, of which three quarters are in `most`. */
#include <pthread.h>
#include <semaphore.h>

static sem_t turn[2];
static volatile double result = 1;

#define WORK(name, rounds)                                             \
    __attribute__((noipa)) void name(void) {                           \
        double x = result;                                             \
        for (int left = rounds; left; left--) x = x * 0.9991 + 0.001;  \
        result = x;                                                    \
    }
WORK(most, 15000)
WORK(rest, 5000)

static void *run(void *number) {
    for (int i = 0; i < 5000; i++) {
        sem_wait(&turn[(long)number]);
        most(), rest();
        sem_post(&turn[!number]);
    }
    return 0;
}

int main(void) {
    pthread_t other;
    sem_init(&turn[0], 0, 1), sem_init(&turn[1], 0, 0);
    pthread_create(&other, 0, run, (void *)1);
    run(0);
    return pthread_join(other, 0);
}
