/* Starting MPI, and which ranks of the world each communicator holds. */
#include "adapter.h"

#include <stdlib.h>
#include <string.h>

/* As runs of evenly spaced ranks, which keeps the usual groups to one record. */
static void note_runs(const int *ranks, int count, int flags)
{
    for (int first = 0, end; first < count; first = end) {
        int step = first + 1 < count ? ranks[first + 1] - ranks[first] : 0;
        for (end = first + 1; end < count && ranks[end] - ranks[end - 1] == step;) end++;
        note_message(RECORD_GROUP, 0, flags, MPI_COMM_NULL, 0, ranks[first], step, end - first);
    }
}

static void note_and_free_group(MPI_Group group, int flags)
{
    int count;
    MPI_Group world;
    PMPI_Group_size(group, &count);
    PMPI_Comm_group(MPI_COMM_WORLD, &world);
    int *ranks = calloc(2 * (size_t)count + 1, sizeof *ranks);
    if (ranks) {
        for (int i = 0; i < count; i++) ranks[count + i] = i;
        PMPI_Group_translate_ranks(group, count, ranks + count, world, ranks);
        for (int i = 0; i < count; i++) ranks[i] = ranks[i] == MPI_UNDEFINED ? NO_PEER : ranks[i];
        note_runs(ranks, count, flags);
    }
    free(ranks);
    PMPI_Group_free(&world);
    PMPI_Group_free(&group);
}

/* `members` has the same groups as `comm`, which may not be usable yet. */
static void note_communicator(MPI_Comm comm, MPI_Comm members, MPI_Comm parent)
{
    if (comm == MPI_COMM_NULL) return;
    int inter;
    MPI_Group group;
    note_message(RECORD_COMM, 0, 0, comm, HANDLE(parent), 0, 0, 0);
    PMPI_Comm_group(members, &group);
    note_and_free_group(group, 0);
    PMPI_Comm_test_inter(members, &inter);
    if (!inter) return;
    PMPI_Comm_remote_group(members, &group);
    note_and_free_group(group, MESSAGE_REMOTE);
}

static void note_barrier(MPI_Comm comm, const MPI_Request *request)
{
    if (comm != MPI_COMM_NULL)
        note_post(RECORD_COLLECTIVE, BARRIER, 0, comm, request, NO_PEER, 0, 0);
}

static int note_world(int error)
{
    int started = 0; /* A serial stub may have taken the call. */
    if (error || PMPI_Initialized(&started) || !started) return error;
    static char version[MPI_MAX_LIBRARY_VERSION_STRING + 1];
    int length;
    MPI_Comm parent;
    PMPI_Comm_rank(MPI_COMM_WORLD, &simspt_rank);
    PMPI_Comm_size(MPI_COMM_WORLD, &simspt_world_size);
    PMPI_Comm_get_parent(&parent);
    PMPI_Get_library_version(version, &length);
    version[strcspn(version, ",\n")] = '\0';
    simspt_log("%s\t%d\t%d\t%s", parent == MPI_COMM_NULL ? "rank" : "spawned", simspt_rank,
               simspt_world_size, version);
    note_communicator(MPI_COMM_WORLD, MPI_COMM_WORLD, MPI_COMM_NULL);
    note_communicator(MPI_COMM_SELF, MPI_COMM_SELF, MPI_COMM_NULL);
    return error;
}

ADAPT(Init, int *count, char ***arguments) { return note_world(NEXT(Init)(count, arguments)); }

ADAPT(Init_thread, int *count, char ***arguments, int wanted, int *given)
{
    return note_world(NEXT(Init_thread)(count, arguments, wanted, given));
}

/* `meeting` is the communicator whose ranks all take part. */
#define MAKES(name, parameters, arguments, meeting, parent)            \
    ADAPT(name, MPI_Comm comm, UNPACK parameters, MPI_Comm *made)      \
    {                                                                  \
        int error = NEXT(name)(comm, UNPACK arguments, made);          \
        if (error) return error;                                       \
        note_communicator(*made, *made, parent);                       \
        note_barrier(meeting, NULL);                                   \
        return error;                                                  \
    }
#define DERIVES(name, parameters, arguments) MAKES(name, parameters, arguments, comm, comm)

DERIVES(Comm_dup_with_info, (MPI_Info info), (info))
DERIVES(Comm_split, (int colour, int key), (colour, key))
DERIVES(Comm_split_type, (int type, int key, MPI_Info info), (type, key, info))
DERIVES(Comm_create, (MPI_Group group), (group))
DERIVES(Cart_create, (int count, int *sizes, int *periodic, int reorder),
        (count, sizes, periodic, reorder))
DERIVES(Cart_sub, (int *kept), (kept))
DERIVES(Graph_create, (int count, int *index, int *edges, int reorder),
        (count, index, edges, reorder))
DERIVES(Dist_graph_create,
        (int count, int *from, int *degrees, int *to, int *weights, MPI_Info info, int reorder),
        (count, from, degrees, to, weights, info, reorder))
DERIVES(Dist_graph_create_adjacent,
        (int in, int *from, int *in_weights, int out, int *to, int *out_weights, MPI_Info info,
         int reorder),
        (in, from, in_weights, out, to, out_weights, info, reorder))
DERIVES(Intercomm_merge, (int high), (high))
MAKES(Comm_create_group, (MPI_Group group, int tag), (group, tag), *made, comm)
MAKES(Intercomm_create, (int leader, MPI_Comm bridge, int remote_leader, int tag),
      (leader, bridge, remote_leader, tag), *made, MPI_COMM_NULL)

static int note_duplicate(int error, MPI_Comm comm, const MPI_Comm *made, MPI_Request *request)
{
    if (error) return error;
    note_communicator(*made, comm, comm);
    note_barrier(comm, request);
    return error;
}

ADAPT(Comm_dup, MPI_Comm comm, MPI_Comm *made)
{
    return note_duplicate(NEXT(Comm_dup)(comm, made), comm, made, NULL);
}

ADAPT(Comm_idup, MPI_Comm comm, MPI_Comm *made, MPI_Request *request)
{
    return note_duplicate(NEXT(Comm_idup)(comm, made, request), comm, made, request);
}

ADAPT(Comm_idup_with_info, MPI_Comm comm, MPI_Info info, MPI_Comm *made, MPI_Request *request)
{
    int error = NEXT(Comm_idup_with_info)(comm, info, made, request);
    return note_duplicate(error, comm, made, request);
}

/* The handle may come back for a communicator that the probe did not see being made. */
#define FREES(name)                                                                 \
    ADAPT(name, MPI_Comm *comm)                                                     \
    {                                                                               \
        if (comm) note_message(RECORD_COMM, 0, MESSAGE_FREED, *comm, 0, 0, 0, 0);   \
        return NEXT(name)(comm);                                                    \
    }

FREES(Comm_free)
FREES(Comm_disconnect)
