/* The adapter says what each MPI call meant. It is built with the program's mpicc.
 *
 * It keeps no tables: handles go into the records as they are, and are followed after the run. */
#pragma once
#include "../probe.h"

#include <mpi.h>

/* large_counts.c compiles some files a second time, for the `_c` functions of MPI 4. */
#ifdef LARGE_COUNTS
typedef MPI_Count count_t;
#define ADAPTED(name) simspt_##name##_c
#else
typedef int count_t;
#define ADAPTED(name) simspt_##name
#endif

#define ADAPT(name, ...) EXPORT int ADAPTED(name)(__VA_ARGS__)
#define NEXT(name) ((__typeof__(&ADAPTED(name)))simspt_self.next)
#define UNPACK(...) __VA_ARGS__

/* A buffer of one block, or of equal ones. */
#define EVEN(side) void *side, count_t side##_count, MPI_Datatype side##_type
#define PASS_EVEN(side) side, side##_count, side##_type

/* Handles are pointers in some MPIs and integers in others. */
#define HANDLE(handle) ((uint64_t)(uintptr_t)(handle))

/* A window or file can have several things open, each of which acts as a request. */
#define PART_OF(handle, part) (HANDLE(handle) ^ (uint64_t)(part) << 60)

/* The last two are roots between groups: this rank, and another of its group. */
enum { NO_PEER = -1, EVERY_PEER = -2, OWN_ROOT = -3, IDLE_ROOT = -4 };
enum send_mode { STANDARD, SYNCHRONOUS, BUFFERED }; /* As SendMode in graph/tables.py. */

enum access_kind { PUT, GET, ACCUMULATE, READ, WRITE }; /* As AccessKind there. */

/* As CollectiveKind in graph/tables.py. */
enum collective {
    BARRIER, BCAST, REDUCE, ALLREDUCE, GATHER, SCATTER, ALLGATHER, ALLTOALL, REDUCE_SCATTER, SCAN,
};

static inline int64_t bytes_of(MPI_Count count, MPI_Datatype type)
{
    MPI_Count size = 0;
    if (count > 0) PMPI_Type_size_x(type, &size);
    return count * size;
}

/* `comm` is the handle of anything that `note_communicator` was given. */
static inline void note_message(enum record_type type, int kind, int flags, uint64_t comm,
                                uint64_t request, int peer, int tag, int64_t size)
{
    simspt_note(&(struct record){
        (uint8_t)type, (uint8_t)kind, (uint16_t)flags, .message = {request, comm, peer, tag, size},
    });
}

/* Requests that are done at once can share a handle, but not the variable that holds it. */
static inline uint32_t place_of(const MPI_Request *request) { return (uint32_t)(uintptr_t)request; }

/* `request` is NULL in a blocking call. */
static inline void note_post(enum record_type type, int kind, int flags, uint64_t comm,
                             const MPI_Request *request, int peer, int tag, int64_t size)
{
    flags |= request ? MESSAGE_NONBLOCKING : 0;
    simspt_note(&(struct record){
        (uint8_t)type, (uint8_t)kind, (uint16_t)flags, place_of(request),
        .message = {request ? HANDLE(*request) : 0, comm, peer, tag, size},
    });
}

static inline void note_barrier(uint64_t comm, const MPI_Request *request)
{
    note_post(RECORD_COLLECTIVE, BARRIER, 0, comm, request, NO_PEER, 0, 0);
}

static inline int error_class(int error)
{
    if (error) PMPI_Error_class(error, &error);
    return error;
}

static inline int wildcards(int source, int tag)
{
    return (source == MPI_ANY_SOURCE ? MESSAGE_ANY_SOURCE : 0)
        | (tag == MPI_ANY_TAG ? MESSAGE_ANY_TAG : 0);
}

/* The probe needs a status even where the program wants none. */
#define ENSURE_STATUS(status) \
    MPI_Status own_status;    \
    if (status == MPI_STATUS_IGNORE) status = &own_status

static inline void note_poll(bool succeeded)
{
    simspt_self.outcome = succeeded ? OP_POLL_SUCCEEDED : OP_POLL_FAILED;
}

/* communicators.c */
/* From now on `handle` stands for the groups of `members`, and for traffic of its own. */
void note_communicator(uint64_t handle, MPI_Comm members, MPI_Comm parent);
int *translated_ranks(MPI_Group group, MPI_Group into, int *count); /* To be freed, or NULL. */

/* matching.c */
void note_matched_receive(uint64_t message, const MPI_Request *request);
