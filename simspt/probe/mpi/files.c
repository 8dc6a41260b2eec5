/* MPI-IO. In the records, a file is a communicator of its own. */
#include "adapter.h"

enum { SPLIT = 1 }; /* The part of a file that stands for its one open split collective. */
enum sharing { ALONE, TOGETHER };

static void note_transfer(enum access_kind kind, enum sharing sharing, MPI_File file,
                          const MPI_Request *request, int64_t size)
{
    note_post(RECORD_ACCESS, kind, MESSAGE_OF_FILE, HANDLE(file), request, NO_PEER, 0, size);
    if (sharing == TOGETHER) note_barrier(HANDLE(file), request);
}

static void note_split(enum access_kind kind, MPI_File file, int64_t size)
{
    int flags = MESSAGE_OF_FILE | MESSAGE_NONBLOCKING;
    uint64_t request = PART_OF(file, SPLIT);
    note_message(RECORD_ACCESS, kind, flags, HANDLE(file), request, NO_PEER, 0, size);
    note_message(RECORD_COLLECTIVE, BARRIER, flags, HANDLE(file), request, NO_PEER, 0, 0);
}

/* `describe` is a statement that may use the parameters. */
#define ON_FILE(name, parameters, arguments, describe) \
    ADAPT(name, MPI_File file, UNPACK parameters)      \
    {                                                  \
        int error = NEXT(name)(file, UNPACK arguments); \
        if (!error) describe;                          \
        return error;                                  \
    }

/* The data go to an offset, or to where a file pointer is. */
#define TAKE_AT MPI_Offset offset, EVEN(data)
#define PASS_AT offset, PASS_EVEN(data)
#define TAKE_HERE EVEN(data)
#define PASS_HERE PASS_EVEN(data)
#define BYTES bytes_of(data_count, data_type)

#define BLOCKING(name, where, kind, sharing)                                        \
    ON_FILE(File_##name, (TAKE_##where, MPI_Status *status), (PASS_##where, status), \
            note_transfer(kind, sharing, file, NULL, BYTES))

#define BOTH(name, where, kind, sharing)                                                  \
    BLOCKING(name, where, kind, sharing)                                                  \
    ON_FILE(File_i##name, (TAKE_##where, MPI_Request *request), (PASS_##where, request),  \
            note_transfer(kind, sharing, file, request, BYTES))

#define BEGINS(name, where, kind) \
    ON_FILE(File_##name##_begin, (TAKE_##where), (PASS_##where), note_split(kind, file, BYTES))

#define TRANSFERS(verb, kind)                                                  \
    BOTH(verb, HERE, kind, ALONE)                                              \
    BOTH(verb##_at, AT, kind, ALONE)                                           \
    BOTH(verb##_shared, HERE, kind, ALONE)                                     \
    BOTH(verb##_all, HERE, kind, TOGETHER) BEGINS(verb##_all, HERE, kind)      \
    BOTH(verb##_at_all, AT, kind, TOGETHER) BEGINS(verb##_at_all, AT, kind)    \
    BLOCKING(verb##_ordered, HERE, kind, TOGETHER) BEGINS(verb##_ordered, HERE, kind)

TRANSFERS(read, READ)
TRANSFERS(write, WRITE)

#ifndef LARGE_COUNTS
#define ENDS(name)                                                                 \
    ON_FILE(File_##name##_end, (void *data, MPI_Status *status), (data, status),   \
            note_message(RECORD_COMPLETE, 0, 0, 0, PART_OF(file, SPLIT), 0, 0, 0))

ENDS(read_all) ENDS(read_at_all) ENDS(read_ordered)
ENDS(write_all) ENDS(write_at_all) ENDS(write_ordered)

#define MEETS(name, parameters, arguments) \
    ON_FILE(File_##name, parameters, arguments, note_barrier(HANDLE(file), NULL))

MEETS(set_size, (MPI_Offset size), (size))
MEETS(preallocate, (MPI_Offset size), (size))
MEETS(set_info, (MPI_Info info), (info))
MEETS(set_atomicity, (int atomic), (atomic))
MEETS(seek_shared, (MPI_Offset offset, int whence), (offset, whence))
MEETS(set_view,
      (MPI_Offset offset, MPI_Datatype unit, MPI_Datatype layout, char *format, MPI_Info info),
      (offset, unit, layout, format, info))

ADAPT(File_open, MPI_Comm comm, const char *name, int mode, MPI_Info info, MPI_File *file)
{
    int error = NEXT(File_open)(comm, name, mode, info, file);
    if (error) return error;
    note_communicator(HANDLE(*file), comm, comm);
    note_barrier(HANDLE(*file), NULL);
    return error;
}

ADAPT(File_sync, MPI_File file)
{
    int error = NEXT(File_sync)(file);
    if (!error) note_barrier(HANDLE(file), NULL);
    return error;
}

ADAPT(File_close, MPI_File *file)
{
    uint64_t closed = file ? HANDLE(*file) : 0;
    int error = NEXT(File_close)(file);
    if (!error) note_barrier(closed, NULL);
    return error;
}
#endif
