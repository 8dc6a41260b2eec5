/* Probes, which look at a message or set it aside for a later receive. */
#include "adapter.h"

static void note_probe(int source, int tag, MPI_Comm comm, const MPI_Status *status)
{
    if (source == MPI_PROC_NULL) return;
    note_message(RECORD_PROBE, 0, wildcards(source, tag), HANDLE(comm), 0, status->MPI_SOURCE,
                 status->MPI_TAG, 0);
}

/* A matching probe is what takes the message, so it posts the receive. */
static void note_match(int source, int tag, MPI_Comm comm, MPI_Message message,
                       const MPI_Status *status)
{
    if (source == MPI_PROC_NULL) return;
    note_message(RECORD_RECEIVE, 0, MESSAGE_MATCHED | wildcards(source, tag), HANDLE(comm),
                 HANDLE(message), status->MPI_SOURCE, status->MPI_TAG, 0);
}

void note_matched_receive(uint64_t message, const MPI_Request *request)
{
    if (message != HANDLE(MPI_MESSAGE_NO_PROC))
        note_post(RECORD_COLLECT, 0, 0, 0, request, 0, 0, (int64_t)message);
}

ADAPT(Probe, int source, int tag, MPI_Comm comm, MPI_Status *status)
{
    ENSURE_STATUS(status);
    int error = NEXT(Probe)(source, tag, comm, status);
    if (!error) note_probe(source, tag, comm, status);
    return error;
}

ADAPT(Iprobe, int source, int tag, MPI_Comm comm, int *found, MPI_Status *status)
{
    ENSURE_STATUS(status);
    int error = NEXT(Iprobe)(source, tag, comm, found, status);
    if (error) return error;
    note_poll(*found);
    if (*found) note_probe(source, tag, comm, status);
    return error;
}

ADAPT(Mprobe, int source, int tag, MPI_Comm comm, MPI_Message *message, MPI_Status *status)
{
    ENSURE_STATUS(status);
    int error = NEXT(Mprobe)(source, tag, comm, message, status);
    if (!error) note_match(source, tag, comm, *message, status);
    return error;
}

ADAPT(Improbe, int source, int tag, MPI_Comm comm, int *found, MPI_Message *message,
      MPI_Status *status)
{
    ENSURE_STATUS(status);
    int error = NEXT(Improbe)(source, tag, comm, found, message, status);
    if (error) return error;
    note_poll(*found);
    if (*found) note_match(source, tag, comm, *message, status);
    return error;
}
