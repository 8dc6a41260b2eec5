/* One call site, reached by three paths at the same depth of the stack. */
#include <mpi.h>

static volatile int after;

__attribute__((noinline)) void meet(void) { MPI_Barrier(MPI_COMM_WORLD), after++; }
__attribute__((noinline)) void set_up(void) { meet(), after++; }
__attribute__((noinline)) void step(void) { meet(), after--; }
__attribute__((noinline)) void check(void) { meet(), after += 2; }

int main(int count, char **arguments)
{
    MPI_Init(&count, &arguments);
    set_up();
    for (int i = 0; i < 3000; i++) {
        step();
        if (i % 3 == 0) check();
    }
    MPI_Finalize();
}
