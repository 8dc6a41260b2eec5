/* Starting, completing and giving up requests. */
#include "adapter.h"

#include <stdlib.h>
#include <string.h>

static bool has_cancelled; /* Until then no status needs checking for it. */

static void note_request(enum record_type type, int flags, MPI_Request request)
{
    note_message(type, 0, flags, MPI_COMM_NULL, HANDLE(request), 0, 0, 0);
}

/* Open MPI hands out a new request where the old one is still busy with a buffered send. */
static void note_start(MPI_Request before, MPI_Request after)
{
    note_message(RECORD_START, 0, 0, MPI_COMM_NULL, HANDLE(after), 0, 0, (int64_t)HANDLE(before));
}

static bool note_completion(MPI_Request request, const MPI_Status *status)
{
    if (request == MPI_REQUEST_NULL) return false;
    int cancelled = 0;
    if (__atomic_load_n(&has_cancelled, __ATOMIC_RELAXED)) PMPI_Test_cancelled(status, &cancelled);
    note_message(RECORD_COMPLETE, 0, cancelled ? MESSAGE_CANCELLED : 0, MPI_COMM_NULL,
                 HANDLE(request), status->MPI_SOURCE, status->MPI_TAG, 0);
    return true;
}

ADAPT(Start, MPI_Request *request)
{
    MPI_Request before = *request;
    int error = NEXT(Start)(request);
    if (!error) note_start(before, *request);
    return error;
}

ADAPT(Cancel, MPI_Request *request)
{
    __atomic_store_n(&has_cancelled, true, __ATOMIC_RELAXED);
    note_request(RECORD_CANCEL, 0, *request);
    return NEXT(Cancel)(request);
}

ADAPT(Request_free, MPI_Request *request)
{
    note_request(RECORD_COMPLETE, MESSAGE_FREED, *request);
    return NEXT(Request_free)(request);
}

ADAPT(Wait, MPI_Request *request, MPI_Status *status)
{
    ENSURE_STATUS(status);
    MPI_Request awaited = request ? *request : MPI_REQUEST_NULL;
    int error = NEXT(Wait)(request, status);
    note_completion(awaited, status);
    return error;
}

ADAPT(Test, MPI_Request *request, int *done, MPI_Status *status)
{
    ENSURE_STATUS(status);
    MPI_Request tested = request ? *request : MPI_REQUEST_NULL;
    int error = NEXT(Test)(request, done, status);
    if (!error) note_poll(*done && note_completion(tested, status));
    return error;
}

ADAPT(Request_get_status, MPI_Request request, int *done, MPI_Status *status)
{
    ENSURE_STATUS(status);
    int error = NEXT(Request_get_status)(request, done, status);
    if (!error) note_poll(*done && note_completion(request, status));
    return error;
}

/* Completion overwrites the handles, so they are copied first. */
enum { FEW = 32 };
struct batch {
    MPI_Request *requests, few_requests[FEW];
    MPI_Status *statuses, few_statuses[FEW];
    void *allocated;
    int count;
};

static void open_batch(struct batch *batch, int count, const MPI_Request *requests,
                       MPI_Status *statuses)
{
    size_t many = count > FEW ? (size_t)count : 0;
    MPI_Status *room = many ? malloc(many * (sizeof *statuses + sizeof *requests)) : NULL;
    batch->allocated = room;
    batch->count = count < 0 || !requests || (many && !room) ? 0 : count;
    batch->requests = room ? (MPI_Request *)(room + many) : batch->few_requests;
    bool needs_statuses = statuses == MPI_STATUSES_IGNORE && batch->count;
    batch->statuses = !needs_statuses ? statuses : room ? room : batch->few_statuses;
    if (batch->count) memcpy(batch->requests, requests, (size_t)count * sizeof *requests);
}

/* Note `done` completions: those at `indices`, or else the first ones. True if there were any. */
static bool close_batch(struct batch *batch, int done, const int *indices)
{
    bool any = false;
    for (int i = 0; i < done && i < batch->count; i++) {
        int index = indices ? indices[i] : i;
        if (0 <= index && index < batch->count)
            any |= note_completion(batch->requests[index], &batch->statuses[i]);
    }
    free(batch->allocated);
    return any;
}

ADAPT(Startall, int count, MPI_Request *requests)
{
    struct batch batch;
    open_batch(&batch, count, requests, MPI_STATUSES_IGNORE);
    int error = NEXT(Startall)(count, requests);
    for (int i = 0; !error && i < batch.count; i++) note_start(batch.requests[i], requests[i]);
    close_batch(&batch, 0, NULL);
    return error;
}

ADAPT(Waitall, int count, MPI_Request *requests, MPI_Status *statuses)
{
    struct batch batch;
    open_batch(&batch, count, requests, statuses);
    int error = NEXT(Waitall)(count, requests, batch.statuses);
    close_batch(&batch, error ? 0 : count, NULL);
    return error;
}

ADAPT(Testall, int count, MPI_Request *requests, int *done, MPI_Status *statuses)
{
    struct batch batch;
    open_batch(&batch, count, requests, statuses);
    int error = NEXT(Testall)(count, requests, done, batch.statuses);
    note_poll(close_batch(&batch, !error && *done ? count : 0, NULL));
    return error;
}

ADAPT(Waitany, int count, MPI_Request *requests, int *index, MPI_Status *status)
{
    ENSURE_STATUS(status);
    struct batch batch;
    open_batch(&batch, count, requests, status);
    int error = NEXT(Waitany)(count, requests, index, status);
    close_batch(&batch, !error, index);
    return error;
}

ADAPT(Testany, int count, MPI_Request *requests, int *index, int *done, MPI_Status *status)
{
    ENSURE_STATUS(status);
    struct batch batch;
    open_batch(&batch, count, requests, status);
    int error = NEXT(Testany)(count, requests, index, done, status);
    note_poll(close_batch(&batch, !error && *done, index));
    return error;
}

ADAPT(Waitsome, int count, MPI_Request *requests, int *done, int *indices, MPI_Status *statuses)
{
    struct batch batch;
    open_batch(&batch, count, requests, statuses);
    int error = NEXT(Waitsome)(count, requests, done, indices, batch.statuses);
    close_batch(&batch, error ? 0 : *done, indices);
    return error;
}

ADAPT(Testsome, int count, MPI_Request *requests, int *done, int *indices, MPI_Status *statuses)
{
    struct batch batch;
    open_batch(&batch, count, requests, statuses);
    int error = NEXT(Testsome)(count, requests, done, indices, batch.statuses);
    note_poll(close_batch(&batch, error ? 0 : *done, indices));
    return error;
}
