/* Three teams of four threads, one after another. Each thread sleeps, so two cores will do. */
#include <pthread.h>
#include <simspt.h>
#include <unistd.h>

enum { TEAMS = 3, THREADS = 4 };

static void *work(void *unused) {
    simspt_begin("work");
    usleep(50000);
    simspt_end("work");
    return unused;
}

int main(void) {
    pthread_t team[THREADS];
    for (int turn = 0; turn < TEAMS; turn++) {
        for (int i = 0; i < THREADS; i++) pthread_create(team + i, NULL, work, NULL);
        for (int i = 0; i < THREADS; i++) pthread_join(team[i], NULL);
    }
}
