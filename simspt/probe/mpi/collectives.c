/* Collectives. The size is the buffer of a broadcast, reduction or scan, and otherwise the mean
 * block that goes to or comes from one other rank. */
#include "collectives.h"

static bool is_inter(MPI_Comm comm)
{
    int inter;
    PMPI_Comm_test_inter(comm, &inter);
    return inter;
}

/* Between two groups other arguments count, so the size is not even evaluated. */
#define NOTE(kind, root, size) \
    note_post(RECORD_COLLECTIVE, kind, 0, comm, request, root, 0, is_inter(comm) ? 0 : (size))

static int own_rank(MPI_Comm comm)
{
    int rank;
    PMPI_Comm_rank(comm, &rank);
    return rank;
}

/* `types` has an entry for each rank, or else is NULL and `type` holds for all. */
static int64_t mean_block(const count_t *counts, MPI_Datatype type, const MPI_Datatype *types,
                          MPI_Comm comm)
{
    int ranks, self = own_rank(comm);
    PMPI_Comm_size(comm, &ranks);
    int64_t total = 0;
    for (int rank = 0; rank < ranks; rank++)
        if (rank != self) total += types ? bytes_of(counts[rank], types[rank]) : counts[rank];
    return ranks > 1 ? (types ? total : bytes_of(total, type)) / (ranks - 1) : 0;
}

#define BLOCK(side) bytes_of(side##_count, side##_type)
#define MEAN_BLOCK(side) mean_block(side##_counts, side##_type, NULL, comm)
#define MEAN_MIXED_BLOCK(side) mean_block(side##_counts, MPI_BYTE, side##_types, comm)
#define AT_ROOT (own_rank(comm) == root)

#ifndef LARGE_COUNTS
ADAPT(Barrier, MPI_Comm comm)
{
    int error = NEXT(Barrier)(comm);
    if (!error) note_post(RECORD_COLLECTIVE, BARRIER, 0, comm, NULL, NO_PEER, 0, 0);
    return error;
}

ADAPT(Ibarrier, MPI_Comm comm, MPI_Request *request)
{
    int error = NEXT(Ibarrier)(comm, request);
    if (!error) note_post(RECORD_COLLECTIVE, BARRIER, 0, comm, request, NO_PEER, 0, 0);
    return error;
}
#endif

COLLECTIVE(Bcast, Ibcast, (EVEN(data), int root), (PASS_EVEN(data), root),
           NOTE(BCAST, root, BLOCK(data)))

COLLECTIVE(Reduce, Ireduce, (void *out, EVEN(in), MPI_Op op, int root),
           (out, PASS_EVEN(in), op, root), NOTE(REDUCE, root, BLOCK(in)))

#define REDUCTION(blocking, immediate, kind)                                                    \
    COLLECTIVE(blocking, immediate, (void *out, EVEN(in), MPI_Op op), (out, PASS_EVEN(in), op), \
               NOTE(kind, NO_PEER, BLOCK(in)))

REDUCTION(Allreduce, Iallreduce, ALLREDUCE)
REDUCTION(Scan, Iscan, SCAN)
REDUCTION(Exscan, Iexscan, SCAN)
REDUCTION(Reduce_scatter_block, Ireduce_scatter_block, REDUCE_SCATTER)

COLLECTIVE(Reduce_scatter, Ireduce_scatter,
           (void *out, void *in, const count_t *in_counts, MPI_Datatype in_type, MPI_Op op),
           (out, in, in_counts, in_type, op), NOTE(REDUCE_SCATTER, NO_PEER, MEAN_BLOCK(in)))

/* With MPI_IN_PLACE, or away from the root, one side's arguments may be anything. */
COLLECTIVE(Gather, Igather, (EVEN(out), EVEN(in), int root), (PASS_EVEN(out), PASS_EVEN(in), root),
           NOTE(GATHER, root, AT_ROOT ? BLOCK(in) : BLOCK(out)))

COLLECTIVE(Gatherv, Igatherv, (EVEN(out), VARIED(in), int root),
           (PASS_EVEN(out), PASS_VARIED(in), root),
           NOTE(GATHER, root, AT_ROOT ? MEAN_BLOCK(in) : BLOCK(out)))

COLLECTIVE(Scatter, Iscatter, (EVEN(out), EVEN(in), int root),
           (PASS_EVEN(out), PASS_EVEN(in), root),
           NOTE(SCATTER, root, AT_ROOT ? BLOCK(out) : BLOCK(in)))

COLLECTIVE(Scatterv, Iscatterv, (VARIED(out), EVEN(in), int root),
           (PASS_VARIED(out), PASS_EVEN(in), root),
           NOTE(SCATTER, root, AT_ROOT ? MEAN_BLOCK(out) : BLOCK(in)))

COLLECTIVE(Allgather, Iallgather, (EVEN(out), EVEN(in)), (PASS_EVEN(out), PASS_EVEN(in)),
           NOTE(ALLGATHER, NO_PEER, BLOCK(in)))

COLLECTIVE(Allgatherv, Iallgatherv, (EVEN(out), VARIED(in)), (PASS_EVEN(out), PASS_VARIED(in)),
           NOTE(ALLGATHER, NO_PEER, MEAN_BLOCK(in)))

COLLECTIVE(Alltoall, Ialltoall, (EVEN(out), EVEN(in)), (PASS_EVEN(out), PASS_EVEN(in)),
           NOTE(ALLTOALL, NO_PEER, BLOCK(in)))

COLLECTIVE(Alltoallv, Ialltoallv, (VARIED(out), VARIED(in)), (PASS_VARIED(out), PASS_VARIED(in)),
           NOTE(ALLTOALL, NO_PEER, MEAN_BLOCK(in)))

COLLECTIVE(Alltoallw, Ialltoallw, (MIXED(out), MIXED(in)), (PASS_MIXED(out), PASS_MIXED(in)),
           NOTE(ALLTOALL, NO_PEER, MEAN_MIXED_BLOCK(in)))
