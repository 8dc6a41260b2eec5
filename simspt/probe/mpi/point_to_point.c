/* Posting sends and receives. */
#include "adapter.h"

/* A request for MPI_PROC_NULL is noted too, or its start or completion would pass for another's. */
static void note_send(enum send_mode mode, int flags, MPI_Count count, MPI_Datatype type, int dest,
                      int tag, MPI_Comm comm, const MPI_Request *request)
{
    if (dest == MPI_PROC_NULL) dest = NO_PEER, count = 0;
    if (dest != NO_PEER || request)
        note_post(RECORD_SEND, mode, flags, HANDLE(comm), request, dest, tag,
                  bytes_of(count, type));
}

static void note_posted_receive(int flags, int source, int tag, MPI_Comm comm,
                                const MPI_Request *request)
{
    if (source == MPI_PROC_NULL) source = NO_PEER;
    else flags |= wildcards(source, tag);
    note_post(RECORD_RECEIVE, 0, flags, HANDLE(comm), request, source, tag, 0);
}

static void note_received(int source, int tag, MPI_Comm comm, const MPI_Status *status)
{
    if (source == MPI_PROC_NULL) return;
    note_post(RECORD_RECEIVE, 0, wildcards(source, tag), HANDLE(comm), NULL, status->MPI_SOURCE,
              status->MPI_TAG, 0);
}

#define BLOCKING_SEND(name, mode)                                                                 \
    ADAPT(name, const void *data, count_t count, MPI_Datatype type, int dest, int tag,            \
          MPI_Comm comm)                                                                          \
    {                                                                                             \
        int error = NEXT(name)(data, count, type, dest, tag, comm);                               \
        if (!error) note_send(mode, 0, count, type, dest, tag, comm, NULL);                       \
        return error;                                                                             \
    }

#define REQUESTED_SEND(name, mode, flags)                                                         \
    ADAPT(name, const void *data, count_t count, MPI_Datatype type, int dest, int tag,            \
          MPI_Comm comm, MPI_Request *request)                                                    \
    {                                                                                             \
        int error = NEXT(name)(data, count, type, dest, tag, comm, request);                      \
        if (!error) note_send(mode, flags, count, type, dest, tag, comm, request);                \
        return error;                                                                             \
    }

#define SENDS(blocking, immediate, mode) \
    BLOCKING_SEND(blocking, mode)        \
    REQUESTED_SEND(immediate, mode, 0)   \
    REQUESTED_SEND(blocking##_init, mode, MESSAGE_PERSISTENT)

SENDS(Send, Isend, STANDARD)
SENDS(Rsend, Irsend, STANDARD)
SENDS(Ssend, Issend, SYNCHRONOUS)
SENDS(Bsend, Ibsend, BUFFERED)

/* A message that is too long for its buffer is still taken. */
static bool took_message(int error) { return !error || error_class(error) == MPI_ERR_TRUNCATE; }

ADAPT(Recv, void *data, count_t count, MPI_Datatype type, int source, int tag, MPI_Comm comm,
      MPI_Status *status)
{
    ENSURE_STATUS(status);
    int error = NEXT(Recv)(data, count, type, source, tag, comm, status);
    if (took_message(error)) note_received(source, tag, comm, status);
    return error;
}

#define REQUESTED_RECEIVE(name, flags)                                                            \
    ADAPT(name, void *data, count_t count, MPI_Datatype type, int source, int tag, MPI_Comm comm, \
          MPI_Request *request)                                                                   \
    {                                                                                             \
        int error = NEXT(name)(data, count, type, source, tag, comm, request);                    \
        if (!error) note_posted_receive(flags, source, tag, comm, request);                       \
        return error;                                                                             \
    }

REQUESTED_RECEIVE(Irecv, 0)
REQUESTED_RECEIVE(Recv_init, MESSAGE_PERSISTENT)

ADAPT(Mrecv, void *data, count_t count, MPI_Datatype type, MPI_Message *message, MPI_Status *status)
{
    uint64_t matched = HANDLE(*message);
    int error = NEXT(Mrecv)(data, count, type, message, status);
    if (took_message(error)) note_matched_receive(matched, NULL);
    return error;
}

ADAPT(Imrecv, void *data, count_t count, MPI_Datatype type, MPI_Message *message,
      MPI_Request *request)
{
    uint64_t matched = HANDLE(*message);
    int error = NEXT(Imrecv)(data, count, type, message, request);
    if (!error) note_matched_receive(matched, request);
    return error;
}

#define TAKE_TWO                                                                                  \
    const void *out, count_t count, MPI_Datatype type, int dest, int send_tag, void *in,          \
        count_t in_count, MPI_Datatype in_type, int source, int tag, MPI_Comm comm
#define PASS_TWO out, count, type, dest, send_tag, in, in_count, in_type, source, tag, comm
#define TAKE_ONE                                                                                  \
    void *data, count_t count, MPI_Datatype type, int dest, int send_tag, int source, int tag,    \
        MPI_Comm comm
#define PASS_ONE data, count, type, dest, send_tag, source, tag, comm

#define EXCHANGES(blocking, immediate, buffers)                                                   \
    ADAPT(blocking, TAKE_##buffers, MPI_Status *status)                                            \
    {                                                                                             \
        ENSURE_STATUS(status);                                                                    \
        int error = NEXT(blocking)(PASS_##buffers, status);                                       \
        if (!took_message(error)) return error;                                                   \
        note_send(STANDARD, 0, count, type, dest, send_tag, comm, NULL);                          \
        note_received(source, tag, comm, status);                                                 \
        return error;                                                                             \
    }                                                                                             \
    ADAPT(immediate, TAKE_##buffers, MPI_Request *request)                                         \
    {                                                                                             \
        int error = NEXT(immediate)(PASS_##buffers, request);                                     \
        if (error) return error;                                                                  \
        note_send(STANDARD, 0, count, type, dest, send_tag, comm, request);                       \
        note_posted_receive(0, source, tag, comm, request);                                       \
        return error;                                                                             \
    }

EXCHANGES(Sendrecv, Isendrecv, TWO)
EXCHANGES(Sendrecv_replace, Isendrecv_replace, ONE)

#ifndef LARGE_COUNTS
ADAPT(Psend_init, const void *data, int parts, MPI_Count count, MPI_Datatype type, int dest,
      int tag, MPI_Comm comm, MPI_Info info, MPI_Request *request)
{
    int error = NEXT(Psend_init)(data, parts, count, type, dest, tag, comm, info, request);
    int flags = MESSAGE_PERSISTENT | MESSAGE_PARTITIONED;
    if (!error) note_send(STANDARD, flags, parts * count, type, dest, tag, comm, request);
    return error;
}

ADAPT(Precv_init, void *data, int parts, MPI_Count count, MPI_Datatype type, int source, int tag,
      MPI_Comm comm, MPI_Info info, MPI_Request *request)
{
    int error = NEXT(Precv_init)(data, parts, count, type, source, tag, comm, info, request);
    int flags = MESSAGE_PERSISTENT | MESSAGE_PARTITIONED;
    if (!error) note_posted_receive(flags, source, tag, comm, request);
    return error;
}

static int note_partition(int error, MPI_Request request)
{
    if (!error) note_message(RECORD_PARTITION, 0, 0, 0, HANDLE(request), 0, 0, 0);
    return error;
}

ADAPT(Pready, int part, MPI_Request request)
{
    return note_partition(NEXT(Pready)(part, request), request);
}

ADAPT(Pready_range, int first, int last, MPI_Request request)
{
    return note_partition(NEXT(Pready_range)(first, last, request), request);
}

ADAPT(Pready_list, int count, int *parts, MPI_Request request)
{
    return note_partition(NEXT(Pready_list)(count, parts, request), request);
}

ADAPT(Parrived, MPI_Request request, int part, int *arrived)
{
    int error = NEXT(Parrived)(request, part, arrived);
    if (error) return error;
    note_poll(*arrived);
    return *arrived ? note_partition(error, request) : error;
}
#endif
