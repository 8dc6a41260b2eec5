/* Neighbourhood collectives hold up only neighbours, so they are recorded as their messages. */
#include "collectives.h"

#include <stdlib.h>

struct neighbours {
    int sources, destinations;
    int *source, *destination;
    bool cartesian;
};

/* Free `source` afterwards. It is NULL if there is no memory. */
static struct neighbours neighbours_of(MPI_Comm comm)
{
    int topology, rank, in = 0, out = 0, weighted;
    PMPI_Topo_test(comm, &topology);
    PMPI_Comm_rank(comm, &rank);
    if (topology == MPI_CART) PMPI_Cartdim_get(comm, &in), out = in *= 2;
    else if (topology == MPI_GRAPH) PMPI_Graph_neighbors_count(comm, rank, &in), out = in;
    else PMPI_Dist_graph_neighbors_count(comm, &in, &out, &weighted);

    int *ranks = calloc(2 * (size_t)(in + out) + 1, sizeof *ranks);
    if (!ranks) return (struct neighbours){0};
    struct neighbours found = {in, out, ranks, ranks, topology == MPI_CART};
    if (topology == MPI_CART) {
        for (int i = 0; i < in; i += 2) PMPI_Cart_shift(comm, i / 2, 1, &ranks[i], &ranks[i + 1]);
    } else if (topology == MPI_GRAPH) {
        PMPI_Graph_neighbors(comm, rank, in, ranks);
    } else {
        int *weights = ranks + in + out;
        found.destination = ranks + in;
        PMPI_Dist_graph_neighbors(comm, in, ranks, weights, out, found.destination, weights + in);
    }
    return found;
}

/* `counts` and `types` have an entry for each destination, or are NULL. In a grid the tag is the
 * direction, since a rank can be the neighbour on both sides. */
static void note_exchange(count_t count, const count_t *counts, MPI_Datatype type,
                          const MPI_Datatype *types, struct form form)
{
    struct neighbours near = neighbours_of(form.comm);
    int flags = form.flags | MESSAGE_NEIGHBOURLY;
    if (form.request) /* It is a request even without neighbours. */
        note_post(RECORD_SEND, STANDARD, flags, form.channel, form.request, NO_PEER, 0, 0);
    for (int i = 0; i < near.destinations; i++)
        if (near.destination[i] != MPI_PROC_NULL)
            note_post(RECORD_SEND, STANDARD, flags, form.channel, form.request,
                      near.destination[i], near.cartesian ? i : 0,
                      bytes_of(counts ? counts[i] : count, types ? types[i] : type));
    for (int i = 0; i < near.sources; i++)
        if (near.source[i] != MPI_PROC_NULL)
            note_post(RECORD_RECEIVE, 0, flags, form.channel, form.request, near.source[i],
                      near.cartesian ? i ^ 1 : 0, 0);
    free(near.source);
}

#define NOTE_EVEN note_exchange(out_count, NULL, out_type, NULL, form)

COLLECTIVE(Neighbor_allgather, Ineighbor_allgather, (EVEN(out), EVEN(in)),
           (PASS_EVEN(out), PASS_EVEN(in)), NOTE_EVEN)

COLLECTIVE(Neighbor_allgatherv, Ineighbor_allgatherv, (EVEN(out), VARIED(in)),
           (PASS_EVEN(out), PASS_VARIED(in)), NOTE_EVEN)

COLLECTIVE(Neighbor_alltoall, Ineighbor_alltoall, (EVEN(out), EVEN(in)),
           (PASS_EVEN(out), PASS_EVEN(in)), NOTE_EVEN)

COLLECTIVE(Neighbor_alltoallv, Ineighbor_alltoallv, (VARIED(out), VARIED(in)),
           (PASS_VARIED(out), PASS_VARIED(in)),
           note_exchange(0, out_counts, out_type, NULL, form))

COLLECTIVE(Neighbor_alltoallw, Ineighbor_alltoallw, (MIXED(out), MIXED(in)),
           (PASS_MIXED(out), PASS_MIXED(in)),
           note_exchange(0, out_counts, MPI_BYTE, out_types, form))
