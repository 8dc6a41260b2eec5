/* Three ranks use windows, a file, and the rarer forms of collectives and requests. The size of a
 * transfer tells which call made it. */
#include <mpi.h>
#include <unistd.h>
#if defined OPEN_MPI && MPI_VERSION < 4
#include <mpi-ext.h>
#define PERSISTENT(name) MPIX_##name##_init
#else
#define PERSISTENT(name) MPI_##name##_init
#endif

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE
#define NO_INFO MPI_INFO_NULL
#define BYTES(buffer, count) buffer, count, MPI_BYTE
#define AT(target, count) target, 0, count, MPI_BYTE

static char out[4096], in[4096];
static int rank, next, previous;
static MPI_Comm reversed; /* Its ranks differ from the world's, but for rank 1. */
static MPI_Request request, requests[3];

static void await(void) { MPI_Wait(&request, IGNORE); }

static void accesses(MPI_Win window)
{
    int target = 2 - next, other = 2 - previous;
    MPI_Win_fence(0, window);
    MPI_Put(BYTES(out, 101), AT(target, 101), window);
    MPI_Put(BYTES(out, 100), AT(MPI_PROC_NULL, 100), window);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, window);

    MPI_Win_lock_all(MPI_MODE_NOCHECK, window);
    MPI_Accumulate(BYTES(out, 102), AT(target, 102), MPI_BOR, window);
    MPI_Get(BYTES(in, 103), AT(target, 103), window);
    MPI_Win_flush(other, window);
    MPI_Win_flush_local(target, window);
    MPI_Win_flush(target, window);
    MPI_Get_accumulate(BYTES(out, 104), BYTES(in, 104), AT(target, 104), MPI_BOR, window);
    MPI_Win_flush_local_all(window);
    MPI_Rget_accumulate(BYTES(0, 0), BYTES(in, 105), AT(target, 105), MPI_NO_OP, window, &request);
    await();
    MPI_Rput(BYTES(out, 106), AT(target, 106), window, &request);
    await();
    MPI_Fetch_and_op(out, in, MPI_INT64_T, target, 512, MPI_SUM, window);
    MPI_Win_flush_all(window);
    for (int i = 0; i < 1000; i++) MPI_Win_sync(window);
    MPI_Compare_and_swap(out, out + 8, in, MPI_INT, target, 520, window);
    MPI_Win_unlock_all(window);
    MPI_Barrier(WORLD);
}

/* Rank 2 exposes its memory to the others, first late and then early. */
static void epochs(MPI_Win window)
{
    MPI_Group world, partners;
    MPI_Comm_group(WORLD, &world);
    (rank == 2 ? MPI_Group_excl : MPI_Group_incl)(world, 1, (int[]){2}, &partners);
    for (int late = 1, done = 0; late >= 0; late--) {
        if (late == (rank == 2)) usleep(30000);
        if (rank == 2) {
            MPI_Win_post(partners, 0, window);
            if (late) MPI_Win_wait(window);
            else while (!done) MPI_Win_test(window, &done);
        } else {
            MPI_Win_start(partners, 0, window);
            MPI_Put(BYTES(out, 107), AT(0, 107), window);
            MPI_Win_complete(window);
        }
    }
}

/* All want rank 2's lock, and rank 0 only to read. Nobody excludes the readers of rank 1. */
static void locks(MPI_Win window)
{
    MPI_Barrier(WORLD);
    for (int i = 0; i < 2; i++) {
        MPI_Win_lock(rank ? MPI_LOCK_EXCLUSIVE : MPI_LOCK_SHARED, 0, 0, window);
        MPI_Get(BYTES(in, 108), AT(0, 108), window);
        MPI_Win_flush(0, window);
        usleep(5000);
        MPI_Win_unlock(0, window);
    }
    MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
    MPI_Get(BYTES(in, 109), AT(1, 109), window);
    MPI_Win_unlock(1, window);
    MPI_Win_lock_all(0, window);
    MPI_Get(BYTES(in, 108), AT(0, 108), window);
    MPI_Win_flush(0, window);
    MPI_Win_unlock_all(window);
}

static void files(const char *path)
{
    MPI_File file;
    MPI_File_open(WORLD, path, MPI_MODE_CREATE | MPI_MODE_RDWR, NO_INFO, &file);
    MPI_File_set_size(file, 4096);
    MPI_File_set_view(file, 0, MPI_BYTE, MPI_BYTE, "native", NO_INFO);
    MPI_File_write_at(file, 300 * rank, BYTES(out, 201), IGNORE);
    MPI_File_write_at_all(file, 300 * rank, out, 101, MPI_SHORT, IGNORE);
    MPI_File_iwrite_at(file, 300 * rank, BYTES(out, 203), &request);
    await();
    MPI_File_write_ordered(file, BYTES(out, 204), IGNORE);
    MPI_File_sync(file);
    MPI_File_read(file, BYTES(in, 205), IGNORE);
    MPI_File_iread_at_all(file, 0, BYTES(in, 206), &request);
    await();
    MPI_File_read_all_begin(file, BYTES(in, 207));
    MPI_File_read_all_end(file, in, IGNORE);
    MPI_File_close(&file);
}

static void persistent(void)
{
    MPI_Comm ring;
    MPI_Cart_create(WORLD, 1, (int[]){3}, (int[]){1}, 0, &ring);
    PERSISTENT(Allreduce)(out, BYTES(in, 301), MPI_BOR, WORLD, NO_INFO, &requests[0]);
    PERSISTENT(Bcast)(BYTES(in + 1000, 302), 1, WORLD, NO_INFO, &requests[1]);
    PERSISTENT(Neighbor_allgather)(BYTES(out, 303), BYTES(in + 2000, 303), ring, NO_INFO, &request);
    for (int i = 0; i < 2; i++) {
        MPI_Startall(2, requests);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        MPI_Start(&request);
        await();
    }
    MPI_Request_free(&requests[0]), MPI_Request_free(&requests[1]), MPI_Request_free(&request);
}

/* Ranks 0 and 1 are one group, and rank 2 is the other. */
static void between_groups(void)
{
    MPI_Comm own, both;
    MPI_Comm_split(WORLD, rank / 2, 0, &own);
    MPI_Intercomm_create(own, 0, WORLD, rank == 2 ? 0 : 2, 0, &both);
    MPI_Bcast(BYTES(in, 401), (int[]){MPI_PROC_NULL, MPI_ROOT, 1}[rank], both);
    MPI_Allreduce(out, BYTES(in, 402), MPI_BOR, both);
    MPI_Gatherv(BYTES(out, 400 + 6 * rank), in, (int[]){400, 406}, (int[]){0, 500}, MPI_BYTE,
                rank == 2 ? MPI_ROOT : 0, both);
}

static void varying(void)
{
    int counts[] = {510, 0, 530}, at[] = {0, 1000, 2000}, to[3], from[3];
    MPI_Scatterv(out, counts, at, MPI_BYTE, BYTES(in, counts[2 - rank]), 1, reversed);
    MPI_Allgatherv(BYTES(MPI_IN_PLACE, 0), in, counts, at, MPI_BYTE, WORLD);
    MPI_Reduce_scatter(out, in, counts, MPI_BYTE, MPI_BOR, WORLD);
    for (int i = 0; i < 3; i++) to[i] = 600 + 10 * rank + i, from[i] = 600 + 10 * i + rank;
    MPI_Alltoallv(out, to, at, MPI_BYTE, in, from, at, MPI_BYTE, WORLD);
}

static void shared_handles(void)
{
    MPI_Isend(BYTES(out, 11), next, 11, WORLD, &requests[0]);
    MPI_Isend(BYTES(out, 0), MPI_PROC_NULL, 0, WORLD, &requests[1]);
    MPI_Isend(BYTES(out, 12), next, 12, WORLD, &requests[2]);
    MPI_Wait(&requests[1], IGNORE);
    MPI_Waitany(1, &requests[2], &(int){0}, IGNORE);
    MPI_Waitall(1, &requests[0], MPI_STATUSES_IGNORE);
    for (int i = 0; i < 2; i++) { /* Copies leave only the order to go by. */
        MPI_Isend(BYTES(out, 13 + i), next, 13 + i, WORLD, &request);
        requests[i] = request;
    }
    MPI_Waitany(1, &requests[0], &(int){0}, IGNORE);
    MPI_Wait(&requests[1], IGNORE);
    for (int tag = 11; tag <= 14; tag++) MPI_Recv(BYTES(in, tag), previous, tag, WORLD, IGNORE);
}

static void probed_twice(void)
{
    MPI_Message message;
    MPI_Isend(BYTES(out, 15), next, 15, WORLD, &request);
    MPI_Probe(previous, 15, WORLD, IGNORE);
    MPI_Mprobe(previous, 15, WORLD, &message, IGNORE);
    MPI_Mrecv(BYTES(in, 15), &message, IGNORE);
    await();
}

static void truncated(void)
{
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int size = 21; size <= 28; size++) {
        int index, count, done;
        MPI_Status status;
        MPI_Irecv(BYTES(in, 1), previous, size, WORLD, &request);
        MPI_Send(BYTES(out, size), next, size, WORLD);
        for (int error = 0; !error && request != MPI_REQUEST_NULL;)
            error = size == 21 ? MPI_Wait(&request, &status)
                  : size == 22 ? MPI_Waitall(1, &request, &status)
                  : size == 23 ? MPI_Waitany(1, &request, &index, &status)
                  : size == 24 ? MPI_Waitsome(1, &request, &count, &index, &status)
                  : size == 25 ? MPI_Test(&request, &done, &status)
                  : size == 26 ? MPI_Testall(1, &request, &done, &status)
                  : size == 27 ? MPI_Testany(1, &request, &index, &done, &status)
                               : MPI_Testsome(1, &request, &count, &index, &status);
    }
}

static void partitioned(void)
{
#if MPI_VERSION >= 4
    if (rank == 0) MPI_Psend_init(out, 3, 234, MPI_BYTE, 1, 0, WORLD, NO_INFO, &request);
    else if (rank == 1) MPI_Precv_init(in, 3, 234, MPI_BYTE, 0, 0, WORLD, NO_INFO, &request);
    for (int i = 0; i < 2 && rank < 2; i++) {
        MPI_Start(&request);
        if (rank == 0) MPI_Pready(2, request), MPI_Pready_range(0, 1, request);
        for (int arrived = rank == 0; !arrived;) MPI_Parrived(request, 0, &arrived);
        await();
    }
    if (rank < 2) MPI_Request_free(&request);
#endif
}

int main(int argc, char **argv)
{
    MPI_Win window;
    void *memory;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    next = (rank + 1) % 3, previous = (rank + 2) % 3;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    MPI_Win_allocate(1024, 1, NO_INFO, reversed, &memory, &window);
    accesses(window), epochs(window), locks(window);
    MPI_Win_free(&window);
    files(argv[1]), persistent(), between_groups(), varying();
    shared_handles(), probed_twice(), truncated(), partitioned();
    return MPI_Finalize();
}
