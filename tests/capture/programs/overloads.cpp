// Two functions that differ only in their arguments, and one with two calls of a kind.
#include <mpi.h>

namespace mesh {
struct Halo {
    void operator()(int) const { MPI_Barrier(MPI_COMM_WORLD); }
};

static void swap(int) { MPI_Barrier(MPI_COMM_WORLD); }
static void swap(double)
{
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
}
static void größe() { MPI_Barrier(MPI_COMM_WORLD); }
} // namespace mesh

int main()
{
    MPI_Init(nullptr, nullptr);
    mesh::Halo()(1), mesh::swap(1), mesh::swap(1.0), mesh::größe();
    MPI_Finalize();
}
