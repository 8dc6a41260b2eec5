/* team MODE WORKERS FIRST OTHERS: workers that compute and then meet, many times over.
 *
 * The work is a chain of multiplications, so it feels a shared core. FIRST and OTHERS scale the two
 * functions. Prints the seconds that it took. Built with -DMPI, the workers are ranks. */
#include <omp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef MPI
#include <mpi.h>
#endif

enum { ROUNDS = 40, STEP_US = 5000, HOLDS = 100000, MOST_WORKERS = 16 };

static double first_scale, others_scale;
static pthread_barrier_t meeting;
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

static inline __attribute__((always_inline)) void multiply(double microseconds)
{
    double x = 1;
    for (long i = (long)(450 * microseconds); i > 0; i--) x = x * 1.0000001 + 1e-9;
    volatile double result = x;
    (void)result;
}

__attribute__((noinline)) void first(double time) { multiply(time * first_scale); }

__attribute__((noinline)) void others(double time) { multiply(time * others_scale); }

static void step(long worker) { (worker ? others : first)(STEP_US); }

static void *meet(void *worker)
{
    for (int round = 0; round < ROUNDS; round++) {
        step((long)worker);
        pthread_barrier_wait(&meeting);
    }
    return NULL;
}

static void *contend(void *unused)
{
    for (int hold = 0; hold < HOLDS; hold++) {
        others(1);
        pthread_mutex_lock(&mutex);
        first(2);
        pthread_mutex_unlock(&mutex);
    }
    return unused;
}

static void run_threads(void *(*routine)(void *), int workers)
{
    pthread_t threads[MOST_WORKERS];
    pthread_barrier_init(&meeting, NULL, (unsigned)workers);
    for (long i = 1; i < workers; i++) pthread_create(&threads[i], NULL, routine, (void *)i);
    routine(NULL);
    for (int i = 1; i < workers; i++) pthread_join(threads[i], NULL);
}

static void run_openmp(int workers)
{
#pragma omp parallel num_threads(workers)
    for (int round = 0; round < ROUNDS; round++) {
        step(omp_get_thread_num());
#pragma omp barrier
    }
}

#ifdef MPI
static void run_ranks(int rank, int ranks)
{
    static double edge[2][2048], sum;
    for (int round = 0; round < ROUNDS; round++) {
        step(rank);
        MPI_Sendrecv(edge[0], 2048, MPI_DOUBLE, (rank + 1) % ranks, 0, edge[1], 2048, MPI_DOUBLE,
                     (rank + ranks - 1) % ranks, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
}
#endif

int main(int count, char **words)
{
    int workers = count == 5 ? atoi(words[2]) : 0, rank = 0;
    if (workers < 1 || workers > MOST_WORKERS) return 2;
    first_scale = atof(words[3]), others_scale = atof(words[4]);
#ifdef MPI
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
#endif
    double began = omp_get_wtime();
    if (!strcmp(words[1], "threads")) run_threads(meet, workers);
    if (!strcmp(words[1], "lock")) run_threads(contend, workers);
    if (!strcmp(words[1], "openmp")) run_openmp(workers);
#ifdef MPI
    run_ranks(rank, workers);
#endif
    if (!rank) printf("%f\n", omp_get_wtime() - began);
#ifdef MPI
    MPI_Finalize();
#endif
}
