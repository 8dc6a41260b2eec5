/* One definition gives the blocking, non-blocking and persistent forms of a collective. */
#pragma once
#include "adapter.h"

struct form {
    MPI_Comm comm;
    uint64_t channel; /* The handle that its records name. */
    const MPI_Request *request;
    int flags;
};

/* Ranks may start persistent collectives in different orders, so each is a communicator. */
static inline struct form persistent_form(MPI_Comm comm, const MPI_Request *request)
{
    note_communicator(HANDLE(*request), comm, comm);
    return (struct form){comm, HANDLE(*request), request, MESSAGE_PERSISTENT};
}

#define FORM(name, parameters, arguments, made, describe)  \
    ADAPT(name, UNPACK parameters)                         \
    {                                                      \
        int error = NEXT(name)(UNPACK arguments);          \
        if (error) return error;                           \
        struct form form = made;                           \
        describe;                                          \
        return error;                                      \
    }

/* `parameters` end with `comm`. `describe` is a statement that may use them and `form`. */
#define FORMS(blocking, immediate, parameters, arguments, describe)                               \
    FORM(blocking, parameters, arguments, ((struct form){comm, HANDLE(comm)}), describe)          \
    FORM(immediate, (UNPACK parameters, MPI_Request *request), (UNPACK arguments, request),       \
         ((struct form){comm, HANDLE(comm), request}), describe)                                  \
    FORM(blocking##_init, (UNPACK parameters, MPI_Info info, MPI_Request *request),               \
         (UNPACK arguments, info, request), persistent_form(comm, request), describe)

#define COLLECTIVE(blocking, immediate, parameters, arguments, describe) \
    FORMS(blocking, immediate, (UNPACK parameters, MPI_Comm comm), (UNPACK arguments, comm), \
          describe)

/* The ways to describe one side's buffer besides EVEN: varying blocks, and varying types too. */
#define VARIED(side) \
    void *side, const count_t *side##_counts, const void *side##_places, MPI_Datatype side##_type
#define PASS_VARIED(side) side, side##_counts, side##_places, side##_type
#define MIXED(side)                                                      \
    void *side, const count_t *side##_counts, const void *side##_places, \
        const MPI_Datatype *side##_types
#define PASS_MIXED(side) side, side##_counts, side##_places, side##_types
