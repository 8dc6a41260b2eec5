/* What the wrappers of processes, and of the channels between them, share.
 * capture/trees/events.py reads what they write: change the two together. */
#pragma once
#include "threads.h"
#include "storage.h"

#include <semaphore.h>
#include <stdio.h>
#include <sys/stat.h>

/* Details, by their words. */
enum tree_record {
    RECORD_SPAWN = 48, /* the child's pid, or else 0 and a handle for it */
    RECORD_REAP,       /* likewise, and the fatal signal; kind: whether any child would have done */
    RECORD_EXEC,
    RECORD_EXIT,       /* kind: whether it ran in the background */
    RECORD_KILL,       /* the pid */
    RECORD_CHANNEL,    /* its key, and as `channel_use` says; kind: a channel_use */
    RECORD_FILE,       /* its key and its version; kind: whether the process is ending */
    RECORD_READY,      /* of a poll; kind: whether a signal ended it */
    RECORD_FILE_LOCK = 110, /* the file, the owner, and the range's start and length */
};

enum channel_use {
    USE_READ,    /* bytes; none at the end */
    USE_WRITE,   /* bytes, capacity */
    USE_CLOSE,   /* of an end that could write */
    USE_OPEN,    /* of a FIFO: how long that took, whether to write */
    USE_PAIR,    /* the other socket */
    USE_CONNECT, /* the address, hashed */
    USE_ACCEPT,  /* likewise */
    USE_GIVE,
    USE_DRAW,    /* what is left in the semaphore */
};

#define COMMON_CALL(function) {.name = function, .kind = OP_SYNC, .is_common = true}

/* Defines `next`, the functions that a file wraps. They are found early, as a search is not safe
 * in a signal handler, and also on demand, as other libraries' constructors run first. */
#define NEXT_MEMBER(name, ...) __typeof__(name) *name;
#define FIND_MEMBER(name, ...) next.name = dlsym(RTLD_NEXT, #name);
#define WRAPPED_FUNCTIONS(EACH)                             \
    static struct { EACH(NEXT_MEMBER) } next;               \
    __attribute__((constructor)) static void find_all(void) \
    {                                                       \
        int saved_errno = errno;                            \
        EACH(FIND_MEMBER)                                   \
        errno = saved_errno;                                \
    }
#define NEXT(name) (next.name ? next.name : (find_all(), next.name))

/* process.c */
bool simspt_follows_tree(void); /* False in a rank, in a launcher and inside a wrapped call. */
bool simspt_is_own_process(void); /* False after vfork, or a fork that the probe did not see. */
bool simspt_is_vforked(void);
bool simspt_is_wrapper(void); /* A shell, or the like of env. */
void simspt_note_null_device(int file); /* It has just been opened. */

/* children.c. Entering and leaving keep errno. */
bool simspt_enter_common(struct visit *visit, struct call *call, uintptr_t return_address);
bool simspt_enter_in_rank(struct visit *visit, struct call *call, uintptr_t return_address);
void simspt_leave_common(const struct visit *visit);
uintptr_t simspt_program_site(uintptr_t return_address); /* 0 if a runtime called for itself. */
bool simspt_is_in_background(void);
void simspt_note_exec(const char *program, uintptr_t return_address);
void simspt_leave_spawn(const struct visit *visit, pid_t child, const char *program);
int simspt_system(int (*system)(const char *), const char *command, uintptr_t return_address);
FILE *simspt_popen(FILE *(*popen)(const char *, const char *), const char *command,
                   const char *mode, uintptr_t return_address);

/* named_files.c */
void simspt_note_named_files(char *const *arguments); /* With NULL, the same ones again. */

/* descriptors.c */
struct channel {
    uint64_t key; /* 0 for any other kind of file. */
    uint32_t capacity;
    bool can_write;
    bool is_counter; /* An eventfd. What it counts stands for bytes. */
};
static inline uint64_t simspt_file_key(const struct stat *file)
{
    return (file->st_ino ^ (uint64_t)file->st_dev << 40) << 2 >> 2;
}
struct channel simspt_channel_of(int file);
void simspt_forget_descriptor(int file);
void simspt_note_channel(enum channel_use use, uint64_t key, uint64_t second, uint64_t third);
void simspt_note_open_channels(void); /* As the process ends, and so closes them. */

/* file_locks.c */
void simspt_describe(int file, bool is_open); /* It is a new description of a file, or is gone. */
void simspt_note_unlocking_close(int file, struct call *, uintptr_t return_address);

/* transfers.c */
struct transfer {
    struct visit visit;
    struct channel from, to;
    const void *data; /* What is read or written, if that is in one piece. */
};
/* A descriptor that the call does not have is -1. */
bool simspt_before_transfer(struct transfer *, struct call *, int from, int to, uintptr_t caller);
void simspt_after_transfer(const struct transfer *, ssize_t bytes);
bool simspt_before_close(struct visit *, struct call *, int file, uintptr_t return_address);

/* streams.c */
void simspt_follow_streams(void);
void simspt_follow_stream(FILE *stream);
void simspt_note_unflushed(FILE *stream); /* As written by the call that is being recorded. */

/* shared_objects.c */
uintptr_t simspt_shared_identity(uintptr_t address); /* The same in all processes that share it. */
uintptr_t simspt_semaphore_identity(const sem_t *semaphore); /* Likewise, among ranks. */
uint64_t simspt_shared_key(const sem_t *semaphore); /* 0 unless processes can share it. */
void simspt_leave_semaphore(const struct visit *, enum act, sem_t *, uint64_t key, bool succeeded);
