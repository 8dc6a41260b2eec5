/* Every kind of call, on four ranks. Each tag and each size is used for one purpose. */
#include <mpi.h>
#include <stdlib.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE

static int rank, next, previous, flag, index_, count, indices[64];
static char out[4096], in[64][4096];
static MPI_Request requests[64];

static void modes(void)
{
    static char room[4096];
    MPI_Buffer_attach(room, sizeof room);
    for (int tag = 1; tag <= 6; tag++)
        MPI_Irecv(in[tag], 99, MPI_BYTE, previous, tag, WORLD, &requests[tag - 1]);
    MPI_Barrier(WORLD);
    MPI_Ssend(out, 1, MPI_BYTE, next, 1, WORLD);
    MPI_Bsend(out, 2, MPI_BYTE, next, 2, WORLD);
    MPI_Rsend(out, 3, MPI_BYTE, next, 3, WORLD);
    MPI_Issend(out, 4, MPI_BYTE, next, 4, WORLD, &requests[6]);
    MPI_Ibsend(out, 5, MPI_BYTE, next, 5, WORLD, &requests[7]);
    MPI_Isend(out, 6, MPI_BYTE, next, 6, WORLD, &requests[8]);
    MPI_Request_free(&requests[8]);
    MPI_Waitall(9, requests, MPI_STATUSES_IGNORE);
}

static void post_forty(int tag)
{
    for (int i = 0; i < 40; i++)
        MPI_Irecv(in[i], 99, MPI_BYTE, MPI_ANY_SOURCE, tag, WORLD, &requests[i]);
    for (int i = 0; i < 40; i++) MPI_Send(out, tag, MPI_BYTE, next, tag, WORLD);
}

static void completions(void)
{
    post_forty(10);
    for (int i = 0; i <= 40; i++) MPI_Waitany(40, requests, &index_, IGNORE);
    post_forty(11);
    do MPI_Waitsome(40, requests, &count, indices, MPI_STATUSES_IGNORE);
    while (count != MPI_UNDEFINED);
    post_forty(12);
    do MPI_Testany(40, requests, &index_, &flag, IGNORE);
    while (!flag || index_ != MPI_UNDEFINED);
    post_forty(13);
    do MPI_Testsome(40, requests, &count, indices, MPI_STATUSES_IGNORE);
    while (count != MPI_UNDEFINED);
    post_forty(14);
    do MPI_Testall(40, requests, &flag, MPI_STATUSES_IGNORE);
    while (!flag);
    post_forty(15);
    for (int i = 0; i < 40; i += flag) MPI_Test(&requests[i], &flag, IGNORE);
}

static void persistent(void)
{
    MPI_Recv_init(in[0], 99, MPI_BYTE, previous, 20, WORLD, &requests[0]);
    MPI_Send_init(out, 20, MPI_BYTE, next, 20, WORLD, &requests[1]);
    MPI_Send_init(out, 21, MPI_BYTE, MPI_PROC_NULL, 21, WORLD, &requests[2]);
    for (int turn = 0; turn < 3; turn++) {
        MPI_Start(&requests[0]);
        MPI_Startall(2, &requests[1]);
        MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
    }
    for (int i = 0; i < 3; i++) MPI_Request_free(&requests[i]);
}

static void probes(void)
{
    MPI_Message message;
    for (int tag = 30; tag <= 33; tag++)
        MPI_Isend(out, tag, MPI_BYTE, next, tag, WORLD, &requests[tag - 30]);
    MPI_Probe(MPI_ANY_SOURCE, 30, WORLD, IGNORE);
    MPI_Recv(in[0], 99, MPI_BYTE, previous, MPI_ANY_TAG, WORLD, IGNORE);
    do MPI_Iprobe(previous, 31, WORLD, &flag, IGNORE);
    while (!flag);
    MPI_Recv(in[0], 99, MPI_BYTE, previous, 31, WORLD, IGNORE);
    MPI_Mprobe(MPI_ANY_SOURCE, 32, WORLD, &message, IGNORE);
    MPI_Mrecv(in[0], 99, MPI_BYTE, &message, IGNORE);
    do MPI_Improbe(previous, 33, WORLD, &flag, &message, IGNORE);
    while (!flag);
    MPI_Imrecv(in[0], 99, MPI_BYTE, &message, &requests[4]);
    MPI_Waitall(5, requests, MPI_STATUSES_IGNORE);
}

static void oddities(void)
{
    MPI_Datatype strided;
    MPI_Irecv(in[0], 99, MPI_BYTE, previous, 40, WORLD, &requests[0]);
    MPI_Cancel(&requests[0]);
    MPI_Wait(&requests[0], IGNORE);
    MPI_Barrier(WORLD);
    MPI_Type_vector(5, 2, 7, MPI_INT, &strided);
    MPI_Type_commit(&strided);
    MPI_Sendrecv_replace(out, 1, strided, next, 40, previous, 40, WORLD, IGNORE);
    MPI_Sendrecv(out, 41, MPI_BYTE, rank < 3 ? next : MPI_PROC_NULL, 41, in[0], 99, MPI_BYTE,
                 rank ? previous : MPI_PROC_NULL, 41, WORLD, IGNORE);
}

static void communicators(void)
{
    MPI_Comm half, copies[2], across, grid;
    MPI_Comm_split(WORLD, rank % 2, -rank, &half); /* 2 0 and 3 1 */
    MPI_Sendrecv(out, 50, MPI_BYTE, rank / 2, 50, in[0], 99, MPI_BYTE, rank / 2, 50, half, IGNORE);
    MPI_Bcast(out, 51, MPI_BYTE, 0, half);
    MPI_Intercomm_create(half, 0, WORLD, 3 - rank % 2, 0, &across);
    MPI_Sendrecv(out, 52, MPI_BYTE, 1 - rank / 2, 52, in[0], 99, MPI_BYTE, MPI_ANY_SOURCE, 52,
                 across, IGNORE);
    MPI_Comm_free(&half);

    /* Two messages that differ only in their communicator, received in the other order. */
    MPI_Comm_dup(WORLD, &copies[0]);
    MPI_Comm_idup(WORLD, &copies[1], &requests[0]);
    MPI_Wait(&requests[0], IGNORE);
    for (int i = 0; i < 2; i++) MPI_Isend(out, 53 + i, MPI_BYTE, next, 53, copies[i], &requests[i]);
    for (int i = 2; i--;) MPI_Recv(in[0], 99, MPI_BYTE, previous, 53, copies[i], IGNORE);
    MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);

    MPI_Cart_create(WORLD, 1, (int[]){4}, (int[]){0}, 0, &grid);
    MPI_Neighbor_alltoall(out, 55, MPI_BYTE, in[0], 55, MPI_BYTE, grid);
}

static void collectives(void)
{
    int at[] = {0, 100, 200, 300}, each[4];
    MPI_Datatype bytes[] = {MPI_BYTE, MPI_BYTE, MPI_BYTE, MPI_BYTE};
#define EACH(size) (each[0] = each[1] = each[2] = each[3] = size, each)
#define BOTH(blocking, immediate, ...)                       \
    MPI_##blocking(__VA_ARGS__, WORLD);                      \
    MPI_##immediate(__VA_ARGS__, WORLD, &requests[0]);       \
    MPI_Wait(&requests[0], IGNORE)
    BOTH(Bcast, Ibcast, out, 60, MPI_BYTE, 2);
    BOTH(Reduce, Ireduce, out, in[0], 61, MPI_BYTE, MPI_BOR, 2);
    BOTH(Allreduce, Iallreduce, MPI_IN_PLACE, in[0], 62, MPI_BYTE, MPI_BOR);
    BOTH(Gather, Igather, rank == 2 ? MPI_IN_PLACE : out, rank == 2 ? 0 : 63, MPI_BYTE, in[0],
         rank == 2 ? 63 : 0, MPI_BYTE, 2);
    BOTH(Gatherv, Igatherv, out, 64, MPI_BYTE, in[0], rank == 2 ? EACH(64) : NULL, at, MPI_BYTE, 2);
    BOTH(Scatter, Iscatter, out, 65, MPI_BYTE, in[0], 65, MPI_BYTE, 2);
    BOTH(Scatterv, Iscatterv, out, rank == 2 ? EACH(66) : NULL, at, MPI_BYTE,
         in[0], 66, MPI_BYTE, 2);
    BOTH(Allgather, Iallgather, MPI_IN_PLACE, 0, MPI_DATATYPE_NULL, in[0], 67, MPI_BYTE);
    BOTH(Allgatherv, Iallgatherv, out, 68, MPI_BYTE, in[0], EACH(68), at, MPI_BYTE);
    BOTH(Alltoall, Ialltoall, out, 69, MPI_BYTE, in[0], 69, MPI_BYTE);
    BOTH(Alltoallv, Ialltoallv, out, EACH(70), at, MPI_BYTE, in[0], each, at, MPI_BYTE);
    BOTH(Alltoallw, Ialltoallw, out, EACH(71), at, bytes, in[0], each, at, bytes);
    BOTH(Reduce_scatter, Ireduce_scatter, out, in[0], EACH(72), MPI_BYTE, MPI_BOR);
    BOTH(Reduce_scatter_block, Ireduce_scatter_block, out, in[0], 73, MPI_BYTE, MPI_BOR);
    BOTH(Scan, Iscan, out, in[0], 74, MPI_BYTE, MPI_BOR);
    BOTH(Exscan, Iexscan, out, in[0], 75, MPI_BYTE, MPI_BOR);
}

static void window_and_file(const char *path)
{
    MPI_Win window;
    MPI_File file;
    void *memory;
    MPI_Win_allocate(64, 1, MPI_INFO_NULL, WORLD, &memory, &window);
    MPI_Win_fence(0, window);
    MPI_Put(out, 8, MPI_BYTE, next, 0, 8, MPI_BYTE, window);
    MPI_Win_fence(0, window);
    MPI_Win_free(&window);
    MPI_File_open(WORLD, path, MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    MPI_File_write_at_all(file, 8 * rank, "12345678", 8, MPI_BYTE, IGNORE);
    MPI_File_close(&file);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    next = (rank + 1) % 4, previous = (rank + 3) % 4;
    modes(), completions(), persistent(), probes(), oddities(), communicators(), collectives();
    window_and_file(argv[1]);
    MPI_Finalize();
    return 0;
}
