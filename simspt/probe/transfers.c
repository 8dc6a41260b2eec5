/* Reading and writing channels, and waiting until that can be done. */
#undef _FORTIFY_SOURCE /* It would define some of these functions inline. */
#include "tree.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/select.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <unistd.h>

#include "deadlines.h"

/* A read of nothing is not the end of a channel, and a peek takes nothing from it. */
#define FROM(takes) (takes) ? file : -1, -1
#define TO -1, file
#define TAKES(flags) !((flags) & MSG_PEEK)

/* X(name, what it is recorded as, parameters, arguments, the descriptors read and written) */
#define EACH_TRANSFER(X)                                                                           \
    X(read, read, (int file, void *data, size_t size), (file, data, size), FROM(size))             \
    X(__read_chk, read, (int file, void *data, size_t size, size_t room),                          \
      (file, data, size, room), FROM(size))                                                        \
    X(readv, readv, (int file, const struct iovec *parts, int count), (file, parts, count),        \
      FROM(count))                                                                                 \
    X(recv, recv, (int file, void *data, size_t size, int flags), (file, data, size, flags),       \
      FROM(size && TAKES(flags)))                                                                  \
    X(__recv_chk, recv, (int file, void *data, size_t size, size_t room, int flags),               \
      (file, data, size, room, flags), FROM(size && TAKES(flags)))                                 \
    X(recvfrom, recvfrom,                                                                          \
      (int file, void *data, size_t size, int flags, __SOCKADDR_ARG from, socklen_t *length),      \
      (file, data, size, flags, from, length), FROM(size && TAKES(flags)))                         \
    X(recvmsg, recvmsg, (int file, struct msghdr *message, int flags), (file, message, flags),     \
      FROM(TAKES(flags)))                                                                          \
    X(write, write, (int file, const void *data, size_t size), (file, data, size), TO)             \
    X(writev, writev, (int file, const struct iovec *parts, int count), (file, parts, count), TO)  \
    X(send, send, (int file, const void *data, size_t size, int flags), (file, data, size, flags), \
      TO)                                                                                          \
    X(sendto, sendto,                                                                              \
      (int file, const void *data, size_t size, int flags, __CONST_SOCKADDR_ARG to,                \
       socklen_t length),                                                                          \
      (file, data, size, flags, to, length), TO)                                                   \
    X(sendmsg, sendmsg, (int file, const struct msghdr *message, int flags),                       \
      (file, message, flags), TO)                                                                  \
    X(sendfile, sendfile, (int file, int from, off_t *at, size_t size), (file, from, at, size),    \
      TO)                                                                                          \
    X(sendfile64, sendfile, (int file, int from, off64_t *at, size_t size),                        \
      (file, from, at, size), TO)                                                                  \
    X(splice, splice,                                                                              \
      (int from, off64_t *from_at, int to, off64_t *to_at, size_t size, unsigned flags),           \
      (from, from_at, to, to_at, size, flags), from, to)

/* In nanoseconds, or negative for ever. */
#define MS (ms * INT64_C(1000000))
#define SPEC (time ? (int64_t)simspt_nanoseconds(time) : -1)
#define VAL \
    (time ? (int64_t)((uint64_t)time->tv_sec * 1000000 + (uint64_t)time->tv_usec) * 1000 : -1)

/* X(name, its recorded name, parameters, arguments, whether it is more than a sleep, time-out) */
#define EACH_POLL(X)                                                                              \
    X(poll, poll, (struct pollfd *files, nfds_t count, int ms), (files, count, ms), count, MS)    \
    X(__poll_chk, poll, (struct pollfd *files, nfds_t count, int ms, size_t room),                \
      (files, count, ms, room), count, MS)                                                        \
    X(ppoll, ppoll,                                                                               \
      (struct pollfd *files, nfds_t count, const struct timespec *time, const sigset_t *mask),    \
      (files, count, time, mask), count || mask, SPEC)                                            \
    X(select, select, (int count, fd_set *in, fd_set *out, fd_set *odd, struct timeval *time),    \
      (count, in, out, odd, time), count, VAL)                                                    \
    X(pselect, pselect,                                                                           \
      (int count, fd_set *in, fd_set *out, fd_set *odd, const struct timespec *time,              \
       const sigset_t *mask),                                                                     \
      (count, in, out, odd, time, mask), count || mask, SPEC)                                     \
    X(epoll_wait, epoll_wait, (int file, struct epoll_event *events, int count, int ms),          \
      (file, events, count, ms), true, MS)                                                        \
    X(epoll_pwait, epoll_pwait,                                                                   \
      (int file, struct epoll_event *events, int count, int ms, const sigset_t *mask),            \
      (file, events, count, ms, mask), true, MS)                                                  \
    X(sigsuspend, sigsuspend, (const sigset_t *mask), (mask), true, -1)                           \
    X(pause, pause, (void), (), true, -1)

ssize_t __read_chk(int, void *, size_t, size_t), __recv_chk(int, void *, size_t, size_t, int);
int __poll_chk(struct pollfd *, nfds_t, int, size_t);

#define EACH_FUNCTION(X) EACH_TRANSFER(X) EACH_POLL(X) X(eventfd_read) X(eventfd_write)
WRAPPED_FUNCTIONS(EACH_FUNCTION)

bool simspt_before_transfer(struct transfer *it, struct call *call, int from, int to,
                            uintptr_t return_address)
{
    it->from = simspt_channel_of(from);
    it->to = simspt_channel_of(to);
    it->data = NULL;
    return (it->from.key || it->to.key) && simspt_enter_common(&it->visit, call, return_address);
}

static ssize_t count_in(const void *data)
{
    enum { MOST = 1 << 16 }; /* More is no count. */
    eventfd_t count = 1;
    if (data) memcpy(&count, data, sizeof count);
    return count < MOST ? (ssize_t)count : 1;
}

void simspt_after_transfer(const struct transfer *it, ssize_t bytes)
{
    if (bytes > 0 && (it->from.is_counter || it->to.is_counter)) bytes = count_in(it->data);
    if (bytes < 0 && errno == EINTR) simspt_detail((enum thread_record)RECORD_READY, true, 0, 0, 0);
    if (bytes < 0 && errno == EAGAIN) simspt_self.outcome = OP_POLL_FAILED;
    if (bytes >= 0) simspt_self.outcome = OP_POLL_SUCCEEDED;
    if (bytes >= 0 && it->from.key) simspt_note_channel(USE_READ, it->from.key, (size_t)bytes, 0);
    if (bytes > 0 && it->to.key)
        simspt_note_channel(USE_WRITE, it->to.key, (size_t)bytes, it->to.capacity);
    simspt_leave_common(&it->visit);
}

bool simspt_before_close(struct visit *visit, struct call *call, int file, uintptr_t return_address)
{
    simspt_note_unlocking_close(file, call, return_address);
    struct channel channel = simspt_channel_of(file);
    if (!channel.can_write || !simspt_enter_common(visit, call, return_address)) return false;
    simspt_note_channel(USE_CLOSE, channel.key, 0, 0);
    return true;
}

/* By the name that it is recorded as: what a call does to a regular file. */
#define ON_FILE_read FILE_READ, file, size
#define ON_FILE_readv FILE_READ, file, UNKNOWN_SIZE
#define ON_FILE_write FILE_WRITE, file, size
#define ON_FILE_writev FILE_WRITE, file, UNKNOWN_SIZE
#define ON_FILE_sendfile FILE_WRITE, file, size
#define ON_FILE_splice FILE_WRITE, to, size
#define ON_FILE_recv FILE_READ, -1, 0
#define ON_FILE_recvfrom ON_FILE_recv
#define ON_FILE_recvmsg ON_FILE_recv
#define ON_FILE_send ON_FILE_recv
#define ON_FILE_sendto ON_FILE_recv
#define ON_FILE_sendmsg ON_FILE_recv

/* An eventfd's count is the data of a plain read or write. */
#define FIRST(first, ...) first
#define SECOND(first, second, ...) second

#define TRANSFER(function, name, parameters, arguments, ...)                               \
    EXPORT ssize_t function parameters                                                     \
    {                                                                                      \
        static struct call call = COMMON_CALL(#name);                                      \
        struct transfer it;                                                                \
        bool recorded = simspt_before_transfer(&it, &call, __VA_ARGS__, RETURN_ADDRESS);   \
        struct file_call on_file = simspt_before_file(ON_FILE_##name);                     \
        int timer = strcmp(#name, "read") ? -1 : FIRST arguments;                          \
        uint64_t since = simspt_is_timer_file(timer) ? simspt_now() : 0;                   \
        ssize_t bytes = NEXT(function) arguments;                                          \
        simspt_after_file(&on_file, bytes, RETURN_ADDRESS);                                \
        if (!strcmp(#name, "read") || !strcmp(#name, "write"))                             \
            it.data = (const void *)(uintptr_t)SECOND arguments;                           \
        if (since && bytes > 0) simspt_note_ticks(timer, since, it.data);                  \
        if (recorded) simspt_after_transfer(&it, bytes);                                   \
        return bytes;                                                                      \
    }
EACH_TRANSFER(TRANSFER)

#define COUNT(function, type, data_at, ...)                                              \
    EXPORT int function(int file, type count)                                            \
    {                                                                                    \
        static struct call call = COMMON_CALL(#function);                                \
        struct transfer it;                                                              \
        bool recorded = simspt_before_transfer(&it, &call, __VA_ARGS__, RETURN_ADDRESS); \
        int failed = NEXT(function)(file, count);                                        \
        it.data = data_at;                                                               \
        if (recorded) simspt_after_transfer(&it, failed ? -1 : (ssize_t)sizeof(eventfd_t)); \
        return failed;                                                                   \
    }
COUNT(eventfd_read, eventfd_t *, count, FROM(true))
COUNT(eventfd_write, eventfd_t, &count, TO)

/* What it waited for shows in the calls that follow it. */
static void leave_poll(const struct visit *visit, int ready)
{
    bool was_woken = ready > 0 || (ready < 0 && errno == EINTR);
    if (was_woken) simspt_detail((enum thread_record)RECORD_READY, ready < 0, 0, 0, 0);
    simspt_self.outcome = was_woken ? OP_POLL_SUCCEEDED : OP_POLL_FAILED;
    simspt_leave_common(visit);
}

#define POLL(function, name, parameters, arguments, waits, limit)                      \
    EXPORT int function parameters                                                     \
    {                                                                                  \
        static struct call call = COMMON_CALL(#name);                                  \
        struct visit visit;                                                            \
        int64_t timeout = simspt_self.depth ? 0 : limit;                               \
        bool sleeps = !(waits) && timeout > 0;                                         \
        bool recorded = (waits) && simspt_enter_common(&visit, &call, RETURN_ADDRESS); \
        uint64_t since = sleeps ? simspt_begin_sleep() : timeout ? simspt_now() : 0;   \
        int ready = NEXT(function) arguments;                                          \
        if (recorded) leave_poll(&visit, ready);                                       \
        if (timeout) simspt_note_poll(since, timeout, !ready, RETURN_ADDRESS);         \
        if (sleeps) simspt_charge_sleep(RETURN_ADDRESS, since);                        \
        return ready;                                                                  \
    }
EACH_POLL(POLL)
