/* Which descriptors are channels: pipes, FIFOs, eventfds and sockets within the host. And opening
 * and closing them. */
#undef _FORTIFY_SOURCE /* It would define some of these functions inline. */
#include "tree.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "deadlines.h"

int __open_2(const char *, int), __open64_2(const char *, int);
int close_range(unsigned, unsigned, int);
void closefrom(int);

#define EACH_FUNCTION(X)                                                                        \
    X(close) X(dup2) X(dup3) X(close_range) X(closefrom) X(shutdown) X(socketpair) X(connect)   \
    X(accept) X(accept4) X(open) X(open64) X(openat) X(openat64) X(__open_2) X(__open64_2)      \
    X(fopen) X(fopen64)
WRAPPED_FUNCTIONS(EACH_FUNCTION)

/* An answer is used so often before it is checked, in case the descriptor was closed unseen. */
enum { REMEMBERED = 1024, USES = 200, ALWAYS_LOOKED_AT = 64 };

/* In a key. The two ends of a TCP connection differ only in the lowest bit. */
static const uint64_t SOCKET = UINT64_C(1) << 62, TCP = UINT64_C(1) << 61;
static const uint64_t COUNTER = UINT64_C(1) << 60;

static struct known { struct channel channel; int uses_left; } known[REMEMBERED];

static int socket_option(int file, int option)
{
    int value = 0;
    getsockopt(file, SOL_SOCKET, option, &value, &(socklen_t){sizeof value});
    return value;
}

union endpoint { struct sockaddr any; struct sockaddr_in v4; struct sockaddr_in6 v6; };

static bool is_same_host(const union endpoint *own, const union endpoint *peer)
{
    const uint8_t *v4 = (const uint8_t *)&peer->v4.sin_addr;
    if (peer->any.sa_family == AF_INET)
        return *v4 == IN_LOOPBACKNET || own->v4.sin_addr.s_addr == peer->v4.sin_addr.s_addr;
    const struct in6_addr *v6 = &peer->v6.sin6_addr;
    return IN6_ARE_ADDR_EQUAL(&own->v6.sin6_addr, v6)
        || (IN6_IS_ADDR_V4MAPPED(v6) && v6->s6_addr[12] == IN_LOOPBACKNET);
}

/* A connection is known by its ports. Until there is one, the socket keeps `key`. */
static uint64_t tcp_key(int file, uint64_t key)
{
    union endpoint own = {0}, peer = {0};
    if (getpeername(file, &peer.any, &(socklen_t){sizeof peer})) return key;
    if (getsockname(file, &own.any, &(socklen_t){sizeof own}) || !is_same_host(&own, &peer))
        return 0;
    uint64_t one = own.v4.sin_port, other = peer.v4.sin_port; /* IPv6 has them in the same place. */
    return SOCKET | TCP | (one < other ? one << 17 | other << 1 : other << 17 | one << 1 | 1);
}

static struct channel look_at_socket(int file, uint64_t key)
{
    if (socket_option(file, SO_DOMAIN) != AF_UNIX)
        key = socket_option(file, SO_PROTOCOL) == IPPROTO_TCP ? tcp_key(file, key) : 0;
    return (struct channel){key, (uint32_t)socket_option(file, SO_SNDBUF), key != 0};
}

/* All eventfds have one inode, but since Linux 5.2 each has a number. */
static struct channel look_at_counter(int file)
{
    static const char LABEL[] = "eventfd-id:";
    char text[256] = {0}, path[40];
    snprintf(path, sizeof path, "/proc/self/fdinfo/%d", file);
    simspt_self.depth++;
    int facts = NEXT(open)(path, O_RDONLY | O_CLOEXEC);
    bool was_read = facts >= 0 && read(facts, text, sizeof text - 1) > 0;
    if (facts >= 0) NEXT(close)(facts);
    simspt_self.depth--;
    const char *number = was_read ? strstr(text, LABEL) : NULL;
    if (!number) return (struct channel){0};
    uint64_t key = COUNTER | strtoul(number + strlen(LABEL), NULL, 10);
    return (struct channel){key, UINT32_MAX, .is_counter = true};
}

static struct channel look_at(int file)
{
    struct stat status;
    if (fstat(file, &status)) return (struct channel){0};
    uint64_t key = simspt_file_key(&status);
    if (S_ISSOCK(status.st_mode)) return look_at_socket(file, key | SOCKET);
    if (!(status.st_mode & S_IFMT)) return look_at_counter(file);
    if (!S_ISFIFO(status.st_mode)) return (struct channel){0};
    bool can_write = (fcntl(file, F_GETFL) & O_ACCMODE) != O_RDONLY;
    return (struct channel){key, (uint32_t)fcntl(file, F_GETPIPE_SZ), can_write};
}

struct channel simspt_channel_of(int file)
{
    if (file < 0 || !simspt_follows_tree()) return (struct channel){0};
    struct known *entry = file < REMEMBERED ? &known[file] : &(struct known){0};
    if (entry->uses_left-- > 0) return entry->channel;
    if (!simspt_is_own_process()) return entry->uses_left = 0, (struct channel){0};
    int saved_errno = errno;
    errno = 0;
    entry->channel = look_at(file);
    entry->uses_left = errno == EBADF || errno == ENOTCONN ? 0 : USES;
    errno = saved_errno;
    return entry->channel;
}

void simspt_forget_descriptor(int file)
{
    if (0 <= file && file < REMEMBERED) known[file].uses_left = 0;
    simspt_forget_file(file);
    simspt_forget_timer_file(file);
    simspt_describe(file, false);
}

void simspt_note_channel(enum channel_use use, uint64_t key, uint64_t second, uint64_t third)
{
    simspt_detail((enum thread_record)RECORD_CHANNEL, use, key, second, third);
}

void simspt_note_open_channels(void)
{
    struct pollfd files[ALWAYS_LOOKED_AT];
    for (int file = 0; file < ALWAYS_LOOKED_AT; file++) files[file] = (struct pollfd){file};
    poll(files, ALWAYS_LOOKED_AT, 0);
    for (int file = 0; file < REMEMBERED; file++) {
        if (file < ALWAYS_LOOKED_AT ? files[file].revents & POLLNVAL : !known[file].channel.key)
            continue;
        struct channel channel = look_at(file);
        if (channel.can_write) simspt_note_channel(USE_CLOSE, channel.key, 0, 0);
    }
}

#define CLOSE(name, parameters, arguments, closes)                                            \
    EXPORT int name parameters                                                                \
    {                                                                                         \
        static struct call call = COMMON_CALL(#name);                                         \
        struct visit visit;                                                                   \
        bool recorded = (closes) && simspt_before_close(&visit, &call, file, RETURN_ADDRESS); \
        struct file_call closing = simspt_before_file(FILE_CLOSE, (closes) ? file : -1, 0);   \
        int result = NEXT(name) arguments;                                                    \
        simspt_after_file(&closing, result, RETURN_ADDRESS);                                  \
        simspt_forget_descriptor(file);                                                       \
        if (recorded) simspt_leave_common(&visit);                                            \
        return result;                                                                        \
    }

CLOSE(close, (int file), (file), true)
CLOSE(dup2, (int copied, int file), (copied, file), copied != file)
CLOSE(dup3, (int copied, int file, int flags), (copied, file, flags), true)
CLOSE(shutdown, (int file, int how), (file, how), how != SHUT_RD)

#if __GLIBC_PREREQ(2, 34) /* Programs look for these before they rely on them. */
static void forget_from(unsigned first)
{
    for (unsigned file = first; file < REMEMBERED; file++) simspt_forget_descriptor((int)file);
}

EXPORT int close_range(unsigned first, unsigned last, int flags)
{
    return forget_from(first), NEXT(close_range)(first, last, flags);
}

EXPORT void closefrom(int first) { forget_from((unsigned)first), NEXT(closefrom)(first); }
#endif

static struct channel newly_opened(int file)
{
    simspt_forget_descriptor(file);
    return simspt_channel_of(file);
}

/* Opening a FIFO waits for its other end. That it is one shows only afterwards. */
static void after_open(int file, const char *path, uint64_t began, uintptr_t return_address)
{
    static struct call call = COMMON_CALL("open");
    struct visit visit;
    if (file >= 0 && !strcmp(path, "/dev/null")) simspt_note_null_device(file);
    struct channel channel = newly_opened(file);
    simspt_describe(file, true);
    uint64_t took = channel.key ? simspt_now() - began : 0;
    if (!channel.key || !simspt_enter_common(&visit, &call, return_address)) return;
    simspt_note_channel(USE_OPEN, channel.key, took, channel.can_write);
    simspt_leave_common(&visit);
}

#define OPEN(type, name, parameters, arguments, preamble, descriptor) \
    EXPORT type name parameters                                       \
    {                                                                 \
        preamble;                                                     \
        uint64_t began = simspt_follows_tree() ? simspt_now() : 0;    \
        type result = NEXT(name) arguments;                           \
        if (began) after_open(descriptor, path, began, RETURN_ADDRESS); \
        return result;                                                \
    }

#define READ_MODE                                                                              \
    va_list rest;                                                                              \
    va_start(rest, flags);                                                                     \
    int mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE ? va_arg(rest, int) : 0;    \
    va_end(rest)

#define OPENS(suffix)                                                                            \
    OPEN(int, open##suffix, (const char *path, int flags, ...), (path, flags, mode), READ_MODE,  \
         result)                                                                                 \
    OPEN(int, openat##suffix, (int folder, const char *path, int flags, ...),                    \
         (folder, path, flags, mode), READ_MODE, result)                                         \
    OPEN(int, __open##suffix##_2, (const char *path, int flags), (path, flags), , result)        \
    OPEN(FILE *, fopen##suffix, (const char *path, const char *mode), (path, mode), ,            \
         result ? fileno(result) : -1)

OPENS()
OPENS(64)

EXPORT int socketpair(int domain, int type, int protocol, int files[2])
{
    static struct call call = COMMON_CALL("socketpair");
    struct visit visit;
    int failed = NEXT(socketpair)(domain, type, protocol, files);
    uint64_t one = failed ? 0 : newly_opened(files[0]).key;
    uint64_t other = failed ? 0 : newly_opened(files[1]).key;
    if (!one || !simspt_enter_common(&visit, &call, RETURN_ADDRESS)) return failed;
    simspt_note_channel(USE_PAIR, one, other, 0);
    simspt_leave_common(&visit);
    return failed;
}

/* Both ends of a connection can ask for the address that the server was bound to. */
static void leave_connection(const struct visit *visit, enum channel_use use, int file)
{
    int saved_errno = errno;
    struct { struct sockaddr_un local; char end; } address = {0};
    socklen_t size = sizeof address.local;
    __typeof__(getsockname) *ask = use == USE_ACCEPT ? getsockname : getpeername;
    uint64_t key = look_at(file).key;
    if (key & TCP) {
        simspt_note_channel(use, key, key | 1, 0);
    } else if (key && !ask(file, (struct sockaddr *)&address, &size)
               && address.local.sun_family == AF_UNIX) {
        const char *path = address.local.sun_path;
        simspt_note_channel(use, key, simspt_hash(path + !*path) >> 2, 0);
    }
    simspt_leave(visit, 0);
    errno = saved_errno;
}

#define CONNECTION(name, parameters, arguments, use, connected)                                 \
    EXPORT int name parameters                                                                  \
    {                                                                                           \
        static struct call call = COMMON_CALL(#name);                                           \
        struct visit visit;                                                                     \
        bool recorded =                                                                         \
            newly_opened(file).key && simspt_enter_common(&visit, &call, RETURN_ADDRESS);       \
        int result = NEXT(name) arguments;                                                      \
        simspt_forget_descriptor(connected);                                                    \
        if (recorded) leave_connection(&visit, use, connected);                                 \
        return result;                                                                          \
    }

CONNECTION(connect, (int file, __CONST_SOCKADDR_ARG address, socklen_t size),
           (file, address, size), USE_CONNECT, result && errno != EINPROGRESS ? -1 : file)
CONNECTION(accept, (int file, __SOCKADDR_ARG address, socklen_t *size), (file, address, size),
           USE_ACCEPT, result)
CONNECTION(accept4, (int file, __SOCKADDR_ARG address, socklen_t *size, int flags),
           (file, address, size, flags), USE_ACCEPT, result)
