/* One-sided communication. In the records, a window is a communicator of its own. */
#include "adapter.h"

#include <stdlib.h>

static int note_window(int error, const MPI_Win *made, MPI_Comm comm)
{
    if (error) return error;
    note_communicator(HANDLE(*made), comm, comm);
    note_barrier(HANDLE(*made), NULL);
    return error;
}

/* The unit of displacements is wider in the large-count forms, and is only passed on. */
ADAPT(Win_create, void *base, MPI_Aint size, MPI_Aint unit, MPI_Info info, MPI_Comm comm,
      MPI_Win *made)
{
    return note_window(NEXT(Win_create)(base, size, unit, info, comm, made), made, comm);
}

#define ALLOCATES(name)                                                                      \
    ADAPT(name, MPI_Aint size, MPI_Aint unit, MPI_Info info, MPI_Comm comm, void *base,      \
          MPI_Win *made)                                                                     \
    {                                                                                        \
        return note_window(NEXT(name)(size, unit, info, comm, base, made), made, comm);      \
    }

ALLOCATES(Win_allocate)
ALLOCATES(Win_allocate_shared)

/* `fetches`: data come back, so the access is over as soon as it is complete at the origin. */
static int note_access(int error, enum access_kind kind, bool fetches, int target, count_t count,
                       MPI_Datatype type, MPI_Win window, const MPI_Request *request)
{
    bool is_real = target != MPI_PROC_NULL;
    if (!error && (is_real || request))
        note_post(RECORD_ACCESS, kind, fetches ? MESSAGE_LOCAL : 0, HANDLE(window), request,
                  is_real ? target : NO_PEER, 0, is_real ? bytes_of(count, type) : 0);
    return error;
}

#define ACCESS(plain, requested, parameters, arguments, kind, fetches)                       \
    ADAPT(plain, UNPACK parameters, MPI_Win window)                                          \
    {                                                                                        \
        int error = NEXT(plain)(UNPACK arguments, window);                                   \
        return note_access(error, kind, fetches, target, count, type, window, NULL);         \
    }                                                                                        \
    ADAPT(requested, UNPACK parameters, MPI_Win window, MPI_Request *request)                \
    {                                                                                        \
        int error = NEXT(requested)(UNPACK arguments, window, request);                      \
        return note_access(error, kind, fetches, target, count, type, window, request);      \
    }

#define TARGET int target, MPI_Aint place, count_t count, MPI_Datatype type
#define PASS_TARGET target, place, count, type
#define UPDATE (op == MPI_NO_OP ? GET : ACCUMULATE)

ACCESS(Put, Rput, (EVEN(out), TARGET), (PASS_EVEN(out), PASS_TARGET), PUT, false)
ACCESS(Get, Rget, (EVEN(in), TARGET), (PASS_EVEN(in), PASS_TARGET), GET, true)
ACCESS(Accumulate, Raccumulate, (EVEN(out), TARGET, MPI_Op op), (PASS_EVEN(out), PASS_TARGET, op),
       ACCUMULATE, false)
ACCESS(Get_accumulate, Rget_accumulate, (EVEN(out), EVEN(in), TARGET, MPI_Op op),
       (PASS_EVEN(out), PASS_EVEN(in), PASS_TARGET, op), UPDATE, true)

#ifndef LARGE_COUNTS
ADAPT(Fetch_and_op, void *out, void *in, MPI_Datatype type, int target, MPI_Aint place, MPI_Op op,
      MPI_Win window)
{
    int error = NEXT(Fetch_and_op)(out, in, type, target, place, op, window);
    return note_access(error, UPDATE, true, target, 1, type, window, NULL);
}

ADAPT(Compare_and_swap, void *out, void *expected, void *in, MPI_Datatype type, int target,
      MPI_Aint place, MPI_Win window)
{
    int error = NEXT(Compare_and_swap)(out, expected, in, type, target, place, window);
    return note_access(error, ACCUMULATE, true, target, 1, type, window, NULL);
}

ADAPT(Win_create_dynamic, MPI_Info info, MPI_Comm comm, MPI_Win *made)
{
    return note_window(NEXT(Win_create_dynamic)(info, comm, made), made, comm);
}

ADAPT(Win_free, MPI_Win *window)
{
    uint64_t freed = window ? HANDLE(*window) : 0;
    int error = NEXT(Win_free)(window);
    if (!error) note_barrier(freed, NULL);
    return error;
}

static int note_flush(int error, int flags, int target, MPI_Win window)
{
    if (!error) note_message(RECORD_FLUSH, 0, flags, HANDLE(window), 0, target, 0, 0);
    return error;
}

ADAPT(Win_fence, int promises, MPI_Win window)
{
    int error = note_flush(NEXT(Win_fence)(promises, window), 0, EVERY_PEER, window);
    if (!error) note_barrier(HANDLE(window), NULL);
    return error;
}

#define FLUSHES(name, flags)                                                                 \
    ADAPT(name, int target, MPI_Win window)                                                  \
    {                                                                                        \
        int error = NEXT(name)(target, window);                                              \
        return target == MPI_PROC_NULL ? error : note_flush(error, flags, target, window);   \
    }                                                                                        \
    ADAPT(name##_all, MPI_Win window)                                                        \
    {                                                                                        \
        return note_flush(NEXT(name##_all)(window), flags, EVERY_PEER, window);              \
    }

FLUSHES(Win_flush, 0)
FLUSHES(Win_flush_local, MESSAGE_LOCAL)
FLUSHES(Win_unlock, MESSAGE_FREED)

/* With MPI_MODE_NOCHECK the program has seen to it that there is nothing to wait for. */
static int note_lock(int error, bool shared, int target, int promises, MPI_Win window)
{
    if (!error && !(promises & MPI_MODE_NOCHECK))
        note_message(RECORD_LOCK, shared, 0, HANDLE(window), 0, target, 0, 0);
    return error;
}

ADAPT(Win_lock, int sort, int target, int promises, MPI_Win window)
{
    int error = NEXT(Win_lock)(sort, target, promises, window);
    if (target == MPI_PROC_NULL) return error;
    return note_lock(error, sort == MPI_LOCK_SHARED, target, promises, window);
}

ADAPT(Win_lock_all, int promises, MPI_Win window)
{
    return note_lock(NEXT(Win_lock_all)(promises, window), true, EVERY_PEER, promises, window);
}

/* It involves nobody, and is mostly called in a loop that watches memory. */
ADAPT(Win_sync, MPI_Win window)
{
    note_poll(false);
    return NEXT(Win_sync)(window);
}

/* Post-start-complete-wait is two empty messages: the target's post, and the origin's complete.
 * These are their tags, and the parts of a window that stand for their requests. */
enum epoch_message { POSTED = 1, COMPLETED, EXPOSURE };

static void note_epoch(enum record_type type, int flags, enum epoch_message tag,
                       enum epoch_message part, MPI_Group group, MPI_Win window)
{
    MPI_Group whole;
    PMPI_Win_get_group(window, &whole);
    int count, *ranks = translated_ranks(group, whole, &count);
    for (int i = 0; i < (count ? count : 1); i++) /* An empty group still opens an epoch. */
        note_message(type, 0, flags | MESSAGE_EPOCH, HANDLE(window), PART_OF(window, part),
                     count ? ranks[i] : NO_PEER, tag, 0);
    free(ranks);
    PMPI_Group_free(&whole);
}

ADAPT(Win_post, MPI_Group origins, int promises, MPI_Win window)
{
    int error = NEXT(Win_post)(origins, promises, window);
    if (error) return error;
    if (!(promises & MPI_MODE_NOCHECK)) note_epoch(RECORD_SEND, 0, POSTED, POSTED, origins, window);
    note_epoch(RECORD_RECEIVE, MESSAGE_NONBLOCKING, COMPLETED, EXPOSURE, origins, window);
    return error;
}

/* Which call waits for the posts is up to the library, so nothing here completes their receives. */
ADAPT(Win_start, MPI_Group targets, int promises, MPI_Win window)
{
    int error = NEXT(Win_start)(targets, promises, window);
    if (error) return error;
    if (!(promises & MPI_MODE_NOCHECK))
        note_epoch(RECORD_RECEIVE, MESSAGE_NONBLOCKING, POSTED, POSTED, targets, window);
    note_epoch(RECORD_SEND, MESSAGE_PERSISTENT, COMPLETED, COMPLETED, targets, window);
    return error;
}

ADAPT(Win_complete, MPI_Win window)
{
    int error = note_flush(NEXT(Win_complete)(window), 0, EVERY_PEER, window);
    uint64_t sends = PART_OF(window, COMPLETED);
    if (!error) note_message(RECORD_START, 0, 0, 0, sends, 0, 0, (int64_t)sends);
    return error;
}

ADAPT(Win_wait, MPI_Win window)
{
    int error = NEXT(Win_wait)(window);
    if (!error) note_message(RECORD_COMPLETE, 0, 0, 0, PART_OF(window, EXPOSURE), 0, 0, 0);
    return error;
}

ADAPT(Win_test, MPI_Win window, int *done)
{
    int error = NEXT(Win_test)(window, done);
    if (error) return error;
    note_poll(*done);
    if (*done) note_message(RECORD_COMPLETE, 0, 0, 0, PART_OF(window, EXPOSURE), 0, 0, 0);
    return error;
}
#endif
