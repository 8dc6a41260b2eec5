/* Each rank computes, puts 1 MiB to the next, and writes 2 MiB to the file argv[1]. */
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

enum { MIB = 1 << 20, STEPS = 10 };
static volatile double sink;

__attribute__((noinline)) void solve(void)
{
    for (int i = 0; i < 100000; i++)
        sink += i;
}

int main(int argc, char **argv)
{
    int rank, ranks;
    char *data = memset(malloc(2 * MIB), 1, 2 * MIB), *exposed;
    MPI_File file;
    MPI_Win window;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    MPI_Win_allocate(MIB, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &exposed, &window);
    MPI_File_open(MPI_COMM_WORLD, argv[1], MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    for (int step = 0; step < STEPS; step++) {
        MPI_Offset place = (MPI_Offset)(step * ranks + rank) * 2 * MIB;
        solve();
        MPI_Win_fence(0, window);
        MPI_Put(data, MIB, MPI_BYTE, (rank + 1) % ranks, 0, MIB, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        MPI_File_write_at(file, place, data, 2 * MIB, MPI_BYTE, MPI_STATUS_IGNORE);
    }
    MPI_File_close(&file);
    MPI_Win_free(&window);
    MPI_Finalize();
}
