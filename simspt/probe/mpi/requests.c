/* Starting, completing and giving up requests. */
#include "adapter.h"

#include <stdlib.h>
#include <string.h>

static bool has_cancelled; /* Until then no status needs checking for it. */

/* Open MPI hands out a new request where the old one is still busy with a buffered send. */
static void note_start(MPI_Request before, MPI_Request after)
{
    note_post(RECORD_START, 0, 0, 0, &after, 0, 0, (int64_t)HANDLE(before));
}

/* `variable` is where the program kept the request, or NULL if that lives on. */
static bool note_completion(MPI_Request request, const MPI_Request *variable,
                            const MPI_Status *status)
{
    if (request == MPI_REQUEST_NULL) return false;
    int cancelled = 0;
    if (__atomic_load_n(&has_cancelled, __ATOMIC_RELAXED)) PMPI_Test_cancelled(status, &cancelled);
    uint16_t flags = (cancelled ? MESSAGE_CANCELLED : 0) | (variable ? 0 : MESSAGE_KEPT);
    simspt_note(&(struct record){
        RECORD_COMPLETE, 0, flags, place_of(variable),
        .message = {HANDLE(request), 0, status->MPI_SOURCE, status->MPI_TAG, 0},
    });
    return true;
}

/* Whether a wait or test gave its results. Any other error is that of a request it completed. */
static bool has_results(int error)
{
    int kind = error_class(error);
    return kind != MPI_ERR_ARG && kind != MPI_ERR_COUNT && kind != MPI_ERR_REQUEST;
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
    note_post(RECORD_CANCEL, 0, 0, 0, request, 0, 0, 0);
    return NEXT(Cancel)(request);
}

ADAPT(Request_free, MPI_Request *request)
{
    note_post(RECORD_COMPLETE, 0, MESSAGE_FREED, 0, request, 0, 0, 0);
    return NEXT(Request_free)(request);
}

ADAPT(Wait, MPI_Request *request, MPI_Status *status)
{
    ENSURE_STATUS(status);
    MPI_Request awaited = request ? *request : MPI_REQUEST_NULL;
    int error = NEXT(Wait)(request, status);
    if (has_results(error)) note_completion(awaited, request, status);
    return error;
}

ADAPT(Test, MPI_Request *request, int *done, MPI_Status *status)
{
    ENSURE_STATUS(status);
    MPI_Request tested = request ? *request : MPI_REQUEST_NULL;
    int error = NEXT(Test)(request, done, status);
    if (has_results(error)) note_poll(*done && note_completion(tested, request, status));
    return error;
}

ADAPT(Request_get_status, MPI_Request request, int *done, MPI_Status *status)
{
    ENSURE_STATUS(status);
    int error = NEXT(Request_get_status)(request, done, status);
    if (has_results(error)) note_poll(*done && note_completion(request, NULL, status));
    return error;
}

/* Completion overwrites the handles, so they are copied first. */
enum { FEW = 32 };
struct batch {
    const MPI_Request *variables;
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
    batch->variables = requests;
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
            any |= note_completion(batch->requests[index], batch->variables + index,
                                   &batch->statuses[i]);
    }
    free(batch->allocated);
    return any;
}

/* After an error in one request, the others may be left pending even though they are done. */
static bool close_failed_batch(struct batch *batch)
{
    bool any = false;
    for (int i = 0; i < batch->count; i++) {
        MPI_Status status = batch->statuses[i];
        int pending = status.MPI_ERROR == MPI_ERR_PENDING, done = !pending;
        if (pending) PMPI_Request_get_status(batch->requests[i], &done, &status);
        const MPI_Request *variable = pending ? NULL : batch->variables + i;
        if (done) any |= note_completion(batch->requests[i], variable, &status);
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
    if (error_class(error) == MPI_ERR_IN_STATUS) close_failed_batch(&batch);
    else close_batch(&batch, error ? 0 : count, NULL);
    return error;
}

ADAPT(Testall, int count, MPI_Request *requests, int *done, MPI_Status *statuses)
{
    struct batch batch;
    open_batch(&batch, count, requests, statuses);
    int error = NEXT(Testall)(count, requests, done, batch.statuses);
    if (error_class(error) == MPI_ERR_IN_STATUS) note_poll(close_failed_batch(&batch));
    else note_poll(close_batch(&batch, !error && *done ? count : 0, NULL));
    return error;
}

ADAPT(Waitany, int count, MPI_Request *requests, int *index, MPI_Status *status)
{
    ENSURE_STATUS(status);
    struct batch batch;
    open_batch(&batch, count, requests, status);
    int error = NEXT(Waitany)(count, requests, index, status);
    close_batch(&batch, has_results(error), index);
    return error;
}

ADAPT(Testany, int count, MPI_Request *requests, int *index, int *done, MPI_Status *status)
{
    ENSURE_STATUS(status);
    struct batch batch;
    open_batch(&batch, count, requests, status);
    int error = NEXT(Testany)(count, requests, index, done, status);
    note_poll(close_batch(&batch, has_results(error) && *done, index));
    return error;
}

ADAPT(Waitsome, int count, MPI_Request *requests, int *done, int *indices, MPI_Status *statuses)
{
    struct batch batch;
    open_batch(&batch, count, requests, statuses);
    int error = NEXT(Waitsome)(count, requests, done, indices, batch.statuses);
    close_batch(&batch, has_results(error) ? *done : 0, indices);
    return error;
}

ADAPT(Testsome, int count, MPI_Request *requests, int *done, int *indices, MPI_Status *statuses)
{
    struct batch batch;
    open_batch(&batch, count, requests, statuses);
    int error = NEXT(Testsome)(count, requests, done, indices, batch.statuses);
    note_poll(close_batch(&batch, has_results(error) ? *done : 0, indices));
    return error;
}
