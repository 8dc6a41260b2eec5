/* Libraries that stand between a program and MPI. A macro picks one. */
#include <stdio.h>

#if defined STUB
int MPI_Init(int *count, char ***arguments) { return 0; }
int MPI_Finalize(void) { return 0; }

#elif defined OPTIONAL
int PMPI_Barrier(int) __attribute__((weak));
int has_mpi(void) { return PMPI_Barrier != NULL; }

#elif defined LARGE
char large[LARGE << 20];

#elif defined TEAM
void TEAM(void)
{
#pragma omp parallel num_threads(2)
    for (volatile int i = 0; i < 100000;) i++;
}
void entry(void) { TEAM(); }

#elif defined WORK
__attribute__((noinline)) void WORK(void) { for (volatile int i = 0; i < 40000000;) i++; }
void entry(void) { WORK(), puts("ok"); }

#elif defined TOOL
#include <mpi.h>
static int sends;

int MPI_Send(const void *data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm)
{
    int error = PMPI_Send(data, count, type, to, tag, comm);
    if (++sends == 5) puts("the tool saw 5");
    return error;
}

#else
#include <mpi.h>

static void swap(void)
{
    int rank, got;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Sendrecv(&rank, 1, MPI_INT, !rank, 0, &got, 1, MPI_INT, !rank, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
}

#ifdef BY_ITSELF
__attribute__((constructor)) static void start(void) { MPI_Init(NULL, NULL), swap(); }
void entry(void) { swap(); }
__attribute__((destructor)) static void end(void) { swap(), MPI_Finalize(); }
#else
void entry(void) { MPI_Init(NULL, NULL), swap(), swap(), swap(), MPI_Finalize(); }
#endif
#endif
