/* Posting sends and receives. */
#include "adapter.h"

static void note_send(enum send_mode mode, int flags, count_t count, MPI_Datatype type, int dest,
                      int tag, MPI_Comm comm, const MPI_Request *request)
{
    if (dest != MPI_PROC_NULL)
        note_post(RECORD_SEND, mode, flags, comm, request, dest, tag, bytes_of(count, type));
    else if (flags & MESSAGE_PERSISTENT) /* Starting it must not repeat an older request. */
        note_post(RECORD_SEND, mode, flags, comm, request, NO_PEER, tag, 0);
}

static void note_posted_receive(int flags, int source, int tag, MPI_Comm comm,
                                const MPI_Request *request)
{
    if (source != MPI_PROC_NULL)
        note_post(RECORD_RECEIVE, 0, flags | wildcards(source, tag), comm, request, source, tag, 0);
    else if (flags & MESSAGE_PERSISTENT)
        note_post(RECORD_RECEIVE, 0, flags, comm, request, NO_PEER, tag, 0);
}

static void note_received(int source, int tag, MPI_Comm comm, const MPI_Status *status)
{
    if (source == MPI_PROC_NULL) return;
    note_post(RECORD_RECEIVE, 0, wildcards(source, tag), comm, NULL, status->MPI_SOURCE,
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
static bool took_message(int error)
{
    int kind = error;
    if (error) PMPI_Error_class(error, &kind);
    return kind == MPI_SUCCESS || kind == MPI_ERR_TRUNCATE;
}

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
