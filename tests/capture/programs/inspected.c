/* Each function's name says where it runs. */
#include <mpi.h>
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#define KEEP __attribute__((noinline))
#define WORK(name, k) \
    KEEP void name(int n) { for (int i = 0; i < n; i++) sink = sink * 0.5 + k; }

volatile double sink;
int saved_rank;
pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

WORK(at_start, 1) WORK(on_root, 2) WORK(on_others, 3) WORK(on_saved_root, 4) WORK(on_given_root, 5)
WORK(under_lock, 6) WORK(after_lock, 7) WORK(under_wrapped_lock, 8) WORK(in_thread, 9)
WORK(in_team, 10) WORK(on_master, 11) WORK(by_pointer, 12) WORK(by_jump, 13) WORK(unused, 14)

KEEP void kernel(int n) {
    for (int i = 0; i < n / 100; i++)
        for (int j = 0; j < n / 10000; j++)
            for (int k = 0; k < n / 100000; k++)
                sink = sink * 0.25 + k;
}

KEEP void take(void) { if (pthread_mutex_lock(&mutex)) puts("failed"); }
KEEP void give(void) { pthread_mutex_unlock(&mutex); }
KEEP int is_root(void) { return saved_rank == 0; }
KEEP void given(int rank, int n) { if (rank == 0) on_given_root(n); }
KEEP void jumps(int n) { by_jump(n); }
KEEP void meet(void) { MPI_Barrier(MPI_COMM_WORLD); }
struct { long pad[5]; void (*run)(int); } methods, *volatile object = &methods;

KEEP void *thread(void *size) {
    int n = *(int *)size;
    in_thread(n);
    pthread_mutex_lock(&mutex);
    under_lock(n);
    pthread_mutex_unlock(&mutex);
    after_lock(n);
    take();
    under_wrapped_lock(n);
    give();
    return NULL;
}

int main(int argc, char **argv) {
    int rank, n = 1000000 * argc;
    double sum = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    saved_rank = rank;
    object->run = by_pointer;
    at_start(n);
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) pthread_create(&threads[i], NULL, thread, &n);
    for (int i = 0; i < 2; i++) pthread_join(threads[i], NULL);
    for (int step = 0; step < 2 * argc; step++) {
        MPI_Bcast(&sum, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
        kernel(n);
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
        if (rank == 0) on_root(n); else on_others(n);
        if (is_root()) on_saved_root(n);
        given(rank, n);
        object->run(n);
        jumps(n);
        meet();
#pragma omp parallel num_threads(2)
        {
            in_team(n);
#pragma omp master
            on_master(n);
        }
    }
    MPI_Finalize();
    return 0;
}
