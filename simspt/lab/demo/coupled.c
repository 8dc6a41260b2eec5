/* Two coupled solvers, one on each rank, that swap their boundary after every step.
 *
 * solve_fluid takes more time than any other function, so a profiler puts it first. But its rank
 * waits for the other in every step, and making it faster gains nothing. */
#include <mpi.h>

enum { STEPS = 60, BOUNDARY = 512 };

/* Stands in for real work. It runs by the clock, so the story is the same on every machine. */
static inline __attribute__((always_inline)) void work(double *field, double milliseconds)
{
    for (double end = MPI_Wtime() + milliseconds / 1000; MPI_Wtime() < end;)
        for (int i = 1; i < BOUNDARY; i++) field[i] = (field[i] + field[i - 1] + 1) / 2;
}

__attribute__((noinline)) void solve_fluid(double *field) { work(field, 8); }
__attribute__((noinline)) void find_contacts(double *field) { work(field, 6); }
__attribute__((noinline)) void deform_solid(double *field) { work(field, 3); }
__attribute__((noinline)) void move_mesh(double *field) { work(field, 2); }

int main(int argc, char **argv)
{
    static double field[BOUNDARY];
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < STEPS; step++) {
        if (rank == 0) {
            solve_fluid(field);
        } else {
            find_contacts(field);
            deform_solid(field);
            move_mesh(field);
        }
        MPI_Sendrecv_replace(field, BOUNDARY, MPI_DOUBLE, 1 - rank, 0, 1 - rank, 0, MPI_COMM_WORLD,
                             MPI_STATUS_IGNORE);
    }
    MPI_Finalize();
    return 0;
}
