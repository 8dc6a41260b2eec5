/* One definition gives both the blocking and the non-blocking form of a collective. */
#pragma once
#include "adapter.h"

/* `describe` is a statement that may use the parameters, `comm` and `request`. */
#define COLLECTIVE(blocking, immediate, parameters, arguments, describe)     \
    ADAPT(blocking, UNPACK parameters, MPI_Comm comm)                        \
    {                                                                        \
        const MPI_Request *request = NULL;                                   \
        int error = NEXT(blocking)(UNPACK arguments, comm);                  \
        if (!error) describe;                                                \
        return error;                                                        \
    }                                                                        \
    ADAPT(immediate, UNPACK parameters, MPI_Comm comm, MPI_Request *request) \
    {                                                                        \
        int error = NEXT(immediate)(UNPACK arguments, comm, request);        \
        if (!error) describe;                                                \
        return error;                                                        \
    }

/* The ways to describe one side's buffer: equal blocks, varying ones, and varying types too. */
#define EVEN(side) void *side, count_t side##_count, MPI_Datatype side##_type
#define PASS_EVEN(side) side, side##_count, side##_type
#define VARIED(side) \
    void *side, const count_t *side##_counts, const void *side##_places, MPI_Datatype side##_type
#define PASS_VARIED(side) side, side##_counts, side##_places, side##_type
#define MIXED(side)                                                      \
    void *side, const count_t *side##_counts, const void *side##_places, \
        const MPI_Datatype *side##_types
#define PASS_MIXED(side) side, side##_counts, side##_places, side##_types
