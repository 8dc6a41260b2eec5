/* Collectives. The size is the buffer of a broadcast, reduction or scan, and otherwise the mean
 * block that goes to or comes from one other rank. */
#include "collectives.h"

enum { MOST_PARTNERS = 64 }; /* Beyond that, only the mean of varying blocks is kept. */

static bool is_inter(MPI_Comm comm)
{
    int inter;
    PMPI_Comm_test_inter(comm, &inter);
    return inter;
}

static int own_rank(MPI_Comm comm)
{
    int rank;
    PMPI_Comm_rank(comm, &rank);
    return rank;
}

/* The ranks that counts are given for. Between two groups, those are the other group. */
struct partners { int ranks, self, others; };

static struct partners partners_in(MPI_Comm comm)
{
    int ranks;
    bool inter = is_inter(comm);
    (inter ? PMPI_Comm_remote_size : PMPI_Comm_size)(comm, &ranks);
    return (struct partners){ranks, inter ? NO_PEER : own_rank(comm), ranks - !inter};
}

/* A block for each rank: its count, or else one, times its type's size, or else `unit`. */
struct blocks {
    const count_t *counts;
    const MPI_Datatype *types;
    int64_t unit;
};

static int64_t block_of(struct blocks blocks, int rank)
{
    if (blocks.types) return bytes_of(blocks.counts[rank], blocks.types[rank]);
    return blocks.counts ? blocks.counts[rank] * blocks.unit : blocks.unit;
}

/* The type of empty blocks may be anything. */
static struct blocks blocks_of_type(const count_t *counts, MPI_Datatype type)
{
    return (struct blocks){counts, NULL, bytes_of(type != MPI_DATATYPE_NULL, type)};
}

static int64_t mean_block(struct blocks blocks, MPI_Comm comm)
{
    struct partners all = partners_in(comm);
    int64_t total = 0;
    for (int rank = 0; rank < all.ranks; rank++)
        if (rank != all.self) total += block_of(blocks, rank);
    return all.others ? total / all.others : 0;
}

static void note_blocks(int first, int ranks, int64_t size)
{
    if (size) note_message(RECORD_BLOCKS, 0, 0, 0, 0, first, ranks, size);
}

/* What this rank sends to each other one, as runs of equal blocks. */
static void note_sent(struct blocks blocks, MPI_Comm comm)
{
    struct partners all = partners_in(comm);
    int64_t total = 0, largest = 0;
    int filled = 0;
    for (int rank = 0; rank < all.ranks; rank++) {
        int64_t size = rank == all.self ? 0 : block_of(blocks, rank);
        total += size, filled += size > 0;
        if (size > largest) largest = size;
    }
    if (!filled) return;
    if (filled > MOST_PARTNERS || (all.self >= 0 && total == largest * all.others))
        return note_blocks(EVERY_PEER, 1, (total + all.others - 1) / all.others);
    for (int first = 0, end; first < all.ranks; first = end) {
        end = first + 1;
        if (first == all.self) continue;
        int64_t size = block_of(blocks, first);
        while (end < all.ranks && end != all.self && block_of(blocks, end) == size) end++;
        note_blocks(first, end - first, size);
    }
}

/* Between two groups the counts are for this one, and only their sum is known to cross. */
static struct blocks scattered(const count_t *counts, MPI_Datatype type, MPI_Comm comm)
{
    if (!is_inter(comm)) return blocks_of_type(counts, type);
    int ranks;
    int64_t total = 0;
    PMPI_Comm_size(comm, &ranks);
    for (int rank = 0; rank < ranks; rank++) total += counts[rank];
    return (struct blocks){.unit = bytes_of(total, type) / partners_in(comm).ranks};
}

static int recorded_root(int root)
{
    return root == MPI_ROOT ? OWN_ROOT : root == MPI_PROC_NULL ? IDLE_ROOT : root;
}

#define POST(kind, root, size) \
    note_post(RECORD_COLLECTIVE, kind, form.flags, form.channel, form.request, root, 0, size)
#define NOTE(kind, size) POST(kind, NO_PEER, size)
/* The rest of the root's group takes no part, and its arguments may be anything. */
#define NOTE_ROOTED(kind, size) POST(kind, recorded_root(root), root == MPI_PROC_NULL ? 0 : (size))

#define BLOCK(side) bytes_of(side##_count, side##_type)
#define BLOCKS(side) blocks_of_type(side##_counts, side##_type)
#define MIXED_BLOCKS(side) ((struct blocks){side##_counts, side##_types})
#define AT_ROOT (root == MPI_ROOT || (own_rank(comm) == root && !is_inter(comm)))
#define IN_PLACE (out == MPI_IN_PLACE)

#ifndef LARGE_COUNTS
FORMS(Barrier, Ibarrier, (MPI_Comm comm), (comm), NOTE(BARRIER, 0))
#endif

COLLECTIVE(Bcast, Ibcast, (EVEN(data), int root), (PASS_EVEN(data), root),
           NOTE_ROOTED(BCAST, BLOCK(data)))

COLLECTIVE(Reduce, Ireduce, (void *out, EVEN(in), MPI_Op op, int root),
           (out, PASS_EVEN(in), op, root), NOTE_ROOTED(REDUCE, BLOCK(in)))

#define REDUCTION(blocking, immediate, kind)                                                    \
    COLLECTIVE(blocking, immediate, (void *out, EVEN(in), MPI_Op op), (out, PASS_EVEN(in), op), \
               NOTE(kind, BLOCK(in)))

REDUCTION(Allreduce, Iallreduce, ALLREDUCE)
REDUCTION(Scan, Iscan, SCAN)
REDUCTION(Exscan, Iexscan, SCAN)
REDUCTION(Reduce_scatter_block, Ireduce_scatter_block, REDUCE_SCATTER)

COLLECTIVE(Reduce_scatter, Ireduce_scatter,
           (void *out, void *in, const count_t *in_counts, MPI_Datatype in_type, MPI_Op op),
           (out, in, in_counts, in_type, op), {
               struct blocks blocks = scattered(in_counts, in_type, comm);
               NOTE(REDUCE_SCATTER, mean_block(blocks, comm));
               note_sent(blocks, comm);
           })

/* With MPI_IN_PLACE, or away from the root, one side's arguments may be anything. */
COLLECTIVE(Gather, Igather, (EVEN(out), EVEN(in), int root), (PASS_EVEN(out), PASS_EVEN(in), root),
           NOTE_ROOTED(GATHER, AT_ROOT ? BLOCK(in) : BLOCK(out)))

COLLECTIVE(Gatherv, Igatherv, (EVEN(out), VARIED(in), int root),
           (PASS_EVEN(out), PASS_VARIED(in), root), {
               NOTE_ROOTED(GATHER, AT_ROOT ? mean_block(BLOCKS(in), comm) : BLOCK(out));
               if (root != MPI_PROC_NULL && !AT_ROOT) note_blocks(root, 1, BLOCK(out));
           })

COLLECTIVE(Scatter, Iscatter, (EVEN(out), EVEN(in), int root),
           (PASS_EVEN(out), PASS_EVEN(in), root),
           NOTE_ROOTED(SCATTER, AT_ROOT ? BLOCK(out) : BLOCK(in)))

COLLECTIVE(Scatterv, Iscatterv, (VARIED(out), EVEN(in), int root),
           (PASS_VARIED(out), PASS_EVEN(in), root), {
               NOTE_ROOTED(SCATTER, AT_ROOT ? mean_block(BLOCKS(out), comm) : BLOCK(in));
               if (AT_ROOT) note_sent(BLOCKS(out), comm);
           })

COLLECTIVE(Allgather, Iallgather, (EVEN(out), EVEN(in)), (PASS_EVEN(out), PASS_EVEN(in)),
           NOTE(ALLGATHER, BLOCK(in)))

COLLECTIVE(Allgatherv, Iallgatherv, (EVEN(out), VARIED(in)), (PASS_EVEN(out), PASS_VARIED(in)), {
    NOTE(ALLGATHER, mean_block(BLOCKS(in), comm));
    int64_t own = IN_PLACE ? block_of(BLOCKS(in), own_rank(comm)) : BLOCK(out);
    note_sent((struct blocks){.unit = own}, comm);
})

COLLECTIVE(Alltoall, Ialltoall, (EVEN(out), EVEN(in)), (PASS_EVEN(out), PASS_EVEN(in)),
           NOTE(ALLTOALL, BLOCK(in)))

COLLECTIVE(Alltoallv, Ialltoallv, (VARIED(out), VARIED(in)), (PASS_VARIED(out), PASS_VARIED(in)), {
    NOTE(ALLTOALL, mean_block(BLOCKS(in), comm));
    note_sent(IN_PLACE ? BLOCKS(in) : BLOCKS(out), comm);
})

COLLECTIVE(Alltoallw, Ialltoallw, (MIXED(out), MIXED(in)), (PASS_MIXED(out), PASS_MIXED(in)), {
    NOTE(ALLTOALL, mean_block(MIXED_BLOCKS(in), comm));
    note_sent(IN_PLACE ? MIXED_BLOCKS(in) : MIXED_BLOCKS(out), comm);
})
