/* The start and the end of each MPI program of the study. */
#ifndef STUDY_MPI_H
#define STUDY_MPI_H

#include "study.h"
#include <mpi.h>

#define WORLD MPI_COMM_WORLD

static int rank, ranks;
static double started;

static void start(int *argc, char ***argv) {
    read_arguments(*argv);
    MPI_Init(argc, argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    started = MPI_Wtime();
}

/* Touched now, so that the first message does not pay for page faults. */
static char *buffer(size_t bytes) { return memset(malloc(bytes + 1), 1, bytes + 1); }

PIECE int finish(void) {
    MPI_Barrier(WORLD);
    if (rank == 0) printf("elapsed %.6f\n", MPI_Wtime() - started);
    return MPI_Finalize();
}

#endif
