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

/* Handles are pointers in some MPIs and integers in others. */
#define HANDLE(handle) ((uint64_t)(uintptr_t)(handle))

enum { NO_PEER = -1 };
enum send_mode { STANDARD, SYNCHRONOUS, BUFFERED }; /* As SendMode in graph/tables.py. */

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

static inline void note_message(enum record_type type, int kind, int flags, MPI_Comm comm,
                                uint64_t request, int peer, int tag, int64_t size)
{
    simspt_note(&(struct record){
        (uint8_t)type, (uint8_t)kind, (uint16_t)flags,
        .message = {request, HANDLE(comm), peer, tag, size},
    });
}

/* `request` is NULL in a blocking call. */
static inline void note_post(enum record_type type, int kind, int flags, MPI_Comm comm,
                             const MPI_Request *request, int peer, int tag, int64_t size)
{
    flags |= request ? MESSAGE_NONBLOCKING : 0;
    note_message(type, kind, flags, comm, request ? HANDLE(*request) : 0, peer, tag, size);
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

/* matching.c */
void note_matched_receive(uint64_t message, const MPI_Request *request);
