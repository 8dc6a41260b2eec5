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
        note_message(RECORD_GROUP, 0, flags, 0, 0, ranks[first], step, end - first);
    }
}

int *translated_ranks(MPI_Group group, MPI_Group into, int *count)
{
    PMPI_Group_size(group, count);
    int *ranks = calloc(2 * (size_t)*count + 1, sizeof *ranks);
    if (!ranks) return *count = 0, NULL;
    for (int i = 0; i < *count; i++) ranks[*count + i] = i;
    PMPI_Group_translate_ranks(group, *count, ranks + *count, into, ranks);
    for (int i = 0; i < *count; i++) ranks[i] = ranks[i] == MPI_UNDEFINED ? NO_PEER : ranks[i];
    return ranks;
}

#ifdef MPI_SESSION_NULL
static struct { MPI_Session handle; bool is_open; } sessions[16];
#endif

/* To be freed. MPI_COMM_WORLD exists only between MPI_Init and MPI_Finalize. */
static MPI_Group world_group(void)
{
    int started, finished;
    MPI_Group world = MPI_GROUP_NULL;
    PMPI_Initialized(&started);
    PMPI_Finalized(&finished);
    if (started && !finished) PMPI_Comm_group(MPI_COMM_WORLD, &world);
#ifdef MPI_SESSION_NULL
    for (size_t i = 0; world == MPI_GROUP_NULL && i < COUNT_OF(sessions); i++)
        if (sessions[i].is_open)
            PMPI_Group_from_session_pset(sessions[i].handle, "mpi://WORLD", &world);
#endif
    return world;
}

static void note_and_free_group(MPI_Group group, int flags)
{
    MPI_Group world = world_group();
    if (world != MPI_GROUP_NULL) {
        int count, *ranks = translated_ranks(group, world, &count);
        note_runs(ranks, count, flags);
        free(ranks);
        PMPI_Group_free(&world);
    }
    PMPI_Group_free(&group);
}

void note_communicator(uint64_t handle, MPI_Comm members, MPI_Comm parent)
{
    if (members == MPI_COMM_NULL) return;
    int inter;
    MPI_Group group;
    note_message(RECORD_COMM, 0, 0, handle, HANDLE(parent), 0, 0, 0);
    PMPI_Comm_group(members, &group);
    note_and_free_group(group, 0);
    PMPI_Comm_test_inter(members, &inter);
    if (!inter) return;
    PMPI_Comm_remote_group(members, &group);
    note_and_free_group(group, MESSAGE_REMOTE);
}

static void log_rank(bool is_spawned)
{
    static char version[MPI_MAX_LIBRARY_VERSION_STRING + 1];
    int length;
    MPI_Group world = world_group();
    if (world == MPI_GROUP_NULL) return;
    PMPI_Group_rank(world, &simspt_rank);
    PMPI_Group_size(world, &simspt_world_size);
    PMPI_Group_free(&world);
    PMPI_Get_library_version(version, &length);
    version[strcspn(version, ",\n")] = '\0';
    simspt_log("%s\t%d\t%d\t%s", is_spawned ? "spawned" : "rank", simspt_rank, simspt_world_size,
               version);
}

static int note_world(int error)
{
    int started = 0; /* A serial stub may have taken the call. */
    if (error || PMPI_Initialized(&started) || !started) return error;
    MPI_Comm parent;
    PMPI_Comm_get_parent(&parent);
    log_rank(parent != MPI_COMM_NULL);
    note_communicator(HANDLE(MPI_COMM_WORLD), MPI_COMM_WORLD, MPI_COMM_NULL);
    note_communicator(HANDLE(MPI_COMM_SELF), MPI_COMM_SELF, MPI_COMM_NULL);
    return error;
}

ADAPT(Init, int *count, char ***arguments) { return note_world(NEXT(Init)(count, arguments)); }

ADAPT(Init_thread, int *count, char ***arguments, int wanted, int *given)
{
    return note_world(NEXT(Init_thread)(count, arguments, wanted, given));
}

/* `meeting` is the communicator whose ranks all take part. */
static int note_made(int error, const MPI_Comm *made, const MPI_Comm *meeting, MPI_Comm parent)
{
    if (error) return error;
    note_communicator(HANDLE(*made), *made, parent);
    if (*meeting != MPI_COMM_NULL) note_barrier(HANDLE(*meeting), NULL);
    return error;
}

#define MAKES(name, parameters, arguments, meeting, parent)                                 \
    ADAPT(name, MPI_Comm comm, UNPACK parameters, MPI_Comm *made)                           \
    {                                                                                       \
        return note_made(NEXT(name)(comm, UNPACK arguments, made), made, meeting, parent);  \
    }
#define DERIVES(name, parameters, arguments) MAKES(name, parameters, arguments, &comm, comm)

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
MAKES(Comm_create_group, (MPI_Group group, int tag), (group, tag), made, comm)
MAKES(Intercomm_create, (int leader, MPI_Comm bridge, int remote_leader, int tag),
      (leader, bridge, remote_leader, tag), made, MPI_COMM_NULL)

static int note_duplicate(int error, MPI_Comm comm, const MPI_Comm *made, MPI_Request *request)
{
    if (error) return error;
    note_communicator(HANDLE(*made), comm, comm); /* The new one may not be usable yet. */
    note_barrier(HANDLE(comm), request);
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
        if (comm) note_message(RECORD_COMM, 0, MESSAGE_FREED, HANDLE(*comm), 0, 0, 0, 0); \
        return NEXT(name)(comm);                                                    \
    }

FREES(Comm_free)
FREES(Comm_disconnect)

#ifdef MPI_SESSION_NULL
ADAPT(Session_init, MPI_Info info, MPI_Errhandler handler, MPI_Session *session)
{
    int error = NEXT(Session_init)(info, handler, session);
    if (error) return error;
    for (size_t i = 0; i < COUNT_OF(sessions); i++) {
        if (__atomic_exchange_n(&sessions[i].is_open, true, __ATOMIC_RELAXED)) continue;
        sessions[i].handle = *session;
        break;
    }
    if (!simspt_world_size) log_rank(false);
    return error;
}

ADAPT(Session_finalize, MPI_Session *session)
{
    for (size_t i = 0; session && i < COUNT_OF(sessions); i++)
        if (sessions[i].handle == *session) sessions[i].is_open = false;
    return NEXT(Session_finalize)(session);
}

ADAPT(Comm_create_from_group, MPI_Group group, const char *tag, MPI_Info info,
      MPI_Errhandler handler, MPI_Comm *made)
{
    int error = NEXT(Comm_create_from_group)(group, tag, info, handler, made);
    return note_made(error, made, made, MPI_COMM_NULL);
}

ADAPT(Intercomm_create_from_groups, MPI_Group local, int leader, MPI_Group remote,
      int remote_leader, const char *tag, MPI_Info info, MPI_Errhandler handler, MPI_Comm *made)
{
    int error = NEXT(Intercomm_create_from_groups)(local, leader, remote, remote_leader, tag, info,
                                                   handler, made);
    return note_made(error, made, made, MPI_COMM_NULL);
}
#endif
